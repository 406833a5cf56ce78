package echo

import (
	"context"
	"errors"
	"io"
	"testing"
	"time"

	"github.com/rdmamsgr/rdmamsgr/config"
	"github.com/rdmamsgr/rdmamsgr/msgr"
	"github.com/rdmamsgr/rdmamsgr/rdma"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func TestCheckFindsAnyChangedByteAndAnyOtherMessage(t *testing.T) {
	for size := 1; size < 40; size++ {
		p, message := plan{Size: uint32(size)}, make([]byte, size)
		fill(message, 7)
		if err := p.check(message, 7); err != nil {
			t.Fatal(err)
		}
		if p.check(message, 6) == nil || p.check(message, 8) == nil || p.check(message[1:], 7) == nil {
			t.Errorf("size %d: a neighbour or a shorter message passed", size)
		}
		for i := range message {
			if message[i]++; p.check(message, 7) == nil {
				t.Errorf("size %d: a change in byte %d passed", size, i)
			}
			message[i]--
		}
	}
}

// faults are what a broken path could do to its fifth message.
var faults = map[string]func(message []byte, deliver func([]byte)){
	"changed":  func(m []byte, deliver func([]byte)) { m[len(m)-1]++; deliver(m) },
	"repeated": func(m []byte, deliver func([]byte)) { deliver(m); deliver(m) },
	"lost":     func([]byte, func([]byte)) {},
}

func expectDifference(t *testing.T, addr, api, mode string) {
	t.Helper()
	r, err := Bench(t.Context(), config.Config{}, addr, Options{
		API: api, Mode: mode, Size: 100, Depth: 8, Conns: 1, Verify: true, Duration: time.Minute, Timeout: time.Minute,
	})
	if !errors.Is(err, ErrDifference) || r.Errors == 0 {
		t.Errorf("got %+v, %v", r, err)
	}
}

func TestVerifyCatchesABrokenStream(t *testing.T) {
	for name, fault := range faults {
		t.Run(name, func(t *testing.T) {
			stack := must(rdma.Open(config.Config{}))
			defer stack.Close()
			ln := must(stack.Listen("127.0.0.1:0"))
			go func() {
				control := must(ln.AcceptConn())
				go func() { _ = echoBytes(control) }()
				conn := must(ln.AcceptConn())
				must(io.CopyN(conn, conn, int64(len(streamMagic)+1+len(plan{}.encode()))))
				must(io.CopyN(conn, conn, 400))
				message := make([]byte, 100)
				must(io.ReadFull(conn, message))
				fault(message, func(m []byte) { _, _ = conn.Write(m) })
				_ = echoBytes(conn)
			}()
			expectDifference(t, ln.Addr().String(), APIStream, ModeEcho)
		})
	}
}

func TestVerifyCatchesABrokenMessenger(t *testing.T) {
	for name, fault := range faults {
		t.Run(name, func(t *testing.T) {
			m := must(msgr.New(config.Config{}))
			defer m.Close()
			s := newServer()
			s.handle(m)
			m.HandleFast(typeLoad, func(ctx context.Context, r *msgr.Request) error {
				if r.ID&seqMask != 4 {
					return s.load(ctx, r)
				}
				fault(r.Data, func([]byte) { _ = s.load(ctx, r) })
				return nil
			})
			expectDifference(t, must(m.Listen("127.0.0.1:0")), APIMessenger, ModeSink)
		})
	}
}

// instantLink confirms each message as it is sent.
type instantLink struct{ *flow }

func (l instantLink) send(seq uint64) error { return l.confirm(seq + 1) }
func (instantLink) await(uint64) error      { return nil }

func instantFlow() *flow {
	f := newFlow(newMeter(), plan{Size: 64, Depth: 1, Batch: 1}, false)
	f.link = instantLink{f}
	return f
}

func TestTheLoopSamplesAndDoesNotAllocate(t *testing.T) {
	f := instantFlow()
	if allocs := testing.AllocsPerRun(1299, func() { _ = f.sendBatch() }); allocs != 0 {
		t.Errorf("%v allocations a message", allocs)
	}
	if samples := f.meter.latency.TotalCount(); f.done.Load() != 1300 || samples != 100 {
		t.Errorf("%d samples of %d messages", samples, f.done.Load())
	}
}

// BenchmarkLoop is what bench adds to each round trip.
func BenchmarkLoop(b *testing.B) {
	for f := instantFlow(); b.Loop(); {
		_ = f.sendBatch()
	}
}
