// Package crc is CRC-32C as Ceph has it: with no inversion before or after.
package crc

import (
	"hash/crc32"

	"github.com/rdmamsgr/rdmamsgr/verbs"
)

func portable(crc uint32, p []byte) uint32 {
	return ^crc32.Update(^crc, crc32.MakeTable(crc32.Castagnoli), p)
}

func copyThenUpdate(crc uint32, dst, src []byte) uint32 {
	return Update(crc, dst[:verbs.Copy(dst, src)])
}
