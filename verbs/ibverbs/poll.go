package ibverbs

import (
	"fmt"
	"sync/atomic"

	"github.com/rdmamsgr/rdmamsgr/verbs"
)

const (
	pollBatch = 64
	// sweepEvery is how many polls may pass a quiet TX queue by. Only an unsignalled request that
	// fails can complete there.
	sweepEvery = 32
)

// poller is the state of Poll and Arm, which run under the shard's token.
type poller struct {
	pollCQ, reqNotifyCQ uintptr
	native              *pollMemory
	mem                 []byte
	call                hotCall
	polls               uint32
	txFirst             bool // the last Poll ran out of room, so the other side may be starving

	sweepWanted atomic.Bool // the next Poll looks at every queue; set from anywhere
}

type pollMemory struct {
	completions            [pollBatch]ibvWC
	eventCQ, eventArgument uintptr
}

func (p *poller) setUp(d *device) (err error) {
	p.pollCQ, p.reqNotifyCQ = d.ops().pollCQ, d.ops().reqNotifyCQ
	p.native, p.mem, err = mapped[pollMemory]()
	return err
}

func (p *poller) close() error {
	if p.mem == nil {
		return nil
	}
	return verbs.Unmap(p.mem)
}

// poll takes up to limit completions from one queue.
func (p *poller) poll(cq *completionQueue, limit int) ([]ibvWC, error) {
	n := p.call.do(p.pollCQ, cq.handle, uintptr(limit), addressOf(&p.native.completions))
	if n < 0 {
		return nil, fmt.Errorf("poll a completion queue: the provider returned %d", n)
	}
	return p.native.completions[:n], nil
}

func (s *queues) Poll(out []verbs.Completion) (int, error) {
	first, second := (*queues).pollRX, (*queues).pollTX
	if s.poller.txFirst {
		first, second = second, first
	}
	n, err := first(s, out)
	if err == nil && n < len(out) {
		var more int
		more, err = second(s, out[n:])
		n += more
	}
	s.poller.txFirst = n == len(out) && !s.poller.txFirst
	return n, err
}

func (s *queues) pollRX(out []verbs.Completion) (n int, err error) {
	audit := s.buffers.beginAudit()
	for n < len(out) {
		limit := min(len(out)-n, pollBatch)
		batch, err := s.poller.poll(s.rx, limit)
		if err != nil {
			return n, err
		}
		if len(batch) > 0 {
			n += s.buffers.lend(batch, out[n:])
		}
		if len(batch) < limit {
			if audit.due {
				s.buffers.finishAudit(audit)
			}
			break
		}
	}
	return n, nil
}

func (s *queues) pollTX(out []verbs.Completion) (n int, err error) {
	p := &s.poller
	p.polls++
	sweep := p.sweepWanted.Load() && p.sweepWanted.Swap(false) || p.polls%sweepEvery == 0
	all := *s.tx.Load()
	for i := range all {
		cq := all[(uint32(i)+p.polls)%uint32(len(all))]
		for more := sweep || cq.awaited.Load() > 0 || cq.failed.Load() > 0; more; {
			limit := min(len(out)-n, pollBatch)
			batch, err := p.poll(cq, limit)
			if err != nil {
				return n, err
			}
			for j := range batch {
				wc := &batch[j]
				out[n] = verbs.Completion{ID: wc.id, QP: wc.qp, Status: verbs.Status(wc.status)}
				n++
			}
			cq.arrived(len(batch))
			if n == len(out) {
				p.sweepWanted.Store(true)
				return n, nil
			}
			more = len(batch) == limit
		}
	}
	return n, nil
}

// arrived takes n completions off those awaited. Flushed requests were never counted.
func (cq *completionQueue) arrived(n int) {
	for n > 0 {
		if awaited := cq.awaited.Load(); cq.awaited.CompareAndSwap(awaited, max(awaited-int32(n), 0)) {
			return
		}
	}
}

// Arm re-arms only the queues that have fired. The others are still armed from before.
func (s *queues) Arm() error {
	p := &s.poller
	p.sweepWanted.Store(true)
	for s.anyArmed() {
		if p.call.do(s.dev.lib.fn.getCQEvent, s.channel, addressOf(&p.native.eventCQ), addressOf(&p.native.eventArgument)) != 0 {
			break // none is pending, or the device is gone, which NextEvent reports
		}
		cq := s.queueOf(p.native.eventCQ)
		cq.armed = false
		cq.events++
	}
	for _, cq := range *s.tx.Load() {
		if err := p.arm(cq); err != nil {
			return err
		}
	}
	return p.arm(s.rx)
}

func (s *queues) anyArmed() bool {
	for _, cq := range *s.tx.Load() {
		if cq.armed {
			return true
		}
	}
	return s.rx.armed
}

func (s *queues) queueOf(handle uintptr) *completionQueue {
	for _, cq := range *s.tx.Load() {
		if cq.handle == handle {
			return cq
		}
	}
	return s.rx
}

func (p *poller) arm(cq *completionQueue) error {
	if cq.armed {
		return nil
	}
	if result := p.call.do(p.reqNotifyCQ, cq.handle, 0, 0); result != 0 {
		return fmt.Errorf("arm a completion queue: %w", explain(errnoOf(result)))
	}
	cq.armed = true
	return nil
}

// Disarm is not something that verbs can do.
func (s *queues) Disarm() bool { return false }
