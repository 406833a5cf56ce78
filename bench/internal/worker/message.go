package worker

import (
	"context"
	"encoding/json"
	"fmt"
	"log"
	"runtime"

	"github.com/rdmamsgr/rdmamsgr/config"
	"github.com/rdmamsgr/rdmamsgr/msgr"
	"github.com/rdmamsgr/rdmamsgr/perf"
)

const (
	typeEcho msgr.Type = iota + 1
	typeSink
	typePooledSink
	typeBlock
	typeCounters

	bulkLane msgr.Lane = 2
	bulkSize           = 1 << 20
)

func serveMessages(job Job, cfg config.Config) error {
	m, err := msgr.New(cfg)
	if err != nil {
		return err
	}
	sink := func(context.Context, *msgr.Request) error { return nil }
	m.HandleFast(typeSink, sink)
	m.HandleFast(typePooledSink, sink, msgr.Borrow())
	m.HandleFast(typeEcho, func(_ context.Context, r *msgr.Request) error { return r.Reply(msgr.Message{Data: r.Data}) })
	m.Handle(typeBlock, func(ctx context.Context, _ *msgr.Request) error {
		<-ctx.Done()
		return nil
	}, msgr.Concurrent())
	m.HandleFast(typeCounters, func(_ context.Context, r *msgr.Request) error {
		data, err := json.Marshal(counters(m, job.Costs))
		if err != nil {
			return err
		}
		return r.Reply(msgr.Message{Data: data})
	})
	addr, err := m.Listen(job.Addr)
	if err != nil {
		return err
	}
	fmt.Println(Listening + addr)
	select {}
}

// counters is what this process has spent so far, if that is wanted.
func counters(m *msgr.Messenger, wanted bool) Figures {
	if !wanted {
		return nil
	}
	var heap runtime.MemStats
	runtime.ReadMemStats(&heap)
	c := m.Stack().Perf().Snapshot()
	return Figures{
		"doorbells": float64(c[perf.Doorbells]), "signalled": float64(c[perf.SignalledWork]),
		"work_requests": float64(c[perf.WorkRequests]), "inline": float64(c[perf.InlineSends]),
		"receives": float64(c[perf.RxCompletions]), "sleeps": float64(c[perf.Sleeps]),
		"copied_bytes": float64(c[perf.CopiedBytes]), "allocations": float64(heap.Mallocs),
	}
}

type messageClient struct {
	job    Job
	m      *msgr.Messenger
	lane   msgr.Lane
	active *msgr.Peer // the first connection
}

func newMessageClient(job Job, cfg config.Config) (client, error) {
	m, err := msgr.New(cfg)
	c := &messageClient{job: job, m: m}
	if job.Bulk {
		c.lane = msgr.Control
	}
	return c, err
}

func (c *messageClient) connect() (func() sender, error) {
	peer := c.m.AnonymousPeer(c.job.Addr)
	if err := peer.Connect(context.Background(), c.lane); err != nil {
		return nil, err
	}
	if c.active == nil {
		c.active = peer
		if c.job.Bulk {
			go flood(peer, msgr.Message{Type: typeBlock, Lane: msgr.Main, Data: payload(bulkSize)})
			go flood(peer, msgr.Message{Type: typeSink, Lane: bulkLane, Data: payload(bulkSize)})
		}
	}
	return func() sender { return c.sender(peer) }, nil
}

func flood(peer *msgr.Peer, msg msgr.Message) {
	for {
		if err := peer.Send(context.Background(), msg); err != nil {
			log.Fatalf("the bulk traffic failed: %v", err)
		}
	}
}

func (c *messageClient) sender(peer *msgr.Peer) sender {
	ctx := context.Background()
	switch {
	case c.job.Pooled:
		return func() error {
			buf, err := c.m.Alloc(ctx, c.job.Size)
			if err != nil {
				return err
			}
			defer buf.Release()
			return peer.Send(ctx, msgr.Message{Type: typePooledSink, Buffer: buf})
		}
	case c.job.Protocol == Message:
		msg := msgr.Message{Type: typeSink, Data: payload(c.job.Size)}
		return func() error { return peer.Send(ctx, msg) }
	default:
		var reply msgr.Message
		msg := msgr.Message{Type: typeEcho, Lane: c.lane, Data: payload(c.job.Size)}
		return func() error { return peer.CallInto(ctx, msg, &reply) }
	}
}

// settle relies on fast handlers running in order.
func (c *messageClient) settle() (Figures, error) {
	reply, err := c.active.Call(context.Background(), msgr.Message{Type: typeCounters, Lane: c.lane})
	if err != nil {
		return nil, err
	}
	var server Figures
	if err := json.Unmarshal(reply.Data, &server); err != nil {
		return nil, err
	}
	both := counters(c.m, c.job.Costs)
	for name, value := range server {
		both[name] += value
	}
	return both, nil
}
