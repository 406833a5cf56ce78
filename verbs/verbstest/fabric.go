// Package verbstest makes any provider behave like a strict RDMA NIC, and go wrong on demand.
//
// Over shared memory it needs no NIC and no root, and the code that runs is the code that would run
// on hardware: registered buffers, send-queue slots, late completions, READs through windows.
//
//	fabric := verbstest.New(t, verbstest.Mix(seed)) // first, so that its leak check runs last
//	stack, err := rdma.Open(config.Config{}, rdma.WrapDevices(fabric.Wrap))
//	t.Cleanup(func() { stack.Close() })
//
// Both ends of a connection must be wrapped, though not by the same Fabric. The test fails when a
// rule of package verbs is broken, and at its end if a device, QP, region or loan is left over.
//
// Over shared memory a stream's ring is twice its receive room, and at least 64 KiB, so streams take
// more of the memory budget than they would unwrapped.
package verbstest

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rdmamsgr/rdmamsgr/verbs"
)

// T is the part of testing.TB that a Fabric uses.
type T interface {
	Errorf(format string, args ...any)
	Cleanup(func())
}

// Fabric is a set of wrapped devices. It is safe for concurrent use.
type Fabric struct {
	options Options
	regions atomic.Int64 // not under mu, because a budget may close a region from inside any call

	reportMu sync.Mutex
	t        T // nil once the test is over
	reported int

	// mu guards what follows, and all the state of the devices, their queues and their QPs.
	mu        sync.Mutex
	random    *rand.Rand
	devices   []*device
	endpoints map[verbs.Endpoint]*queuePair
	holds     [numStages]int
	lastID    uint64 // of loans and forwarded requests
	stats     Stats
}

// Stats counts what a Fabric holds now, and what it has seen.
type Stats struct {
	Devices, QPs, Regions, Loans int // now
	Held                         int // requests and completions that Hold keeps back now

	Allocations int // see Options.FailAllocation
	QPsCreated  int
	Reads       int // READs that ran
	Faults      int // QP, device and allocation faults injected
}

// New returns a fabric that reports to t, and checks for leaks when t ends.
func New(t T, options Options) *Fabric {
	f := &Fabric{t: t, options: options, random: rand.New(rand.NewPCG(options.Seed, 0)), endpoints: map[verbs.Endpoint]*queuePair{}}
	t.Cleanup(func() {
		if s := f.Stats(); s.Devices+s.QPs+s.Regions+s.Loans > 0 {
			_ = f.violation("leaked %d devices, %d QPs, %d regions and %d loans", s.Devices, s.QPs, s.Regions, s.Loans)
		}
		f.reportMu.Lock()
		defer f.reportMu.Unlock()
		f.t = nil
	})
	return f
}

// Stats returns the counts.
func (f *Fabric) Stats() Stats {
	f.mu.Lock()
	defer f.mu.Unlock()
	stats := f.stats
	stats.Devices, stats.Regions = len(f.devices), int(f.regions.Load())
	for s := range f.allQueues {
		stats.QPs += len(s.qps)
		stats.Loans += len(s.loans)
		stats.Held += s.heldLocked()
	}
	return stats
}

// Stage is a point at which traffic can be held back.
type Stage uint8

// The stages.
const (
	Reads           Stage = iota // READs do not start, and nor does what is queued behind them
	Requests                     // no request starts
	SendCompletions              // requests run, but their completions do not come
	Receives                     // messages arrive, but their completions do not come
	numStages
)

// Hold keeps traffic back, on every device, until release is called. A QP that fails lets go of its own.
func (f *Fabric) Hold(stage Stage) (release func()) {
	change := func(by int) {
		f.mu.Lock()
		defer f.mu.Unlock()
		f.holds[stage] += by
		for s := range f.allQueues {
			s.wakeEngine()
		}
	}
	change(1)
	return sync.OnceFunc(func() { change(-1) })
}

// FailQPs puts every connected QP in the error state, each with a fatal event.
func (f *Fabric) FailQPs() {
	f.mu.Lock()
	defer f.mu.Unlock()
	for s := range f.allQueues {
		for _, q := range s.qps {
			if q.connected && !q.failed {
				f.stats.Faults++
				q.breakLocked()
			}
		}
	}
}

// RemoveDevices ends every open device with a fatal event. Nothing completes on them afterwards,
// and only calls that release something succeed. Devices that are wrapped later work.
func (f *Fabric) RemoveDevices() {
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, d := range f.devices {
		d.removeLocked()
	}
}

func (f *Fabric) allQueues(yield func(*queues) bool) {
	for _, d := range f.devices {
		for _, s := range d.queues {
			if !yield(s) {
				return
			}
		}
	}
}

// violation fails the test, and returns the error with which the call is refused.
func (f *Fabric) violation(format string, args ...any) error {
	const mostReports = 10
	err := fmt.Errorf("verbstest: "+format, args...)
	f.reportMu.Lock()
	defer f.reportMu.Unlock()
	if f.reported++; f.t != nil && f.reported <= mostReports {
		f.t.Errorf("%v (seed %d)", err, f.options.Seed)
	}
	return err
}

func (f *Fabric) oneInLocked(n int) bool { return n > 0 && f.random.IntN(n) == 0 }

func (f *Fabric) nextIDLocked() uint64 {
	f.lastID++
	return f.lastID
}

func (f *Fabric) slowVerb() { time.Sleep(f.options.SlowVerbs) }

// soleUser detects a call that overlaps another, where a driver would take no lock.
type soleUser struct{ inside atomic.Int32 }

func (u *soleUser) enter(f *Fabric, what string) (leave func()) {
	if u.inside.Add(1) > 1 {
		_ = f.violation("two goroutines are in %s at once", what)
	}
	return func() { u.inside.Add(-1) }
}

func without[T comparable](list []T, item T) []T {
	return slices.DeleteFunc(list, func(each T) bool { return each == item })
}
