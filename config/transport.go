package config

import "fmt"

// Transport is a way to carry a stream. The values appear on the wire.
type Transport uint8

// The transports.
const (
	Auto Transport = iota
	Verbs
	SHM
	TCP
)

func (t Transport) String() string {
	switch t {
	case Auto:
		return "auto"
	case Verbs:
		return "verbs"
	case SHM:
		return "shm"
	case TCP:
		return "tcp"
	}
	return fmt.Sprintf("transport(%d)", uint8(t))
}
