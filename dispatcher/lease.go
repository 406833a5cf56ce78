package dispatcher

import "time"

// lease decides whether a poller may leave without arming the queues.
//
// A reader in a tight exchange is back within a microsecond, and arming for so short a time would
// cost its peer a wake-up call, or the host an interrupt, for each message. But while it is away,
// nobody polls for the goroutines that are asleep. So absences are timed whenever sleepers are being
// woken, and one that kept a sleeper waiting suspends leases, for longer each time.
type lease struct {
	period   time.Duration // how often the shard's goroutine checks that waiters still come; fixed
	patience time.Duration // the longest absence that does no harm

	visits, visitsAtTick uint32 // by waiters

	leftAt      time.Duration // zero if this absence is not timed
	wakesAtExit uint32
	timing      int // absences still to time
	doubt       int // harmless absences needed before the next lease
	penalty     int
}

const (
	minPenalty, maxPenalty = 4, 1024
	timedAbsences          = 64
)

func newLease(slowness time.Duration) lease {
	return lease{period: slowness * time.Millisecond, patience: slowness * 30 * time.Microsecond, penalty: minPenalty}
}

// Now is the shard's monotonic clock, which is never zero.
func (s *Shard) Now() time.Duration { return time.Since(s.start) + 1 }

func (l *lease) trusted(s *Shard) bool { return l.doubt == 0 || s.parked.Load() == 0 }

// leave notes that a poller is going.
func (l *lease) leave(s *Shard) {
	wakes := s.wakes.Load()
	if wakes != l.wakesAtExit {
		l.wakesAtExit, l.timing = wakes, timedAbsences
	}
	if !s.expected && s.awake.Load() == 0 {
		l.leftAt = 0 // it goes to sleep, and arms
	} else if (l.timing > 0 || l.doubt > 0) && l.leftAt == 0 && s.parked.Load() > 0 {
		l.timing--
		l.leftAt = s.Now()
	}
}

// visit notes that a waiter has come and made its first pass.
func (l *lease) visit(s *Shard) {
	l.visits++
	if l.leftAt != 0 {
		l.judge(s.wakes.Load() != l.wakesAtExit && s.Now()-l.leftAt > l.patience)
	}
}

func (l *lease) judge(harm bool) {
	l.leftAt = 0
	switch {
	case harm:
		l.penalty = min(2*l.penalty, maxPenalty)
		l.doubt = l.penalty
	case l.doubt > 0:
		l.doubt--
	default:
		l.penalty = max(l.penalty-1, minPenalty)
	}
}

// lapsed reports, at a tick and after a pass, that no waiter has come since the last tick.
func (l *lease) lapsed(s *Shard) bool {
	lapsed := l.visits == l.visitsAtTick
	l.visitsAtTick = l.visits
	if s.expected && s.wakes.Load() != l.wakesAtExit && (lapsed || l.leftAt != 0 && s.Now()-l.leftAt > l.patience) {
		l.judge(true)
	}
	return lapsed
}
