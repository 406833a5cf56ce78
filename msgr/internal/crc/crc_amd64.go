package crc

import "golang.org/x/sys/cpu"

const (
	vector   = 64
	foldFrom = 4 * vector
)

// Update returns the checksum of the bytes so far followed by p. hash/crc32 spends more time
// choosing than computing on a header, and on a body does not use AVX-512, which is twice as fast.
func Update(crc uint32, p []byte) uint32 {
	switch {
	case len(p) < foldFrom && cpu.X86.HasSSE42:
		return serial(crc, p)
	case !cpu.X86.HasAVX512VPCLMULQDQ:
		return portable(crc, p)
	}
	var rest [vector]byte
	whole := len(p) &^ (vector - 1)
	fold(crc, p[:whole], &rest)
	return serial(serial(0, rest[:]), p[whole:])
}

// Copy copies src to dst, which is as long, and returns Update of what it wrote. It reads src only
// once, so the checksum costs no time while the copy waits for memory.
func Copy(crc uint32, dst, src []byte) uint32 {
	whole := len(src) &^ (foldFrom - 1)
	if whole == 0 || !cpu.X86.HasAVX512VPCLMULQDQ {
		return copyThenUpdate(crc, dst, src)
	}
	var rest [vector]byte
	foldCopy(crc, &dst[:whole][0], src[:whole], &rest)
	return copyThenUpdate(serial(0, rest[:]), dst[whole:], src[whole:])
}

// foldCopy is fold and a copy, of a multiple of four vectors.
//
//go:noescape
func foldCopy(crc uint32, dst *byte, src []byte, rest *[vector]byte)

// fold leaves in rest bytes with the same checksum as p, which is at least four whole vectors.
//
//go:noescape
func fold(crc uint32, p []byte, rest *[vector]byte)

//go:noescape
func serial(crc uint32, p []byte) uint32
