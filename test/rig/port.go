package rig

import (
	"errors"
	"fmt"
	"net/netip"
	"syscall"
	"testing"
)

// ReservePort returns a free address on an IPv4 host, and the socket that keeps it from programs
// that ask for any port. The socket never listens, so a dial is refused until a server does.
func ReservePort(host string) (addr netip.AddrPort, socket int, err error) {
	ip, err := netip.ParseAddr(host)
	if err != nil {
		return addr, -1, err
	}
	socket, err = syscall.Socket(syscall.AF_INET, syscall.SOCK_STREAM|syscall.SOCK_CLOEXEC, 0)
	if err != nil {
		return addr, -1, err
	}
	err = errors.Join(
		syscall.SetsockoptInt(socket, syscall.SOL_SOCKET, syscall.SO_REUSEADDR, 1),
		syscall.Bind(socket, &syscall.SockaddrInet4{Addr: ip.As4()}))
	bound, nameErr := syscall.Getsockname(socket)
	if err = errors.Join(err, nameErr); err != nil {
		_ = syscall.Close(socket)
		return addr, -1, fmt.Errorf("reserve a port on %s: %w", host, err)
	}
	return netip.AddrPortFrom(ip, uint16(bound.(*syscall.SockaddrInet4).Port)), socket, nil
}

// FreePort is a loopback address that is reserved until the test ends.
func FreePort(t testing.TB) netip.AddrPort {
	t.Helper()
	addr, socket, err := ReservePort("127.0.0.1")
	Must(t, err)
	t.Cleanup(func() { _ = syscall.Close(socket) })
	return addr
}
