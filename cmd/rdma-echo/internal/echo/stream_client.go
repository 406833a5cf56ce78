package echo

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"sync"
	"time"

	"github.com/rdmamsgr/rdmamsgr/config"
	"github.com/rdmamsgr/rdmamsgr/rdma"
)

// dialStream returns a connection that ends with ctx.
func dialStream(ctx context.Context, stack *rdma.Stack, addr string, purpose byte, extra []byte) (*rdma.Conn, error) {
	conn, err := stack.Dial(ctx, addr)
	if err != nil {
		return nil, fmt.Errorf("%w: %w", ErrConnect, err)
	}
	context.AfterFunc(ctx, conn.Abort)
	opening := append(append([]byte(streamMagic), purpose), extra...)
	answer := make([]byte, len(opening))
	err = conn.SetDeadline(time.Now().Add(stack.Config().HandshakeTimeout))
	if err == nil {
		_, err = conn.Write(opening)
	}
	if err == nil {
		_, err = io.ReadFull(conn, answer)
	}
	if err == nil && !bytes.Equal(answer, opening) {
		err = errors.New("it sent something else")
	}
	if err != nil {
		conn.Abort()
		return nil, fmt.Errorf("%w: %s does not echo (%w); give both ends the same --api", ErrConnect, addr, err)
	}
	return conn, conn.SetDeadline(time.Time{})
}

// CatStream is a CatFunc for streams.
func CatStream(ctx context.Context, cfg config.Config, addr string, in io.Reader, out io.Writer) error {
	stack, err := rdma.Open(cfg)
	if err != nil {
		return fmt.Errorf("%w: %w", ErrConnect, err)
	}
	defer stack.Close()
	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	conn, err := dialStream(ctx, stack, addr, purposeCopy, nil)
	if err != nil {
		return err
	}
	total := make(chan int64, 1)
	go func() { // may outlive the call, since a read of a terminal cannot be cancelled
		sent, err := pipe(conn, in)
		if err == nil {
			total <- sent
			err = conn.CloseWrite()
		}
		if err != nil {
			fail(err)
		}
	}()
	received, err := pipe(out, conn)
	if err != nil {
		fail(err)
		return context.Cause(ctx)
	}
	select {
	case sent := <-total:
		if sent != received {
			return fmt.Errorf("%w: sent %d bytes and got back %d", ErrDifference, sent, received)
		}
		return conn.Close()
	default:
		return fmt.Errorf("the server ended the stream after %d bytes, before the input ended", received)
	}
}

// pipe hides ReadFrom and WriteTo, whose fallbacks would bring their own small buffers.
func pipe(to io.Writer, from io.Reader) (int64, error) {
	return io.CopyBuffer(struct{ io.Writer }{to}, struct{ io.Reader }{from}, make([]byte, catChunk))
}

const catChunk = 256 << 10

type streamClient struct {
	*bench
	stack    *rdma.Stack
	addr     string
	payloads *payloads
	control  *rdma.Conn
	links    []*streamLink
	readers  sync.WaitGroup
}

func openStreamClient(b *bench, cfg config.Config, addr string) (client, error) {
	stack, err := rdma.Open(cfg)
	if err != nil {
		return nil, fmt.Errorf("%w: %w", ErrConnect, err)
	}
	// An echo needs a buffer of its own beside the one that was sent.
	if budget := stack.Config().MemoryBudget; b.Pooled && !b.plan.Sink && 2*max(b.Size, b.WorkingSet) >= budget {
		_ = stack.Close()
		return nil, fmt.Errorf("the pool buffers and their echoes do not fit %v; raise --memory-budget", budget)
	}
	c := &streamClient{bench: b, stack: stack, addr: addr}
	if c.control, err = dialStream(b.ctx, stack, addr, purposeCPU, nil); err == nil {
		c.payloads, err = newPayloads(stack, b.plan)
	}
	if err != nil {
		_ = stack.Close()
		return nil, err
	}
	return c, nil
}

func (c *streamClient) connect(flows []*flow) error {
	conn, err := dialStream(c.ctx, c.stack, c.addr, purposeBench, c.plan.encode())
	if err != nil {
		return err
	}
	l := &streamLink{ctx: c.ctx, flow: flows[0], conn: conn, source: c.payloads.source(), pooled: c.Pooled}
	l.flow.link = l
	c.links = append(c.links, l)
	if !c.plan.Sink {
		l.echoes = newReceiver(c.ctx, c.stack, conn, c.plan)
	}
	// The sender reads for itself only where the server can never be stuck writing to it: one
	// echo at a time, or a few confirmations.
	if l.background = c.plan.Depth > 1 && (!c.plan.Sink || c.Rate != 0); l.background {
		c.readers.Go(func() {
			err := l.receive()
			for err == nil {
				err = l.receive()
			}
			if !errors.Is(err, io.EOF) || !l.finishing.Load() {
				c.failed(err)
			}
		})
	}
	return nil
}

func (c *streamClient) path() (config.Transport, string) {
	return c.links[0].conn.Transport(), c.links[0].conn.Reason()
}

func (c *streamClient) serverCPU() time.Duration {
	word := make([]byte, 8)
	_ = c.control.SetDeadline(time.Now().Add(cpuTimeout))
	if _, err := c.control.Write(word); err != nil {
		return 0
	}
	if _, err := io.ReadFull(c.control, word); err != nil {
		return 0
	}
	return time.Duration(binary.LittleEndian.Uint64(word))
}

const cpuTimeout = 3 * time.Second

// finish ends each stream cleanly, which also shows that nothing more was on its way.
func (c *streamClient) finish() error {
	defer time.AfterFunc(c.Timeout, func() { c.failed(errors.New("the server did not end its streams")) }).Stop()
	for _, l := range c.links {
		l.finishing.Store(true)
		if err := l.conn.CloseWrite(); err != nil {
			return err
		}
	}
	c.readers.Wait()
	for _, l := range c.links {
		n, err := l.conn.Read(l.word[:])
		if n > 0 || l.flow.done.Load() != l.flow.sent || l.echoes != nil && l.echoes.start != l.echoes.end {
			return fmt.Errorf("%w: more came back than the %d messages sent", ErrDifference, l.flow.sent)
		} else if !errors.Is(err, io.EOF) {
			return err
		}
		_ = l.conn.Close()
	}
	_ = c.control.Close()
	return nil
}

func (c *streamClient) close() {
	c.fail(errFinished) // aborts the connections
	c.readers.Wait()
	for _, l := range c.links {
		if l.echoes != nil {
			l.echoes.holder.release()
		}
	}
	c.payloads.release()
	_ = c.stack.Close()
}
