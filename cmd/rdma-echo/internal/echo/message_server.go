package echo

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"sync"

	"github.com/rdmamsgr/rdmamsgr/msgr"
)

// server keeps the flows of all clients of a messenger.
type server struct {
	slots slotTable[served]

	mu     sync.Mutex // guards what follows, and changes to slots
	next   int        // where the search for a free slot starts
	byPeer map[*msgr.Peer]map[int]struct{}
}

// served is one flow. Its messages are handled one at a time.
type served struct {
	peer  *msgr.Peer
	plan  plan
	count uint64 // messages so far
	due   uint64 // the count at which to confirm

	mu     sync.Mutex // guards holder, which a lost session releases
	holder holder
}

// HandleMessages makes m a server for cat, bench and ping, and for Ceph's ping.
func HandleMessages(m *msgr.Messenger) { newServer().handle(m) }

func newServer() *server { return &server{byPeer: make(map[*msgr.Peer]map[int]struct{})} }

func (s *server) handle(m *msgr.Messenger) {
	m.Handle(typeCopy, func(_ context.Context, r *msgr.Request) error { return r.Reply(r.Message) })
	m.HandleFast(typeCephPing, answerPing)
	m.HandleFast(typeCephGetMap, func(context.Context, *msgr.Request) error { return nil })
	m.Handle(typeCPU, func(_ context.Context, r *msgr.Request) error { return replyWord(r, uint64(cpuTime())) })
	m.Handle(typeOpen, s.open)
	m.Handle(typeClose, s.close)
	m.HandleFast(typeLoad, s.load)
	m.HandleFast(typeLoad|loadPooled, s.load, msgr.Borrow())
	m.Handle(typeLoad|loadQueued, s.load)
	m.Handle(typeLoad|loadQueued|loadPooled, s.load, msgr.Borrow())
	m.OnEvent(func(e msgr.Event) {
		if e.Lane == msgr.Main && (e.Kind == msgr.Reset || e.Kind == msgr.Restarted) {
			s.forget(e.Peer)
		}
	})
}

func replyWord(r *msgr.Request, word uint64) error {
	return r.Reply(msgr.Message{Type: r.Type, Front: binary.LittleEndian.AppendUint64(nil, word)})
}

// answerPing replies as a monitor does: with a string of JSON, after its length.
func answerPing(_ context.Context, r *msgr.Request) error {
	const answer = `{"health":{"status":"HEALTH_OK"},"mon_status":{"name":"rdma-echo"}}`
	front := append(binary.LittleEndian.AppendUint32(nil, uint32(len(answer))), answer...)
	return r.Reply(msgr.Message{Type: typeCephPing, Front: front})
}

func (s *server) open(_ context.Context, r *msgr.Request) error {
	p, err := decodePlan(r.Front)
	if err != nil {
		return err
	}
	slot, ok := s.add(&served{peer: r.Peer(), plan: p, due: uint64(p.Batch), holder: newHolder(p)})
	if !ok {
		return fmt.Errorf("the server already has %d benchmark flows", numSlots)
	}
	return replyWord(r, uint64(slot)<<seqBits)
}

func (s *server) add(f *served) (slot int, ok bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for range numSlots {
		slot, s.next = s.next, (s.next+1)%numSlots
		if s.slots.at(uint64(slot)).CompareAndSwap(nil, f) {
			if s.byPeer[f.peer] == nil {
				s.byPeer[f.peer] = make(map[int]struct{})
			}
			s.byPeer[f.peer][slot] = struct{}{}
			return slot, true
		}
	}
	return 0, false
}

var errNoFlow = errors.New("the server does not know this benchmark flow")

func (s *server) find(r *msgr.Request) *served {
	if r.IsCall() {
		idFromFront(&r.Message)
	}
	if f := s.slots.get(r.ID >> seqBits); f != nil && f.peer == r.Peer() {
		return f
	}
	return nil
}

func (s *server) close(_ context.Context, r *msgr.Request) error {
	s.mu.Lock()
	f := s.find(r)
	if f != nil {
		s.removeLocked(int(r.ID >> seqBits))
	}
	s.mu.Unlock()
	if f == nil {
		return errNoFlow
	}
	return replyWord(r, f.count)
}

func (s *server) forget(peer *msgr.Peer) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for slot := range s.byPeer[peer] {
		s.removeLocked(slot)
	}
}

func (s *server) removeLocked(slot int) {
	f := s.slots.at(uint64(slot)).Swap(nil)
	if delete(s.byPeer[f.peer], slot); len(s.byPeer[f.peer]) == 0 {
		delete(s.byPeer, f.peer)
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	f.holder.release()
}

// load takes one message of a flow. The messenger has read every byte, to verify its checksum.
func (s *server) load(_ context.Context, r *msgr.Request) error {
	f := s.find(r)
	if f == nil {
		return errNoFlow
	}
	if r.ID&seqMask != f.count || f.plan.Verify {
		if err := f.plan.checkMessage(&r.Message, f.count); err != nil {
			f.count++
			return r.Reply(msgr.Message{Type: typeDifference, Front: []byte(err.Error())})
		}
	}
	f.count++
	if r.Buffer != nil && f.plan.WorkingSet != 0 {
		r.Buffer.Retain()
		f.mu.Lock()
		f.holder.keep(r.Buffer)
		f.mu.Unlock()
	}
	switch {
	case !f.plan.Sink:
		return r.Reply(r.Message)
	case f.count < f.due:
		return nil
	}
	f.due += uint64(f.plan.Batch)
	return r.Reply(msgr.Message{Type: typeConfirm, ID: r.ID, Front: r.Front})
}

// checkMessage reports whether m is message seq of its flow, and when verifying has its content.
func (pl plan) checkMessage(m *msgr.Message, seq uint64) error {
	if got := m.ID & seqMask; got != seq {
		return fmt.Errorf("%w: message %d arrived when %d was due", ErrDifference, got, seq)
	}
	if pl.Verify {
		return pl.check(m.Data, seq)
	}
	return nil
}
