package msgr

import (
	"context"
	"fmt"
	"time"

	"github.com/rdmamsgr/rdmamsgr/msgr/internal/wire"
	"github.com/rdmamsgr/rdmamsgr/perf"
)

// One goroutine keeps time for all sessions. It counts ticks rather than reading a clock, so that a
// pause of this process is not held against its peers.
const (
	ticksPerTimeout = 10
	pingTicks       = 4
	deadTicks       = ticksPerTimeout - 1
)

// liveness is a link's part in that. session.mu guards it.
type liveness struct {
	heard, spoke bool // since the last tick
	silent, mute int  // ticks in a row without either
	body         int  // the size of the request that is being read piece by piece
	age          int
	probeAt      int // the age at which to look for a faster stream
	probeGap     int
}

// activity is a session's part.
type activity struct {
	sent, received        int64 // as of the last tick
	sendIdle, receiveIdle int   // ticks in a row without a message
	unlinked              int   // ticks without a link
}

func (m *Messenger) tickLength() time.Duration { return m.cfg.KeepaliveTimeout / ticksPerTimeout }

// ticks rounds up.
func (m *Messenger) ticks(d time.Duration) int { return int((d-1)/m.tickLength()) + 1 }

func (m *Messenger) keepTime() {
	ticker := time.NewTicker(m.tickLength())
	defer ticker.Stop()
	for {
		select {
		case <-m.ctx.Done():
			return
		case <-ticker.C:
		}
		for _, s := range m.allSessions() {
			if err := s.tick(); err != nil && s.lane == Control {
				s.peer.faultAll(err)
			}
		}
	}
}

// faultAll gives up the streams of a peer whose control lane has fallen silent, without waiting for
// a large body to be overdue on each.
func (p *Peer) faultAll(why error) {
	for s := range p.eachSession {
		s.mu.Lock()
		if l := s.link; l != nil && l.silent >= pingTicks {
			s.faultLocked(why)
		}
		s.mu.Unlock()
	}
}

// tick returns an error if it found the peer silent.
func (s *session) tick() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.ended != nil {
		return nil
	}
	m, l := s.m, s.link
	s.tidy()
	a := &s.activity
	switch idle := min(a.sendIdle, a.receiveIdle); {
	case l == nil:
		if a.unlinked++; a.unlinked > m.ticks(m.cfg.SessionTimeout) {
			s.endLocked(s.explain(fmt.Errorf("%w: no stream for %v (SessionTimeout)", ErrTimeout, m.cfg.SessionTimeout)))
		}
	case m.cfg.IdleTimeout > 0 && idle >= m.ticks(m.cfg.IdleTimeout) && s.quiet():
		m.perf.Add(perf.IdleTimeouts, 1)
		s.endLocked(fmt.Errorf("%w: no message for %v (IdleTimeout)", ErrTimeout, m.cfg.IdleTimeout))
	case l.overdue():
		m.perf.Add(perf.KeepaliveTimeouts, 1)
		err := fmt.Errorf("%w: the peer has been silent for %v", ErrTimeout, time.Duration(l.silent)*m.tickLength())
		s.faultLocked(err)
		return err
	default:
		s.keepAlive(l)
		s.probeIfDue(l)
	}
	return nil
}

// quiet reports whether the session has nothing in progress.
func (s *session) quiet() bool {
	return s.out.empty() && s.calls.pending == 0 && s.window.held.messages == 0
}

// tidy returns what an idle session has no use for.
func (s *session) tidy() {
	a := &s.activity
	a.sendIdle, a.receiveIdle = countIdle(a.sendIdle, a.sent != s.stats.sent), countIdle(a.receiveIdle, a.received != s.stats.received)
	a.sent, a.received = s.stats.sent, s.stats.received
	if a.sendIdle > 0 && !s.out.unsealed() {
		s.credit.giveBack()
		s.out.shrink()
	}
	if a.receiveIdle > 0 {
		s.ordered.waiting.shrink()
		s.parallel.waiting.shrink()
		s.diverted.waiting.shrink()
	}
	// A peer that neither uses its window nor gives it back must not keep it from the others.
	allowed := ticksPerTimeout
	if l := s.link; l != nil && l.body > 0 {
		allowed += l.body / pullPerTick
		if l.patience.Load() == 0 { // it is Admit that the body waits for
			a.receiveIdle = 0
		}
	}
	if w := &s.window; a.receiveIdle >= allowed && w.wanted.within(w.granted) {
		s.settleWindow()
	}
}

func countIdle(ticks int, active bool) int {
	if active {
		return 0
	}
	return ticks + 1
}

// overdue reports whether the peer has been silent for too long. Time that our own reader spends in
// a handler does not count, since it would not have heard.
func (l *link) overdue() bool {
	patience := int(l.patience.Load())
	if l.progress.Swap(false) || l.heard {
		l.silent = 0
	} else if patience > 0 {
		l.silent++
	} else if l.role.TryLock() {
		l.role.Unlock()
		l.silent++
	}
	l.heard = false
	if s := l.session; s.ceph { // it answers no keepalive while it is throttled
		return l.silent >= max(deadTicks, s.m.ticks(s.m.cfg.SessionTimeout))
	}
	return l.silent >= deadTicks+max(patience-1, 0)
}

// keepAlive also speaks up when we have been mute, so that a peer hears from a busy receiver.
func (s *session) keepAlive(l *link) {
	l.mute, l.spoke = countIdle(l.mute, l.spoke), false
	if l.age++; l.age == 2 {
		s.backoff = 0
	}
	if len(l.control) == 0 && (l.mute >= pingTicks || l.silent >= pingTicks) {
		l.appendKeepalive(0)
	}
	l.ackDue = true
	s.flush()
}

func (r *reader) keepaliveAnswered(id uint64) {
	s := r.link.session
	if c := s.calls.find(id); c != nil && c.ping && c.sent {
		s.calls.remove(c)
		r.complete(c)
	}
}

func (s *session) ping(ctx context.Context) (time.Duration, error) {
	start := s.m.now()
	err := s.roundTrip(ctx, func(c *Call) {
		c.sent = true
		if l := s.link; l != nil {
			l.appendKeepalive(c.id)
		}
	})
	if err != nil {
		return 0, unknown(err)
	}
	took := s.m.now() - start
	s.m.perf.Observe(perf.KeepaliveTime, took)
	return took, nil
}

// barrier waits for the answer to a keepalive that is written after all that is queued now.
func (s *session) barrier(ctx context.Context) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.out.empty() && !s.ceph {
		return nil
	}
	lost := s.lost
	s.mu.Unlock()
	err := s.roundTrip(ctx, func(c *Call) {
		s.encodeSmall(&Message{Priority: s.out.queued.lowest()}, nil, &envelope{kind: wire.KindBarrier, id: c.id}, nil)
	})
	s.mu.Lock()
	switch {
	case s.lost != lost:
		return *s.lost
	case s.ended != nil && !s.ceph:
		return nil // with everything acknowledged
	}
	return err
}

// roundTrip has queue arrange for a keepalive, under s.mu, and waits for its answer.
func (s *session) roundTrip(ctx context.Context, queue func(*Call)) error {
	c := s.m.calls.get()
	defer s.m.calls.put(c)
	c.ping = true
	s.mu.Lock()
	err := s.ended
	if err == nil {
		err = s.calls.add(c)
	}
	if err != nil {
		s.mu.Unlock()
		return err
	}
	queue(c)
	s.needLink()
	s.flush()
	poll := s.pollable(c)
	s.mu.Unlock()
	return s.await(ctx, c, poll)
}
