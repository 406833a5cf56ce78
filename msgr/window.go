package msgr

import (
	"slices"
	"sync"

	"github.com/rdmamsgr/rdmamsgr/config"
	"github.com/rdmamsgr/rdmamsgr/msgr/internal/wire"
)

// A receiver throttles by granting its peer a window, so its reader never has to stop. All counts
// are totals since the session began, which makes it harmless to repeat them on a new stream.
//
// Each session has a small floor of its own. The rest is on loan from its lane's budget: in advance
// out of one half, or on demand, in turn, for the one message that the peer says is waiting.

const (
	// overhead is what a message counts besides its payload.
	overhead = 256
	maxFloor = 32 << 10
)

func cost(payload int) int64 { return int64(payload) + overhead }

// amount is a number of bytes and one of messages.
type amount struct{ bytes, messages int64 }

func (a *amount) add(b amount)         { a.bytes += b.bytes; a.messages += b.messages }
func (a *amount) sub(b amount)         { a.bytes -= b.bytes; a.messages -= b.messages }
func (a *amount) within(b amount) bool { return a.bytes <= b.bytes && a.messages <= b.messages }

// sendWindow is what the peer has granted to us.
type sendWindow struct {
	limit, spent amount
	floor        int64
	burned       int64  // the part of spent.bytes that was given back unused
	wanted       amount // the limit that the first queued message needs
	stalled      bool   // until the next grant
	stalledAt    int    // the priority of that message
	demandDue    bool
}

// reconsider withdraws the demand, since another message may be first now.
func (w *sendWindow) reconsider() { w.stalled, w.wanted, w.demandDue = false, amount{}, true }

func (w *sendWindow) fits(cost int64) bool {
	return w.spent.bytes+cost <= w.limit.bytes && w.spent.messages < w.limit.messages
}

// spend takes one message out of the window, or arranges to ask for more.
func (s *session) spend(cost int64) bool {
	w := &s.credit
	if w.fits(cost) {
		w.spent.add(amount{cost, 1})
		return true
	}
	w.stalled, w.demandDue, w.wanted = true, true, amount{w.spent.bytes + cost, w.spent.messages + 1}
	s.stats.windowStalls++
	return false
}

// giveBack returns an idle session's window, so that other peers of the receiver can have it.
func (w *sendWindow) giveBack() {
	if spare := w.limit.bytes - w.spent.bytes - w.floor; spare > 0 && !w.stalled {
		w.burned += spare
		w.spent.bytes += spare
		w.wanted, w.demandDue = amount{}, true
	}
}

// maxCount keeps a peer's numbers from overflowing ours.
const maxCount = 1 << 62

func (s *session) onGrant(words [3]uint64) error {
	if max(words[0], words[1], words[2]) > maxCount {
		return violation("a grant of %d bytes and %d messages", words[0], words[1])
	}
	w := &s.credit
	w.limit = amount{max(w.limit.bytes, int64(words[0])), max(w.limit.messages, int64(words[1]))}
	w.floor, w.stalled = int64(words[2]), false
	return nil
}

// receiveWindow is what we have granted to the peer.
type receiveWindow struct {
	granted, received, wanted amount
	burned                    int64
	held                      amount // received, and in or waiting for a queued handler
	size                      int64  // bytes held or still to come, as of the last grant
	idle                      bool   // the peer gave its window back, and has not used any since
	account                   account
}

// reset keeps what handlers still hold.
func (w *receiveWindow) reset() {
	w.granted, w.received, w.wanted, w.burned, w.size = amount{}, amount{}, amount{}, 0, 0
}

func (w *receiveWindow) open() int64 { return w.granted.bytes - w.received.bytes + w.held.bytes }

func (s *session) onDemand(words [3]uint64) error {
	w := &s.window
	burned := int64(words[2]) - w.burned
	if max(words[0], words[1], words[2]) > maxCount || burned < 0 || burned > w.granted.bytes-w.received.bytes {
		return violation("a demand for %d bytes that gives back %d", words[0], words[2])
	}
	w.burned += burned
	w.received.bytes += burned
	w.wanted = amount{int64(words[0]), int64(words[1])}
	if size := w.wanted.bytes - w.received.bytes; size > cost(int(s.m.cfg.MaxMessage)) {
		w.wanted = amount{}
		return violation("a demand for a message of %d bytes", size-overhead)
	}
	w.idle = burned > 0 && w.wanted.within(w.granted)
	s.renew()
	return nil
}

// regrant renews the peer's window once a quarter of it is used up, or the peer waits for it.
func (s *session) regrant() {
	w, limit := &s.window, int64(s.m.cfg.WindowMessages)
	messages := w.granted.messages - w.received.messages + w.held.messages
	if 4*w.open() <= 3*w.size || 4*messages <= 3*limit || !w.wanted.within(w.granted) {
		s.renew()
	}
}

func (s *session) renew() {
	w, l := &s.window, s.link
	if l == nil {
		s.settleWindow()
		return
	}
	if s.full(true) {
		// A peer that does not take its replies gets no room for more calls, and no place in line.
		s.m.budgets[s.lane].writeOff(&w.account, w.open())
		return
	}
	before, open, need := w.granted, w.open(), int64(0)
	if w.wanted.bytes > w.granted.bytes {
		need = w.wanted.bytes - w.received.bytes + w.held.bytes
	}
	eager := !w.idle && (need > 0 || w.received.messages > 0)
	w.size = s.m.budgets[s.lane].lend(&w.account, loanRequest{l, open, need, w.held.bytes > 0, eager})
	w.granted.bytes += w.size - open
	w.granted.messages = max(w.granted.messages, w.received.messages-w.held.messages+int64(s.m.cfg.WindowMessages))
	if w.granted == before {
		return
	}
	l.grantDue = true
	if s.ceph {
		s.broadcast()
	}
}

// settleWindow counts against the lane only what handlers hold, for a peer that is not sending.
func (s *session) settleWindow() {
	s.m.budgets[s.lane].writeOff(&s.window.account, s.window.held.bytes)
}

// forgetDemand gives up the session's place in line. The peer repeats its demand on the next link.
func (s *session) forgetDemand() {
	s.window.wanted = amount{}
	s.m.budgets[s.lane].writeOff(&s.window.account, s.window.open())
}

func (s *session) appendWindowFrames(l *link) {
	if l.grantDue && len(l.control) < maxControl {
		l.grantDue = false
		g := s.window.granted
		l.control = wire.AppendWords(l.control, wire.TagGrant, uint64(g.bytes), uint64(g.messages), uint64(s.m.budgets[s.lane].floor))
	}
	if w := &s.credit; w.demandDue && len(l.control) < maxControl {
		w.demandDue = false
		l.control = wire.AppendWords(l.control, wire.TagDemand, uint64(w.wanted.bytes), uint64(w.wanted.messages), uint64(w.burned))
	}
}

// laneBudget shares LaneBytes among the sessions of one lane.
type laneBudget struct {
	total, window, floor, largest int64 // fixed

	mu        sync.Mutex
	lent      int64
	borrowers int64
	line      []*account // sessions whose demand waits, first come first
}

// account is one session's part of a laneBudget, whose lock guards it.
type account struct {
	loan    int64
	eager   bool  // counted among the borrowers
	waiting *link // set while in line
}

type loanRequest struct {
	link    *link
	open    int64 // the window that the session has already
	need    int64 // the window that its peer waits for, or zero
	holding bool  // its handlers will release something
	eager   bool  // it can use a window in advance
}

func (b *laneBudget) configure(cfg config.Messenger) {
	b.total = int64(cfg.LaneBytes)
	b.window = min(int64(cfg.WindowBytes), b.total)
	b.floor = min(maxFloor, b.window, b.total/8)
	b.largest = max(cost(int(cfg.MaxMessage)), b.window) // only Ceph sends more, which is discarded unread
}

// lend returns the session's new window, which is at least r.open.
func (b *laneBudget) lend(a *account, r loanRequest) int64 {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.setEager(a, r.eager)
	others, first := b.lent-a.loan, len(b.line) == 0 || b.line[0] == a
	size := max(r.open, b.floor)
	if r.eager && len(b.line) == 0 {
		advance := min(b.total/2/b.borrowers, b.total/2-others)
		size = max(size, min(b.floor+advance, b.window))
	}
	inLine := false
	switch {
	case r.need <= size:
	case r.need > b.window && r.holding: // the session's own handlers have to make room
	case first && (others+r.need-b.floor <= b.total || !r.holding && others <= b.total/2):
		size = r.need
	default:
		inLine = true
	}
	if inLine && a.waiting == nil {
		a.waiting, b.line = r.link, append(b.line, a)
	}
	b.setLoan(a, size, inLine)
	return size
}

// writeOff takes the session out of line, and counts no more than size bytes for it.
func (b *laneBudget) writeOff(a *account, size int64) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.setEager(a, false)
	b.setLoan(a, min(size, a.loan+b.floor), false)
}

func (b *laneBudget) setEager(a *account, eager bool) {
	if eager && !a.eager {
		b.borrowers++
	} else if a.eager && !eager {
		b.borrowers--
	}
	a.eager = eager
}

func (b *laneBudget) setLoan(a *account, size int64, inLine bool) {
	loan := max(min(size, b.largest)-b.floor, 0)
	moved := loan < a.loan
	b.lent += loan - a.loan
	a.loan = loan
	if a.waiting != nil && !inLine {
		i := slices.Index(b.line, a)
		a.waiting, b.line, moved = nil, slices.Delete(b.line, i, i+1), true
	}
	if moved && len(b.line) > 0 && b.line[0] != a {
		b.line[0].waiting.wakeWriter()
	}
}
