package dispatcher

import (
	"runtime"
	"runtime/metrics"
	"time"

	"github.com/rdmamsgr/rdmamsgr/verbs"
)

// spinPolicy learns whether waiting by polling pays on this shard. It does not when traffic is
// sparse, or when the peer needs this very core in order to answer.
type spinPolicy struct {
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
	maxBackoff    = 256
	pollsPerClock = 32 // reading the clock costs as much as several polls
	crowdedWaits  = 8
	hoggedWaits   = 256
	timeSlice     = 2 * time.Millisecond
)

func newSpinPolicy(caps *verbs.Caps, enabled bool) spinPolicy {
	return spinPolicy{
		enabled: enabled, budget: scaled(caps, 100*time.Microsecond), brief: scaled(caps, 2*time.Microsecond),
		sample: [1]metrics.Sample{{Name: "/sched/goroutines/runnable:goroutines"}},
	}
}

func (p *spinPolicy) pays() bool { return p.enabled && p.backoff <= 1 }

func (p *spinPolicy) failed() {
	p.skip = p.backoff
	p.backoff = min(2*p.backoff+1, maxBackoff)
}

// othersWantToRun asks the scheduler, because a needless yield wakes an idle thread.
func (p *spinPolicy) othersWantToRun() bool {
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

// spinFor polls until g is set or polling on is pointless. It reports whether it still has the token.
func (s *Shard) spinFor(g *Signal) bool {
	p := &s.spin
	if p.skip > 0 || !p.enabled {
		p.skip--
		return true
	}
	if s.awake.Load() > 0 {
		return true
	}
	s.spareWakeups()
	if p.hogged > 0 {
		p.hogged--
	} else if p.crowded > 0 {
		p.crowded--
		if !s.yield(g) {
			return false
		}
	}

	var start, nextLook time.Duration
	for polls := 1; !s.answered(g) && s.awake.Load() == 0; polls++ {
		if s.token.Load() != held {
			s.serve()
		}
		s.counts.byWaiter += int64(s.pass())
		if polls%pollsPerClock != 0 {
			continue
		}
		switch now := s.now(); {
		case s.answered(g):
		case start == 0:
			start, nextLook = now, now+p.brief
		case now-start > p.budget:
			p.failed()
			return true
		case now > nextLook:
			nextLook = now + 8*p.brief
			if p.othersWantToRun() && !s.yield(g) {
				return false
			}
		}
	}
	p.backoff = 0
	return true
}

// yield lets other goroutines run, one of which may be what the peer is waiting for, and reports
// whether it got the token back.
func (s *Shard) yield(g *Signal) bool {
	s.leave(true)
	before := s.now()
	runtime.Gosched()
	away := s.now() - before
	if !s.acquireSoon(g) {
		return false
	}
	if away > timeSlice {
		s.spin.hogged, s.spin.crowded = hoggedWaits, 0
	}
	s.spareWakeups()
	s.arrive(g)
	return true
}

// spareWakeups tells peers, if the provider can, that a poller is here.
func (s *Shard) spareWakeups() {
	if s.armed && !s.broken && s.queues.Disarm() {
		s.armed = false
	}
}

// Pause spins for d without polling, unless spinning is turned off or others are waiting to run.
func (s *Shard) Pause(d time.Duration) {
	for end := s.now() + d; s.dispatcher.cfg.Spin && s.awake.Load() == 0 && s.now() < end; {
		continue
	}
}
