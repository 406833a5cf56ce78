package echo

import "sync/atomic"

const (
	numSlots = 1 << (64 - seqBits)
	slotPage = 256
)

// slotTable finds a flow by its slot without a lock. Pages are made on demand, because the garbage
// collector would scan one large array in each of its cycles.
type slotTable[T any] struct {
	pages [numSlots / slotPage]atomic.Pointer[[slotPage]atomic.Pointer[T]]
}

func (t *slotTable[T]) get(slot uint64) *T {
	if page := t.pages[slot/slotPage].Load(); page != nil {
		return page[slot%slotPage].Load()
	}
	return nil
}

func (t *slotTable[T]) at(slot uint64) *atomic.Pointer[T] {
	page := &t.pages[slot/slotPage]
	if page.Load() == nil {
		page.CompareAndSwap(nil, new([slotPage]atomic.Pointer[T]))
	}
	return &page.Load()[slot%slotPage]
}
