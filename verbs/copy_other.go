//go:build !amd64

package verbs

func copyLarge(dst, src []byte) int { return copy(dst, src) }
