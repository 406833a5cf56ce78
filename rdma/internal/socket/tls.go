package socket

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

// TLS is a Carrier that encrypts another. crypto/tls cannot resume a write that timed out, so here
// its writes never wait: records that do not fit are kept, and sent in the background, and it is
// the next Write that waits for them.
type TLS struct {
	conn     *tls.Conn
	under    Carrier
	closed   atomic.Bool
	deadline Deadline
	wake     chan struct{} // for the writer that holds writeMu

	readMu  sync.RWMutex // lets discard wait for the readers to leave
	writeMu sync.Mutex   // keeps a write in one piece
	plain   []byte       // gathers small parts into one record

	mu       sync.Mutex // guards what follows
	records  []byte     // encrypted and not yet handed to under
	batching bool       // a writer will flush
	flushing bool       // a goroutine is handing records over
	err      error
	finish   func() error // what to do to under once the records are out
}

const (
	recordSize = 16 << 10
	// batch is how much is encrypted before it is sent.
	batch = 4 * recordSize
)

// Handshake secures under. It does not close under on an error.
func Handshake(ctx context.Context, under Carrier, cfg *tls.Config, server bool) (*TLS, error) {
	t := &TLS{under: under, wake: make(chan struct{}, 1)}
	t.deadline.Expire = t.wakeWriter
	if server {
		t.conn = tls.Server((*recordLayer)(t), cfg)
	} else {
		t.conn = tls.Client((*recordLayer)(t), cfg)
	}
	if err := t.conn.HandshakeContext(ctx); err != nil {
		return nil, fmt.Errorf("TLS handshake: %w", err)
	}
	// GetConfigForClient can replace the settings that ask for these.
	if state := t.conn.ConnectionState(); state.Version < tls.VersionTLS13 || len(state.PeerCertificates) == 0 {
		return nil, errors.New("TLS handshake: the peer must use TLS 1.3 and show a certificate")
	}
	return t, nil
}

// PeerCertificate is the peer's verified leaf.
func (t *TLS) PeerCertificate() *x509.Certificate {
	return t.conn.ConnectionState().PeerCertificates[0]
}

func (t *TLS) Read(p []byte) (int, error) {
	t.readMu.RLock()
	defer t.readMu.RUnlock()
	if t.closed.Load() {
		return 0, net.ErrClosed
	}
	n, err := t.conn.Read(p)
	if err != nil && t.closed.Load() {
		err = net.ErrClosed
	}
	return n, err
}

func (t *TLS) Write(p []byte) (int, error) { return t.write(Whole(p)) }

// Writev implements Carrier.
func (t *TLS) Writev(parts [][]byte) (int, error) { return t.write(Gather(parts)) }

func (t *TLS) write(u Unsent) (n int, err error) {
	t.writeMu.Lock()
	defer t.writeMu.Unlock()
	for {
		if _, err := t.ready(true); err != nil || u.Left == 0 {
			return n, err
		}
		piece := u.Next(batch)
		if more := min(u.Left, recordSize-len(piece)); more > 0 {
			t.plain = slices.Grow(append(t.plain[:0], piece...), more)[:len(piece)+more]
			u.Fill(t.plain[len(piece):])
			piece = t.plain
		}
		if err := t.seal(piece); err != nil {
			return n, err
		}
		if n += len(piece); u.Left == 0 {
			return n, nil
		}
	}
}

// TryWrite implements Carrier.
func (t *TLS) TryWrite(p []byte) (int, error) {
	if !t.writeMu.TryLock() {
		return 0, nil
	}
	defer t.writeMu.Unlock()
	if ok, err := t.ready(false); !ok {
		return 0, err
	}
	p = p[:min(len(p), batch)]
	if err := t.seal(p); err != nil {
		return 0, err
	}
	return len(p), nil
}

// ready reports whether the earlier records are out.
func (t *TLS) ready(wait bool) (bool, error) {
	for {
		t.mu.Lock()
		err, flushing, finishing := t.err, t.flushing, t.finish != nil
		t.mu.Unlock()
		switch {
		case t.closed.Load():
			return false, net.ErrClosed
		case t.deadline.Err() != nil:
			return false, t.deadline.Err()
		case err == nil && finishing:
			return false, ErrWriteShut
		case err != nil || !flushing || !wait:
			return err == nil && !flushing, err
		}
		<-t.wake
	}
}

func (t *TLS) wakeWriter() {
	select {
	case t.wake <- struct{}{}:
	default:
	}
}

func (t *TLS) seal(p []byte) error {
	t.mu.Lock()
	t.batching = true
	t.mu.Unlock()
	_, err := t.conn.Write(p)
	t.mu.Lock()
	defer t.mu.Unlock()
	t.batching = false
	t.flushLocked()
	if err != nil {
		return err
	}
	return t.err
}

func (t *TLS) flushLocked() {
	if t.flushing || t.err != nil || len(t.records) == 0 {
		return
	}
	n, err := t.under.TryWrite(t.records)
	if t.err = err; err != nil || n == len(t.records) {
		t.records = t.records[:0]
		return
	}
	go t.flush(t.records, n)
	t.records, t.flushing = nil, true
}

func (t *TLS) flush(records []byte, sent int) {
	for {
		_, err := t.under.Write(records[sent:])
		t.mu.Lock()
		if t.err = err; err != nil || len(t.records) == 0 {
			break
		}
		records, sent, t.records = t.records, 0, nil
		t.mu.Unlock()
	}
	t.records, t.flushing = records[:0], false
	finish := t.finish
	t.mu.Unlock()
	t.wakeWriter()
	if finish != nil {
		_ = finish() // whoever asked for it has returned
	}
}

// end sends close_notify and then calls finish, now or when the records are out.
func (t *TLS) end(finish func() error) error {
	_ = t.conn.CloseWrite() // its write cannot fail
	t.mu.Lock()
	t.flushLocked()
	t.finish = finish
	flushing := t.flushing
	t.mu.Unlock()
	t.wakeWriter()
	if flushing {
		return nil
	}
	return finish()
}

// CloseWrite implements Carrier.
func (t *TLS) CloseWrite() error {
	if t.closed.Load() {
		return net.ErrClosed
	}
	return t.end(func() error {
		if t.closed.Load() { // Close overtook this call
			return t.under.Close()
		}
		return t.under.CloseWrite()
	})
}

// Close implements Carrier.
func (t *TLS) Close() error {
	if t.closed.Swap(true) {
		return net.ErrClosed
	}
	t.deadline.Close()
	_ = t.under.SetReadDeadline(time.Unix(1, 0))
	_ = t.under.SetWriteDeadline(time.Now().Add(Linger))
	finished := make(chan struct{})
	finish := sync.OnceValue(func() error {
		defer close(finished)
		return t.under.Close()
	})
	err := t.end(finish)
	select {
	case <-finished:
	default:
		go t.discard()
		Await(finished, CloseWait) // the process may be about to exit
	}
	return err
}

// discard reads until under is closed, because the peer may be waiting to write its own last records.
func (t *TLS) discard() {
	t.readMu.Lock()
	err := t.under.SetReadDeadline(time.Time{})
	t.readMu.Unlock()
	for unread := make([]byte, recordSize); err == nil; {
		_, err = t.under.Read(unread)
	}
}

// Abort implements Carrier.
func (t *TLS) Abort() {
	t.closed.Store(true)
	t.deadline.Close()
	t.under.Abort()
	t.wakeWriter()
}

// SetReadDeadline implements Carrier.
func (t *TLS) SetReadDeadline(at time.Time) error {
	if t.closed.Load() {
		return net.ErrClosed
	}
	return t.under.SetReadDeadline(at)
}

// SetWriteDeadline implements Carrier.
func (t *TLS) SetWriteDeadline(at time.Time) error { return t.deadline.Set(at) }

// recordLayer is the net.Conn that crypto/tls sees.
type recordLayer TLS

var errTruncated = Lost(errors.New("the stream ended without TLS's close_notify"))

func (r *recordLayer) Read(p []byte) (int, error) {
	n, err := r.under.Read(p)
	if err == io.EOF { // crypto/tls would take this for a clean end
		err = errTruncated
	}
	return n, err
}

// maxRecords bounds the replies that a peer can provoke, with key updates, without reading them.
const maxRecords = 4 * batch

func (r *recordLayer) Write(p []byte) (int, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if len(r.records) > maxRecords {
		r.under.Abort()
		return 0, Lost(errors.New("the peer asks for TLS records and does not read them"))
	}
	r.records = append(r.records, p...)
	if !r.batching {
		(*TLS)(r).flushLocked()
	}
	return len(p), nil
}

// Close is called only when the handshake's context ends.
func (r *recordLayer) Close() error { r.under.Abort(); return nil }

func (*recordLayer) LocalAddr() net.Addr              { return nil }
func (*recordLayer) RemoteAddr() net.Addr             { return nil }
func (*recordLayer) SetDeadline(time.Time) error      { return nil }
func (*recordLayer) SetReadDeadline(time.Time) error  { return nil }
func (*recordLayer) SetWriteDeadline(time.Time) error { return nil }
