//go:build !amd64

package shm

func copyToPeer(dst, src []byte) { copy(dst, src) }

func claim(*byte, int) {}
func fetch(*byte, int) {}
