package shm

import "golang.org/x/sys/cpu"

// copyToPeer is copy, into lines that another core has cached. Vector stores fetch each line before
// they overwrite it, and REP MOVSB does not, which is four times faster between distant cores.
func copyToPeer(dst, src []byte) {
	if n := min(len(dst), len(src)); n > 0 && cpu.X86.HasERMS {
		stringCopy(&dst[0], &src[0], n)
	} else {
		copy(dst, src)
	}
}

//go:noescape
func stringCopy(dst, src *byte, n int)

// claim starts taking the n bytes of cache lines at p for writing, and does not wait.
//
//go:noescape
func claim(p *byte, n int)

// fetch is claim for reading.
//
//go:noescape
func fetch(p *byte, n int)
