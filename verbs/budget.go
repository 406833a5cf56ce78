package verbs

import (
	"fmt"
	"sync/atomic"
)

// Budget counts bytes against a limit. It is safe for concurrent use.
type Budget struct {
	// Reclaim, if set before first use, is asked to free bytes that are only cached when a Take
	// does not fit. It reports whether it freed any. Callers of Take may hold their own locks.
	Reclaim func(bytes int) bool
	// Freed, if set before first use, is called after each Give. It must not wait or lock.
	Freed func()

	limit  int64
	advice string
	used   atomic.Int64
	within []*Budget
}

// NewBudget returns a budget of limit bytes whose bytes also count against each of within.
// The advice, which says how to raise the limit, ends the error of a refused Take.
func NewBudget(limit int, advice string, within ...*Budget) *Budget {
	return &Budget{limit: int64(limit), advice: advice, within: within}
}

// Take claims bytes, or returns an error that matches ErrExhausted. It never waits.
func (b *Budget) Take(bytes int) error {
	for !b.tryTake(int64(bytes)) {
		if int64(bytes) > b.limit || b.Reclaim == nil || !b.Reclaim(bytes) {
			return fmt.Errorf("%w: %d bytes are needed and %d of %d are in use; %s",
				ErrExhausted, bytes, b.Used(), b.limit, b.advice)
		}
	}
	for i, outer := range b.within {
		if err := outer.Take(bytes); err != nil {
			for _, taken := range b.within[:i] {
				taken.Give(bytes)
			}
			b.used.Add(-int64(bytes))
			return err
		}
	}
	return nil
}

func (b *Budget) tryTake(bytes int64) bool {
	for {
		used := b.used.Load()
		if used+bytes > b.limit {
			return false
		}
		if b.used.CompareAndSwap(used, used+bytes) {
			return true
		}
	}
}

// Give returns bytes that Take claimed.
func (b *Budget) Give(bytes int) {
	b.used.Add(-int64(bytes))
	for _, outer := range b.within {
		outer.Give(bytes)
	}
	if b.Freed != nil {
		b.Freed()
	}
}

// Used is the number of bytes claimed.
func (b *Budget) Used() int { return int(b.used.Load()) }

// Limit is the number of bytes that can be claimed.
func (b *Budget) Limit() int { return int(b.limit) }
