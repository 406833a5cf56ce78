package msgr_test

import (
	"context"
	"fmt"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/rdmamsgr/rdmamsgr/msgr"
	"github.com/rdmamsgr/rdmamsgr/test/rig"
)

// These run both ends in one process. rdma-echo bench measures between two.
func benchEach(b *testing.B, name string, bench func(*testing.B, *node, *node, *msgr.Peer)) {
	for _, n := range rig.Nets() {
		if n.Options != nil {
			continue
		}
		b.Run(n.Name+"/"+name, func(b *testing.B) {
			w := newWorld(b, n)
			server, client, p := w.pair()
			w.roundTrip(p)
			b.ReportAllocs()
			bench(b, server, client, p)
		})
	}
}

func ignore(context.Context, *msgr.Request) error { return nil }

func BenchmarkCall(b *testing.B) {
	for _, tc := range []struct {
		handler       string
		op            msgr.Type
		size, callers int
	}{
		{"fast", opFastEcho, 64, 1}, {"queued", opEcho, 64, 1},
		{"fast", opFastEcho, 4096, 64}, {"queued", opEcho, 4096, 64},
	} {
		benchEach(b, fmt.Sprintf("%s/%dB/%dcallers", tc.handler, tc.size, tc.callers), func(b *testing.B, _, client *node, p *msgr.Peer) {
			msg := msgr.Message{Type: tc.op, Data: make([]byte, tc.size)}
			b.ResetTimer()
			client.w.together(tc.callers, func(caller int) (err error) {
				var reply msgr.Message
				for i := caller; i < b.N && err == nil; i += tc.callers {
					err = p.CallInto(context.Background(), msg, &reply)
				}
				return err
			})
			b.StopTimer()
		})
	}
}

func BenchmarkSend(b *testing.B) {
	for _, size := range []int{64, 4096, 4 << 20} {
		benchEach(b, fmt.Sprintf("%dB", size), func(b *testing.B, server, _ *node, p *msgr.Peer) {
			server.HandleFast(opTest, ignore)
			msg := msgr.Message{Type: opTest, Data: make([]byte, size)}
			benchSend(b, p, size, func() error { return p.Send(context.Background(), msg) })
		})
	}
}

func BenchmarkSendBuffer(b *testing.B) {
	const size = 4 << 20
	benchEach(b, "4MiB", func(b *testing.B, server, client *node, p *msgr.Peer) {
		server.HandleFast(opTest, ignore)
		benchSend(b, p, size, func() error {
			body, err := client.Alloc(context.Background(), size)
			if err != nil {
				return err
			}
			defer body.Release()
			return p.Send(context.Background(), msgr.Message{Type: opTest, Buffer: body})
		})
	})
}

// benchSend counts a message only once the peer has it.
func benchSend(b *testing.B, p *msgr.Peer, size int, send func() error) {
	b.SetBytes(int64(size))
	b.ResetTimer()
	for range b.N {
		if err := send(); err != nil {
			b.Fatal(err)
		}
	}
	rig.Must(b, p.Flush(context.Background()))
	b.StopTimer()
}

// BenchmarkControlLane calls on the control lane while bulk saturates one lane, and every handler
// of another is blocked.
func BenchmarkControlLane(b *testing.B) {
	benchEach(b, "beside-bulk", func(b *testing.B, server, client *node, p *msgr.Peer) {
		w := client.w
		blocked, bulk := w.gate(), make([]byte, 4<<20)
		defer blocked.open()
		server.HandleFast(opTest, ignore)
		server.Handle(opTest+1, blocked.handler)
		w.fill(p, msgr.Message{Type: opTest + 1, Lane: 2, Data: bulk})
		var stop atomic.Bool
		flood := rig.Go(b, func() (err error) {
			for err == nil && !stop.Load() {
				err = p.Send(w.ctx, msgr.Message{Type: opTest, Data: bulk})
			}
			return err
		})
		w.must(p.Connect(w.ctx, msgr.Control))
		var took []time.Duration
		for b.Loop() {
			start := time.Now()
			_, err := p.Call(w.ctx, msgr.Message{Type: opFastEcho, Lane: msgr.Control})
			took = append(took, time.Since(start))
			w.must(err)
		}
		stop.Store(true)
		flood()
		slices.Sort(took)
		b.ReportMetric(float64(took[len(took)/2].Nanoseconds())/1e3, "p50-µs")
		b.ReportMetric(float64(took[len(took)*99/100].Nanoseconds())/1e3, "p99-µs")
	})
}
