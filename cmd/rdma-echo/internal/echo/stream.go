package echo

import (
	"context"
	"errors"
	"math"

	"github.com/rdmamsgr/rdmamsgr/config"
	"github.com/rdmamsgr/rdmamsgr/rdma"
)

// A stream server echoes every byte, so it works with any client. Ours begin with streamMagic and
// a purpose, which come back too, and which change what the server does from then on.
const streamMagic = "\x00rdma-echo/1\x00\xf1\x9c"

const (
	purposeCopy  = 'c' // keep echoing
	purposeCPU   = 't' // answer each 8 bytes with the server's CPU time
	purposeBench = 'b' // a plan follows, then messages of its size
)

// In sink mode the server confirms with the count of messages so far, in 8 bytes, or with this.
const foundDifference = math.MaxUint64

// receiver takes whole messages from a stream.
type receiver struct {
	ctx   context.Context
	stack *rdma.Stack
	conn  *rdma.Conn
	plan  plan
	count uint64 // messages so far

	holder     holder
	buf        []byte // holds a whole number of messages
	start, end int    // of the message that has partly arrived
}

// receiveBytes is the memory that a receiver of plain messages needs.
func (p plan) receiveBytes() int {
	if p.Pooled {
		return 0
	}
	return max(p.slots(), int(min(64<<10/p.Size, p.Depth))) * int(p.Size)
}

func newReceiver(ctx context.Context, stack *rdma.Stack, conn *rdma.Conn, p plan) *receiver {
	return &receiver{ctx: ctx, stack: stack, conn: conn, plan: p, holder: newHolder(p), buf: make([]byte, p.receiveBytes())}
}

// receive reads every byte of at least one message, and with echo writes it back.
func (r *receiver) receive(echo bool) error {
	if r.plan.Pooled {
		return r.receiveBuffers(echo)
	}
	size := int(r.plan.Size)
	for r.end-r.start < size {
		n, err := r.conn.Read(r.buf[r.end:])
		if r.end += n; err != nil && r.end-r.start < size {
			return err
		}
	}
	messages := uint32(r.end-r.start) / r.plan.Size
	whole := r.buf[r.start : r.start+int(messages)*size]
	if r.start += len(whole); r.start == len(r.buf) || r.start == r.end && r.plan.WorkingSet == 0 {
		r.start, r.end = 0, 0
	}
	if r.plan.Verify && !echo {
		for i := range int(messages) {
			if err := r.plan.check(whole[i*size:][:size], r.count+uint64(i)); err != nil {
				return err
			}
		}
	}
	r.count += uint64(messages)
	if echo {
		_, err := r.conn.Write(whole)
		return err
	}
	return nil
}

// A sink on verbs pulls several buffers with one call, to keep the device busy.
const maxOverlap, overlapBytes = 8, 8 << 20

func (r *receiver) receiveBuffers(echo bool) error {
	size, count := int(r.plan.Size), 1
	if r.conn.Transport() == config.Verbs { // a sender always finishes its batch
		count = min(overlapBytes/size, int(uint64(r.plan.Batch)-r.count%uint64(r.plan.Batch)), maxOverlap)
	}
	// TryAlloc may use a reserve that senders cannot, so that they do not starve their own echoes.
	b, err := r.stack.TryAlloc(size)
	if errors.Is(err, rdma.ErrExhausted) {
		b, err = r.stack.Alloc(r.ctx, size)
	}
	if err != nil {
		return err
	}
	buffers := append(make([]*rdma.Buffer, 0, maxOverlap), b)
	for len(buffers) < count {
		if b, err = r.stack.TryAlloc(size); err != nil {
			break
		}
		buffers = append(buffers, b)
	}
	err = r.conn.ReadBuffer(buffers...)
	for _, b := range buffers {
		if err == nil {
			err = r.take(b, echo)
		}
		r.holder.keep(b)
	}
	return err
}

func (r *receiver) take(b *rdma.Buffer, echo bool) error {
	r.count++
	switch {
	case echo:
		return r.conn.WriteBuffer(b)
	case r.plan.Verify:
		return r.plan.check(b.Bytes(), r.count-1)
	}
	return nil
}
