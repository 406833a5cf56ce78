package stream

import (
	"bytes"

	"github.com/rdmamsgr/rdmamsgr/verbs"
)

// minBuffered is how many bytes can always be written to a stream that is not being read.
const minBuffered = verbs.MinRoom

// unclog answers a writer that has gone to sleep for want of credit. Small messages use up room far
// faster than their bytes would, so while few bytes are unread they move to the heap.
func (s *Stream) unclog() {
	s.readMu.Lock()
	defer s.readMu.Unlock()
	s.unclogging.Store(false)
	s.inMu.Lock()
	s.mergeLocked()
	ended := s.readErr != nil
	s.inMu.Unlock()
	size := 0
	for _, seg := range s.queue {
		if size += len(seg.data); seg.kind != kindData || size >= minBuffered {
			return
		}
	}
	if ended || size == 0 {
		return
	}
	spilled := make([]byte, 0, size)
	for s.next < len(s.queue) {
		spilled = append(spilled, s.queue[s.next].data...)
		s.consume()
	}
	s.queue, s.next = append(s.queue[:0], segment{data: spilled, kind: kindData}), 0
	s.releaseConsumed()
	s.link.Lock()
	s.urgent = true
	s.pumpLocked()
	s.link.Unlock()
}

// mergeLocked leaves exactly the unread segments in the queue. It needs readMu too.
func (s *Stream) mergeLocked() {
	s.queue = append(s.queue[:copy(s.queue, s.queue[s.next:])], s.fresh...)
	s.fresh, s.next = s.fresh[:0], 0
}

// keepUnread moves what has arrived to the heap, so that a dead QP need not wait for a slow reader.
func (s *Stream) keepUnread() {
	s.readMu.Lock()
	defer s.readMu.Unlock()
	s.inMu.Lock()
	s.mergeLocked()
	s.inMu.Unlock()
	for i := range s.queue {
		seg := &s.queue[i]
		if s.closed.Load() {
			seg.data = nil
		}
		seg.data = bytes.Clone(seg.data)
		if seg.loan != 0 {
			s.consumed = append(s.consumed, seg.loan)
		}
		seg.loan, seg.cost = 0, 0
	}
	s.link.Shard.Release(s.consumed)
	s.consumed, s.freed = nil, 0
	s.releaseConsumed()
}
