// Package echo is both ends of what rdma-echo speaks: a server that echoes or swallows messages,
// and the clients that load it and measure.
package echo

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"time"

	"golang.org/x/sys/unix"

	"github.com/rdmamsgr/rdmamsgr/config"
)

// The interfaces of the library that can be measured.
const (
	APIMessenger = "msgr"
	APICall      = "call"
	APIStream    = "stream"
)

// What the server does with a message.
const (
	ModeEcho = "echo"
	ModeSink = "sink"
)

// Limits of a benchmark.
const (
	MaxSize       = 128 * config.MiB
	MaxWorkingSet = config.GiB
	MaxDepth      = 1 << 20
)

var (
	// ErrConnect means that no exchange with the server began.
	ErrConnect = errors.New("cannot connect")
	// ErrDifference means that a message was lost, repeated, reordered or changed.
	ErrDifference = errors.New("verification failed")
)

// CatFunc sends in through the server at addr, and writes what comes back to out.
type CatFunc func(ctx context.Context, cfg config.Config, addr string, in io.Reader, out io.Writer) error

// plan tells the server how to treat the messages of one flow.
type plan struct {
	Sink, Pooled, Verify bool
	Size                 uint32 // of each message
	Depth                uint32 // the most messages that are unconfirmed
	Batch                uint32 // in sink mode, how many messages one confirmation covers
	WorkingSet           uint32 // bytes of buffers to rotate through; 0 reuses the fewest
}

func (p plan) encode() []byte {
	b, _ := binary.Append(nil, binary.LittleEndian, p) // fails only for types of no fixed size
	return b
}

func decodePlan(b []byte) (plan, error) {
	var p plan
	if _, err := binary.Decode(b, binary.LittleEndian, &p); err != nil {
		return p, fmt.Errorf("bad benchmark plan: %w", err)
	}
	if p.Size < 1 || p.Size > uint32(MaxSize) || p.Batch < 1 || p.Batch > p.Depth || p.Depth > MaxDepth || p.WorkingSet > uint32(MaxWorkingSet) {
		return p, fmt.Errorf("benchmark plan %+v is outside the limits", p)
	}
	if p.Pooled && p.slots() > maxHeld {
		return p, fmt.Errorf("a working set of more than %d pool buffers is outside the limits", maxHeld)
	}
	return p, nil
}

const maxHeld = 1 << 15

// slots is how many messages fill the working set.
func (p plan) slots() int { return int(max(1, p.WorkingSet/p.Size)) }

// cpuTime is what this process has used so far, in user and kernel mode.
func cpuTime() time.Duration {
	var now unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_PROCESS_CPUTIME_ID, &now) // this clock always exists
	return time.Duration(now.Nano())
}
