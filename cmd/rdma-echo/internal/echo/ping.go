package echo

import (
	"context"
	"encoding/binary"
	"errors"
	"time"

	"github.com/rdmamsgr/rdmamsgr/config"
	"github.com/rdmamsgr/rdmamsgr/msgr"
)

// Pinger measures round trips to one of our messengers or to a Ceph monitor.
type Pinger struct {
	m       *msgr.Messenger
	peer    *msgr.Peer
	answers chan []byte
}

// DialPinger connects with our own handshake, or with Ceph's if cephOver is not config.Auto.
func DialPinger(ctx context.Context, cfg config.Config, addr string, cephOver config.Transport) (*Pinger, error) {
	m, err := newClient(cfg, func(error) {}) // a lost session shows as a failed ping
	if err != nil {
		return nil, err
	}
	p := &Pinger{m: m, answers: make(chan []byte, 1)}
	m.HandleFast(typeCephPing, func(_ context.Context, r *msgr.Request) error {
		select {
		case p.answers <- append([]byte(nil), r.Front...):
		default:
		}
		return nil
	})
	if cephOver == config.Auto {
		p.peer = m.Peer(addr)
	} else {
		p.peer = m.CephPeer(addr, cephOver)
	}
	if err := connect(ctx, p.peer); err != nil {
		p.Close()
		return nil, err
	}
	return p, nil
}

// Path tells how the connection is carried, and why.
func (p *Pinger) Path() (config.Transport, string) { return pathOf(p.peer) }

// Keepalive returns the round trip of one keepalive.
func (p *Pinger) Keepalive(ctx context.Context) (time.Duration, error) {
	return p.peer.Ping(ctx, msgr.Main)
}

// Ask sends Ceph's ping message with data, and returns the text of the answer. Answers carry no
// number, so after an error the next one may be the late answer to this message.
func (p *Pinger) Ask(ctx context.Context, data []byte) (string, error) {
	if err := p.peer.Send(ctx, msgr.Message{Type: typeCephPing, Data: data}); err != nil {
		return "", err
	}
	select {
	case front := <-p.answers:
		if len(front) < 4 || int(binary.LittleEndian.Uint32(front)) > len(front)-4 {
			return "", errors.New("the answer to the ping is not a string")
		}
		return string(front[4:][:binary.LittleEndian.Uint32(front)]), nil
	case <-ctx.Done():
		return "", ctx.Err()
	}
}

// Close ends the connection.
func (p *Pinger) Close() { Shutdown(p.m) }
