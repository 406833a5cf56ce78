//go:build !noverbs

package ibverbs

import (
	"testing"

	"github.com/rdmamsgr/rdmamsgr/verbs"
)

// memcmpOf returns libc's memcmp, and the addresses of "abc" and "abd".
func memcmpOf(t testing.TB) (memcmp, abc, abd uintptr) {
	mem, err := verbs.Map(4096)
	if err == nil {
		err = openLibrary("libc.so.6")
	}
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = verbs.Unmap(mem) })
	copy(mem, "abcabd")
	return findSymbol("memcmp"), verbs.Address(mem), verbs.Address(mem[3:])
}

func TestAHotCallPassesThreeArgumentsAndASignedResult(t *testing.T) {
	memcmp, abc, abd := memcmpOf(t)
	c := new(hotCall)
	if same, less, more := c.do(memcmp, abc, abd, 2), c.do(memcmp, abc, abd, 3), c.do(memcmp, abd, abc, 3); same != 0 || less >= 0 || more <= 0 {
		t.Errorf("memcmp gave %d, %d and %d", same, less, more)
	}
}

func BenchmarkCall(b *testing.B) {
	memcmp, abc, abd := memcmpOf(b)
	c := &hotCall{args: [3]uintptr{abc, abd, 3}}
	b.Run("purego", func(b *testing.B) {
		for b.Loop() {
			call(memcmp, c.args[:]...)
		}
	})
	b.Run("hot", func(b *testing.B) {
		for b.Loop() {
			c.do(memcmp, abc, abd, 3)
		}
	})
}
