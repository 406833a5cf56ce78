package echo

import (
	"context"
	"encoding/binary"
	"fmt"
	"io"
	"sync/atomic"

	"github.com/rdmamsgr/rdmamsgr/rdma"
)

// streamLink sends each message with one Write.
type streamLink struct {
	ctx        context.Context
	flow       *flow
	conn       *rdma.Conn
	source     source
	pooled     bool
	background bool      // another goroutine calls receive
	echoes     *receiver // nil in sink mode
	word       [8]byte
	finishing  atomic.Bool
}

func (l *streamLink) send(seq uint64) error {
	if !l.pooled {
		_, err := l.conn.Write(l.source.bytes(seq))
		return err
	}
	b, err := l.source.buffer(l.ctx, seq)
	if err != nil {
		return err
	}
	defer b.Release()
	return l.conn.WriteBuffer(b)
}

func (l *streamLink) await(n uint64) error {
	if l.background {
		return l.flow.sleepUntil(l.ctx, n)
	}
	for l.flow.done.Load() < n {
		if err := l.receive(); err != nil {
			return err
		}
	}
	return nil
}

// receive takes in at least one echo or confirmation.
func (l *streamLink) receive() error {
	if l.echoes != nil {
		if err := l.echoes.receive(false); err != nil {
			return err
		}
		return l.flow.confirm(l.echoes.count)
	}
	if _, err := io.ReadFull(l.conn, l.word[:]); err != nil {
		return err
	}
	n := binary.LittleEndian.Uint64(l.word[:])
	if n == foundDifference {
		return fmt.Errorf("%w at the server, whose log has the place", ErrDifference)
	}
	return l.flow.confirm(n)
}
