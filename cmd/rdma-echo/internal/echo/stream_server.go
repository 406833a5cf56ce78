package echo

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"sync"

	"golang.org/x/sync/semaphore"

	"github.com/rdmamsgr/rdmamsgr/config"
	"github.com/rdmamsgr/rdmamsgr/rdma"
)

// maxReceiveBytes bounds the heap that all clients together can make a stream server use.
const maxReceiveBytes = 2 * config.GiB

// ServeStreams serves every connection of ln until ctx ends, and closes ln.
func ServeStreams(ctx context.Context, stack *rdma.Stack, ln *rdma.Listener) error {
	var running sync.WaitGroup
	defer running.Wait()
	serving, cancel := context.WithCancel(ctx)
	defer cancel()
	context.AfterFunc(serving, func() { _ = ln.Close() })
	heap := semaphore.NewWeighted(int64(maxReceiveBytes))
	log := stack.Config().Log
	for {
		conn, err := ln.AcceptConn()
		if ctx.Err() != nil {
			return nil
		} else if err != nil {
			return err
		}
		running.Go(func() {
			defer context.AfterFunc(serving, conn.Abort)()
			err := serveStream(serving, stack, conn, heap)
			if !errors.Is(err, io.EOF) && serving.Err() == nil {
				log.Warn().Err(err).Stringer("client", conn.RemoteAddr()).Msg("stream failed")
			}
			if errors.Is(err, io.EOF) || errors.Is(err, ErrDifference) {
				_ = conn.Close()
			} else {
				conn.Abort()
			}
		})
	}
}

// serveStream returns io.EOF when the client is done.
func serveStream(ctx context.Context, stack *rdma.Stack, conn *rdma.Conn, heap *semaphore.Weighted) error {
	echoed := io.TeeReader(conn, conn)
	var opening [len(streamMagic) + 1]byte
	if _, err := io.ReadFull(echoed, opening[:]); errors.Is(err, io.ErrUnexpectedEOF) {
		return io.EOF
	} else if err != nil {
		return err
	}
	switch string(opening[:]) {
	case streamMagic + string(purposeCPU):
		return serveCPU(conn)
	case streamMagic + string(purposeBench):
	default:
		return echoBytes(conn)
	}

	encoded := plan{}.encode()
	if _, err := io.ReadFull(echoed, encoded); err != nil {
		return err
	}
	p, err := decodePlan(encoded)
	if err != nil {
		return err
	}
	if !heap.TryAcquire(int64(p.receiveBytes())) {
		return fmt.Errorf("the clients' sizes and working sets add up to more than %v", maxReceiveBytes)
	}
	defer heap.Release(int64(p.receiveBytes()))
	r := newReceiver(ctx, stack, conn, p)
	defer r.holder.release()
	if p.Sink {
		return sink(r)
	}
	for {
		if err := r.receive(true); err != nil {
			return err
		}
	}
}

// echoBytes starts with a small buffer, since most connections of a large server are idle.
func echoBytes(conn *rdma.Conn) error {
	for buf := make([]byte, 1<<10); ; {
		n, err := conn.Read(buf)
		if n > 0 {
			if _, err := conn.Write(buf[:n]); err != nil {
				return err
			}
		}
		if err != nil {
			return err
		}
		if n == len(buf) && n < 256<<10 {
			buf = make([]byte, 4*n)
		}
	}
}

func serveCPU(conn *rdma.Conn) error {
	for word := make([]byte, 8); ; {
		if _, err := io.ReadFull(conn, word); err != nil {
			return err
		}
		binary.LittleEndian.PutUint64(word, uint64(cpuTime()))
		if _, err := conn.Write(word); err != nil {
			return err
		}
	}
}

func sink(r *receiver) error {
	word, batch := make([]byte, 8), uint64(r.plan.Batch)
	confirm := func(n uint64) error {
		binary.LittleEndian.PutUint64(word, n)
		_, err := r.conn.Write(word)
		return err
	}
	for due := batch; ; {
		if err := r.receive(false); errors.Is(err, ErrDifference) {
			return errors.Join(err, confirm(foundDifference))
		} else if err != nil {
			return err
		}
		if r.count >= due {
			whole := r.count - r.count%batch
			if err := confirm(whole); err != nil {
				return err
			}
			due = whole + batch
		}
	}
}
