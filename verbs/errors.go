package verbs

import "errors"

var (
	// ErrUnavailable means that this host has no such device: no library, no driver or no port.
	// A device that exists but cannot be used, for want of permission say, is an ordinary error.
	ErrUnavailable = errors.New("RDMA is unavailable")
	// ErrExhausted means that the memory budget, or a queue sized from it, has no room left.
	ErrExhausted = errors.New("the memory budget is exhausted")
	// ErrClosed means that the object was closed or has failed.
	ErrClosed = errors.New("closed")
)
