package socket

import (
	"os"
	"sync"
	"sync/atomic"
	"time"
)

// Deadline costs an operation one load. Its timer marks it as passed and then calls Expire.
type Deadline struct {
	Expire func() // wakes whoever waits; set before first use
	passed atomic.Bool

	mu    sync.Mutex // guards what follows
	at    time.Time
	timer *time.Timer
}

// Err is os.ErrDeadlineExceeded once the deadline has passed.
func (d *Deadline) Err() error {
	if d.passed.Load() {
		return os.ErrDeadlineExceeded
	}
	return nil
}

// Set moves the deadline. The zero time removes it.
func (d *Deadline) Set(at time.Time) {
	d.mu.Lock()
	d.at = at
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
