package crc

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"testing"
)

func TestEveryLengthAndAlignmentAgreesWithTheStandardLibrary(t *testing.T) {
	source := rand.NewChaCha8([32]byte{})
	r, data, copied := rand.New(source), make([]byte, 1<<20), make([]byte, 1<<20)
	_, _ = source.Read(data)
	for i := range 3000 {
		size := i
		if i > 2500 {
			size = r.IntN(len(data) - 64)
		}
		seed, p := r.Uint32(), data[r.IntN(64):][:size]
		if got, want := Update(seed, p), portable(seed, p); got != want {
			t.Fatalf("%d bytes: got %#x, want %#x", size, got, want)
		}
		into := copied[r.IntN(64):][:size+1]
		into[size] = 0xa5
		if got := Copy(seed, into[:size], p); got != portable(seed, p) || !bytes.Equal(into[:size], p) || into[size] != 0xa5 {
			t.Fatalf("the copy of %d bytes, or its checksum, is wrong", size)
		}
	}
	if got := ^Update(^uint32(0), []byte("123456789")); got != 0xe3069283 {
		t.Errorf("the check value is %#x", got)
	}
}

func BenchmarkUpdate(b *testing.B) {
	for _, size := range []int{41, 4 << 10, 4 << 20} {
		for name, update := range map[string]func(uint32, []byte) uint32{"ours": Update, "standard": portable} {
			b.Run(fmt.Sprint(name, "/", size), func(b *testing.B) {
				b.SetBytes(int64(size))
				p := make([]byte, size)
				clear(p) // so that its pages are its own
				for b.Loop() {
					update(0, p)
				}
			})
		}
	}
}
