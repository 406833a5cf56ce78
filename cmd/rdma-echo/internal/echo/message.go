package echo

import (
	"cmp"
	"context"
	"encoding/binary"
	"fmt"
	"math"
	"time"

	"github.com/rdmamsgr/rdmamsgr/config"
	"github.com/rdmamsgr/rdmamsgr/msgr"
)

// The message types. Ours lie well above those that Ceph uses.
const (
	typeCephPing   msgr.Type = 2
	typeCephGetMap msgr.Type = 5 // Ceph's client asks before it pings, and does without an answer

	typeCopy       msgr.Type = 0x4000 // comes back as it is
	typeCPU        msgr.Type = 0x4001 // a call; the reply is the server's CPU time
	typeOpen       msgr.Type = 0x4002 // a call with a plan; the reply is the ID of the flow's first message
	typeClose      msgr.Type = 0x4003 // a call with such an ID; the reply is the flow's count of messages
	typeConfirm    msgr.Type = 0x4004 // from the server, with the ID of the message that it confirms
	typeDifference msgr.Type = 0x4005 // from the server, with a text
	typeLoad       msgr.Type = 0x4010 // a flow's messages, plus these bits to choose the handler
	loadQueued     msgr.Type = 1
	loadPooled     msgr.Type = 2
)

// The ID of a flow's message is the server's slot for the flow, and below it the sequence number.
const (
	seqBits = 47
	seqMask = 1<<seqBits - 1
)

// idFromFront is for calls and replies, which have no ID of their own and carry ours in front.
func idFromFront(m *msgr.Message) {
	if m.ID = math.MaxUint64; len(m.Front) == 8 {
		m.ID = binary.LittleEndian.Uint64(m.Front)
	}
}

// newClient returns a messenger that calls fail when a session, and so its messages, is lost.
func newClient(cfg config.Config, fail func(error)) (*msgr.Messenger, error) {
	// A daemon waits minutes for its peer to return. A command should not.
	cfg.SessionTimeout = cmp.Or(cfg.SessionTimeout, 15*time.Second)
	m, err := msgr.New(cfg)
	if err != nil {
		return nil, fmt.Errorf("%w: %w", ErrConnect, err)
	}
	m.OnEvent(func(e msgr.Event) {
		if e.Kind == msgr.Reset || e.Kind == msgr.Restarted {
			fail(fmt.Errorf("the session with the server is lost: %v", cmp.Or[any](e.Err, e.Kind)))
		}
	})
	return m, nil
}

func connect(ctx context.Context, p *msgr.Peer) error {
	if err := p.Connect(ctx, msgr.Main); err != nil {
		return fmt.Errorf("%w: %w", ErrConnect, err)
	}
	return nil
}

// pathOf tells how a peer's main lane is carried now.
func pathOf(p *msgr.Peer) (config.Transport, string) {
	for _, s := range p.Sessions() {
		if s.Lane == msgr.Main && s.Stream.Transport != config.Auto {
			return s.Stream.Transport, s.Stream.Reason
		}
	}
	return config.Auto, "not connected"
}
