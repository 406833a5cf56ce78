package main

import (
	"os"
	"strings"
	"testing"
)

func Example() {
	main()
	// Output: HELLO
}

func TestTheREADMEShowsThisProgram(t *testing.T) {
	between := func(file, start, end string) string {
		text, err := os.ReadFile(file)
		if err != nil {
			t.Fatal(err)
		}
		_, rest, _ := strings.Cut(string(text), start)
		part, _, _ := strings.Cut(rest, end)
		return strings.Join(strings.Fields(part), " ")
	}
	shown, compiled := between("../../README.md", "```go\n", "```"), between("main.go", "func main() {", "\n}\n")
	if shown == "" || shown != compiled {
		t.Errorf("the README has\n%s\nand main.go has\n%s", shown, compiled)
	}
}
