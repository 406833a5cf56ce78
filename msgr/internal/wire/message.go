package wire

import "fmt"

// A message's first segment is Ceph's header. Between our own peers a long header marks a frame
// whose data is read apart from the rest, and adds the checksum that vouches for front and middle
// before the data has arrived.
const (
	HeaderSize     = 41
	LongHeaderSize = HeaderSize + SumSize
)

// Kind is the role of a message between our own peers. Ceph leaves the field zero.
type Kind uint16

// The kinds.
const (
	KindOneWay Kind = iota
	KindCall
	KindReply
	KindFailure // a reply whose Type is a Failure, and whose front is text
	KindCancel
	KindBarrier // marks a place in a send queue, and is never sent
)

// Failure says why a call has no ordinary reply.
type Failure uint16

// The failures. Only with the first and the last has the handler run.
const (
	FailureHandler Failure = iota
	FailureNoHandler
	FailureShuttingDown
	FailureTooLarge
	FailureNotAdmitted
	FailureExpired
)

// Flags of a header.
const (
	FlagComplete = 1 << iota
	FlagPooled   // ours: the data is a pool buffer, which the stream may have only announced
)

// Stages of a goodbye frame.
const (
	GoodbyeDraining = iota // the sender takes no new calls
	GoodbyeClosed          // the session is over
	GoodbyeDrained         // it is over, and no call that lacks a reply was dispatched
)

// Header is the first segment of a message.
type Header struct {
	Seq, ID, Ack           uint64
	Timeout                uint32 // milliseconds left for a call; Ceph's pre-padding
	EarlySum               Sum    // of front and middle together; only in a long header
	Type, Priority         uint16
	Version, CompatVersion uint16
	DataOffset             uint16
	Kind                   Kind
	Flags                  uint8
}

// ParseHeader checks and decodes the header of a message, of which HeadSize bytes are present.
func (p *Preamble) ParseHeader(frame []byte, h *Header) error {
	b, err := p.First(frame)
	if err != nil {
		return err
	}
	if len(b) < HeaderSize {
		return fmt.Errorf("%w: a message header of %d bytes", ErrMalformed, len(b))
	}
	h.Seq, h.ID, h.Ack = le.Uint64(b), le.Uint64(b[8:]), le.Uint64(b[28:])
	h.Type, h.Priority, h.Version = le.Uint16(b[16:]), le.Uint16(b[18:]), le.Uint16(b[20:])
	h.Timeout, h.DataOffset, h.Flags = le.Uint32(b[22:]), le.Uint16(b[26:]), b[36]
	h.CompatVersion, h.Kind = le.Uint16(b[37:]), Kind(le.Uint16(b[39:]))
	if len(b) >= LongHeaderSize {
		h.EarlySum = Sum(le.Uint32(b[HeaderSize:]))
	}
	return nil
}

// ParsePayload checks and returns the other segments of a whole message.
func (p *Preamble) ParsePayload(frame []byte) (front, middle, data []byte, err error) {
	if p.Count == 1 {
		return nil, nil, nil, nil
	}
	rest := frame[p.HeadSize():]
	front, rest = rest[:p.Len[1]:p.Len[1]], rest[p.Len[1]:]
	middle, rest = rest[:p.Len[2]:p.Len[2]], rest[p.Len[2]:]
	data, rest = rest[:p.Len[3]:p.Len[3]], rest[p.Len[3]:]
	sums := Sums{EmptySum.Add(front), EmptySum.Add(middle), EmptySum.Add(data)}
	return front, middle, data, p.CheckEpilogue(rest, &sums)
}

// PutHead encodes the message that c describes up to its data, and returns that length. Sequence
// number, acknowledgement and the header's checksum are left for Seal.
func (c *PreambleCache) PutHead(frame []byte, h *Header, front, middle []byte) int {
	*(*[PreambleSize]byte)(frame) = c.encoded
	b := frame[PreambleSize : PreambleSize+LongHeaderSize]
	le.PutUint64(b[8:], h.ID)
	le.PutUint16(b[16:], h.Type)
	le.PutUint16(b[18:], h.Priority)
	le.PutUint16(b[20:], h.Version)
	le.PutUint32(b[22:], h.Timeout)
	le.PutUint16(b[26:], h.DataOffset)
	le.PutUint64(b[28:], 0)
	b[36] = h.Flags
	le.PutUint16(b[37:], h.CompatVersion)
	le.PutUint16(b[39:], uint16(h.Kind))
	le.PutUint32(b[HeaderSize:], uint32(h.EarlySum)) // after a short header, Seal overwrites it
	n := PreambleSize + c.Len[0] + SumSize
	if len(front)+len(middle) > 0 {
		n += copy(frame[n:], front)
		n += copy(frame[n:], middle)
	}
	return n
}

// Encoded is a message that PutHead wrote, and whatever follows it.
type Encoded []byte

// Sizes returns the length of the frame, and that of its front, middle and data together.
func (e Encoded) Sizes() (frame, payload int) {
	_ = e[PreambleSize]
	payload = int(le.Uint32(e[8:])) + int(le.Uint32(e[14:])) + int(le.Uint32(e[20:]))
	frame = PreambleSize + int(e[2]) + SumSize + payload
	if payload > 0 {
		frame += EpilogueSize
	}
	return frame, payload
}

// Seq is the sequence number that Seal set.
func (e Encoded) Seq() uint64 { return le.Uint64(e[PreambleSize:]) }

// ID is the header's ID.
func (e Encoded) ID() uint64 { return le.Uint64(e[PreambleSize+8:]) }

// Priority is the header's Priority.
func (e Encoded) Priority() uint16 { return le.Uint16(e[PreambleSize+18:]) }

// Kind is the header's Kind.
func (e Encoded) Kind() Kind { return Kind(le.Uint16(e[PreambleSize+39:])) }

// Seal completes the header with what is known only when the message is written.
func (e Encoded) Seal(seq, ack uint64) {
	b, size := e[PreambleSize:], e[2]
	if ack != 0 { // this unaligned store stalls the checksum, so most of a batch does without
		le.PutUint64(b[28:], ack)
	}
	le.PutUint64(b, seq)
	le.PutUint32(b[size:], uint32(EmptySum.Add(b[:size])))
}

// AppendMessage appends a whole message with Ceph's header. The messenger takes the same steps apart.
func AppendMessage(dst []byte, h Header, front, middle, data []byte) []byte {
	var c PreambleCache
	c.Message(HeaderSize, len(front), len(middle), len(data))
	dst = append(dst, make([]byte, c.FrameSize)...)
	frame := dst[len(dst)-c.FrameSize:]
	n := c.PutHead(frame, &h, front, middle)
	n += copy(frame[n:], data)
	if c.Count > 1 {
		c.PutEpilogue(frame[n:], &Sums{EmptySum.Add(front), EmptySum.Add(middle), EmptySum.Add(data)})
	}
	Encoded(frame).Seal(h.Seq, h.Ack)
	return dst
}
