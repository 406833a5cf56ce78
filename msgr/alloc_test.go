//go:build !race

package msgr_test

import (
	"context"
	"testing"

	"github.com/rdmamsgr/rdmamsgr/msgr"
)

// Both ends are in this process, so the count covers the receiver too. The race detector makes
// sync.Pool drop things.
func TestSteadyStateAllocatesNothing(t *testing.T) {
	each(t, func(w *world) {
		server, _, p := w.pair()
		server.HandleFast(opTest, ignore)
		data := make([]byte, 32<<10)
		var reply msgr.Message
		for name, op := range map[string]func() error{
			"a send": func() error { return p.Send(w.ctx, msgr.Message{Type: opTest, Data: data[:64]}) },
			"a call": func() error {
				return p.CallInto(context.Background(), msgr.Message{Type: opFastEcho, Data: data[:64]}, &reply)
			},
			"a larger call with a deadline": func() error { return p.CallInto(w.ctx, msgr.Message{Type: opFastEcho, Data: data}, &reply) },
		} {
			w.roundTrip(p)
			if n := testing.AllocsPerRun(1000, func() { w.must(op()) }); n != 0 {
				w.Errorf("%s allocates %v times", name, n)
			}
		}
	}, plain)
}
