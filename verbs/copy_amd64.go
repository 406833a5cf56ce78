package verbs

import "golang.org/x/sys/cpu"

// copyLarge uses REP MOVSB. Vector stores fetch each cache line before they overwrite it, and it
// does not, which is four times faster between distant cores.
func copyLarge(dst, src []byte) int {
	n := min(len(dst), len(src))
	if n < stringCopyFrom || !cpu.X86.HasERMS {
		return copy(dst, src)
	}
	stringCopy(&dst[0], &src[0], n)
	return n
}

//go:noescape
func stringCopy(dst, src *byte, n int)
