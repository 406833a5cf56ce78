package shm

import (
	"bytes"
	"math/rand/v2"
	"runtime"
	"testing"
)

func TestASharedCopyIsWholeWhenItReturns(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(2))
	var c copier
	defer c.helpers.Wait()
	const most = 2 << 20
	src, dst := make([]byte, 2*most), make([]byte, most+1)
	_, _ = rand.NewChaCha8([32]byte{}).Read(src)
	random := rand.New(rand.NewPCG(1, 2))
	for range 300 {
		size, from := 1+random.IntN(most), src[random.IntN(most-1):]
		guard := ^from[size+1]
		dst[size] = guard
		c.share(dst[:size], from)
		c.share(dst[:size], from[1:]) // the helper is there by now
		if !bytes.Equal(dst[:size], from[1:][:size]) || dst[size] != guard {
			t.Fatalf("a copy of %d bytes is wrong", size)
		}
	}
}
