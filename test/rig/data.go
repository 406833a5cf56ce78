package rig

import (
	"bytes"
	"io"
	"math/rand/v2"
	"testing"
)

// Each runs test on every net that passes the filters, and checks that it leaves nothing behind.
func Each(t *testing.T, test func(*testing.T, Net), filters ...func(Net) bool) {
nets:
	for _, n := range Nets() {
		for _, keep := range filters {
			if !keep(n) {
				continue nets
			}
		}
		t.Run(n.Name, func(t *testing.T) {
			NoLeaks(t)
			test(t, n)
		})
	}
}

// Scaled is host, or lab where the devices are emulated.
func Scaled(host, lab int) int {
	if InLab {
		return lab
	}
	return host
}

// Bytes is size bytes that depend only on seed.
func Bytes(seed byte, size int) []byte {
	data := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{seed}).Read(data) // never fails
	return data
}

// ExpectRead fails unless the next bytes of r are want.
func ExpectRead(t testing.TB, r io.Reader, want []byte) {
	t.Helper()
	got := make([]byte, len(want))
	if n, err := io.ReadFull(r, got); err != nil {
		t.Fatalf("after %d of %d bytes: %v", n, len(want), err)
	}
	if !bytes.Equal(got, want) {
		t.Fatalf("the %d bytes read differ from those written", len(want))
	}
}

// Go runs f beside the test, and returns a function that waits for it and ends the test on its error.
func Go(t testing.TB, f func() error) (wait func()) {
	result := make(chan error, 1)
	go func() { result <- f() }()
	return func() {
		t.Helper()
		Must(t, <-result)
	}
}
