package msgr

import (
	"sync/atomic"
	"time"

	"github.com/rdmamsgr/rdmamsgr/config"
)

// A socket cannot be polled beside a goroutine that is blocked reading it, and handing a reply to its
// caller wakes a second thread, which doubles the round trip. So while a link carries nothing but
// one call after another, its reader goroutine steps back and each caller reads for itself. It
// returns at once when anyone else needs it, and within two periods when the callers stop.
const (
	leaseAfter  = 32 // lone replies in a row
	leaseGap    = 200 * time.Microsecond
	leasePeriod = time.Millisecond
)

// lease is a TCP link's part in that.
type lease struct {
	active atomic.Bool
	reads  atomic.Uint32 // by callers
	recall chan struct{} // nil if the link is never leased

	// These belong to the reader goroutine.
	streak    int
	lastReply instant
	timer     *time.Timer
}

func (l *link) initLease() {
	if l.stream.Transport() == config.TCP && !l.encrypted {
		l.lease.recall = make(chan struct{}, 1)
	}
}

// recallReader is for a goroutine that is about to depend on the reader goroutine.
func (l *link) recallReader() {
	if l != nil && l.lease.active.Load() && l.lease.active.CompareAndSwap(true, false) {
		select {
		case l.lease.recall <- struct{}{}:
		default:
		}
	}
}

// leaseIfDue follows a batch of the reader goroutine, which holds the role before and after.
// It reports whether callers have had the role in between.
func (l *link) leaseIfDue(busy bool) bool {
	e, s := &l.lease, l.session
	loneReply := l.reader.yield && !busy
	l.reader.yield = false
	if !loneReply || e.recall == nil {
		e.streak = 0
		return false
	}
	now := s.m.now()
	if e.streak++; now-e.lastReply > leaseGap {
		e.streak = 0
	}
	if e.lastReply = now; e.streak < leaseAfter {
		return false
	}
	s.mu.Lock()
	due := s.calls.parked == 0 && s.changed == nil
	e.active.Store(due)
	s.mu.Unlock()
	if !due {
		return false
	}
	e.streak = 0
	l.role.Unlock()
	e.watch()
	e.active.Store(false)
	// These fail only once the stream is closed, which the next read reports.
	_ = l.stream.SetReadDeadline(time.Unix(1, 0)) // ends a caller's read
	l.role.Lock()
	_ = l.stream.SetReadDeadline(time.Time{})
	return true
}

// watch returns when a period has passed without a read by a caller, or on a recall.
func (e *lease) watch() {
	if e.timer == nil {
		e.timer = time.NewTimer(leasePeriod)
	}
	defer e.timer.Stop()
	for {
		reads := e.reads.Load()
		e.timer.Reset(leasePeriod)
		select {
		case <-e.recall:
			return
		case <-e.timer.C:
		}
		if e.reads.Load() == reads {
			return
		}
	}
}

// readAsCaller waits for a bounded time. An error is left for the reader goroutine to meet again.
func (l *link) readAsCaller(p []byte) (n int) {
	if l.direct != nil {
		n, _ = l.direct.PollRead(p)
	} else if l.lease.active.Load() {
		n, _ = l.stream.Read(p)
		l.lease.reads.Add(1)
	}
	return n
}
