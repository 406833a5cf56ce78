//go:build !amd64

package shm

func copyToPeer(dst, src []byte) int { return copy(dst, src) }

func claim(*byte, int) {}
func fetch(*byte, int) {}
