package echo

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/HdrHistogram/hdrhistogram-go"
)

// link carries the messages of one flow over one of the APIs.
type link interface {
	// send hands over message seq. Sequence numbers start at 0.
	send(seq uint64) error
	// await returns once the flow's first n messages are confirmed.
	await(n uint64) error
}

// meter is the clock and the latency histogram that all flows share.
type meter struct {
	epoch time.Time
	stop  atomic.Bool

	_  [64]byte // every flow reads stop for each message
	mu sync.Mutex
	// latency holds sampled round trips, in nanoseconds.
	latency *hdrhistogram.Histogram
}

func newMeter() *meter {
	return &meter{epoch: time.Now(), latency: hdrhistogram.New(1, int64(time.Hour), 3)}
}

func (m *meter) now() int64 { return int64(time.Since(m.epoch)) }

func (m *meter) record(roundTrip int64) {
	m.mu.Lock()
	defer m.mu.Unlock()
	_ = m.latency.RecordValue(min(roundTrip, int64(time.Hour))) // fails only out of range
}

// flow is one sending goroutine and its window of unconfirmed messages. Its loop allocates
// nothing, and reads the clock for only one message in each stride.
type flow struct {
	link         link
	chained      func() error // if set, replaces the loop: the link sends from where it receives
	meter        *meter
	depth, batch uint64
	stride       uint64
	stamps       []atomic.Int64 // when each unconfirmed sampled message was sent
	// The sender's own.
	sent, nextStamp uint64

	_          [64]byte // what follows is written by whoever receives
	done       atomic.Uint64
	nextSample atomic.Uint64
	wanted     atomic.Uint64 // not 0 while the sender sleeps until done reaches it
	progress   chan struct{}
	_          [64]byte
}

func newFlow(m *meter, p plan, paced bool) *flow {
	f := &flow{meter: m, depth: uint64(p.Depth), batch: uint64(p.Batch), progress: make(chan struct{}, 1)}
	f.stride = f.batch
	if f.batch == 1 && !paced && p.Size < 32<<10 {
		f.stride = 13 // a prime, so that work done every 2^n messages is sampled fairly
	}
	f.stamps = make([]atomic.Int64, f.depth/f.stride+2)
	return f
}

func (f *flow) stamp(seq uint64) *atomic.Int64 {
	return &f.stamps[seq/f.stride%uint64(len(f.stamps))]
}

// run sends until the meter stops, or once in each interval if that is not 0, and then waits until
// all is confirmed. It sends at least one batch.
func (f *flow) run(interval time.Duration, stopped <-chan struct{}) error {
	f.nextStamp = f.sent + f.batch - 1 // a confirmation answers the last message of its batch
	f.nextSample.Store(f.nextStamp)
	if f.chained != nil {
		return f.chained()
	}
	var due time.Time
	var timer *time.Timer
	if interval != 0 {
		due, timer = time.Now(), time.NewTimer(interval)
		defer timer.Stop()
	}
	for {
		if err := f.sendBatch(); err != nil {
			return err
		}
		if end := f.sent + f.batch; end > f.done.Load()+f.depth {
			if err := f.link.await(end - f.depth); err != nil {
				return err
			}
		}
		if interval != 0 {
			due = due.Add(interval * time.Duration(f.batch))
			if wait := time.Until(due); wait > 0 {
				timer.Reset(wait)
				select {
				case <-timer.C:
				case <-stopped:
				}
			}
		}
		if f.meter.stop.Load() {
			return f.link.await(f.sent)
		}
	}
}

func (f *flow) sendBatch() error {
	for range f.batch {
		seq := f.sent
		f.sent++
		if seq == f.nextStamp {
			f.nextStamp += f.stride
			f.stamp(seq).Store(f.meter.now())
		}
		if err := f.link.send(seq); err != nil {
			return err
		}
	}
	return nil
}

// confirm notes that the first n messages have been confirmed. One goroutine calls it at a time.
func (f *flow) confirm(n uint64) error {
	if n-f.done.Load() > f.depth {
		return fmt.Errorf("%w: the server confirmed %d messages, which were not sent", ErrDifference, n)
	}
	if seq := f.nextSample.Load(); seq < n {
		now := f.meter.now()
		for ; seq < n; seq += f.stride {
			f.meter.record(now - f.stamp(seq).Load())
		}
		f.nextSample.Store(seq)
	}
	f.done.Store(n)
	if wanted := f.wanted.Load(); wanted != 0 && wanted <= n && f.wanted.CompareAndSwap(wanted, 0) {
		select {
		case f.progress <- struct{}{}:
		default:
		}
	}
	return nil
}

// sleepUntil is await for links whose confirmations arrive on another goroutine.
func (f *flow) sleepUntil(ctx context.Context, n uint64) error {
	for f.done.Load() < n {
		f.wanted.Store(n)
		if f.done.Load() >= n {
			break
		}
		select {
		case <-f.progress:
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
	return nil
}
