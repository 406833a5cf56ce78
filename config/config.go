// Package config holds the settings of a stack and of a messenger. The zero Config works.
package config

import (
	"cmp"
	"crypto/tls"
	"errors"
	"fmt"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/rs/zerolog"
)

// Config is every setting. A zero field means its default.
type Config struct {
	// Transport is how streams are carried. Auto takes shm, else verbs, else TCP; a named
	// transport never falls back.
	Transport Transport
	// NoSHM keeps Auto from choosing shared memory.
	NoSHM bool
	// Insecure allows addresses other than loopback without TLS.
	Insecure bool
	// Ceph makes listeners accept Ceph's own TCP and RDMA clients beside ours.
	Ceph bool

	// MemoryBudget bounds rings, registered buffers and pool buffers together. Default 256MiB.
	MemoryBudget Size
	// DebugBuffers makes use of a released pool buffer fault, and reports leaked ones.
	DebugBuffers bool

	// Device limits verbs to the named RDMA device. By default it follows from the route.
	Device string
	// Shards is the number of independently polled queue sets for each device. Default 1.
	Shards int
	// ReadyQPs is how many fresh QPs each shard of a NIC keeps for new streams. Default 4; -1 is none.
	ReadyQPs int
	// TrafficClass is the IP traffic class byte of RDMA packets: the DSCP times four.
	TrafficClass int
	// ServiceLevel is the InfiniBand service level, 0 to 15.
	ServiceLevel int
	// NoSpin makes a waiting goroutine sleep at once, which trades latency for CPU time.
	NoSpin bool

	// HandshakeTimeout bounds setting up one stream or session. Default 10s.
	HandshakeTimeout time.Duration
	// MaxHandshakes bounds the connections of a listener that are not yet accepted. Default 1024.
	MaxHandshakes int

	// TLS turns on mutual TLS 1.3. It needs a certificate, and RootCAs to verify peers with.
	TLS *tls.Config
	// Log receives events. The zero logger discards them.
	Log zerolog.Logger
	// Metrics, if set, has the collector registered with it until Close.
	Metrics prometheus.Registerer
}

// Resolve returns c with its defaults filled in, or an error that names each bad setting.
func (c Config) Resolve() (Config, error) {
	c.MemoryBudget = cmp.Or(c.MemoryBudget, 256*MiB)
	c.Shards = cmp.Or(c.Shards, 1)
	c.ReadyQPs = cmp.Or(c.ReadyQPs, 4)
	c.HandshakeTimeout = cmp.Or(c.HandshakeTimeout, 10*time.Second)
	c.MaxHandshakes = cmp.Or(c.MaxHandshakes, 1024)

	errs := []error{
		within("Transport", c.Transport, Auto, TCP),
		within("MemoryBudget", c.MemoryBudget, MiB, 1024*GiB),
		within("Shards", c.Shards, 1, 64),
		within("ReadyQPs", c.ReadyQPs, -1, 1024),
		within("TrafficClass", c.TrafficClass, 0, 255),
		within("ServiceLevel", c.ServiceLevel, 0, 15),
		within("HandshakeTimeout", c.HandshakeTimeout, time.Millisecond, time.Hour),
		within("MaxHandshakes", c.MaxHandshakes, 1, 1<<20),
	}
	if c.NoSHM && c.Transport == SHM {
		errs = append(errs, errors.New("config: NoSHM contradicts Transport shm; drop one of them"))
	}
	return c, errors.Join(errs...)
}

func within[T cmp.Ordered](name string, value, least, most T) error {
	if value < least || value > most {
		return fmt.Errorf("config: %s is %v; allowed are %v to %v", name, value, least, most)
	}
	return nil
}
