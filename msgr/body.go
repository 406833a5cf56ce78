package msgr

import (
	"fmt"

	"github.com/rdmamsgr/rdmamsgr/msgr/internal/wire"
)

// pullPerTick is the slowest pull of a Buffer that does not count as silence.
const pullPerTick = 512 << 10

// detachedMessage reads a message piece by piece, so that its data can be refused before it moves,
// or land where the handler wants it.
func (r *reader) detachedMessage() error {
	p, s := &r.preamble, r.link.session
	if p.Len[0] != wire.HeaderSize && (p.Len[0] != wire.LongHeaderSize || s.ceph) || p.Count == 1 {
		return violation("a message header of %d bytes, in a frame of %d", p.Len[0], p.FrameSize)
	}
	if r.caller != nil {
		return errNotAReply // it could not leave when its context ends
	}
	s.mu.Lock()
	r.publish() // replies must not wait for this
	s.mu.Unlock()

	head, err := r.take(p.HeadSize())
	if err == nil {
		err = r.parseHeader(head)
	}
	if err != nil {
		return err
	}
	if r.header.Seq <= r.seq {
		return r.discard(p.Payload() + wire.EpilogueSize)
	}
	var t target
	r.find(&t)
	if err := r.awaitWindow(true); err != nil {
		return err
	}
	if t.refused {
		return r.refuseDetached(&t, p.Payload())
	}
	return r.readDetached(&t)
}

func (r *reader) readDetached(t *target) error {
	p, m := &r.preamble, r.link.session.m
	pooled := r.header.Flags&wire.FlagPooled != 0
	inBuffer := p.Len[3] > 0 && (t.borrow || pooled && t.handler != nil && t.handler.fast)
	size := p.Payload()
	if inBuffer {
		size -= p.Len[3]
	}
	c := m.chunks.get(size)
	defer m.chunks.put(c)
	frontEnd, middleEnd := p.Len[1], p.Len[1]+p.Len[2]
	msg := &r.request.Message
	*msg = Message{Front: c.mem[:frontEnd:frontEnd], Middle: c.mem[frontEnd:middleEnd:middleEnd]}
	defer func() { *msg = Message{} }() // an idle link must not keep the chunk alive

	var sums wire.Sums
	var err error
	if sums[0], err = r.readSummed(msg.Front); err != nil {
		return err
	}
	if sums[1], err = r.readSummed(msg.Middle); err != nil {
		return err
	}
	if p.Len[0] == wire.LongHeaderSize && sums[0].Add(msg.Middle) != r.header.EarlySum {
		return fmt.Errorf("%w in a message's front", wire.ErrChecksum)
	}
	if r.admit(t, msg); t.refused {
		return r.refuseDetached(t, p.Len[3])
	}

	if inBuffer {
		msg.Buffer = m.receiveBuffer(p.Len[3])
		msg.Data = msg.Buffer.Bytes()
		sums[2], err = r.readBuffer(msg.Buffer, pooled)
	} else {
		msg.Data = c.mem[middleEnd:size:size]
		sums[2], err = r.readSummed(msg.Data)
	}
	var epilogue []byte
	if err == nil {
		epilogue, err = r.take(wire.EpilogueSize)
	}
	if err == nil {
		err = p.CheckEpilogue(epilogue, &sums)
	}
	if err != nil {
		msg.Release()
		return err
	}
	r.ackNow = true // the sender's memory waits for it
	r.deliver(t, msg)
	return nil
}

// refuseDetached skips the last n bytes of the payload.
func (r *reader) refuseDetached(t *target, n int) error {
	if err := r.discard(n + wire.EpilogueSize); err != nil {
		return err
	}
	r.ackNow = true
	r.deliver(t, &Message{})
	return nil
}

func (r *reader) readBuffer(b *Buffer, announced bool) (sum wire.Sum, err error) {
	l := r.link
	if announced && l.direct != nil && b.pooled != nil && !r.more() {
		r.sum.Sum = wire.EmptySum
		l.patience.Store(1 + int64(b.Len()/pullPerTick))
		err = l.waited(l.direct.ReadBuffer(b.pooled, &r.sum))
		sum = r.sum.Sum
		if err != nil {
			return 0, err
		}
	} else if sum, err = r.readSummed(b.Bytes()); err != nil {
		return 0, err
	}
	b.setChecksum(sum) // for sending it on
	return sum, nil
}

// runningSum implements rdma.Summer.
type runningSum struct{ wire.Sum }

func (s *runningSum) Copy(dst, src []byte) { s.Sum = s.AddCopy(dst, src) }
func (s *runningSum) Add(p []byte)         { s.Sum = s.Sum.Add(p) }

// readSummed fills p, and checksums each piece as it is copied, or while it is in the cache.
func (r *reader) readSummed(p []byte) (wire.Sum, error) {
	l, n := r.link, min(len(p), r.end-r.pos)
	r.sum.Sum = wire.EmptySum.AddCopy(p[:n], r.buf[r.pos:][:n])
	r.pos += n
	for p = p[n:]; len(p) > 0; p = p[n:] {
		var err error
		if piece := p[:min(len(p), 4*pieceSize)]; l.direct == nil {
			n, err = r.readPart(piece)
			r.sum.Add(piece[:n])
		} else {
			l.patience.Store(1)
			n, err = l.direct.Read(piece, &r.sum)
			err = l.waited(err)
		}
		if n == 0 && err != nil {
			return 0, err
		}
	}
	return r.sum.Sum, nil
}

// take returns the next n bytes, a few, which are valid until the next read.
func (r *reader) take(n int) ([]byte, error) {
	for r.end-r.pos < n {
		// A short read-ahead: what follows is likely to be another large message.
		r.pos, r.end = 0, copy(r.buf, r.buf[r.pos:r.end])
		got, err := r.readPart(r.buf[r.end:smallRead])
		if got == 0 && err != nil {
			return nil, err
		}
		r.filled(got)
	}
	r.pos += n
	return r.buf[r.pos-n : r.pos], nil
}

func (r *reader) discard(n int) error {
	l, buffered := r.link, min(n, r.end-r.pos)
	r.pos += buffered
	l.patience.Store(1)
	defer l.patience.Store(0)
	for n -= buffered; n > 0; n -= pullPerTick {
		if err := l.stream.Discard(min(n, pullPerTick)); err != nil {
			return readError(err)
		}
		l.progress.Store(true)
	}
	return nil
}

// readPart waits for the stream without giving up the role.
func (r *reader) readPart(p []byte) (int, error) {
	l := r.link
	l.patience.Store(1)
	n, err := l.stream.Read(p)
	return n, l.waited(err)
}

// waited ends a wait for the stream, and returns its error.
func (l *link) waited(err error) error {
	l.progress.Store(true)
	l.patience.Store(0)
	return readError(err)
}

// awaitWindow makes sure that the window has room for the message at hand. One of our own peers
// must have seen to that, which is checked if asked. Ceph knows no windows, so the reader waits.
func (r *reader) awaitWindow(check bool) error {
	l := r.link
	s := l.session
	if !r.isRequest() || !check && !s.ceph {
		return nil
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	r.commit()
	w := &s.window
	wanted := amount{w.received.bytes + cost(r.preamble.Payload()), w.received.messages + 1}
	for !wanted.within(w.granted) {
		if !s.ceph {
			return violation("a message beyond the window that was granted")
		}
		if s.link != l {
			return ErrClosed
		}
		w.wanted = wanted
		if r.publish(); !wanted.within(w.granted) && s.wait(l.ctx) != nil {
			return ErrClosed
		}
	}
	l.body = r.preamble.Payload()
	return nil
}
