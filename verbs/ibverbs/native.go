//go:build !noverbs

package ibverbs

import (
	"fmt"

	"github.com/ebitengine/purego"
)

func openLibrary(soname string) error {
	if _, err := purego.Dlopen(soname, purego.RTLD_NOW|purego.RTLD_GLOBAL); err != nil {
		return fmt.Errorf("cannot load libibverbs (%w); install libibverbs1 and ibverbs-providers, "+
			"or libibverbs on Red Hat systems", err)
	}
	return nil
}

// findSymbol resolves a name as the linker would for a C program: to its default version, and to
// an LD_PRELOAD library first.
func findSymbol(name string) uintptr {
	address, _ := purego.Dlsym(purego.RTLD_DEFAULT, name) // zero says it all
	return address
}

// call calls a C function.
//
//go:uintptrescapes
func call(fn uintptr, args ...uintptr) uintptr {
	result, _, _ := purego.SyscallN(fn, args...)
	return result
}
