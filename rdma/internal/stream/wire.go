package stream

import (
	"encoding/binary"

	"github.com/rdmamsgr/rdmamsgr/verbs"
)

// header starts every message on the QP. docs/wire.md specifies it. Its counts are running totals
// that wrap, so any message carries all that its sender has to say.
type header uint64

const headerSize = 8

type kind uint8

const (
	kindData    kind = iota + 1 // stream bytes follow
	kindBuffer                  // an announcement follows
	kindControl                 // nothing follows; takes a control slot
	kindProbe                   // padding follows; each end's first message
)

type flags uint8

const (
	flagStarved flags = 1 << iota // the sender ran out of credit
	flagAsk                       // this control message wants flagAnswer in return
	flagAnswer
	flagAsleep // with flagAsk: a writer is asleep for want of credit
)

func makeHeader(k kind, f flags, pulled uint16, granted uint32) header {
	return header(k) | header(f)<<8 | header(pulled)<<16 | header(granted)<<32
}

func (h header) put(into []byte) []byte {
	binary.LittleEndian.PutUint64(into, uint64(h))
	return into[:headerSize]
}

func (h header) kind() kind   { return kind(h) }
func (h header) flags() flags { return flags(h >> 8) }

// pulled counts the announcements that the sender of h is done with.
func (h header) pulled() uint16 { return uint16(h >> 16) }

// granted is all the room that the sender of h has ever offered.
func (h header) granted() uint32 { return uint32(h >> 32) }

// totals is h without what describes its own message.
func (h header) totals() header { return h >> 16 }

// announcement stands for a pool buffer's bytes at its place in the stream.
type announcement struct {
	remote verbs.Remote
	length int
}

const announcementSize = 20

func (a announcement) append(b []byte) []byte {
	b = binary.LittleEndian.AppendUint64(b, a.remote.Addr)
	b = binary.LittleEndian.AppendUint64(b, uint64(a.length))
	return binary.LittleEndian.AppendUint32(b, a.remote.Key)
}

func parseAnnouncement(b []byte) (a announcement, ok bool) {
	if len(b) != announcementSize {
		return a, false
	}
	a.remote = verbs.Remote{Addr: binary.LittleEndian.Uint64(b), Key: binary.LittleEndian.Uint32(b[16:])}
	a.length = int(binary.LittleEndian.Uint64(b[8:]))
	return a, a.length > 0
}

// notice is a record on the TCP socket. What is rare, and must get through whatever the credits,
// goes this way: a kind and a u32.
type notice uint8

const noticeSize = 5

const (
	noticeFinish  notice = iota + 1 // no more writes after this many messages
	noticeClose                     // the same, and no more reads; hang up when you have it all
	noticeRecall                    // give back the credit that you are not using
	noticeForfeit                   // this much credit will not be used
	noticeReading                   // after noticeClose: I am still reading
)
