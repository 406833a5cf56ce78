package main

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"time"

	"github.com/rdmamsgr/rdmamsgr/msgr"
)

// send starts a goroutine for each flow to each other node.
func (n *node) send() {
	n.stopped.Store(false)
	n.mu.Lock()
	defer n.mu.Unlock()
	for to := range n.Addrs {
		for f := range numFlows {
			if to != n.ID {
				n.sending++
				go n.runFlow(to, header{mark: mark{n.Life, n.peers[to].Sent[f] + 1}, From: uint8(n.ID), Flow: f})
			}
		}
	}
}

// runFlow sends in bursts, so that faults meet both full queues and idle ones.
func (n *node) runFlow(to int, h header) {
	r := rand.New(rand.NewPCG(n.Seed, uint64(n.Life)<<16|uint64(to)<<8|uint64(h.Flow)))
	peer := n.m.Peer(n.Addrs[to])
	for !n.stopped.Load() {
		burst := 1 << r.IntN(5)
		for range burst {
			n.update(to, func(p *progress) {
				if known := p.Lanes[h.Flow.lane()].Life; known != h.To {
					h.To, h.Since = known, h.Seq
				}
			})
			err := n.sendOne(peer, to, h)
			switch {
			case errors.Is(err, msgr.ErrNotDelivered):
				continue // with the same number, which the receiver takes for a repeat if this was untrue
			case errors.Is(err, msgr.ErrUnknown):
				n.update(to, func(p *progress) { p.Unknown[h.Flow]++ })
			case err != nil:
				must(fmt.Errorf("%+v to node %d: %w", h, to, err))
			}
			n.update(to, func(p *progress) { p.Sent[h.Flow] = h.Seq })
			h.Seq++
		}
		time.Sleep(time.Duration(burst) * time.Second / time.Duration(n.Rate))
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	n.sending--
}

func (n *node) sendOne(peer *msgr.Peer, to int, h header) error {
	ctx := context.Background()
	msg := msgr.Message{Type: msgr.Type(h.Flow), Lane: h.Flow.lane(), Front: h.encode(), Data: n.contents.body(h)}
	if h.Flow.pooled() {
		buf, err := n.m.Alloc(ctx, len(msg.Data))
		if err != nil {
			return err
		}
		defer buf.Release()
		copy(buf.Bytes(), msg.Data)
		msg.Data, msg.Buffer = nil, buf
	}
	if !h.Flow.isCall() {
		return peer.Send(ctx, msg)
	}
	call := peer.Call
	if h.Flow == impatientCalls {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, 50*time.Microsecond<<rand.IntN(12))
		defer cancel()
		call = peer.CallBorrow
	}
	reply, err := call(ctx, msg)
	if h.Flow == impatientCalls && errors.Is(err, msgr.ErrRemote) {
		return nil // its handler may be too late to reply
	} else if err != nil {
		return err
	}
	defer reply.Release()
	answer, err := n.contents.check(&reply)
	if err != nil {
		return fmt.Errorf("the reply is %w", err)
	} else if answer.mark != h.mark || answer.Flow != h.Flow {
		return fmt.Errorf("got the reply to %+v", answer)
	}
	n.update(to, func(p *progress) {
		if lane := &p.Lanes[msg.Lane]; answer.To > lane.Life {
			if lane.Life != 0 {
				lane.Changes++
			}
			lane.Life = answer.To
		}
	})
	return nil
}
