package msgr

import (
	"cmp"
	"context"

	"github.com/rdmamsgr/rdmamsgr/msgr/internal/wire"
)

// sendLarge gives the message a chunk of its own, and fills that without the lock.
func (s *session) sendLarge(ctx context.Context, msg *Message, e *envelope, payload int) error {
	s.mu.Lock()
	err := s.admitSend(ctx, e, payload)
	if err == nil {
		s.out.bytes += payload // stands in for the chunk
		if e.exempt() {
			s.out.exemptBytes += payload
		}
	}
	epoch := s.epoch
	s.mu.Unlock()
	if err != nil {
		return err
	}

	var f largeFrame
	f.begin(s, msg, e)
	pipelined := len(f.data) > 2*pieceSize
	if !pipelined {
		f.fill(nil)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	l := s.link
	if pipelined && (l == nil || s.epoch != epoch || !s.canWriteNow(e, payload)) {
		s.mu.Unlock()
		f.fill(nil)
		pipelined = false
		s.mu.Lock()
	}
	s.out.bytes += f.chunk.cost() - payload
	if e.exempt() {
		s.out.exemptBytes -= payload
	}
	s.stats.checksummed += int64(f.checksummed)
	f.chunk.refs++
	defer s.out.unref(f.chunk)
	if s.ended != nil || s.epoch != epoch && e.exempt() {
		if e.call != nil {
			return nil // the call has its error
		}
		return notDelivered(cmp.Or(s.ended, ErrPeerRestarted))
	}
	s.out.enqueue(f.chunk, f.frame, e.level)
	if !pipelined {
		s.queued(e, payload)
		return nil
	}
	s.stats.sent++
	s.writeWhileFilling(l, &f)
	s.expectReply(e)
	return nil
}

// canWriteNow reports whether a message would be the very next bytes on the stream.
func (s *session) canWriteNow(e *envelope, payload int) bool {
	return payload <= s.peerMax && !s.writing && !s.out.unwritten() && !s.out.unsealed() && len(s.link.control) == 0 && !s.link.broken &&
		(e.exempt() || !s.credit.stalled) &&
		(e.exempt() || s.ceph || s.credit.fits(cost(payload))) && (e.call == nil || s.calls.find(e.id) != nil)
}

// writeWhileFilling overlaps copying a frame, the only one queued, with the peer's reading of it.
func (s *session) writeWhileFilling(l *link, f *largeFrame) {
	s.seal(l)
	s.writing = true
	s.mu.Unlock()
	n := f.fill(l.stream)
	s.mu.Lock()
	s.writing = false
	if s.link == l {
		s.wrote(l, n, 0)
	}
	s.flush()
}

// largeFrame is a frame that is being encoded into its own chunk.
type largeFrame struct {
	chunk       *chunk
	frame       []byte
	filled      int
	data        []byte // still to be copied
	sums        wire.Sums
	checksummed int
}

// begin encodes all that comes before the data.
func (f *largeFrame) begin(s *session, msg *Message, e *envelope) {
	var h wire.Header
	s.header(&h, msg, e)
	data, headerSize := msg.body(), wire.HeaderSize
	byReference := msg.Buffer != nil && len(data) >= minReference
	f.sums = wire.Sums{wire.EmptySum.Add(msg.Front), wire.EmptySum.Add(msg.Middle), wire.EmptySum}
	attached := maxAttached
	if e.exempt() {
		attached = maxAttachedReply
	}
	if !s.ceph && (byReference || len(msg.Front)+len(msg.Middle)+len(data) > attached) {
		headerSize, h.EarlySum = wire.LongHeaderSize, f.sums[0].Add(msg.Middle)
		if byReference {
			h.Flags |= wire.FlagPooled
		}
	}
	shape := wire.NewPreamble(wire.TagMessage, [4]int{headerSize, len(msg.Front), len(msg.Middle), len(data)})
	size := shape.Size()
	if byReference {
		size -= len(data)
		f.sums[2], f.checksummed = msg.Buffer.checksum()
		msg.Buffer.Retain()
	} else {
		f.data = data
	}
	f.chunk = s.m.chunks.get(size)
	if byReference {
		f.chunk.body = msg.Buffer
	}
	f.frame = f.chunk.mem[:size]
	f.chunk.preamble.Message(headerSize, len(msg.Front), len(msg.Middle), len(data))
	f.filled = f.chunk.preamble.PutHead(f.frame, &h, msg.Front, msg.Middle)
}

// fill copies the data and ends the frame. If given a stream, it offers that each piece, and
// returns how much it took. An error there is left for the writer goroutine to meet again.
func (f *largeFrame) fill(to stream) (written int) {
	for len(f.data) > 0 {
		piece := f.frame[f.filled:][:min(len(f.data), pieceSize)]
		f.sums[2] = f.sums[2].AddCopy(piece, f.data[:len(piece)])
		f.data = f.data[len(piece):]
		f.filled += len(piece)
		if to != nil && len(f.data) > 0 {
			n, _ := to.TryWrite(f.frame[written:f.filled])
			written += n
		}
	}
	f.chunk.preamble.PutEpilogue(f.frame[f.filled:], &f.sums)
	return written
}
