// Package stream turns a queue pair and the TCP socket beside it into a byte stream, with credits.
// It is the same code on every provider.
//
// Locks, in order: readMu or writeMu, flowMu, then either inMu or the link's post lock. The poller
// takes only the last two, which nobody holds while waiting.
package stream

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/rdmamsgr/rdmamsgr/dispatcher"
	"github.com/rdmamsgr/rdmamsgr/perf"
	"github.com/rdmamsgr/rdmamsgr/rdma/internal/pool"
	"github.com/rdmamsgr/rdmamsgr/rdma/internal/socket"
	"github.com/rdmamsgr/rdmamsgr/verbs"
)

func violation(format string, args ...any) error {
	return fmt.Errorf("the peer broke the stream protocol: "+format, args...)
}

// Env is what the streams of one stack share.
type Env struct {
	Pool    *pool.Pool
	Metrics *perf.Set
}

// Stream is one end of a connection. Its methods are safe for concurrent use.
type Stream struct {
	// Fixed at construction, or by Start.
	env    Env
	rooms  *Rooms
	link   *dispatcher.Link
	device verbs.Device
	caps   verbs.Caps
	pulls  bool           // both ends can pull pool buffers
	socket socket.Carrier // nil until Start
	probed chan struct{}
	dead   chan struct{} // closed by Ended, after cause is set
	reaped chan struct{}
	cause  error

	reader
	_ [64]byte
	inbox
	_ [64]byte
	flow
	writer
	lending
	ending

	readDeadline, writeDeadline socket.Deadline
	noticeMu                    sync.Mutex // orders writes to socket
}

// New makes a stream on a fresh QP. The caller connects it, and ends it with Close or Abort.
func New(env Env, d *dispatcher.Dispatcher, rooms *Rooms) (*Stream, error) {
	s := &Stream{
		env: env, rooms: rooms, device: d.Device(), caps: *d.Caps(),
		probed: make(chan struct{}), dead: make(chan struct{}), reaped: make(chan struct{}),
	}
	s.room, s.window, s.grantAt = verbs.MinRoom, verbs.MinRoom, verbs.MinRoom/2
	s.aimLocked(verbs.MinRoom)
	s.allowed, s.granted, s.grantedSent, s.creditLimit = verbs.MinRoom, verbs.MinRoom, verbs.MinRoom, verbs.MinRoom
	s.readDeadline.Expire, s.writeDeadline.Expire = s.wakeReaders, s.wakeWriter
	_, err := d.Open(verbs.QPConfig{}, func(l *dispatcher.Link) dispatcher.Handler {
		s.link = l
		s.readable.Init(l.Shard)
		s.watchable.Init(l.Shard)
		s.writable.Init(l.Shard)
		s.pulledIn.Init(l.Shard)
		env.Metrics.Attach(s)
		return (*handler)(s)
	})
	if err != nil {
		return nil, err
	}
	return s, nil
}

// Shard is what polls for the stream.
func (s *Stream) Shard() *dispatcher.Shard { return s.link.Shard }

// Prepare returns what the peer needs in order to connect.
func (s *Stream) Prepare(path verbs.Path) (verbs.Endpoint, error) { return s.link.Prepare(path) }

// Connect joins the stream to its peer. pulls says that both ends can pull pool buffers.
func (s *Stream) Connect(ctx context.Context, peer verbs.Endpoint, pulls bool) error {
	s.inMu.Lock()
	s.pulls = pulls
	s.inMu.Unlock()
	err := s.link.Connect(ctx, peer)
	s.link.Lock()
	s.connected = err == nil
	s.link.Unlock()
	return err
}

// SendProbe sends one message of full size, which shows up a path that is narrower than its ends.
func (s *Stream) SendProbe() error {
	size := verbs.BaseCost - s.caps.RoomOverhead - headerSize
	s.link.Lock()
	defer s.link.Unlock()
	if err := s.writeErrLocked(); err != nil {
		return err
	}
	chunk, ok := s.bufferForLocked(size)
	if !ok {
		return errors.New("no send buffer for the probe")
	}
	s.queueRecordLocked(chunk, kindProbe, 0, make([]byte, size))
	return s.ringLocked()
}

// AwaitProbe waits for the peer's probe.
func (s *Stream) AwaitProbe(ctx context.Context) error {
	select {
	case <-s.probed:
	case <-s.dead:
		return s.cause
	case <-ctx.Done():
		return context.Cause(ctx)
	}
	s.readMu.Lock()
	defer s.readMu.Unlock()
	if s.refill() == nil && s.next < len(s.queue) {
		s.consume() // the probe, which is always first
		s.releaseConsumed()
	}
	return nil
}

// Start hands over the socket, once both ends have accepted the stream. done is called when the
// stream has ended and given everything back.
func (s *Stream) Start(conn socket.Carrier, done func()) {
	s.noticeMu.Lock()
	s.socket = conn
	s.noticeMu.Unlock()
	s.link.Established()
	go func() {
		s.watch()
		<-s.reaped
		done()
	}()
}

// Info is a stream's state at one moment.
type Info struct {
	Device                                    string
	SendCredit, ReceiveRoom, Unread, Inflight int
	Err                                       error
}

// Info returns the stream's state.
func (s *Stream) Info() Info {
	info := Info{Device: s.caps.Name, Inflight: s.link.Inflight()}
	s.flowMu.Lock()
	info.ReceiveRoom = s.window
	s.inMu.Lock()
	info.Unread = max(0, s.window-int(s.allowed-s.arrived))
	s.inMu.Unlock()
	s.flowMu.Unlock()
	s.link.Lock()
	info.SendCredit, info.Err = s.creditLocked(), s.link.Err()
	s.link.Unlock()
	return info
}

// Count implements perf.Source.
func (s *Stream) Count(c *perf.Counts) {
	s.flowMu.Lock()
	c[perf.ReceiveRoomBytes] += int64(s.room)
	c[perf.CopiedBytes] += s.copiedIn
	c[perf.PulledBytes] += s.pulledBytes
	c[perf.RxBytes] += s.pulledBytes
	s.flowMu.Unlock()

	s.inMu.Lock()
	c[perf.RxChunks] += s.messagesIn
	c[perf.RxBytes] += s.bytesIn
	s.inMu.Unlock()

	s.link.Lock()
	defer s.link.Unlock()
	s.link.Count(c)
	c[perf.TxChunks] += s.messagesOut
	c[perf.TxBytes] += s.copiedOut + s.lentBytes
	c[perf.CopiedBytes] += s.copiedOut
	c[perf.CreditStalls] += s.creditStalls
	c[perf.TxMemoryStalls] += s.memoryStalls
	c[perf.TxPartialWrites] += s.partialWrites
	if s.writerWaits {
		c[perf.StalledWriters]++
	}
}

// SetReadDeadline is that of net.Conn.
func (s *Stream) SetReadDeadline(at time.Time) error { return s.readDeadline.Set(at) }

// SetWriteDeadline is that of net.Conn.
func (s *Stream) SetWriteDeadline(at time.Time) error { return s.writeDeadline.Set(at) }
