//go:build lab

package rig

import "github.com/rdmamsgr/rdmamsgr/config"

// InLab says that the tests run on emulated devices, where they move less data.
const InLab = true

// Nets is every way to connect that the lab adds.
func Nets() []Net {
	verbs := config.Config{Transport: config.Verbs, Insecure: true}
	return []Net{
		{Name: "rxe", Listen: "192.0.2.1:0", Config: verbs, Pulls: true},
		{Name: "siw", Listen: "198.51.100.1:0", Config: verbs},
	}
}
