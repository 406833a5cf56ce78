package shm

import (
	"sync/atomic"

	"github.com/rdmamsgr/rdmamsgr/verbs"
)

// receiver is the poller's view of an inbox.
type receiver struct {
	in         ring
	expect     uint64 // the next record's stamp
	controlsIn uint
	emptyPolls int
	listed     listing
	ended      bool // failed and emptied, or the peer wrote nonsense: the inbox is not read again
}

// listing says which of the shard's lists a QP is on.
type listing uint8

const (
	unlisted listing = iota
	listedRung
	listedWatched
)

func (q *queuePair) setWatched(watched bool) {
	switch {
	case q.ended:
	case watched:
		q.header.watched.Store(1)
	default:
		q.header.watched.Store(0)
	}
}

// receive turns records into completions until the inbox is empty or out is full.
func (q *queuePair) receive(out []verbs.Completion) int {
	n, failed := 0, q.failed.Load()
	for n < len(out) && !q.ended {
		n += q.receiveData(out[n:])
		slot := q.header.control[q.controlsIn%controlRing][:]
		r := recordAt(slot)
		if n == len(out) || r.stamp.Load() != q.expect {
			if n < len(out) && q.ended {
				out[n] = q.malformed()
				n++
			}
			break
		}
		q.expect++
		q.controlsIn++
		length, jump := int(atomic.LoadUint32(&r.length)), ringID(atomic.LoadUint32((*uint32)(&r.jump)))
		switch {
		case jump != 0 && q.jumped(jump):
			q.in = openRing(q.inbox.Mem, jump)
			continue
		case jump != 0 || length > verbs.MaxControl:
			out[n] = q.malformed()
		default:
			out[n] = verbs.Completion{Data: slot[recordHeader:][:length:length], QP: q.Number(), Receive: true}
		}
		n++
	}
	if failed && n < len(out) {
		q.ended = true
		q.drained.Store(true)
	}
	return n
}

// fetchAhead is how much of a lone record starts on its way to this core while it is being routed.
const fetchAhead = 512

// receiveData takes the run of records that waits in the ring.
func (q *queuePair) receiveData(out []verbs.Completion) int {
	n := 0
	for ; n < len(out); n++ {
		rest := q.in.mem[q.in.at:]
		r := recordAt(rest)
		if r.stamp.Load() != q.expect {
			break
		}
		length := int(atomic.LoadUint32(&r.length))
		if length > len(rest)-recordHeader {
			q.ended = true
			break
		}
		if n == 0 {
			fetch(&rest[0], min(cost(length), fetchAhead))
		}
		c := &out[n]
		c.Data, c.Loan = rest[recordHeader:][:length:length], makeLoan(q.slot, q.in.id.area())
		c.QP, c.Status, c.Receive = q.Number(), verbs.StatusOK, true
		q.in.advance(length)
		q.expect++
	}
	if n > 0 {
		addUnordered(&q.lent[q.in.id.area()], uint32(n))
	}
	return n
}

func (q *queuePair) malformed() verbs.Completion {
	q.ended = true
	return verbs.Completion{QP: q.Number(), Status: verbs.StatusBadResponse, Receive: true}
}
