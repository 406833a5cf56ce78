package shm

// claim starts taking the n bytes of cache lines at p for writing, and does not wait.
//
//go:noescape
func claim(p *byte, n int)

// fetch is claim for reading.
//
//go:noescape
func fetch(p *byte, n int)
