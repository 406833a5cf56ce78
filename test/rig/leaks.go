package rig

import (
	"bytes"
	"fmt"
	"os"
	"runtime"
	"runtime/pprof"
	"testing"
	"time"

	"github.com/rdmamsgr/rdmamsgr/perf"
	"github.com/rdmamsgr/rdmamsgr/rdma"
)

// NoLeaks fails the test if it ends with more goroutines, descriptors or shared mappings than there
// are now. Call it first, in a test that does not run in parallel.
func NoLeaks(t testing.TB) {
	t.Helper()
	time.Sleep(time.Nanosecond) // a timer starts the netpoller, whose descriptors stay
	before := footprint(t)
	t.Cleanup(func() {
		Eventually(t, func() error {
			now := footprint(t)
			if now.goroutines <= before.goroutines && now.descriptors <= before.descriptors && now.mappings <= before.mappings {
				return nil
			}
			var stacks bytes.Buffer
			_ = pprof.Lookup("goroutine").WriteTo(&stacks, 1)
			return fmt.Errorf("began with %+v and left %+v\n%s", before, now, &stacks)
		})
	})
}

type resources struct{ goroutines, descriptors, mappings int }

func footprint(t testing.TB) resources {
	fds, err := os.ReadDir("/proc/self/fd")
	Must(t, err)
	maps, err := os.ReadFile("/proc/self/maps")
	Must(t, err)
	return resources{runtime.NumGoroutine(), len(fds), bytes.Count(maps, []byte("memfd:rdmamsgr"))}
}

// Metric is one of stack's metrics now.
func Metric(stack *rdma.Stack, m perf.Metric) int64 { return stack.Perf().Snapshot()[m] }

// Expect waits until each of stack's metrics has the value want.
func Expect(t testing.TB, stack *rdma.Stack, want int64, metrics ...perf.Metric) {
	t.Helper()
	Eventually(t, func() error {
		counts := stack.Perf().Snapshot()
		for _, m := range metrics {
			if counts[m] != want {
				return fmt.Errorf("%v is %d, want %d", m, counts[m], want)
			}
		}
		return nil
	})
}

// ExpectIdle waits until stack has no connection, and holds nothing for one.
func ExpectIdle(t testing.TB, stack *rdma.Stack) {
	t.Helper()
	Expect(t, stack, 0, perf.QPsActive, perf.QPsDraining, perf.InflightWork, perf.TxChunksInUse, perf.RxBuffersLent,
		perf.ReceiveRoomBytes, perf.PoolBuffers, perf.StreamsSHM, perf.StreamsVerbs, perf.StreamsTCP)
}
