package shm

import (
	"math/bits"
	"sync/atomic"
	"unsafe"

	"github.com/rdmamsgr/rdmamsgr/verbs"
)

// An inbox is a header page, the floor ring, which is always backed by memory, and two large
// rings, which are backed only while in use. A resize moves to a ring that is not the current one.
const (
	cacheLine    = 64
	recordHeader = 16
	maxCost      = 64 << 10

	headerSize = 4 << 10
	floorEnd   = headerSize + verbs.MinRoom + verbs.BaseCost
	largeStart = 64 << 10 // aligned for any page size
	largeSpan  = verbs.MaxRoom + 64<<10
	inboxSize  = largeStart + 2*largeSpan

	// Control records have slots of their own, because they are released out of turn.
	controlRing = 2 * verbs.ControlSlots
)

type inboxHeader struct {
	// The owner writes these, rarely, and the peer reads them on every post.
	watched atomic.Uint32 // the owner polls this inbox, so the peer need not ring the bell
	want    atomic.Uint32 // the ringID that the peer is to write to
	_       [2*cacheLine - 8]byte

	control [controlRing][cacheLine]byte
	windows [verbs.MaxWindows]windowEntry
}

// record starts every message. The stamp is stored last and publishes the rest. It is the sum of
// the owner's random 62-bit seed, which no payload can know, and the count of records so far, so
// old bytes never need to be cleared, and the two kinds of record keep one order.
type record struct {
	stamp  atomic.Uint64
	length uint32
	jump   ringID // if not zero, this is no message: later records are in that ring
}

// windowEntry opens a range of the owner's pool to the peer while key is not zero.
type windowEntry struct {
	key            atomic.Uint64
	offset, length atomic.Uint64
}

func headerOf(inbox []byte) *inboxHeader {
	return (*inboxHeader)(unsafe.Pointer(&inbox[:headerSize][0]))
}

// recordAt needs b to start on a cache line.
func recordAt(b []byte) *record { return (*record)(unsafe.Pointer(&b[:recordHeader][0])) }

func cost(length int) int { return (length + recordHeader + cacheLine - 1) &^ (cacheLine - 1) }

// ringID is a ring's size, a power of two, plus its area: 0 for the floor, 1 or 2 for a large ring.
type ringID uint32

const (
	floorRing ringID = verbs.MinRoom
	areaMask  ringID = 3
	numAreas         = 3
)

func (id ringID) area() int { return int(id & areaMask) }
func (id ringID) size() int { return int(id &^ areaMask) }

func (id ringID) valid() bool {
	if id.area() == 0 {
		return id == floorRing
	}
	size := id.size()
	return id.area() < numAreas && bits.OnesCount(uint(size)) == 1 && size > verbs.MinRoom && size <= verbs.MaxRoom
}

// span is the ring's size and its slack. A record that starts near the end runs on into the slack,
// so it is never split, and the next one starts as if it had wrapped.
func (id ringID) span() int { return id.size() + min(maxCost, max(verbs.BaseCost, id.size()/4)) }

// ring is one end's position in a ring.
type ring struct {
	id  ringID
	mem []byte
	at  int
}

func openRing(inbox []byte, id ringID) ring {
	start := headerSize
	if id.area() > 0 {
		start = largeStart + (id.area()-1)*largeSpan
	}
	return ring{id: id, mem: inbox[start : start+id.span() : start+id.span()]}
}

func (r *ring) advance(length int) { r.at = (r.at + cost(length)) & (r.id.size() - 1) }

// bell is the page through which peers tell a shard which unwatched inboxes have records, so that
// polling costs the same however many are idle. Its contents are only hints.
type bell struct {
	// sleep is odd while the owner sleeps, and different each time. Peers only read it, so one that
	// dies halfway through a wake-up cannot swallow another's.
	sleep   atomic.Uint64
	_       [2*cacheLine - 8]byte
	summary atomic.Uint64 // bit i: look at the words whose index is i modulo 64
	_       [2*cacheLine - 8]byte
	words   [maxQPs / 64]atomic.Uint64 // a bit for each QP
}

const (
	maxQPs   = 1 << 16
	bellSize = 12 << 10
)

func bellOf(mem []byte) *bell { return (*bell)(unsafe.Pointer(&mem[:bellSize][0])) }

func (b *bell) ring(slot uint32) {
	b.words[slot/64].Or(1 << (slot % 64))
	b.summary.Or(1 << (slot / 64 % 64))
}

// stampUnordered stamps a record that the peer cannot reach until an earlier one is published.
func (r *record) stampUnordered(stamp uint64) { *(*uint64)(unsafe.Pointer(&r.stamp)) = stamp }

// addUnordered adds to a counter that has one writer, without a barrier. A reader that needs the
// latest value must be ordered after the writer by a lock.
//
//go:norace
func addUnordered(counter *atomic.Uint32, n uint32) { *(*uint32)(unsafe.Pointer(counter)) += n }
