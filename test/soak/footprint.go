package main

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"runtime"
	"runtime/debug"
	"slices"
	"strings"

	"github.com/rdmamsgr/rdmamsgr/perf"
	"github.com/rdmamsgr/rdmamsgr/rdma"
	"github.com/rdmamsgr/rdmamsgr/verbs"
)

// A footprint is what a node with no sessions still holds.
type footprint struct {
	Held                              map[string]int64 // the gauges that should be zero and are not
	Goroutines, Descriptors, Mappings int64
	ReadyQPs, ReceiveBuffers, Budget  int64
	Heap, RSS                         int64 // RSS is without the pages of programs and libraries
}

func (f footprint) String() string {
	return fmt.Sprintf("%d goroutines, %d descriptors, %d memfd mappings, %d ready QPs, budget in use %d KiB, live heap %d KiB, RSS %d KiB",
		f.Goroutines, f.Descriptors, f.Mappings, f.ReadyQPs, f.Budget>>10, f.Heap>>10, f.RSS>>10)
}

func measure(stack *rdma.Stack) (footprint, error) {
	runtime.GC() // a sync.Pool empties in two collections
	debug.FreeOSMemory()
	var heap runtime.MemStats
	runtime.ReadMemStats(&heap)
	descriptors, err1 := os.ReadDir("/proc/self/fd")
	maps, err2 := os.ReadFile("/proc/self/maps")
	memory, err3 := os.ReadFile("/proc/self/status")
	counts := stack.Perf().Snapshot()
	f := footprint{
		Held: map[string]int64{}, Goroutines: int64(runtime.NumGoroutine()), Descriptors: int64(len(descriptors)),
		Mappings: int64(bytes.Count(maps, []byte("memfd:"))), ReadyQPs: counts[perf.QPsReady],
		ReceiveBuffers: counts[perf.RxBuffers], Budget: counts[perf.BudgetUsedBytes], Heap: int64(heap.HeapAlloc),
	}
	for line := range strings.Lines(string(memory)) {
		var name string
		var kib int64
		if _, err := fmt.Sscan(line, &name, &kib); err == nil && (name == "RssAnon:" || name == "RssShmem:") {
			f.RSS += kib << 10
		}
	}
	for _, m := range []perf.Metric{
		perf.QPsActive, perf.QPsDraining, perf.InflightWork, perf.TxChunksInUse, perf.RxBuffersLent, perf.ReceiveRoomBytes,
		perf.PoolBuffers, perf.StreamsSHM, perf.StreamsVerbs, perf.StreamsTCP, perf.StalledWriters,
		perf.Sessions, perf.CallsPending, perf.SendQueueBytes, perf.DispatchQueueLength, perf.DispatchBytes,
	} {
		if counts[m] != 0 {
			f.Held[m.String()] = counts[m]
		}
	}
	return f, errors.Join(err1, err2, err3)
}

// exceeds returns what f has beyond the baseline.
func (f footprint) exceeds(baseline footprint) (err error) {
	const heapSlack, rssSlack, receiveBufferSize = 2 << 20, 8 << 20, verbs.BaseCost
	check := func(what string, have, most int64) {
		if have > most {
			err = errors.Join(err, fmt.Errorf("%s: %d, want at most %d", what, have, most))
		}
	}
	for name, value := range f.Held {
		err = errors.Join(err, fmt.Errorf("%s: %d, want 0", name, value))
	}
	check("goroutines", f.Goroutines, baseline.Goroutines)
	check("descriptors", f.Descriptors, baseline.Descriptors)
	check("memfd mappings", f.Mappings, baseline.Mappings)
	check("ready QPs", f.ReadyQPs, baseline.ReadyQPs)
	// Buffers that were posted to a shared receive queue cannot be taken back.
	check("bytes of the budget", f.Budget, baseline.Budget+max(0, f.ReceiveBuffers-baseline.ReceiveBuffers)*receiveBufferSize)
	check("bytes of live heap", f.Heap, baseline.Heap+heapSlack)
	if !racing() { // the race detector never returns its shadow memory
		check("bytes of RSS", f.RSS, baseline.RSS+rssSlack)
	}
	return err
}

func racing() bool {
	info, ok := debug.ReadBuildInfo()
	return ok && slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"})
}
