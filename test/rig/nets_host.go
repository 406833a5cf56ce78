//go:build !lab

package rig

import "github.com/rdmamsgr/rdmamsgr/config"

// InLab says that the tests run on emulated devices, where they move less data.
const InLab = false

// Nets is every way to connect that this machine has.
func Nets() []Net {
	const loopback = "127.0.0.1:0"
	shm, tcp := config.Config{Transport: config.SHM}, config.Config{Transport: config.TCP}
	return []Net{
		{Name: "shm", Listen: loopback, Config: shm, Pulls: true},
		{Name: "tcp", Listen: loopback, Config: tcp},
		{Name: "shm-tls", Listen: loopback, Config: shm, TLS: true},
		{Name: "tcp-tls", Listen: loopback, Config: tcp, TLS: true},
	}
}
