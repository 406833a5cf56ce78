package msgr

import (
	"context"
	"sync"
	"time"
)

// handlerContext is what a handler is given. Most handlers never look at it, so the channel and
// timer of a real context are made only on demand.
type handlerContext struct {
	context.Context          // the messenger's
	fast            *session // set if the handler runs on this session's reader
	plain           bool     // it has no deadline and is never cancelled by itself

	mu        sync.Mutex
	timeout   time.Duration // becomes the deadline when that is first needed
	deadline  time.Time
	cancelled bool
	real      context.Context
	stop      context.CancelFunc
}

// onReader returns the session whose fast handler was given ctx, or nil.
func onReader(ctx context.Context) *session {
	if c, ok := ctx.(*handlerContext); ok {
		return c.fast
	}
	// Values may have been added. A context that ends at another time may be another goroutine's.
	if c, ok := ctx.Value(fastKey{}).(*handlerContext); ok && ctx.Done() == c.Done() {
		return c.fast
	}
	return nil
}

type fastKey struct{}

func (c *handlerContext) Deadline() (time.Time, bool) {
	if c.plain {
		return time.Time{}, false
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.deadlineLocked()
}

func (c *handlerContext) deadlineLocked() (time.Time, bool) {
	if c.timeout != 0 {
		c.deadline, c.timeout = time.Now().Add(c.timeout), 0
	}
	return c.deadline, !c.deadline.IsZero()
}

func (c *handlerContext) Done() <-chan struct{} { return c.resolve().Done() }
func (c *handlerContext) Err() error            { return c.resolve().Err() }

// Value lets package context find the real context, and so derive from it without a goroutine.
func (c *handlerContext) Value(key any) any {
	if key != (fastKey{}) {
		return c.resolve().Value(key)
	}
	if c.fast == nil {
		return nil
	}
	return c
}

func (c *handlerContext) resolve() context.Context {
	if c.plain {
		return c.Context
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.real != nil {
		return c.real
	}
	if deadline, ok := c.deadlineLocked(); ok {
		c.real, c.stop = context.WithDeadline(c.Context, deadline)
	} else {
		c.real, c.stop = context.WithCancel(c.Context)
	}
	if c.cancelled {
		c.stop()
	}
	return c.real
}

func (c *handlerContext) cancel() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.cancelled = true
	if c.stop != nil {
		c.stop()
	}
}

// abandoned reports whether the caller has stopped waiting.
func (c *handlerContext) abandoned() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.cancelled || !c.deadline.IsZero() && time.Until(c.deadline) <= 0
}

// reuse ends one fast handler's use of c, and prepares it for the next.
func (c *handlerContext) reuse(timeout time.Duration) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.stop != nil {
		c.stop()
	}
	c.timeout, c.deadline, c.real, c.stop = timeout, time.Time{}, nil, nil
}
