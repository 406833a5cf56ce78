package stream

import (
	"sync"
	"sync/atomic"

	"github.com/rdmamsgr/rdmamsgr/verbs"
)

// flow is the receiver's side of the credits. The window is the peer's credit plus what has arrived
// and is not released. It never exceeds the room that the provider holds, so a message always finds
// a buffer.
type flow struct {
	releaseAt atomic.Int64 // how much the reader consumes before it releases; follows target

	unclogging atomic.Bool // a goroutine is on its way to unclog

	flowMu      sync.Mutex // guards what follows
	room        int
	window      int
	target      int // what the window shrinks to, by not being granted again
	roomGone    bool
	copiedIn    int64
	pulledBytes int64
	seenAtSweep int64 // messagesIn
}

const (
	growthFactor = 4
	// On a NIC a stream that is busy grows to batchingRoom even if its peer never lacks credit. It
	// then reposts several buffers with one call, and most reads with none.
	busyReleases = 64
	batchingRoom = 32 * verbs.BaseCost
)

// releaseConsumed refills the receive queue and only then grants the room again. It needs readMu.
func (s *Stream) releaseConsumed() {
	if s.freed == 0 && s.copied == 0 {
		return
	}
	if len(s.consumed) > 0 {
		s.link.Shard.Release(s.consumed)
		s.consumed = s.consumed[:0]
	}
	s.flowMu.Lock()
	s.copiedIn += s.copied
	if s.room > verbs.MinRoom {
		s.aimLocked(min(s.target, 2*s.rooms.share()))
	}
	s.regrantLocked(s.freed)
	if s.releases++; s.releases%busyReleases == 0 && !s.caps.Immediate && s.target < batchingRoom {
		s.mayGrow = true
	}
	s.flowMu.Unlock()
	s.freed, s.copied = 0, 0
	s.reportProgress()
}

func (s *Stream) aimLocked(target int) {
	s.target = target
	s.releaseAt.Store(int64(target / 8))
}

// regrantLocked offers freed bytes of the window again, less what it has to shrink by.
func (s *Stream) regrantLocked(freed int) {
	kept := min(freed, s.window-s.target)
	s.window -= kept
	shrunk := s.window == s.target && s.room > s.window && s.resizeLocked(s.window)
	// The shrinking is finished by the peer's next message, which the answer to ours provides.
	s.grantLocked(freed-kept, shrunk)
}

func (s *Stream) grantLocked(bytes int, urgent bool) {
	s.inMu.Lock()
	s.allowed += uint32(bytes)
	s.inMu.Unlock()
	s.link.Lock()
	s.granted += uint32(bytes)
	s.grantAt = uint32(max(s.window/4, verbs.MinRoom/2))
	s.urgent = s.urgent || urgent
	s.pumpLocked()
	s.link.Unlock()
}

// grow widens the window of a stream that is busy, or whose peer ran out of credit. It needs readMu.
func (s *Stream) grow() {
	s.flowMu.Lock()
	defer s.flowMu.Unlock()
	want := min(s.target*growthFactor, s.rooms.share())
	if want <= s.target || want > s.room && !s.resizeLocked(want) {
		return
	}
	s.aimLocked(want)
	if extra := want - s.window; extra > 0 {
		s.window = want
		s.grantLocked(extra, false)
	}
}

func (s *Stream) resizeLocked(room int) bool {
	if s.roomGone || !s.rooms.claim(s, s.room, room) {
		return false
	}
	if s.link.SetRoom(room) != nil {
		s.rooms.unclaim(s, room, s.room)
		s.rooms.Recall()
		return false
	}
	s.room = room
	return true
}

// recall takes back the credit of a stream that has been idle since the last sweep.
func (s *Stream) recall() {
	s.flowMu.Lock()
	s.inMu.Lock()
	idle := s.seenAtSweep == s.messagesIn
	s.seenAtSweep = s.messagesIn
	s.inMu.Unlock()
	if idle {
		s.aimLocked(verbs.MinRoom)
		s.withdrawLocked()
	}
	s.flowMu.Unlock()
	if idle {
		s.releaseIfIdle()
		s.notify(noticeRecall, 0)
	}
}

// withdrawLocked takes back the grant that the peer has not been told of.
func (s *Stream) withdrawLocked() {
	s.link.Lock()
	untold := s.granted - s.grantedSent
	s.granted = s.grantedSent
	s.link.Unlock()
	s.inMu.Lock()
	s.allowed -= untold
	s.inMu.Unlock()
	s.regrantLocked(int(untold))
}

// forfeit gives up the credit above the floor.
func (s *Stream) forfeit() {
	s.link.Lock()
	spare := max(0, s.creditLocked()-verbs.MinRoom)
	s.creditUsed += uint32(spare)
	s.link.Unlock()
	s.notify(noticeForfeit, uint32(spare))
}

func (s *Stream) forfeited(bytes uint32) error {
	s.flowMu.Lock()
	defer s.flowMu.Unlock()
	s.inMu.Lock()
	valid := bytes <= s.allowed-s.arrived && int(bytes)%s.caps.RoomUnit == 0
	if valid {
		s.arrived += bytes
	}
	s.inMu.Unlock()
	if !valid {
		return violation("it gave back credit that it did not have")
	}
	s.regrantLocked(int(bytes))
	return nil
}

func (s *Stream) dropRoom() {
	s.flowMu.Lock()
	defer s.flowMu.Unlock()
	s.rooms.unclaim(s, s.room, verbs.MinRoom)
	s.room, s.roomGone = 0, true
}
