package msgr

import (
	"bytes"
	"time"

	"github.com/rdmamsgr/rdmamsgr/msgr/internal/wire"
	"github.com/rdmamsgr/rdmamsgr/perf"
)

// runQueue is messages that wait for one of a bounded number of goroutines, which exist only while
// there is work. session.mu guards it.
type runQueue struct {
	waiting  priorityQueue[*Request]
	workers  int
	starting int // workers that have not run yet
	limit    int
}

// enqueue copies the message for a handler that may block.
func (r *reader) enqueue(h *handler, msg *Message) {
	s := r.link.session
	req := r.newRequest()
	req.Front, req.Middle, req.Data, req.Buffer = own(msg.Front), own(msg.Middle), msg.Data, msg.Buffer
	if msg.Buffer == nil {
		req.Data = own(msg.Data)
	}
	r.describe(req, h)
	req.queuedAt = r.handled.start(s.m)
	if r.pending = append(r.pending, req); h.fast || len(r.pending) == maxPending {
		r.commitNow() // for a fast handler at once, so that the next message finds the session diverted
	}
}

func (r *reader) commitNow() {
	s := r.link.session
	s.mu.Lock()
	defer s.mu.Unlock()
	r.commit()
}

// maxPending bounds the requests that the reader collects before it takes the lock to queue them.
const maxPending = 64

// handOver queues the pending requests, or drops them if the session must not take them.
// It runs under session.mu.
func (r *reader) handOver() {
	s := r.link.session
	for _, req := range r.pending {
		if s.ended != nil || r.err != nil {
			req.Release()
			continue
		}
		s.window.held.add(amount{req.cost, 1})
		if req.isCall {
			if s.serving == nil {
				s.serving = make(map[uint64]*handlerContext)
			}
			s.serving[req.callID] = req.ctx
		}
		q := &s.ordered
		if h := req.handler; h.fast {
			q = &s.diverted
			s.divert.Store(true)
		} else if h.concurrent || req.isCall && !h.ordered {
			q = &s.parallel
		}
		q.waiting.level(req.Priority).push(req)
		r.yield = s.startWorker(q) || r.yield
	}
	clear(r.pending)
	r.pending = r.pending[:0]
}

// startWorker starts one for the next message. No more are on their way than could run at once,
// since each starts the next: handlers that block get a goroutine each, and quick ones share a few.
func (s *session) startWorker(q *runQueue) bool {
	top := q.waiting.top()
	if top == nil || q.workers == q.limit || q.starting == s.m.procs {
		return false
	}
	q.workers++
	q.starting++
	s.m.workers.running.Add(1)
	go s.work(q, top.pop())
	return true
}

// newRequest allocates a queued request, together with its context if it needs one.
func (r *reader) newRequest() *Request {
	m, cost := r.link.session.m, cost(r.preamble.Payload())
	if r.header.Kind != wire.KindCall {
		return &Request{cost: cost, ctx: m.plainCtx}
	}
	call := new(struct {
		request Request
		ctx     handlerContext
	})
	call.request.cost, call.request.ctx, call.ctx.Context = cost, &call.ctx, m.ctx
	if r.header.Timeout != 0 {
		call.ctx.deadline = time.Now().Add(r.timeout())
	}
	return &call.request
}

// own copies without zeroing first.
func own(b []byte) []byte {
	if len(b) == 0 {
		return nil
	}
	return bytes.Clone(b)
}

func (s *session) work(q *runQueue, req *Request) {
	defer s.m.workers.running.Add(-1)
	s.mu.Lock()
	q.starting--
	s.startWorker(q)
	s.mu.Unlock()
	for ; req != nil; req = s.next(q, req) {
		if s.m.ctx.Err() != nil || req.isCall && req.ctx.abandoned() {
			req.Release()
			continue
		}
		if req.queuedAt == 0 {
			req.serve()
			continue
		}
		start := s.m.now()
		req.serve()
		s.m.perf.Observe(perf.DispatchQueueTime, start-req.queuedAt)
		s.m.perf.Observe(perf.HandlerTime, s.m.now()-start)
	}
}

// next returns done's share of the window, and picks the worker's next message.
func (s *session) next(q *runQueue, done *Request) *Request {
	if done.isCall {
		done.ctx.cancel()
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if done.isCall && s.serving[done.callID] == done.ctx {
		delete(s.serving, done.callID)
	}
	s.window.held.sub(amount{done.cost, 1})
	if s.regrant(); s.link != nil && s.link.grantDue {
		s.flush()
	}
	if top := q.waiting.top(); top != nil {
		return top.pop()
	}
	q.workers--
	if q == &s.diverted && !s.full(false) && !s.full(true) {
		s.divert.Store(false)
	}
	return nil
}
