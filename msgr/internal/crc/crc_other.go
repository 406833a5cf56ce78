//go:build !amd64

package crc

// Update returns the checksum of the bytes so far followed by p.
func Update(crc uint32, p []byte) uint32 { return portable(crc, p) }
