package verbstest

import (
	"bytes"
	"runtime"
	"slices"
	"time"

	"github.com/rdmamsgr/rdmamsgr/verbs"
)

// listen takes in whatever the inner provider completes, as a NIC does without being polled.
func (s *queues) listen() {
	raw, err := s.inner.Notifier().SyscallConn()
	if err != nil {
		_ = s.fabric.violation("the provider's notifier is unusable: %v", err)
		return
	}
	_ = raw.Read(func(uintptr) bool { // Close ends it with a deadline
		s.fabric.mu.Lock()
		defer s.fabric.mu.Unlock()
		if s.closed {
			return true
		}
		if s.inner.Arm() != nil {
			s.device.removeLocked()
		}
		s.pollInnerLocked()
		s.advanceLocked(false)
		return false
	})
}

func (s *queues) pollInnerLocked() {
	for n := len(s.batch); n == len(s.batch); {
		var err error
		if n, err = s.inner.Poll(s.batch[:]); err != nil {
			s.device.removeLocked()
		}
		for _, c := range s.batch[:n] {
			if q := s.qps[c.QP]; c.Receive {
				s.receiveLocked(q, c)
			} else if q != nil {
				q.innerCompletedLocked(c)
			}
		}
	}
}

func (s *queues) receiveLocked(q *queuePair, inner verbs.Completion) {
	c := &completion{qp: q, innerLoan: inner.Loan}
	if q != nil && (!q.failed || q.lastArrivals) && inner.Status == verbs.StatusOK && q.occupied >= q.buffers {
		_ = s.fabric.violation("a message found no receive buffer: all %d are in use", q.buffers)
		q.breakLocked()
		q.lastArrivals = false
	}
	if q == nil || q.failed && !q.lastArrivals {
		_ = s.releaseInner(c) // the next poll reports what is wrong with the inner queues
		return
	}
	c.Completion = verbs.Completion{QP: q.number, Status: inner.Status, Receive: true}
	if inner.Status == verbs.StatusOK {
		c.Data = bytes.Clone(inner.Data)
		q.occupied++
	}
	s.arrived = append(s.arrived, c)
}

func (s *queues) wakeEngine() {
	select {
	case s.kick <- struct{}{}:
	default:
	}
}

// work does what the options put off until later.
func (s *queues) work() {
	f := s.fabric
	for closed := false; !closed; {
		<-s.kick
		f.mu.Lock()
		yields, nap := f.random.IntN(4), f.oneInLocked(200)
		f.mu.Unlock()
		for range yields {
			runtime.Gosched()
		}
		if nap {
			time.Sleep(time.Millisecond)
		}
		f.mu.Lock()
		if closed = s.closed; !closed {
			s.advanceLocked(true)
		}
		f.mu.Unlock()
	}
}

// advanceLocked moves everything on that is not held. What is meant to be late moves only when the
// engine calls it, and then by one step, so that each step has a delay of its own.
func (s *queues) advanceLocked(late bool) {
	f := s.fabric
	if s.device.removed {
		return
	}
	s.deliverLocked(func(*completion) bool { return f.holds[Receives] == 0 })
	more := false
	for _, q := range slices.Clone(s.busy) { // a fault may add to it
		if late {
			q.reportLocked()
			q.endReceivingLocked()
		}
		if late || !f.options.LateSends {
			q.runLocked()
		}
		if !f.options.LateCompletions {
			q.reportLocked()
		}
		more = more || q.canRunLocked() || q.canReportLocked() || q.eventDue || q.lastArrivals
	}
	s.busy = slices.DeleteFunc(s.busy, func(q *queuePair) bool {
		q.listed = q.reported < len(q.requests) || q.eventDue || q.lastArrivals
		return !q.listed
	})
	if more {
		s.wakeEngine()
	}
}

func (s *queues) deliverLocked(ready func(*completion) bool) {
	s.arrived = slices.DeleteFunc(s.arrived, func(c *completion) bool {
		if !ready(c) {
			return false
		}
		s.publishLocked(c)
		return true
	})
}

func (s *queues) heldLocked() (held int) {
	if s.fabric.holds[Receives] > 0 {
		held = len(s.arrived)
	}
	for _, q := range s.busy {
		if q.started < len(q.requests) && !q.canRunLocked() {
			held += len(q.requests) - q.started
		}
		if s.fabric.holds[SendCompletions] > 0 {
			held += q.started - q.reported
		}
	}
	return held
}
