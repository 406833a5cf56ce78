package msgr

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"slices"

	"github.com/rdmamsgr/rdmamsgr/msgr/internal/wire"
	"github.com/rdmamsgr/rdmamsgr/perf"
)

// step is a point in a handshake, just before a side reads.
type step uint8

const (
	stepDialBanner step = iota
	stepDialHello
	stepDialAuth
	stepDialSignature
	stepDialIdent     // CLIENT_IDENT is written
	stepDialReconnect // SESSION_RECONNECT is written
	stepAcceptBanner
	stepAcceptHello
	stepAcceptAuth
	stepAcceptSignature
	stepAcceptSession
	stepAcceptIdent     // before SERVER_IDENT is written
	stepAcceptReconnect // before SESSION_RECONNECT_OK is written
	numSteps
)

const (
	// maxHandshakePayload bounds a frame before the session is open.
	maxHandshakePayload = 16 << 10
	// maxRounds bounds the refusals and retries on one stream.
	maxRounds = 16
)

// handshake takes a stream from its banners to a session. Frames are gathered until it has to wait
// for the peer, so the two sides take strict turns: three round trips in all.
type handshake struct {
	m       *Messenger
	stream  stream
	dialled bool
	ctx     context.Context // its end aborts the stream
	cancel  context.CancelFunc
	disarm  func() bool
	in      *bufio.Reader
	out     []byte

	peer   *wire.Extension // nil if the peer is Ceph
	entity Entity          // the peer's
	seenAs wire.Addr       // our address, as the peer sees it
	shared bool            // either side may dial this session
	policy Policy
}

// newHandshake must be followed by close.
func (m *Messenger) newHandshake(ctx context.Context, st stream, dialled bool) *handshake {
	h := &handshake{m: m, stream: st, dialled: dialled, in: bufio.NewReaderSize(st, smallRead/2)}
	h.ctx, h.cancel = context.WithTimeout(ctx, m.cfg.HandshakeTimeout)
	h.disarm = context.AfterFunc(h.ctx, st.Abort)
	return h
}

// close ends the stream unless a link has taken it, and returns err with the reason for an abort.
func (h *handshake) close(err error) error {
	defer h.cancel()
	if h.disarm() {
		_ = h.stream.Close() // not Abort, so that a refusal arrives
	} else if err != nil && errors.Is(h.ctx.Err(), context.DeadlineExceeded) {
		h.m.perf.Add(perf.ReadyTimeouts, 1)
		return fmt.Errorf("%w: the handshake took more than %v (HandshakeTimeout)", ErrTimeout, h.m.cfg.HandshakeTimeout)
	}
	return err
}

// unread is what has arrived after the handshake's last frame.
func (h *handshake) unread() []byte {
	b, _ := h.in.Peek(h.in.Buffered()) // cannot fail
	return b
}

func (h *handshake) send(tag wire.Tag, payload []byte) { h.out = wire.AppendFrame(h.out, tag, payload) }

func (h *handshake) sendWord(tag wire.Tag, word uint64) { h.out = wire.AppendWords(h.out, tag, word) }

func (h *handshake) flush() error {
	if len(h.out) == 0 {
		return nil
	}
	_, err := h.stream.Write(h.out)
	h.out = h.out[:0]
	return err
}

func (h *handshake) reach(at step) error {
	if hook := h.m.stepHook.Load(); hook != nil {
		return (*hook)(at)
	}
	return nil
}

// await is the start of a step. Our frames go out unless the peer's next one is here already.
func (h *handshake) await(at step) error {
	if h.in.Buffered() == 0 {
		if err := h.flush(); err != nil {
			return err
		}
	}
	return h.reach(at)
}

// read appends n bytes of the stream to b.
func (h *handshake) read(b []byte, n int) ([]byte, error) {
	b = append(b, make([]byte, n)...)
	_, err := io.ReadFull(h.in, b[len(b)-n:])
	if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
		err = fmt.Errorf("the peer closed the stream during the messenger's handshake: %w", err)
	}
	return b, err
}

func (h *handshake) readBanner(at step) error {
	if err := h.await(at); err != nil {
		return err
	}
	prefix, err := h.read(nil, wire.BannerPrefixSize)
	if err != nil {
		return err
	}
	size, err := wire.ParseBannerPrefix(prefix)
	if err != nil {
		return err
	}
	payload, err := h.read(nil, size)
	if err != nil {
		return err
	}
	b, err := wire.ParseBanner(payload)
	switch {
	case err != nil:
		return err
	case b.Supported&wire.Revision21 == 0:
		return fmt.Errorf("%w: the peer speaks only msgr2.0; it needs Ceph 14.2.11, 15.2.5 or later", ErrFeatures)
	case b.Required&^wire.Revision21 != 0:
		return fmt.Errorf("%w: the peer requires the protocol features %#x", ErrFeatures, b.Required)
	}
	h.peer = b.Extension
	return nil
}

// sendBanner adds what every extension carries to x, which is nil towards Ceph.
func (h *handshake) sendBanner(x *wire.Extension) {
	if x != nil {
		x.Instance, x.MaxMessage = h.m.instance, uint32(h.m.cfg.MaxMessage)
	}
	h.out = wire.Banner{Supported: wire.Revision21, Required: wire.Revision21, Extension: x}.Append(h.out)
}

// readFrame returns the next frame, which must have one of the given tags.
func (h *handshake) readFrame(at step, tags ...wire.Tag) (wire.Tag, []byte, error) {
	if err := h.await(at); err != nil {
		return 0, nil, err
	}
	frame, err := h.read(nil, wire.PreambleSize)
	if err != nil {
		return 0, nil, err
	}
	p, err := wire.ParsePreamble((*[wire.PreambleSize]byte)(frame))
	if err != nil {
		return 0, nil, err
	}
	if !slices.Contains(tags, p.Tag) || p.Count > 1 || p.Len[0] > maxHandshakePayload {
		return 0, nil, violation("a frame of %d bytes with tag %d where the handshake needs one of %d", p.Size(), p.Tag, tags)
	}
	if frame, err = h.read(frame, p.Size()-len(frame)); err != nil {
		return 0, nil, err
	}
	payload, err := p.First(frame)
	return p.Tag, payload, err
}

func (h *handshake) sendHello(as Entity, peer wire.Addr) {
	h.send(wire.TagHello, wire.Hello{Entity: uint8(as), Peer: peer}.Payload())
}

func (h *handshake) readHello(at step, lane Lane) error {
	_, payload, err := h.readFrame(at, wire.TagHello)
	if err != nil {
		return err
	}
	hello, err := wire.ParseHello(payload)
	h.entity, h.seenAs = Entity(hello.Entity), hello.Peer
	h.policy = h.m.policy(h.entity, lane, h.dialled && h.peer == nil)
	return err
}

// exchangeSignatures is a formality: without a session key both are zero.
func (h *handshake) exchangeSignatures(at step) error {
	h.send(wire.TagAuthSignature, make([]byte, wire.SignatureSize))
	_, _, err := h.readFrame(at, wire.TagAuthSignature)
	return err
}

// ident is CLIENT_IDENT or SERVER_IDENT without addresses. Its global sequence number is later than
// that of any handshake so far.
func (h *handshake) ident(cookie uint64) wire.Ident {
	ident := wire.Ident{GID: -1, GlobalSeq: h.m.globalSeq.Add(1), Supported: h.policy.Offers, Required: h.policy.Requires, Cookie: cookie}
	if h.peer == nil {
		ident.Supported, ident.Required = wire.CephFeatures, 0
	}
	if h.policy.Lossy {
		ident.Flags = wire.IdentLossy
	}
	return ident
}

// missingFeatures returns the bits that one side requires and the other does not offer.
func (h *handshake) missingFeatures(theirs wire.Ident) uint64 {
	if h.peer == nil {
		return 0
	}
	return h.policy.Requires&^theirs.Supported | theirs.Required&^h.policy.Offers
}

// peerInstance tells the runs of a peer apart.
func (h *handshake) peerInstance() uint64 {
	if h.peer == nil {
		return 0 // Ceph changes its address instead
	}
	return h.peer.Instance
}

// vouchesFor reports whether the peer may go by name: under TLS its certificate must cover it.
func (h *handshake) vouchesFor(name string) bool {
	host, _, err := net.SplitHostPort(name)
	cert := h.stream.PeerCertificate()
	return err == nil && (cert == nil || cert.VerifyHostname(host) == nil)
}

// takeTurn waits until the session's last link is gone.
func (h *handshake) takeTurn(s *session) error {
	select {
	case s.turn <- struct{}{}:
		return nil
	case <-h.ctx.Done():
		return h.ctx.Err()
	}
}

var errSuperseded = errors.New("another stream took over the session")

// supersede stops the handshake that was to give the session its next link, and returns the number
// that the next such handshake goes by.
func (s *session) supersede() uint64 {
	if s.abandon != nil {
		s.abandon()
		s.abandon = nil
	}
	s.attempt++
	return s.attempt
}

// finish hands the stream to the session. The caller holds s.mu and the turn, and knows that the
// peer has received up to the given sequence number.
func (h *handshake) finish(s *session, received uint64) error {
	if err := s.acknowledge(received); err != nil {
		s.endLocked(err)
		return err
	}
	if !h.disarm() {
		return h.ctx.Err()
	}
	s.abandon = nil
	s.attach(h)
	return nil
}

func socketAddr(a net.Addr) netip.AddrPort {
	ip, _ := netip.ParseAddrPort(a.String()) // a pipe has none
	return netip.AddrPortFrom(ip.Addr().Unmap().WithZone(""), ip.Port())
}
