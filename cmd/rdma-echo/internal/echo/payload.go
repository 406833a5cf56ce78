package echo

import (
	"context"
	"encoding/binary"
	"fmt"

	"github.com/rdmamsgr/rdmamsgr/rdma"
)

// word is the content of message seq at a byte offset. It depends on both, so that bytes from
// another message or another place show.
func word(seq uint64, offset int) uint64 {
	return (seq+1)*0x9e3779b97f4a7c15 + uint64(offset)*0xbf58476d1ce4e5b9
}

// fill writes the content of message seq.
func fill(p []byte, seq uint64) {
	i := 0
	for ; i+8 <= len(p); i += 8 {
		binary.LittleEndian.PutUint64(p[i:], word(seq, i))
	}
	for w := word(seq, i); i < len(p); i, w = i+1, w>>8 {
		p[i] = byte(w)
	}
}

// check reports whether p is all of message seq.
func (pl plan) check(p []byte, seq uint64) error {
	if len(p) != int(pl.Size) {
		return fmt.Errorf("%w: message %d has %d bytes, not %d", ErrDifference, seq, len(p), pl.Size)
	}
	i := 0
	for i+8 <= len(p) && binary.LittleEndian.Uint64(p[i:]) == word(seq, i) {
		i += 8
	}
	for w := word(seq, i); i < len(p); i, w = i+1, w>>8 {
		if p[i] != byte(w) {
			return fmt.Errorf("%w: message %d differs at byte %d", ErrDifference, seq, i)
		}
	}
	return nil
}

// payloads is the working set that all the flows of a benchmark send from. It never changes.
type payloads struct {
	stack   *rdma.Stack
	plan    plan
	plain   []byte
	buffers []*rdma.Buffer
}

// newPayloads makes pool buffers only if it is given a stack.
func newPayloads(stack *rdma.Stack, p plan) (*payloads, error) {
	s := &payloads{stack: stack, plan: p}
	switch {
	case p.Verify, p.Pooled && stack == nil: // each message is made afresh
	case p.Pooled:
		for i := range p.slots() {
			b, err := stack.TryAlloc(int(p.Size))
			if err != nil {
				s.release()
				return nil, fmt.Errorf("the working set does not fit; raise --memory-budget: %w", err)
			}
			fill(b.Bytes(), uint64(i))
			s.buffers = append(s.buffers, b)
		}
	default:
		s.plain = make([]byte, p.slots()*int(p.Size))
		fill(s.plain, 0) // untouched pages would all be the kernel's one page of zeros
	}
	return s, nil
}

func (s *payloads) release() {
	for _, b := range s.buffers {
		b.Release()
	}
}

// source is one flow's position in the payloads.
type source struct {
	*payloads
	size, at int
	scratch  []byte // only when verifying
}

func (s *payloads) source() source {
	src := source{payloads: s, size: int(s.plan.Size)}
	if s.plan.Verify && !s.plan.Pooled {
		src.scratch = make([]byte, src.size)
	}
	return src
}

// bytes lends message seq until the next call.
func (s *source) bytes(seq uint64) []byte {
	if s.scratch != nil {
		fill(s.scratch, seq)
		return s.scratch
	}
	if s.at == len(s.plain) {
		s.at = 0
	}
	s.at += s.size
	return s.plain[s.at-s.size : s.at]
}

// buffer returns message seq with a reference that the caller releases.
func (s *source) buffer(ctx context.Context, seq uint64) (*rdma.Buffer, error) {
	if s.plan.Verify {
		b, err := s.stack.Alloc(ctx, s.size)
		if err == nil {
			fill(b.Bytes(), seq)
		}
		return b, err
	}
	b := s.buffers[seq%uint64(len(s.buffers))]
	b.Retain()
	return b, nil
}

// holder keeps the latest pool buffers, so that the pool hands out other memory and its user
// rotates through the working set.
type holder struct {
	held []releaser
	next int
}

// releaser is a pool buffer of either layer.
type releaser interface{ Release() }

func newHolder(p plan) holder {
	if !p.Pooled {
		return holder{}
	}
	return holder{held: make([]releaser, p.slots()-1)}
}

// keep takes over the caller's reference.
func (h *holder) keep(b releaser) {
	if len(h.held) > 0 {
		b, h.held[h.next] = h.held[h.next], b
		h.next = (h.next + 1) % len(h.held)
	}
	if b != nil {
		b.Release()
	}
}

// release lets go of everything, and of whatever is kept later.
func (h *holder) release() {
	for range h.held {
		h.keep(nil)
	}
	h.held = nil
}
