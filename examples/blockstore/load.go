package main

import (
	"bytes"
	"context"
	"encoding/binary"
	"fmt"
	"sync"
	"time"

	"github.com/rdmamsgr/rdmamsgr/msgr"
)

// load writes blocks, and remembers which were acknowledged.
type load struct {
	m     *msgr.Messenger
	nodes []*msgr.Peer

	mu      sync.Mutex
	started int
	end     int64 // of the extents given out
	acked   []extent
	retries int
}

// fill gives each word of the disk a value of its own.
func fill(block []byte, offset int64) {
	for i := 0; i < len(block); i += 8 {
		binary.LittleEndian.PutUint64(block[i:], uint64(offset+int64(i)+1)*0x9e3779b97f4a7c15)
	}
}

func (l *load) next() extent {
	l.mu.Lock()
	defer l.mu.Unlock()
	e := extent{l.end, pageSize}
	if l.started%100 == 0 {
		e.Size = maxBlock
	}
	l.started++
	l.end += e.Size
	return e
}

func (l *load) acknowledged() int {
	l.mu.Lock()
	defer l.mu.Unlock()
	return len(l.acked)
}

// write stores one more block. Whether a failed call was delivered does not matter here, since
// repeating it is harmless; otherwise msgr.ErrNotDelivered and msgr.ErrUnknown would tell.
func (l *load) write(ctx context.Context) error {
	e := l.next()
	block, err := l.m.Alloc(ctx, int(e.Size))
	if err != nil {
		return err
	}
	defer block.Release()
	fill(block.Bytes(), e.Offset)
	ctx, cancel := context.WithTimeout(ctx, 2*time.Minute)
	defer cancel()
	for try := 0; ; try++ {
		leader := l.nodes[(int(e.Offset/pageSize)+try)%len(l.nodes)]
		_, err := leader.Call(ctx, msgr.Message{Type: opWrite, Front: e.front(), Buffer: block})
		if err == nil {
			l.mu.Lock()
			defer l.mu.Unlock()
			l.acked, l.retries = append(l.acked, e), l.retries+try
			return nil
		}
		if !pause(ctx, 50*time.Millisecond) {
			return fmt.Errorf("writing %+v: %w", e, err)
		}
	}
}

// verify reads every acknowledged block from one node, once writing has stopped.
func (l *load) verify(ctx context.Context, node *msgr.Peer) error {
	want := make([]byte, maxBlock)
	for _, e := range l.acked {
		got, err := node.CallBorrow(ctx, msgr.Message{Type: opRead, Front: e.front()})
		if err != nil {
			return fmt.Errorf("reading %+v from %v: %w", e, node, err)
		}
		fill(want[:e.Size], e.Offset)
		same := bytes.Equal(got.Data, want[:e.Size])
		if got.Release(); !same {
			return fmt.Errorf("%v lost the acknowledged write of %+v", node, e)
		}
	}
	return nil
}

// pause reports whether the time passed before ctx ended.
func pause(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
		return true
	case <-ctx.Done():
		return false
	}
}
