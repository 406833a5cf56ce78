package config

// Size is a number of bytes.
type Size int

// Units of Size.
const (
	KiB Size = 1 << (10 * (iota + 1))
	MiB
	GiB
)
