package pool

import (
	"fmt"
	"runtime"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/rdmamsgr/rdmamsgr/verbs"
)

// Buffer is one use of a block. It is a new object each time, so a stale one is always caught.
type Buffer struct {
	pool  *Pool
	block *block
	size  int
	refs  atomic.Int32
	site  [12]uintptr // who allocated it, in debug mode

	opened sync.Mutex // orders the clearing of the block's tail
}

// Bytes is the buffer's memory, valid until the last Release.
func (b *Buffer) Bytes() []byte {
	if b.refs.Load() <= 0 {
		b.misuse("used")
	}
	return b.block.mem[:b.size:b.size]
}

// Len is the buffer's size.
func (b *Buffer) Len() int { return b.size }

// Retain adds a reference.
func (b *Buffer) Retain() {
	b.count(1, "retained")
}

// Release drops a reference. The last one gives the memory back.
func (b *Buffer) Release() {
	if b.count(-1, "released") == 0 {
		b.pool.put(b)
	}
}

// count leaves a dead buffer dead, since its panic may be recovered.
func (b *Buffer) count(change int32, how string) int32 {
	for {
		refs := b.refs.Load()
		if refs <= 0 {
			b.misuse(how)
		}
		if b.refs.CompareAndSwap(refs, refs+change) {
			return refs + change
		}
	}
}

func (b *Buffer) misuse(how string) {
	panic(fmt.Sprintf("rdma: a buffer was %s after its last Release; %s", how, b.origin()))
}

func (b *Buffer) origin() string {
	if b.site[0] == 0 {
		return "set DebugBuffers to see where it was allocated"
	}
	text := "it was allocated by"
	frames := runtime.CallersFrames(b.site[:])
	for more := true; more; {
		var frame runtime.Frame
		if frame, more = frames.Next(); frame.Function != "" && !strings.Contains(frame.Function, "/internal/pool.") {
			text += fmt.Sprintf("\n\t%s (%s:%d)", frame.Function, frame.File, frame.Line)
		}
	}
	return text
}

// From reports whether the buffer came from p.
func (b *Buffer) From(p *Pool) bool { return b.pool == p }

// Region registers the buffer with device, unless its block already is. A peer cannot reach it
// without a window.
func (b *Buffer) Region(device verbs.Device) (verbs.Region, error) {
	return b.pool.register(b.block, device)
}

// ClearTail zeroes what earlier users left between the buffer's end and its block's, for devices
// that check a READ against the region and not against the window.
func (b *Buffer) ClearTail() {
	b.opened.Lock()
	defer b.opened.Unlock()
	if k := b.block; k.dirty > b.size {
		clear(k.mem[b.size:k.dirty])
		k.dirty = b.size
	}
}
