package msgr

import (
	"cmp"
	"context"
)

// contextWatch cancels all the parked calls that share one context, so that each can wait on its own
// channel alone. A select would take the context's lock three times for each call.
// session.mu guards it.
type contextWatch struct {
	done     <-chan struct{} // of the context being watched, or nil
	stop     func() bool
	lastDone <-chan struct{} // of the last call that parked
}

// watch takes c, which is about to park, under the watch if its context is the one in common use.
func (s *session) watch(c *Call) {
	w, ctx := &s.contextWatch, c.ctx
	done := ctx.Done()
	if done == nil {
		return
	}
	if done == w.lastDone && done != w.done && s.calls.watched == 0 {
		w.end()
		w.done, w.stop = done, context.AfterFunc(ctx, func() { s.watchedContextEnded(done) })
	}
	if w.lastDone = done; done == w.done {
		c.watched = true
		s.calls.watched++
	}
}

func (s *session) watchedContextEnded(done <-chan struct{}) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.contextWatch.done != done {
		return
	}
	for c := range s.calls.all {
		if c.watched {
			s.cancelCallLocked(c, cmp.Or(c.ctx.Err(), context.Canceled))
		}
	}
	s.contextWatch.end()
}

// end needs no call to rely on the watch.
func (w *contextWatch) end() {
	if w.done != nil {
		w.stop()
		w.done, w.stop = nil, nil
	}
}
