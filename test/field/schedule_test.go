package field

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"flag"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"sync/atomic"
	"testing"
	"time"

	"github.com/rdmamsgr/rdmamsgr/msgr"
	"github.com/rdmamsgr/rdmamsgr/rdma"
	"github.com/rdmamsgr/rdmamsgr/test/rig"
	"github.com/rdmamsgr/rdmamsgr/verbs/verbstest"
)

var (
	schedules = flag.Int("schedules", 0, "how many seeded schedules each test runs; by default a few")
	firstSeed = flag.Uint64("seed", 1, "the seed of the first schedule")
)

func eachSchedule(t *testing.T, few int, test func(t *testing.T, seed uint64)) {
	if *schedules > 0 {
		few = *schedules
	}
	for seed := *firstSeed; seed < *firstSeed+uint64(few); seed++ {
		if !t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) { test(t, seed) }) {
			t.Fatalf("repeat it with -run '^%s$' -seed %d -schedules 1", t.Name(), seed)
		}
	}
}

// sizeFrom favours no scale: inline, one buffer, many, and enough to be pulled.
func sizeFrom(r *rand.Rand) int {
	return 1 + r.IntN([...]int{16, 256, 9000, 40 << 10, 300 << 10}[r.IntN(5)])
}

// transfer echoes pieces through c, by every kind of write and read, and then ends it. An error
// other than errCorrupt means that all that arrived before it was right.
func transfer(stack *rdma.Stack, c *rdma.Conn, seed uint64, pieces int) error {
	r := rand.New(rand.NewPCG(seed, 3))
	var sent [][]byte
	for i := range pieces {
		sent = append(sent, pattern(seed+uint64(i), sizeFrom(r)))
	}
	withBuffer := func(n int, use func(*rdma.Buffer) error) error {
		b, err := stack.TryAlloc(n)
		if err != nil {
			return err
		}
		defer b.Release()
		return use(b)
	}
	write := func(how int, piece []byte) (err error) {
		switch how {
		case 0:
			_, err = c.Write(piece)
		case 1:
			_, err = c.Writev(piece[:len(piece)/3], piece[len(piece)/3:])
		default:
			err = withBuffer(len(piece), func(b *rdma.Buffer) error { copy(b.Bytes(), piece); return c.WriteBuffer(b) })
		}
		return err
	}
	read := func(how int, piece []byte) error {
		if how == 0 {
			return expect(c, piece)
		}
		return withBuffer(len(piece), func(b *rdma.Buffer) error {
			err := c.ReadBuffer(b)
			if err == nil && !bytes.Equal(b.Bytes(), piece) {
				return errCorrupt
			}
			return err
		})
	}

	written := make(chan error, 1)
	go func() {
		for i, piece := range sent {
			if err := write((int(seed)+i)%4, piece); err != nil {
				c.Abort()
				written <- err
				return
			}
		}
		written <- c.CloseWrite()
	}()
	var err error
	for i := 0; i < len(sent) && err == nil; i++ {
		err = read(r.IntN(2), sent[i])
	}
	if err == nil {
		if n, end := c.Read(make([]byte, 1)); n > 0 {
			err = errCorrupt
		} else if end != io.EOF {
			err = end
		}
	}
	if err != nil {
		c.Abort()
	}
	defer c.Close()
	return errors.Join(err, <-written)
}

// serveBuffers echoes with pool buffers of its own, so that bodies are pulled in both directions.
func (w *world) serveBuffers() {
	echoOnce := func(c *rdma.Conn, scratch []byte) error {
		n, err := c.Read(scratch)
		if err != nil {
			return err
		}
		b, err := w.server.Alloc(context.Background(), n)
		if err != nil {
			return err
		}
		defer b.Release()
		copy(b.Bytes(), scratch)
		return c.WriteBuffer(b)
	}
	w.serving.Go(func() {
		for c, err := w.listener.AcceptConn(); err == nil; c, err = w.listener.AcceptConn() {
			w.serving.Go(func() {
				var err error
				for scratch := make([]byte, 128<<10); err == nil; {
					err = echoOnce(c, scratch)
				}
				if err != io.EOF {
					c.Abort()
				}
				_ = c.Close()
			})
		}
	})
}

// testStreamSchedule lets a stream break only under faults, and then only with an error.
func testStreamSchedule(t *testing.T, g ground, o verbstest.Options) {
	g.cfg.NoSpin, g.cfg.Shards = o.Seed%5 == 0, 1+int(o.Seed%7/5)
	faulty := o.QPFaultEvery > 0
	if g.cfg.HandshakeTimeout = rig.Patience; faulty { // where a lost probe is waited for
		g.cfg.HandshakeTimeout = time.Duration(rig.Scaled(1, 5)) * time.Second
	}
	w := newWorld(t, g, &o)
	w.serveBuffers()
	together(t, 3, func(i int) error {
		for round := range 2 {
			c, err := w.tryDial()
			if err != nil && faulty {
				continue
			} else if err != nil {
				return err
			}
			err = transfer(w.client, c, o.Seed<<4|uint64(2*i+round), 8)
			for _, never := range []error{errCorrupt, os.ErrDeadlineExceeded, io.EOF, io.ErrUnexpectedEOF} {
				if errors.Is(err, never) {
					return err
				}
			}
			if err != nil && !faulty {
				return err
			}
		}
		return nil
	})
	w.settle(0)
}

func TestStreamsOnSoundNICsLoseNothing(t *testing.T) {
	eachSchedule(t, 10, func(t *testing.T, seed uint64) { testStreamSchedule(t, shm(), verbstest.Mix(seed)) })
}

func TestStreamsUnderFaultsEndInErrorsAndNeverInWrongBytes(t *testing.T) {
	eachSchedule(t, 20, func(t *testing.T, seed uint64) { testStreamSchedule(t, shm(), verbstest.FaultyMix(seed)) })
}

// correspondent is a messenger that sends numbered messages, and checks those that it receives.
type correspondent struct {
	*msgr.Messenger
	address string
	next    atomic.Uint64
}

const numbered msgr.Type = 1000

func newCorrespondent(t *testing.T, g ground, opts ...rdma.Option) *correspondent {
	m, err := msgr.New(g.cfg, opts...)
	rig.Must(t, err)
	t.Cleanup(func() { rig.Must(t, m.Close()) })
	c := &correspondent{Messenger: m}
	m.Handle(numbered, func(_ context.Context, r *msgr.Request) error {
		n := binary.LittleEndian.Uint64(r.Front)
		if want := c.next.Load(); n != want || !bytes.Equal(r.Data, pattern(n, int(binary.LittleEndian.Uint64(r.Front[8:])))) {
			t.Errorf("message %d came, or came changed, where %d was due", n, want)
		}
		c.next.Store(n + 1)
		return nil
	})
	c.address, err = m.Listen(g.address)
	rig.Must(t, err)
	return c
}

// tell sends the messages numbered from to end, and waits until they are handled.
func (c *correspondent) tell(peer *correspondent, seed, from, end uint64) error {
	ctx, cancel := context.WithTimeout(context.Background(), rig.Patience)
	defer cancel()
	r := rand.New(rand.NewPCG(seed, 4))
	for n := from; n < end; n++ {
		m := msgr.Message{Type: numbered, Data: pattern(n, sizeFrom(r))}
		m.Front = binary.LittleEndian.AppendUint64(binary.LittleEndian.AppendUint64(nil, n), uint64(len(m.Data)))
		if r.IntN(2) == 0 {
			var err error
			if m.Buffer, err = c.Alloc(ctx, len(m.Data)); err != nil {
				return err
			}
			copy(m.Buffer.Bytes(), m.Data)
			m.Data = nil
		}
		err := c.Send(ctx, peer.address, m)
		if m.Release(); err != nil {
			return err
		}
	}
	for ; peer.next.Load() != end; time.Sleep(time.Millisecond) {
		if ctx.Err() != nil {
			return fmt.Errorf("%d of %d messages arrived", peer.next.Load(), end)
		}
	}
	return nil
}

// testMessageSchedule has two messengers dial each other at once, so that handshakes cross too.
func testMessageSchedule(t *testing.T, g ground, seed uint64) {
	rig.NoLeaks(t)
	g.cfg.HandshakeTimeout = time.Duration(rig.Scaled(1, 5)) * time.Second // a lost probe is waited for
	// Where one request in 50 fails, a large message needs dozens of links to get through whole.
	g.cfg.MaxBackoff = 20 * time.Millisecond
	wrap := rdma.WrapDevices(verbstest.New(t, verbstest.FaultyMix(seed)).Wrap)
	ends := []*correspondent{newCorrespondent(t, g, wrap), newCorrespondent(t, g, wrap)}
	together(t, 2, func(i int) error { return ends[i].tell(ends[1-i], 2*seed+uint64(i), 0, 20) })
}

func TestMessagesUnderFaultsArriveOnceAndInOrder(t *testing.T) {
	eachSchedule(t, 8, func(t *testing.T, seed uint64) { testMessageSchedule(t, shm(), seed) })
}
