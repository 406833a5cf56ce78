// Package spin decides whether, and for how long, a goroutine waits by polling.
package spin

import (
	"runtime"
	"runtime/metrics"
	"time"
)

// Policy learns whether polling pays. It does not when traffic is sparse, or when the peer needs
// this very core in order to answer. One goroutine at a time uses it.
type Policy struct {
	enabled bool
	budget  time.Duration // the longest spin
	brief   time.Duration // how long to spin before looking for goroutines that want to run

	backoff int // grows with each failed spin
	skip    int // waits that will not spin

	crowded int // waits that yield first, because the last look found runnable goroutines
	hogged  int // waits that do not yield, because the last yield lost a whole time slice
	sample  [1]metrics.Sample
}

const (
	maxBackoff   = 256
	crowdedWaits = 8
	hoggedWaits  = 256
	timeSlice    = 2 * time.Millisecond
)

// New returns a policy that spins for budget at most, and never if it is not enabled.
func New(enabled bool, brief, budget time.Duration) Policy {
	return Policy{
		enabled: enabled, budget: budget, brief: brief,
		sample: [1]metrics.Sample{{Name: "/sched/goroutines/runnable:goroutines"}},
	}
}

// Advice is what a waiter does next.
type Advice uint8

// The advice.
const (
	Poll Advice = iota
	LetOthersRun
	Sleep
)

// Pays reports that recent spins succeeded.
func (p *Policy) Pays() bool { return p.enabled && p.backoff <= 1 }

// Begin is the advice for a waiter whose first look found nothing.
func (p *Policy) Begin() Advice {
	switch {
	case p.skip > 0 || !p.enabled:
		p.skip--
		return Sleep
	case p.hogged > 0:
		p.hogged--
	case p.crowded > 0:
		p.crowded--
		return LetOthersRun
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
		return Sleep
	case spent > w.nextLook:
		w.nextLook = spent + 8*p.brief
		if p.othersWantToRun() {
			return LetOthersRun
		}
	}
	return Poll
}

// Succeeded says that a spin found something.
func (p *Policy) Succeeded() { p.backoff = 0 }

// othersWantToRun asks the scheduler, because a needless yield wakes an idle thread.
func (p *Policy) othersWantToRun() bool {
	if p.hogged > 0 {
		return false
	}
	metrics.Read(p.sample[:])
	if p.sample[0].Value.Uint64() == 0 {
		return false
	}
	p.crowded = crowdedWaits
	return true
}

// Yield lets other goroutines run, one of which may be what the peer is waiting for. It returns how
// long that took, for Yielded.
func Yield() time.Duration {
	before := time.Now()
	runtime.Gosched()
	return time.Since(before)
}

// Yielded learns from a Yield.
func (p *Policy) Yielded(away time.Duration) {
	if away > timeSlice {
		p.hogged, p.crowded = hoggedWaits, 0
	}
}
