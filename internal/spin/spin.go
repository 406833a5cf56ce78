// Package spin decides whether, and for how long, a goroutine waits by polling.
package spin

import (
	"runtime"
	"runtime/metrics"
	"time"

	"golang.org/x/sys/unix"
)

// Policy learns whether polling pays. It does not when traffic is sparse, or when the peer needs
// this very core in order to answer. One goroutine at a time uses it.
type Policy struct {
	enabled bool
	// sharesCore allows yielding to threads. Where another core may be idle it is better to fail and
	// sleep, because the kernel then wakes the peers on different cores.
	sharesCore bool
	budget     time.Duration // the longest spin
	brief      time.Duration // how long to spin before looking for goroutines that want to run

	backoff int // grows with each failed spin
	skip    int // waits that will not spin

	waits     uint
	runsSince time.Time // when the waiter last left its processor, roughly; zero if not known

	goroutines, threads rivals
	sample              [1]metrics.Sample
}

// rivals is what is known of others that want this processor. One may be what the answer depends on.
type rivals struct {
	first   int // waits that begin by yielding, because that has just helped
	never   int // waits that do not yield, because that has lost a whole time slice
	penalty int // the next never
}

func (r *rivals) yieldFirst() bool {
	if r.never > 0 {
		r.never--
		return false
	}
	r.first = max(r.first-1, -1)
	return r.first >= 0
}

const (
	maxBackoff         = 256
	firstWaits         = 8
	waitsPerLook       = 16 // at the clock
	minNever, maxNever = 256, 1 << 14
)

// New returns a policy that spins for budget at most, and never if it is not enabled.
func New(enabled bool, brief, budget time.Duration) Policy {
	return Policy{
		enabled: enabled, sharesCore: runtime.NumCPU() == 1, budget: budget, brief: brief,
		sample: [1]metrics.Sample{{Name: "/sched/goroutines/runnable:goroutines"}},
	}
}

// Stretch suits the policy to an emulated machine, which is slower by factor, and on which the
// kernel's threads do the device's work.
func (p *Policy) Stretch(factor time.Duration) {
	p.brief, p.budget, p.sharesCore = factor*p.brief, factor*p.budget, true
}

// Advice is what a waiter does next.
type Advice uint8

// The advice.
const (
	Poll Advice = iota
	YieldToGoroutines
	YieldToThreads
	Sleep
)

// Pays reports that recent spins succeeded.
func (p *Policy) Pays() bool { return p.enabled && p.backoff <= 1 }

// Begin is the advice for a waiter whose first look found nothing.
func (p *Policy) Begin() Advice {
	p.waits++
	switch {
	case p.skip > 0 || !p.enabled:
		p.skip--
		p.runsSince = time.Time{}
		return Sleep
	case p.goroutines.yieldFirst(), p.waits%waitsPerLook == 0 && p.ranLong(time.Now()):
		return YieldToGoroutines
	case p.threads.yieldFirst():
		return YieldToThreads
	}
	return Poll
}

// Wait is one spin's progress. The zero value starts one.
type Wait struct {
	start    time.Time
	nextLook time.Duration
}

// Next is the advice for a waiter that has polled some more. It reads the clock.
func (p *Policy) Next(w *Wait) Advice {
	if w.nextLook == 0 {
		w.start, w.nextLook = time.Now(), p.brief
		return Poll
	}
	switch spent := time.Since(w.start); {
	case spent > p.budget:
		p.skip = p.backoff
		p.backoff = min(2*p.backoff+1, maxBackoff)
		p.runsSince = time.Time{}
		return Sleep
	case p.ranLong(w.start.Add(spent)):
		return YieldToGoroutines
	case spent > w.nextLook:
		w.nextLook = spent + 8*p.brief
		if p.goroutines.never == 0 && p.othersWantToRun() {
			p.goroutines.first = firstWaits
			return YieldToGoroutines
		}
		if p.sharesCore && p.threads.never == 0 {
			return YieldToThreads
		}
	}
	return Poll
}

// ranLong reports that it is time to pass through Go's scheduler. After 10 ms without that, the
// runtime takes the processor from a goroutine at each C or system call that it sees, and from then
// on looks every 20 µs.
func (p *Policy) ranLong(now time.Time) bool {
	const longRun = 6 * time.Millisecond
	if p.runsSince.IsZero() {
		p.runsSince = now
	}
	if now.Sub(p.runsSince) < longRun || p.goroutines.never > 0 {
		return false
	}
	p.runsSince = now
	return true
}

// Succeeded says that a spin found something.
func (p *Policy) Succeeded() { p.backoff = 0 }

// othersWantToRun asks the scheduler, because a needless yield wakes an idle thread.
func (p *Policy) othersWantToRun() bool {
	metrics.Read(p.sample[:])
	return p.sample[0].Value.Uint64() > 0
}

// Yield follows advice to let others run, and returns how long they took, for Yielded.
func Yield(advice Advice) time.Duration {
	before := time.Now()
	if advice == YieldToGoroutines {
		runtime.Gosched()
	} else {
		_, _, _ = unix.RawSyscall(unix.SYS_SCHED_YIELD, 0, 0, 0) // cannot fail
	}
	return time.Since(before)
}

// Yielded learns from a Yield.
func (p *Policy) Yielded(advice Advice, away time.Duration) {
	r := &p.goroutines
	if advice == YieldToThreads {
		r = &p.threads
	}
	switch {
	case away > 10*p.budget:
		r.penalty = min(4*r.penalty+minNever, maxNever)
		r.first, r.never = 0, r.penalty
	case advice == YieldToThreads && away > p.brief/2:
		r.first = firstWaits // another thread ran, and was soon done
		fallthrough
	default:
		r.penalty -= min(r.penalty, 1)
	}
}
