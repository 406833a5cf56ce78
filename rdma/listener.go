package rdma

import (
	"container/list"
	"context"
	"errors"
	"fmt"
	"net"
	"sync"
	"time"

	"github.com/rdmamsgr/rdmamsgr/rdma/internal/cephrdma"
	"github.com/rdmamsgr/rdmamsgr/rdma/internal/socket"
)

// Listener is a net.Listener that accepts every transport on one TCP port. Handshakes run in the
// background, so a peer that stalls holds up nobody else.
type Listener struct {
	stack   *Stack
	tcp     *net.TCPListener
	ctx     context.Context // ends with Close
	cancel  context.CancelFunc
	slots   chan struct{} // one for each connection that is not yet accepted
	ready   chan *Conn
	workers sync.WaitGroup

	mu      sync.Mutex
	pending list.List // of *pending, oldest first
}

type pending struct {
	began time.Time
	evict context.CancelCauseFunc
}

var _ net.Listener = (*Listener)(nil)

// Listen listens on addr, a host and port.
func (s *Stack) Listen(addr string) (*Listener, error) {
	local, err := net.ResolveTCPAddr("tcp", addr)
	if err == nil {
		err = s.permit(local.AddrPort().Addr())
	}
	if err != nil {
		return nil, fmt.Errorf("listen on %s: %w", addr, err)
	}
	listenConfig := net.ListenConfig{KeepAliveConfig: socket.KeepAlive()}
	listenConfig.SetMultipathTCP(false) // its sockets answer TCP_INFO and SIOCOUTQ differently
	tcp, err := listenConfig.Listen(context.Background(), "tcp", local.String())
	if err != nil {
		return nil, err
	}
	l := &Listener{stack: s, tcp: tcp.(*net.TCPListener), slots: make(chan struct{}, s.cfg.MaxHandshakes), ready: make(chan *Conn)}
	l.ctx, l.cancel = context.WithCancel(context.Background())

	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed {
		l.cancel()
		return nil, errors.Join(net.ErrClosed, tcp.Close())
	}
	s.listeners[l] = struct{}{}
	s.running.Add(1)
	l.workers.Go(l.acceptSockets)
	return l, nil
}

// Accept implements net.Listener. The result is a *Conn.
func (l *Listener) Accept() (net.Conn, error) {
	c, err := l.AcceptConn()
	if err != nil {
		return nil, err
	}
	return c, nil
}

// AcceptConn waits for the next connection. Its only error is net.ErrClosed.
func (l *Listener) AcceptConn() (*Conn, error) {
	select {
	case c := <-l.ready:
		return c, nil
	case <-l.ctx.Done():
		return nil, &net.OpError{Op: "accept", Net: "rdma", Addr: l.Addr(), Err: net.ErrClosed}
	}
}

// Addr is the listener's *net.TCPAddr.
func (l *Listener) Addr() net.Addr { return l.tcp.Addr() }

// Close stops listening and aborts the connections that were not accepted. Accepted ones stay open.
func (l *Listener) Close() error {
	l.cancel()
	if err := l.tcp.Close(); err != nil {
		return err
	}
	l.workers.Wait()
	l.stack.mu.Lock()
	delete(l.stack.listeners, l)
	l.stack.mu.Unlock()
	l.stack.running.Done()
	return nil
}

func (l *Listener) acceptSockets() {
	for {
		conn, err := l.tcp.AcceptTCP()
		switch {
		case err == nil && l.takeSlot():
			l.workers.Go(func() {
				l.serve(conn)
				<-l.slots
			})
		case err == nil:
			_ = conn.Close() // nothing was written
		case errors.Is(err, net.ErrClosed):
			return
		default:
			l.stack.cfg.Log.Warn().Err(err).Msg("accept failed; check the open-file limit")
			socket.Await(l.ctx.Done(), 100*time.Millisecond)
		}
	}
}

// patience is how long a handshake is safe from being dropped to make room for another.
const patience = time.Second

var errEvicted = errors.New("the handshake was slow while others waited (MaxHandshakes)")

func (l *Listener) takeSlot() bool {
	for {
		select {
		case l.slots <- struct{}{}:
			return true
		default:
		}
		l.mu.Lock()
		if oldest := l.pending.Front(); oldest != nil && time.Since(oldest.Value.(*pending).began) > patience {
			l.pending.Remove(oldest).(*pending).evict(errEvicted)
		}
		l.mu.Unlock()
		select {
		case l.slots <- struct{}{}:
			return true
		case <-l.ctx.Done():
			return false
		case <-time.After(patience / 10):
		}
	}
}

func (l *Listener) serve(conn *net.TCPConn) {
	ctx, evict := context.WithCancelCause(l.ctx)
	defer evict(nil)
	l.mu.Lock()
	entry := l.pending.PushBack(&pending{began: time.Now(), evict: evict})
	l.mu.Unlock()
	line, err := l.stack.adopt(conn)
	var c *Conn
	if err == nil {
		c, err = line.shake(ctx, line.recognise)
	}
	l.mu.Lock()
	l.pending.Remove(entry)
	l.mu.Unlock()
	if err != nil {
		if l.ctx.Err() == nil {
			l.stack.cfg.Log.Info().Err(err).Stringer("peer", conn.RemoteAddr()).Msg("handshake failed")
		}
		return
	}
	select {
	case l.ready <- c:
	case <-l.ctx.Done():
		c.Abort()
	}
}

// recognise tells the kinds of client apart by their first bytes.
func (l *line) recognise(ctx context.Context) (*Conn, error) {
	const tlsHandshake = 0x16
	var first [3]byte
	if err := l.tcp.Peek(first[:]); err != nil {
		return nil, fmt.Errorf("the dialler sent no greeting: %w", err)
	}
	cephTCP, cephRDMA := string(first[:]) == "cep", cephrdma.Opens(first[:])
	switch secure := l.stack.security != nil; {
	case secure && first[0] != tlsHandshake:
		return nil, errors.New("the dialler did not start TLS, which this listener requires")
	case !secure && first[0] == tlsHandshake:
		return nil, errors.New("the dialler started TLS, which this listener is not configured for")
	case (cephTCP || cephRDMA) && !l.stack.cfg.Ceph:
		return nil, errors.New("the dialler is a Ceph client; set Ceph (--ceph) to accept those")
	case cephTCP:
		return l.cephOverTCP(ctx)
	case cephRDMA:
		return l.cephOverRDMA(ctx)
	}
	return l.answer(ctx)
}
