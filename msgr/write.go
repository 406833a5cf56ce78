package msgr

import (
	"fmt"
	"runtime"
	"time"

	"github.com/rs/zerolog"

	"github.com/rdmamsgr/rdmamsgr/msgr/internal/wire"
	"github.com/rdmamsgr/rdmamsgr/perf"
)

const (
	// sealBatch bounds what is committed to the stream ahead of a later, more urgent frame.
	sealBatch = 256 << 10
	// maxRuns bounds one gathered write.
	maxRuns = 64
	// maxTries bounds what one goroutine writes for the others.
	maxTries = 8
)

// flush writes what the stream takes without waiting, and leaves the rest to the writer goroutine.
func (s *session) flush() {
	if l := s.link; l != nil && !s.writing && !l.broken && !s.tryWrite(l) {
		s.kick()
	}
}

func (s *session) kick() {
	if l := s.link; l != nil && !s.kicked {
		s.kicked = true
		l.wakeWriter()
	}
}

func (l *link) wakeWriter() {
	select {
	case l.wake <- struct{}{}:
	default:
	}
}

// tryWrite reports whether nothing is left to write. It keeps the lock, which is cheaper than
// taking it twice around a write that never waits.
func (s *session) tryWrite(l *link) bool {
	for range maxTries {
		if !s.prepare(l) {
			return true
		}
		next, isLog := l.control, s.out.unwritten()
		if isLog {
			head, body, tail := s.out.log.at(s.out.written).from(s.out.offset)
			switch {
			case body != nil && (l.direct == nil || body.pooled == nil):
				return false
			case len(head) > 0:
				next = head
			case body == nil:
				next = tail
			case l.direct.TryWriteBuffer(body.pooled):
				s.wrote(l, body.Len(), 0)
				continue
			default:
				return false
			}
		}
		start := s.stats.writes.start(s.m)
		n, _ := l.stream.TryWrite(next) // the writer goroutine meets the error again
		s.stats.sendTime += s.m.estimate(start)
		if isLog {
			s.wrote(l, n, 0)
		} else {
			s.wrote(l, 0, n)
		}
		if n < len(next) {
			return false
		}
	}
	return false
}

// prepare reports whether there is something to write: first the rest of the log, then l.control.
func (s *session) prepare(l *link) bool {
	if s.out.unwritten() {
		return true
	}
	if len(l.control) == 0 {
		s.seal(l)
	}
	if l.ackDue {
		l.appendAck()
	}
	if !s.ceph {
		s.appendWindowFrames(l)
		if l.solicited < s.out.seq && (s.waiting > 0 || s.full(true)) {
			l.solicited = s.out.seq
			l.appendKeepalive(0) // its answer brings an acknowledgement
		}
	}
	return s.out.unwritten() || len(l.control) > 0
}

// seal numbers queued frames and moves them to the log, as far as the peer's window allows.
func (s *session) seal(l *link) {
	o, before := &s.out, s.out.seq
	s.burst.unflushed = 0
	for budget := sealBatch; budget > 0 && o.log.len()-o.written < maxRuns; {
		q := &o.exempt
		if q.len() == 0 {
			if q = o.queued.top(); q == nil || s.credit.stalled {
				break
			}
		}
		n, skip := s.sealRun(l, q.at(0), budget)
		budget -= n
		if n > 0 && q.at(0).chunk.body != nil {
			budget = 0
		}
		o.sealed(q, n, skip)
		if skip > 0 && s.waiting > 0 {
			s.broadcast()
		}
	}
	if o.seq == before {
		return
	}
	l.ackSent, l.unacked = s.inSeq, 0
	if s.stats.queuedAt != 0 && !o.unsealed() {
		s.m.perf.Observe(perf.SendQueueTime, s.m.now()-s.stats.queuedAt)
		s.stats.queuedAt = 0
	}
}

// sealRun seals the first n bytes of r. The skip bytes after them are a frame that is not to be sent.
func (s *session) sealRun(l *link, r *run, budget int) (n, skip int) {
	ack := s.inSeq
	for n < len(r.frames) && n < budget {
		frame, size, payload := r.frameAt(n)
		var c *Call
		if kind := frame.Kind(); kind == wire.KindCall || kind == wire.KindBarrier {
			if c = s.calls.find(frame.ID()); c == nil {
				return n, size // cancelled
			}
			if c.ping {
				c.sent = true
				l.appendKeepalive(c.id)
				return n, size
			}
		}
		if payload > s.peerMax && !r.exempt {
			s.dropTooLarge(c, payload)
			return n, size
		}
		if !r.exempt && !s.ceph && !s.spend(cost(payload)) {
			s.credit.stalledAt = int(frame.Priority())
			break
		}
		if c != nil {
			c.sent = true
		}
		s.out.seq++
		frame.Seal(s.out.seq, ack)
		ack = 0
		n += size
	}
	return n, 0
}

// dropTooLarge is for a message that was queued before the peer's limit was known.
func (s *session) dropTooLarge(c *Call, payload int) {
	err := tooLarge(payload, s.peerMax)
	if c != nil {
		s.failCall(c, err)
		return
	}
	s.lose(1, err)
	s.raise(zerolog.WarnLevel, "dropped a message", Event{Kind: Refused, Dropped: 1, Err: err})
}

// wrote notes that the stream has taken bytes of the log, and then of l.control.
func (s *session) wrote(l *link, ofLog, ofControl int) {
	l.spoke = true
	if ofControl > 0 {
		l.control = l.control[:copy(l.control, l.control[ofControl:])]
		l.midControl = len(l.control) > 0
	}
	if ofLog == 0 {
		return
	}
	s.stats.bytesSent += int64(ofLog)
	if l.encrypted {
		s.stats.encryptedSent += int64(ofLog)
	}
	s.out.advance(ofLog)
	if s.out.written > 0 && !l.acks {
		s.out.acked = s.out.log.at(s.out.written - 1).last
	}
	s.trim() // the acknowledgement can come before the write has returned
}

// writeAll is the writer goroutine. It alone may wait for the stream.
func (l *link) writeAll() {
	s := l.session
	var w writer
	for {
		select {
		case <-l.wake:
		case <-l.ctx.Done():
			s.fault(l, ErrClosed) // unless that is done, and also orders the read of the farewell
			l.sayFarewell()
			return
		}
		if l.direct == nil || s.asleep.Load() > 1 {
			runtime.Gosched() // goroutines that are about to send add to this write
		}
		s.mu.Lock()
		err := w.drain(l)
		s.mu.Unlock()
		if err != nil {
			l.writeFailed(fmt.Errorf("write: %w", err))
		}
	}
}

// writeFailed gives the reader a moment to find a goodbye, which would be the better explanation.
func (l *link) writeFailed(err error) {
	timer := time.NewTimer(farewellTimeout)
	defer timer.Stop()
	select {
	case <-l.ctx.Done():
	case <-timer.C:
		l.session.fault(l, err)
	}
}

// writer is the writer goroutine's scratch space.
type writer struct {
	runs  []run
	parts [][]byte
}

func (w *writer) drain(l *link) error {
	s := l.session
	if s.link == l {
		s.kicked = false
	}
	for s.link == l {
		s.regrant() // the lane's budget wakes the writer for this, and so does room for replies
		if s.writing || l.direct != nil && s.tryWrite(l) || !s.prepare(l) {
			break
		}
		if err := w.writeBatch(l); err != nil {
			return err
		}
	}
	return nil
}

// writeBatch releases s.mu while it writes. Its own references keep the chunks from being reused if
// the session drops them meanwhile.
func (w *writer) writeBatch(l *link) error {
	s := l.session
	o, offset, size := &s.out, s.out.offset, 0
	for i := o.written; i < o.log.len() && len(w.runs) < maxRuns && size < sealBatch; i++ {
		r := o.log.at(i)
		r.chunk.refs++
		w.runs = append(w.runs, *r)
		size += r.size()
	}
	var control []byte
	if o.written+len(w.runs) == o.log.len() {
		control = l.control
	}
	start := s.stats.writes.start(s.m)
	s.writing, l.batching = true, true
	s.mu.Unlock()
	err := w.write(l.stream, offset, control)
	s.mu.Lock()
	s.stats.sendTime += s.m.estimate(start)
	s.writing, l.batching = false, false
	for _, r := range w.runs {
		o.unref(r.chunk)
	}
	clear(w.runs)
	w.runs = w.runs[:0]
	if s.waiting > 0 {
		s.broadcast()
	}
	if err != nil {
		l.broken = true
	} else if s.link == l {
		s.wrote(l, size-offset, len(control))
		l.midControl = false
	}
	return err
}

// write sends w.runs from offset on, and then control.
func (w *writer) write(to stream, offset int, control []byte) error {
	for _, r := range w.runs {
		head, body, tail := r.from(offset)
		offset = 0
		if len(head) > 0 {
			w.parts = append(w.parts, head)
		}
		switch {
		case body == nil:
		case body.pooled == nil:
			w.parts = append(w.parts, body.heap)
		default:
			if err := w.writeParts(to); err != nil {
				return err
			}
			if err := to.WriteBuffer(body.pooled); err != nil {
				return err
			}
		}
		if len(tail) > 0 {
			w.parts = append(w.parts, tail)
		}
	}
	if len(control) > 0 {
		w.parts = append(w.parts, control)
	}
	return w.writeParts(to)
}

func (w *writer) writeParts(to stream) error {
	_, err := to.Writev(w.parts...)
	clear(w.parts)
	w.parts = w.parts[:0]
	return err
}
