package msgr

import "fmt"

// A call's ID is its slot in the table, below a 32-bit count that tells it from the slot's earlier calls.
const (
	slotBits = 20
	slotMask = 1<<slotBits - 1
)

// callTable is the calls and keepalives that wait for an answer. session.mu guards it.
type callTable struct {
	slots   []*Call
	free    []uint32
	count   uint32
	pending int
	parked  int // those whose answer the reader goroutine has to deliver
	watched int // those of them that rely on the contextWatch
}

var errTooManyCalls = fmt.Errorf("the session has %d calls in progress", slotMask+1)

func (t *callTable) add(c *Call) error {
	slot := len(t.slots)
	if last := len(t.free) - 1; last >= 0 {
		slot, t.free = int(t.free[last]), t.free[:last]
	} else if slot > slotMask {
		return errTooManyCalls
	} else {
		t.slots = append(t.slots, nil)
	}
	t.count = max(t.count+1, 1)
	c.id = uint64(t.count)<<slotBits | uint64(slot)
	t.slots[slot] = c
	t.pending++
	return nil
}

func (t *callTable) find(id uint64) *Call {
	if slot := id & slotMask; slot < uint64(len(t.slots)) && t.slots[slot] != nil && t.slots[slot].id == id {
		return t.slots[slot]
	}
	return nil
}

// park reports whether c waits, and was not parked before.
func (t *callTable) park(c *Call) bool {
	if t.find(c.id) != c || c.parked {
		return false
	}
	c.parked = true
	t.parked++
	return true
}

func (t *callTable) remove(c *Call) {
	t.slots[c.id&slotMask] = nil
	t.free = append(t.free, uint32(c.id&slotMask))
	t.pending--
	if c.parked {
		t.parked--
	}
	if c.watched {
		t.watched--
	}
}

// all allows removal along the way.
func (t *callTable) all(yield func(*Call) bool) {
	for _, c := range t.slots {
		if c != nil && !yield(c) {
			return
		}
	}
}
