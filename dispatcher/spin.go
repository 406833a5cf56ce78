package dispatcher

import (
	"time"

	"github.com/rdmamsgr/rdmamsgr/internal/spin"
)

const (
	// pollsPerAdvice keeps the clock, which costs as much as several polls, out of a short wait.
	pollsPerAdvice = 32
	briefSpin      = 2 * time.Microsecond
	longestSpin    = 100 * time.Microsecond
)

// emulationFactor stretches a shard's times under emulation, where waking a peer outlasts any
// ordinary spin.
const emulationFactor = 32

// emulated reports a software device whose fastest empty poll is several times slower than on a
// real processor.
func (s *Shard) emulated() bool {
	const slowPoll, trials = 250 * time.Nanosecond, 8
	if !s.dispatcher.caps.Software {
		return false
	}
	for range trials {
		began := s.Now()
		for range pollsPerAdvice {
			s.pass()
		}
		if s.Now()-began < pollsPerAdvice*slowPoll {
			return false
		}
	}
	return true
}

// spinFor polls until g is set or polling on is pointless. It reports whether it still has the token.
func (s *Shard) spinFor(g *Signal) bool {
	if s.awake.Load() > 0 {
		return true
	}
	var wait spin.Wait
	for advice := s.spin.Begin(); advice != spin.Sleep; advice = s.spin.Next(&wait) {
		if advice != spin.Poll && !s.yield(g, advice) {
			return false
		}
		s.spareWakeups()
		for polls := 0; ; polls++ {
			if s.answered(g) || s.awake.Load() > 0 {
				s.spin.Succeeded()
				return true
			}
			if polls == pollsPerAdvice {
				break
			}
			if s.token.Load() != held {
				s.serve()
			}
			s.counts.byWaiter += int64(s.pass())
		}
	}
	return true
}

// yield reports whether it got the token back.
func (s *Shard) yield(g *Signal, advice spin.Advice) bool {
	s.leave(true)
	away := spin.Yield(advice)
	if !s.acquireSoon(g) {
		return false
	}
	s.spin.Yielded(advice, away)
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
	for end := s.Now() + d; s.dispatcher.cfg.Spin && s.awake.Load() == 0 && s.Now() < end; {
		continue
	}
}
