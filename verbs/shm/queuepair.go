package shm

import (
	"crypto/rand"
	"encoding/binary"
	"errors"
	"math"
	"net"
	"sync"
	"sync/atomic"

	"github.com/rdmamsgr/rdmamsgr/verbs"
)

// queuePair implements verbs.QP.
type queuePair struct {
	queues  *queues
	slot    uint32
	inbox   *verbs.Arena
	header  *inboxHeader
	seed    uint64
	failed  atomic.Bool
	drained atomic.Bool // the poller will not touch the inbox again

	// Set by Prepare and Connect.
	local    verbs.Endpoint
	listener *net.UnixListener // the passive end's, until Connect
	windows  int               // how many NewWindow has made

	receiver // under the shard's token
	_        [cacheLine]byte
	sender   // Post's own

	// Records, in all. Once the peer has left a ring its lent count is final, and resize orders it.
	lent, returned [numAreas]atomic.Uint32

	resize   sync.Mutex // guards what follows
	current  ringID     // the ring that the peer was last asked to use
	previous ringID     // the one before, until the peer has left it and its loans are back
	left     bool       // the peer has left previous
}

func (s *queues) NewQP(cfg verbs.QPConfig) (verbs.QP, error) {
	if cfg.PrivateBuffers != 0 {
		return nil, errors.New("shm: a QP without credits needs an RDMA device")
	}
	if err := s.device.budget.Take(floorEnd); err != nil {
		return nil, err
	}
	q, err := s.newQP()
	if err != nil {
		s.device.budget.Give(floorEnd)
		return nil, err
	}
	return q, nil
}

func (s *queues) newQP() (*queuePair, error) {
	inbox, err := verbs.NewArena("rdmamsgr-inbox", inboxSize)
	if err != nil {
		return nil, err
	}
	var random [8]byte
	_, _ = rand.Read(random[:]) // never fails
	q := &queuePair{queues: s, inbox: inbox, header: headerOf(inbox.Mem), current: floorRing}
	q.seed = binary.LittleEndian.Uint64(random[:])>>2 | 1<<63 // so that no stamp is ever zero
	q.receiver = receiver{in: openRing(inbox.Mem, floorRing), expect: q.seed}
	if err = verbs.Commit(inbox.Mem[:floorEnd]); err == nil {
		q.header.want.Store(uint32(floorRing))
		err = s.admit(q)
	}
	if err != nil {
		return nil, errors.Join(err, inbox.Close())
	}
	return q, nil
}

func (q *queuePair) Number() uint32 { return q.slot + 1 }
func (q *queuePair) MaxInline() int { return math.MaxInt32 }

func (q *queuePair) SetRoom(bytes int) error {
	size := verbs.MinRoom
	for size < bytes {
		size *= 2
	}
	q.resize.Lock()
	defer q.resize.Unlock()
	if size == q.current.size() {
		return nil
	}
	if q.previous != 0 {
		return errResizing
	}
	next := floorRing
	if size > verbs.MinRoom {
		next = ringID(size | (q.current.area()%2 + 1))
		if err := q.queues.device.budget.Take(next.span()); err != nil {
			return err
		}
		if err := verbs.Commit(openRing(q.inbox.Mem, next).mem); err != nil {
			q.free(next)
			return errors.Join(verbs.ErrExhausted, err)
		}
	}
	q.previous, q.current, q.left = q.current, next, false
	q.header.want.Store(uint32(next))
	return nil
}

var errResizing = errors.Join(verbs.ErrExhausted, errors.New("shm: the last resize is not finished"))

// jumped records that the peer moved to ring id, and reports whether it was asked to.
func (q *queuePair) jumped(id ringID) bool {
	q.resize.Lock()
	defer q.resize.Unlock()
	if id != q.current || q.previous == 0 || q.left {
		return false
	}
	q.left = true
	q.retireLocked()
	return true
}

func (q *queuePair) lending(area int) bool { return q.lent[area].Load() != q.returned[area].Load() }

func (q *queuePair) dataIn() uint32 { return q.lent[0].Load() + q.lent[1].Load() + q.lent[2].Load() }

func (q *queuePair) release(area, count int) {
	if q.returned[area].Add(uint32(count)) == q.lent[area].Load() {
		q.resize.Lock()
		q.retireLocked()
		q.resize.Unlock()
	}
}

func (q *queuePair) retireLocked() {
	if q.previous != 0 && q.left && !q.lending(q.previous.area()) {
		q.free(q.previous)
		q.previous = 0
	}
}

func (q *queuePair) free(id ringID) {
	if id.area() > 0 {
		verbs.Decommit(openRing(q.inbox.Mem, id).mem)
		q.queues.device.budget.Give(id.span())
	}
}

func (q *queuePair) addUsage(u *verbs.Usage) {
	q.resize.Lock()
	defer q.resize.Unlock()
	for area := range numAreas {
		if area == 0 || area == q.current.area() || area == q.previous.area() {
			u.Buffers++
		}
		if q.lending(area) {
			u.Lent++
		}
	}
}

func (q *queuePair) Fail() error {
	q.failed.Store(true)
	q.queues.bell.ring(q.slot) // a peer that died may have published without ringing
	return nil
}

func (q *queuePair) Destroy() error {
	for i := range q.header.windows {
		q.header.windows[i].key.Store(0)
	}

	// The peer's mapping would otherwise keep the large rings' pages.
	q.resize.Lock()
	q.free(q.current)
	q.free(q.previous)
	q.current, q.previous = 0, 0
	q.resize.Unlock()
	q.queues.device.budget.Give(floorEnd)

	q.inbox.CloseFD()
	q.queues.forget(q)

	var errs []error
	if q.listener != nil {
		errs = append(errs, q.listener.Close())
	}
	if q.peer != nil {
		errs = append(errs, verbs.Unmap(q.outbox), q.queues.device.peers.put(q.peer))
	}
	return errors.Join(errs...)
}
