package msgr

import (
	"time"

	"github.com/rdmamsgr/rdmamsgr/internal/spin"
)

// One-way messages are written in one of three ways, by how long they have been coming:
//
//	alone   each at once
//	burst   in batches, and the writer goroutine is woken for what is left
//	flood   in batches, and a timer sees to what is left; the sender polls between batches
const (
	// Messages that follow each other within burstGap are a burst.
	burstGap     = 2 * time.Microsecond
	directBatch  = 32 << 10
	socketBatch  = 64 << 10
	floodAnswers = 2 // the most messages that arrive during one batch of a flood
	floodCheck   = time.Millisecond
)

// burst is guarded by session.mu.
type burst struct {
	streak    int     // messages queued since one was last received
	lastWrite instant // when a sender that was part of a streak last wrote
	unflushed int     // bytes queued since the last write

	flood      spin.Flood
	inSeq      uint64      // the session's, at the last batch
	floodTimer *time.Timer // set during a flood
}

func (l *link) batchSize() int {
	if l.direct != nil {
		return directBatch
	}
	return socketBatch
}

func (s *session) flushIfFull(l *link) (flushed bool) {
	if flushed = s.burst.unflushed >= l.batchSize(); flushed {
		s.flush()
	}
	return flushed
}

// flushUnlessBurst writes a lone message at once. In a burst it wakes the writer goroutine instead,
// so that the sender can go on to fill a batch.
func (s *session) flushUnlessBurst() {
	if s.burst.streak++; s.burst.streak == 1 {
		s.flush()
	} else if s.m.now()-s.burst.lastWrite < burstGap {
		s.kick()
	} else {
		s.flush()
		s.burst.lastWrite = s.m.now()
	}
}

// continueBurst follows a message whose writing is somebody else's duty.
func (s *session) continueBurst(l *link) {
	b := &s.burst
	if !s.flushIfFull(l) || l.direct == nil || s.m.cfg.NoSpin {
		return
	}
	// Where each message has an answer, the reader goroutine is awake anyway.
	heard := s.inSeq - b.inSeq
	if b.inSeq = s.inSeq; heard > floodAnswers || !b.flood.Step(s.m.now()) {
		s.endFlood()
		return
	}
	if b.floodTimer == nil {
		b.floodTimer = time.AfterFunc(floodCheck, s.checkFlood)
	}
	l.direct.Attend()
}

func (s *session) checkFlood() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if b := &s.burst; b.floodTimer != nil && !b.flood.Paused(s.m.now()) {
		b.floodTimer.Reset(floodCheck)
	} else {
		s.endFlood()
	}
}

// endFlood is also for a goroutine that is about to wait for the peer.
func (s *session) endFlood() {
	b := &s.burst
	if b.floodTimer == nil {
		return
	}
	b.floodTimer.Stop()
	b.floodTimer = nil
	s.flush()
	if l := s.link; l != nil && l.direct != nil {
		l.direct.Leave()
	}
}
