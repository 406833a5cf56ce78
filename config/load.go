package config

import (
	"errors"
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

const (
	envPrefix = "RDMAMSGR_"
	envFile   = envPrefix + "CONFIG"
)

// Load returns the settings in a YAML file, overridden by RDMAMSGR_* in the environment.
// With an empty path, the file is the one that RDMAMSGR_CONFIG names, if any.
func Load(path string) (Config, error) { return (&Loader{path: path}).Load(os.Environ()) }

// Loader reads settings from a YAML file, the environment and flags, in that rising order.
type Loader struct {
	path  string
	flags []entry
}

// entry is a value as the user gave it.
type entry struct {
	key, text string
	source    string // how the user would point at it, such as "--shards" or "a.yaml:3: Shards"
	dir       string // what a relative path is relative to
}

// NewLoader adds --config to flags, and one flag for each setting. Call Load once they are parsed.
func NewLoader(flags *flag.FlagSet) *Loader {
	l := &Loader{}
	flags.StringVar(&l.path, "config", "", "read settings from this YAML `file`")
	for _, s := range new(draft).settings() {
		s.resolve()
		flags.Var(&flagValue{l, s, s.text()}, s.flagName(), s.help)
	}
	return l
}

// flagValue only records its text, since the file that it overrides may be named by a later flag.
type flagValue struct {
	loader  *Loader
	setting setting
	text    string
}

func (v *flagValue) String() string   { return v.text }
func (v *flagValue) Type() string     { return v.setting.kind } // for spf13/pflag
func (v *flagValue) IsBoolFlag() bool { return v.setting.kind == "bool" }
func (v *flagValue) Set(text string) error {
	v.text = text
	v.loader.flags = append(v.loader.flags, entry{key: v.setting.key, text: text, source: "--" + v.setting.flagName()})
	return nil
}

// Load returns the checked settings, given the environment in the form of os.Environ. Fields that
// nothing sets stay zero. An error names each unknown key and bad value as it was typed.
func (l *Loader) Load(environ []string) (Config, error) {
	path, fromEnv := scanEnv(environ)
	if l.path != "" {
		path = l.path
	}
	fromFile, err := readFile(path)
	if err != nil {
		return Config{}, err
	}
	var d draft
	settings := d.settings()
	var errs []error
	for _, e := range slices.Concat(fromFile, fromEnv, l.flags) {
		errs = append(errs, apply(settings, e))
	}
	if err := errors.Join(errs...); err != nil {
		return Config{}, err
	}
	return d.finish()
}

func scanEnv(environ []string) (path string, entries []entry) {
	for _, pair := range environ {
		name, text, _ := strings.Cut(pair, "=")
		text = strings.TrimSpace(text)
		switch key, ours := strings.CutPrefix(name, envPrefix); {
		case !ours || text == "":
		case name == envFile:
			path = text
		default:
			entries = append(entries, entry{key: key, text: text, source: name})
		}
	}
	return path, entries
}

// fold makes memory_budget, memory-budget and MemoryBudget the same key.
func fold(key string) string {
	return strings.ToLower(strings.NewReplacer("_", "", "-", "").Replace(key))
}

func apply(settings []setting, e entry) error {
	i := slices.IndexFunc(settings, func(s setting) bool { return fold(s.key) == fold(e.key) })
	if i < 0 {
		names := make([]string, len(settings))
		for i, s := range settings {
			if names[i] = s.key; strings.HasPrefix(e.source, envPrefix) {
				names[i] = s.envName()
			}
		}
		return fmt.Errorf("config: %s is not a setting; allowed: %s", e.source, strings.Join(names, ", "))
	}
	s, text := settings[i], strings.TrimSpace(e.text)
	if s.kind == "file" && text != "" && !filepath.IsAbs(text) {
		text = filepath.Join(e.dir, text)
	}
	if !s.parse(text) {
		return fmt.Errorf("config: %s is %q; allowed: %s", e.source, e.text, s.allowed)
	}
	return nil
}

// draft is a Config, and the settings that exist only as text.
type draft struct {
	Config
	cert, key, ca string
}

func (d *draft) settings() []setting {
	file := func(key string, value *string, help string) setting {
		s := word("TLS", key, value, help)
		s.kind, s.allowed = "file", "a PEM file"
		return s
	}
	return append(d.Config.settings(),
		file("tls_cert", &d.cert, "this end's certificate; turns on mutual TLS"),
		file("tls_key", &d.key, "the private key of that certificate"),
		file("tls_ca", &d.ca, "the authorities that sign the certificates of peers"))
}

func (d *draft) finish() (Config, error) {
	if d.cert != "" || d.key != "" || d.ca != "" {
		if d.cert == "" || d.key == "" || d.ca == "" {
			return Config{}, errors.New("config: mutual TLS needs all three of tls_cert, tls_key and tls_ca (--tls-cert, --tls-key, --tls-ca)")
		}
		var err error
		if d.TLS, err = LoadTLS(d.cert, d.key, d.ca); err != nil {
			return Config{}, err
		}
	}
	if _, err := d.Resolve(); err != nil {
		return Config{}, err
	}
	return d.Config, nil
}
