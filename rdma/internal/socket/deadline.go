package socket

import (
	"net"
	"os"
	"sync"
	"sync/atomic"
	"time"
)

// Deadline costs an operation one load. Its timer marks it as passed and then calls Expire.
type Deadline struct {
	Expire func() // wakes whoever waits; set before first use
	passed atomic.Bool

	mu     sync.Mutex // guards what follows
	at     time.Time
	timer  *time.Timer
	closed bool
}

// Err is os.ErrDeadlineExceeded once the deadline has passed.
func (d *Deadline) Err() error {
	if d.passed.Load() {
		return os.ErrDeadlineExceeded
	}
	return nil
}

// Set moves the deadline. The zero time removes it.
func (d *Deadline) Set(at time.Time) error {
	d.mu.Lock()
	if d.closed {
		d.mu.Unlock()
		return net.ErrClosed
	}
	d.at = at
	d.mu.Unlock()
	d.check()
	return nil
}

// Close removes the deadline for good.
func (d *Deadline) Close() {
	d.mu.Lock()
	d.at, d.closed = time.Time{}, true
	d.mu.Unlock()
	d.check()
}

// check is the timer's function too, so one that fires late for an old deadline does no harm.
func (d *Deadline) check() {
	d.mu.Lock()
	var left time.Duration
	if !d.at.IsZero() {
		left = time.Until(d.at)
	}
	passed := !d.at.IsZero() && left <= 0
	d.passed.Store(passed)
	switch {
	case left > 0 && d.timer == nil:
		d.timer = time.AfterFunc(left, d.check)
	case left > 0:
		d.timer.Reset(left)
	case d.timer != nil:
		d.timer.Stop()
	}
	d.mu.Unlock()
	if passed {
		d.Expire()
	}
}
