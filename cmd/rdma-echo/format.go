package main

import (
	"fmt"
	"os"
	"strconv"
	"strings"
	"unicode"

	"golang.org/x/term"
)

func isTerminal(f *os.File) bool { return term.IsTerminal(int(f.Fd())) }

// printable keeps a peer's text from steering the terminal.
func printable(text string) string {
	return strings.Map(func(r rune) rune {
		if r == '\n' || r == '\t' || unicode.IsPrint(r) {
			return r
		}
		return unicode.ReplacementChar
	}, text)
}

// scaled writes a value with three significant digits, in units that are each 1000 times the last.
func scaled(value float64, units ...string) string {
	for value >= 999.5 && len(units) > 1 {
		value, units = value/1000, units[1:]
	}
	decimals := 0
	if value < 9.995 {
		decimals = 2
	} else if value < 99.95 {
		decimals = 1
	}
	return strconv.FormatFloat(value, 'f', decimals, 64) + units[0]
}

func latency(micros float64) string      { return scaled(micros, " µs", " ms", " s") }
func messageRate(perSec float64) string  { return scaled(perSec, "/s", " k/s", " M/s") }
func bandwidth(perSecond float64) string { return scaled(perSecond, " B/s", " kB/s", " MB/s", " GB/s") }

// status rewrites one line of a terminal. Elsewhere it prints nothing.
func status(format string, args ...any) {
	if isTerminal(os.Stderr) {
		fmt.Fprintf(os.Stderr, "\r\x1b[K"+format, args...)
	}
}

func clearStatus() { status("") }
