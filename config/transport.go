package config

import (
	"errors"
	"fmt"
	"strings"
)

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

// MarshalText implements encoding.TextMarshaler.
func (t Transport) MarshalText() ([]byte, error) { return []byte(t.String()), nil }

// UnmarshalText reads a transport's name in any letter case.
func (t *Transport) UnmarshalText(text []byte) error {
	for known := Auto; known <= TCP; known++ {
		if strings.EqualFold(string(text), known.String()) {
			*t = known
			return nil
		}
	}
	return errors.New("allowed are " + transportNames)
}

const transportNames = "auto, verbs, shm or tcp"
