package config

import (
	"errors"
	"math/big"
	"strconv"
	"strings"
)

// Size is a number of bytes. Its text form is a number and an optional unit, such as 256MiB.
type Size int

// Units of Size.
const (
	KiB Size = 1 << (10 * (iota + 1))
	MiB
	GiB
	TiB
)

var errSize = errors.New("allowed is a whole number of bytes, such as 4096, 64KiB or 1.5GiB")

// String gives the size exactly, in the largest binary unit that divides it.
func (s Size) String() string {
	unit := 0
	for ; s != 0 && s%1024 == 0 && unit < 4; unit++ {
		s /= 1024
	}
	return strconv.Itoa(int(s)) + [...]string{"B", "KiB", "MiB", "GiB", "TiB"}[unit]
}

// MarshalText implements encoding.TextMarshaler.
func (s Size) MarshalText() ([]byte, error) { return []byte(s.String()), nil }

// UnmarshalText reads a size in any letter case. K, Ki and KiB are 1024 bytes, as in Ceph and
// systemd, and KB is 1000; likewise M, G and T.
func (s *Size) UnmarshalText(text []byte) error {
	lower := strings.ToLower(strings.TrimSpace(string(text)))
	suffix := strings.TrimLeft(lower, "0123456789.")
	number := strings.TrimSuffix(lower, suffix)
	unit := sizeUnit(strings.TrimSpace(suffix))
	if unit == 0 || len(number) > 32 {
		return errSize
	}
	bytes, ok := new(big.Rat).SetString(number) // exact, unlike a float
	if !ok || !bytes.Mul(bytes, big.NewRat(unit, 1)).IsInt() || !bytes.Num().IsInt64() {
		return errSize
	}
	*s = Size(bytes.Num().Int64())
	return nil
}

// sizeUnit returns the bytes in a lower-case unit, or 0 if there is no such unit.
func sizeUnit(name string) int64 {
	if name == "" || name == "b" {
		return 1
	}
	binary, decimal := int64(1), int64(1)
	for _, prefix := range []string{"k", "m", "g", "t"} {
		binary, decimal = binary*1024, decimal*1000
		switch name {
		case prefix, prefix + "i", prefix + "ib":
			return binary
		case prefix + "b":
			return decimal
		}
	}
	return 0
}
