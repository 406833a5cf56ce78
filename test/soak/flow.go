package main

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"math"
	"math/rand/v2"

	"github.com/rdmamsgr/rdmamsgr/msgr"
)

// A flow is one numbered series of messages from each node to each other. It is also their type.
type flow uint8

const (
	queuedMessages flow = iota
	fastMessages
	pooledMessages
	queuedCalls
	fastCalls
	// impatientCalls carry pool buffers and mostly time out, so only their content is checked.
	impatientCalls
	numFlows
)

func (f flow) String() string {
	return [...]string{"queued messages", "fast messages", "pooled messages", "queued calls", "fast calls", "impatient calls"}[f]
}

func (f flow) isCall() bool  { return f >= queuedCalls }
func (f flow) ordered() bool { return f != impatientCalls }
func (f flow) pooled() bool  { return f == pooledMessages || f == impatientCalls }

const (
	fastLane msgr.Lane = 2
	numLanes           = fastLane + 1
)

func (f flow) lane() msgr.Lane {
	if f == fastMessages || f == fastCalls {
		return fastLane
	}
	return msgr.Main
}

// A life numbers one process. Those started later have higher numbers.
type life uint32

// A mark is a place in a flow.
type mark struct {
	Life life   // of the sender
	Seq  uint64 // from 1
}

// header is the front of every message.
type header struct {
	mark
	From uint8
	Flow flow
	// The sender knew that it talks to the life To before it sent Since, so that life is owed
	// everything from Since on. In a reply, To is the life that answers.
	To    life
	Since uint64
}

func (h header) encode() []byte {
	front, _ := binary.Append(nil, binary.LittleEndian, h) // it has a fixed size
	return front
}

// contents gives each message a body that follows from its header.
type contents struct {
	seed  uint64
	noise []byte
}

func newContents(seed uint64, largest int) contents {
	noise := make([]byte, 2*largest)
	var key [32]byte
	binary.LittleEndian.PutUint64(key[:], seed)
	_, _ = rand.NewChaCha8(key).Read(noise) // never fails
	return contents{seed, noise}
}

// body is mostly small, with sizes of every magnitude from none to the largest.
func (c contents) body(h header) []byte {
	r := rand.New(rand.NewPCG(c.seed^uint64(h.Life)<<8^uint64(h.Flow), h.Seq))
	largest, u := len(c.noise)/2, r.Float64()
	size := int(math.Pow(float64(largest), u*u)) - 1
	if h.Flow.pooled() {
		size = int(math.Pow(float64(largest), math.Sqrt(u)))
	}
	return c.noise[r.IntN(largest):][:size]
}

// check returns the header of msg, if its body is the right one.
func (c contents) check(msg *msgr.Message) (h header, err error) {
	if n, err := binary.Decode(msg.Front, binary.LittleEndian, &h); err != nil || n != len(msg.Front) || h.Flow >= numFlows {
		return h, fmt.Errorf("corrupt: the front is %x", msg.Front)
	}
	if want := c.body(h); !bytes.Equal(msg.Data, want) {
		return h, fmt.Errorf("corrupt: %+v has %d bytes that are not the %d sent", h, len(msg.Data), len(want))
	}
	return h, nil
}
