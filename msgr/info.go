package msgr

import (
	"cmp"
	"crypto/x509"
	_ "embed"
	"html/template"
	"net/http"
	"slices"

	"github.com/rdmamsgr/rdmamsgr/rdma"
)

// State is what a session is doing about its stream.
type State string

// The states.
const (
	StateConnected  State = "connected"
	StateConnecting State = "connecting"
	StateStandby    State = "standby" // it waits for the peer to dial, or for something to send
)

// SessionInfo is a snapshot of one session.
type SessionInfo struct {
	Peer        *Peer
	Lane        Lane
	State       State
	Lossy, Ceph bool
	Stream      rdma.ConnInfo     // zero unless connected
	Certificate *x509.Certificate // the peer's; nil without TLS or a stream

	Sent, Received int64 // messages
	Unacknowledged int64 // messages written, and kept for replay
	QueuedBytes    int64 // memory of those and of the messages not yet written
	Calls          int   // our calls that wait for a reply
	Handling       int64 // messages that wait for a queued handler or are in one
	HandlingBytes  int64
	SendWindow     int64 // bytes that we may send before the peer grants more
	ReceiveWindow  int64 // bytes that the peer may
	Throttled      bool  // a message waits for the peer's grant
	LastError      error // of a stream or a dial, even if the session has recovered
}

// Sessions describes every session, ordered by peer and lane.
func (m *Messenger) Sessions() []SessionInfo { return describe(m.allSessions()) }

// Sessions describes the sessions with this peer, ordered by lane.
func (p *Peer) Sessions() []SessionInfo { return describe(slices.Collect(p.current().eachSession)) }

func describe(sessions []*session) []SessionInfo {
	var infos []SessionInfo
	for _, s := range sessions {
		if info, live := s.info(); live {
			infos = append(infos, info)
		}
	}
	slices.SortFunc(infos, func(a, b SessionInfo) int {
		return cmp.Or(cmp.Compare(a.Peer.addr, b.Peer.addr), cmp.Compare(a.Lane, b.Lane))
	})
	return infos
}

func (s *session) info() (info SessionInfo, live bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	info = SessionInfo{
		Peer: s.peer, Lane: s.lane, State: StateStandby, Lossy: s.policy.Lossy, Ceph: s.ceph,
		Sent: s.stats.sent, Received: s.stats.received, Unacknowledged: int64(s.out.seq - s.out.acked),
		QueuedBytes: int64(s.out.bytes), Calls: s.calls.pending,
		Handling: s.window.held.messages, HandlingBytes: s.window.held.bytes,
		SendWindow:    s.credit.limit.bytes - s.credit.spent.bytes,
		ReceiveWindow: s.window.granted.bytes - s.window.received.bytes,
		Throttled:     s.credit.stalled, LastError: s.lastErr,
	}
	if l := s.link; l != nil {
		info.State, info.Stream, info.Certificate = StateConnected, l.stream.Info(), l.stream.PeerCertificate()
	} else if s.dialling || s.accepting > 0 {
		info.State = StateConnecting
	}
	return info, s.ended == nil
}

//go:embed debug.html
var debugPage string

// DebugHandler serves a page that shows each session and stream: transport and why, credits,
// windows, queues and last error. The page names peers, so serve it to operators only.
func (m *Messenger) DebugHandler() http.Handler { return debugHandler(m.stack, m.Sessions) }

// StackDebugHandler is DebugHandler for a stack without a messenger. It shows only the streams.
func StackDebugHandler(stack *rdma.Stack) http.Handler {
	return debugHandler(stack, func() []SessionInfo { return nil })
}

func debugHandler(stack *rdma.Stack, sessions func() []SessionInfo) http.Handler {
	page := template.Must(template.New("debug").Parse(debugPage))
	return http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", "text/html; charset=utf-8")
		w.Header().Set("Content-Security-Policy", "default-src 'none'; style-src 'unsafe-inline'")
		if err := page.Execute(w, map[string]any{"Sessions": sessions(), "Streams": stack.Conns()}); err != nil {
			log := stack.Config().Log
			log.Debug().Err(err).Msg("the debug page was cut short")
		}
	})
}
