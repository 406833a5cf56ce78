package msgr

import (
	"crypto/x509"
	"io"
	"net"
	"slices"

	"github.com/rdmamsgr/rdmamsgr/config"
	"github.com/rdmamsgr/rdmamsgr/rdma"
)

// isSelf reports whether p is this messenger.
func (m *Messenger) isSelf(p *Peer) bool {
	if p.key.kind != peerNamed {
		return p.key.kind == peerSelf
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	return p.addr == m.name && m.name != "" ||
		slices.ContainsFunc(m.listeners, func(ln *rdma.Listener) bool { return ln.Addr().String() == p.addr })
}

// dialSelf returns one end of a pipe, and accepts the other. A session with oneself is thus an
// ordinary one, with the same order, limits and ownership of memory.
func (m *Messenger) dialSelf() stream {
	near, far := net.Pipe()
	m.tasks.start(func() { m.accept(pipe{far}) })
	return pipe{near}
}

// pipe is a stream within the process.
type pipe struct{ net.Conn }

func (p pipe) Abort()                             { _ = p.Close() } // cannot fail
func (p pipe) TryWrite([]byte) (int, error)       { return 0, nil }
func (p pipe) Direct() *rdma.Direct               { return nil }
func (p pipe) Transport() config.Transport        { return config.Auto }
func (p pipe) Fallback() bool                     { return false }
func (p pipe) PeerCertificate() *x509.Certificate { return nil }

func (p pipe) Info() rdma.ConnInfo {
	return rdma.ConnInfo{Local: "self", Remote: "self", Reason: "the peer is this messenger"}
}

func (p pipe) Writev(parts ...[]byte) (int, error) {
	buffers := net.Buffers(parts)
	n, err := buffers.WriteTo(p.Conn)
	return int(n), err
}

func (p pipe) WriteBuffer(b *rdma.Buffer) error {
	_, err := p.Write(b.Bytes())
	return err
}

func (p pipe) Discard(n int) error {
	_, err := io.CopyN(io.Discard, p.Conn, int64(n))
	return err
}
