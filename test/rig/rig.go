// Package rig is what the test suites share: stacks on each transport, certificates, and the check
// that a test leaves nothing behind.
package rig

import (
	"context"
	"errors"
	"net"
	"testing"
	"time"

	"github.com/rdmamsgr/rdmamsgr/config"
	"github.com/rdmamsgr/rdmamsgr/perf"
	"github.com/rdmamsgr/rdmamsgr/rdma"
)

// Patience bounds every wait. It is generous because the lab is emulated.
const Patience = 60 * time.Second

// Net is a way to connect two stacks.
type Net struct {
	Name   string
	Listen string
	Config config.Config
	TLS    bool
	// Pulls says that pool buffers cross without a copy by the sender.
	Pulls bool
	// Options, if set, makes each stack's options.
	Options func(testing.TB) []rdma.Option
}

// Queued reports whether the net's streams have queue pairs.
func (n Net) Queued() bool { return n.Config.Transport != config.TCP }

// Open returns a stack that is closed, and checked for leaks, when the test ends.
func (n Net) Open(t testing.TB) *rdma.Stack {
	t.Helper()
	var opts []rdma.Option
	if n.Options != nil {
		opts = n.Options(t)
	}
	stack, err := rdma.Open(n.Config, opts...)
	Must(t, err)
	t.Cleanup(func() {
		if err := stack.Close(); err != nil && !errors.Is(err, net.ErrClosed) {
			t.Errorf("close the stack: %v", err)
		}
		Expect(t, stack, 0, perf.QPsActive, perf.QPsDraining, perf.QPsReady, perf.PoolBuffers,
			perf.BudgetUsedBytes, perf.PinnedBytes, perf.StreamsSHM, perf.StreamsVerbs, perf.StreamsTCP)
	})
	return stack
}

// Ends is a listening stack and a dialling one.
type Ends struct {
	Server, Client *rdma.Stack
	Listener       *rdma.Listener
}

// Start opens both ends. Each of tune changes the settings of both.
func (n Net) Start(t testing.TB, tune ...func(*config.Config)) *Ends {
	t.Helper()
	if n.TLS {
		n.Config.TLS = NewAuthority(t).TLS(t, "peer", time.Hour)
	}
	for _, f := range tune {
		f(&n.Config)
	}
	e := &Ends{Server: n.Open(t), Client: n.Open(t)}
	var err error
	e.Listener, err = e.Server.Listen(n.Listen)
	Must(t, err)
	return e
}

// Connect returns the two ends of a new connection. The stacks close them.
func (e *Ends) Connect(t testing.TB) (client, server *rdma.Conn) {
	t.Helper()
	client, err := e.Client.Dial(Context(t), e.Listener.Addr().String())
	Must(t, err)
	server, err = e.Listener.AcceptConn()
	Must(t, err)
	return client, server
}

// Context ends with the test, or after Patience.
func Context(t testing.TB) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), Patience)
	t.Cleanup(cancel)
	return ctx
}

// Must ends the test on an error.
func Must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// Eventually waits until check finds nothing wrong, and fails with its last complaint.
func Eventually(t testing.TB, check func() error) {
	t.Helper()
	deadline := time.Now().Add(Patience)
	for pause := 100 * time.Microsecond; ; pause = min(2*pause, 50*time.Millisecond) {
		err := check()
		if err == nil {
			return
		}
		if time.Now().After(deadline) || t.Failed() && pause > 20*time.Millisecond {
			t.Fatal(err)
		}
		time.Sleep(pause)
	}
}
