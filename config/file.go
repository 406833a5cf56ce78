package config

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"

	"go.yaml.in/yaml/v3"
)

const maxFileSize = 64 * KiB

func readFile(path string) ([]entry, error) {
	if path == "" {
		return nil, nil
	}
	f, err := os.Open(path)
	if err != nil {
		return nil, fmt.Errorf("config: %w", err)
	}
	defer f.Close()
	text, err := io.ReadAll(io.LimitReader(f, int64(maxFileSize)+1))
	if err != nil {
		return nil, fmt.Errorf("config: %w", err)
	}
	if len(text) > int(maxFileSize) {
		return nil, fmt.Errorf("config: %s is larger than %v, so it is not a file of settings", path, maxFileSize)
	}
	return parseFile(path, text)
}

// parseFile reads a flat YAML mapping. Values stay text, so they mean the same as in a flag.
func parseFile(path string, text []byte) ([]entry, error) {
	var entries []entry
	lines := make(map[string]int) // where each key was first set
	for decoder := yaml.NewDecoder(bytes.NewReader(text)); ; {
		var document yaml.Node
		if err := decoder.Decode(&document); errors.Is(err, io.EOF) {
			return entries, nil
		} else if err != nil {
			return nil, fmt.Errorf("config: %s: %w", path, err)
		}
		root := document.Content[0]
		if root.Kind != yaml.MappingNode && root.Tag != "!!null" {
			return nil, fmt.Errorf("config: %s:%d: expected lines such as \"transport: tcp\"", path, root.Line)
		}
		for i := 0; i+1 < len(root.Content); i += 2 {
			key, value := root.Content[i], root.Content[i+1]
			if value.Kind == yaml.AliasNode {
				value = value.Alias
			}
			source := fmt.Sprintf("%s:%d: %s", path, key.Line, key.Value)
			if first, again := lines[fold(key.Value)]; again {
				return nil, fmt.Errorf("config: %s is already set on line %d", source, first)
			}
			lines[fold(key.Value)] = key.Line
			if value.Kind != yaml.ScalarNode || value.Tag == "!!null" {
				return nil, fmt.Errorf("config: %s needs one value; the file is flat, as in \"tls_cert: a.pem\"", source)
			}
			entries = append(entries, entry{key.Value, value.Value, source, filepath.Dir(path)})
		}
	}
}
