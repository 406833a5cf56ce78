//go:build !noverbs

package ibverbs

import "unsafe"

// enter goes through the runtime as purego does, but without the 32 arguments that purego copies
// for every call, which are half of its cost.
func (c *hotCall) enter() int32 { return cgocall(trampoline, unsafe.Pointer(c)) }

var trampoline uintptr // set by the assembler

//go:linkname cgocall runtime.cgocall
func cgocall(fn uintptr, arg unsafe.Pointer) int32
