package config

import (
	"flag"
	"fmt"
	"reflect"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/rdmamsgr/rdmamsgr/internal/doctable"
)

var update = flag.Bool("update", false, "rewrite the table in docs/config.md")

func TestReferencePageIsTrue(t *testing.T) {
	var table strings.Builder
	table.WriteString("| key | in Go | default | allowed | meaning |\n|---|---|---|---|---|\n")
	for _, s := range new(draft).settings() {
		s.resolve()
		fmt.Fprintf(&table, "| `%s` | `%s` | %s | %s | %s |\n", s.key, s.field, s.text(), s.allowed, s.help)
	}
	page := doctable.Check(t, "../docs/config.md", table.String(), *update)

	example := regexp.MustCompile("(?s)```yaml\n(.*?)```").FindStringSubmatch(page)[1]
	if c, err := load(t, example, nil); err != nil || c.MemoryBudget != 512*MiB {
		t.Errorf("the page's example gives %v, %v", c.MemoryBudget, err)
	}
}

func TestEveryFieldHasASetting(t *testing.T) {
	settings := new(Config).settings()
	for _, field := range reflect.VisibleFields(reflect.TypeFor[Config]()) {
		switch field.Type.Kind() {
		case reflect.Bool, reflect.Int, reflect.Int64, reflect.Uint8, reflect.String:
			if !slices.ContainsFunc(settings, func(s setting) bool { return s.field == field.Name && fold(s.key) == fold(s.field) }) {
				t.Errorf("Config.%s has no row in settings whose key spells its name", field.Name)
			}
		}
	}
}
