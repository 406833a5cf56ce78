//go:build noverbs

package ibverbs

import "errors"

func openLibrary(string) error {
	return errors.New("this program was built with the tag noverbs; build it without that tag")
}

// No Library exists in this build, so nothing reaches these.

func findSymbol(string) uintptr { return 0 }

func call(uintptr, ...uintptr) uintptr { panic("ibverbs: a C call in a noverbs build") }
