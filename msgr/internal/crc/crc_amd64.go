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

// fold leaves in rest bytes with the same checksum as p, which is at least four whole vectors.
//
//go:noescape
func fold(crc uint32, p []byte, rest *[vector]byte)

//go:noescape
func serial(crc uint32, p []byte) uint32
