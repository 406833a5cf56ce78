// Package doctable lets a test keep a table in a page of the manual equal to what the code says.
package doctable

import (
	"os"
	"strings"
	"testing"
)

const (
	start = "rewrites this table -->\n"
	end   = "<!-- end of table -->"
)

// Check fails unless the page has this table between its marks. With update it puts it there.
// It returns the page.
func Check(t *testing.T, page, table string, update bool) string {
	t.Helper()
	text, err := os.ReadFile(page)
	if err != nil {
		t.Fatal(err)
	}
	head, rest, _ := strings.Cut(string(text), start)
	_, tail, _ := strings.Cut(rest, end)
	want := head + start + table + end + tail
	if update {
		if err := os.WriteFile(page, []byte(want), 0o644); err != nil {
			t.Fatal(err)
		}
	} else if string(text) != want {
		t.Errorf("%s is out of date; run this package's tests with -update", page)
	}
	return want
}
