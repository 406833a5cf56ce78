package socket

import (
	"io"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/rdmamsgr/rdmamsgr/internal/spin"
)

// Spinner lets a stack's one busy socket wait by polling, which spares its peer the cost of waking
// a thread. When sockets take turns, the netpoller serves them better.
type Spinner struct {
	last atomic.Pointer[TCP] // the socket that was last found empty

	mu     sync.Mutex // held by the goroutine that spins; guards policy
	policy spin.Policy
}

// NewSpinner returns a Spinner.
func NewSpinner() *Spinner {
	return &Spinner{policy: spin.New(true, 6*time.Microsecond, 50*time.Microsecond)}
}

// spinRead is one read's state. Its callback is made once, so that Read does not allocate.
type spinRead struct {
	sync.Mutex
	callback func(fd uintptr) bool
	into     []byte
	n        int
	err      error
	spun     bool
}

// PollWith makes the socket's reads poll before they sleep. It comes before the socket is shared.
func (t *TCP) PollWith(s *Spinner) {
	r := new(spinRead)
	r.callback = func(fd uintptr) bool {
		if r.attempt(fd) {
			return true
		}
		first := !r.spun
		r.spun = true
		return first && s.spin(t, fd)
	}
	t.polled = r
}

func (r *spinRead) attempt(fd uintptr) bool {
	r.n, r.err = unix.Read(int(fd), r.into)
	return r.err != unix.EAGAIN && r.err != unix.EINTR
}

func (s *Spinner) spin(t *TCP, fd uintptr) bool {
	if s.last.Load() != t {
		s.last.Store(t)
		return false
	}
	if !s.mu.TryLock() {
		return false
	}
	defer s.mu.Unlock()
	var wait spin.Wait
	for advice := s.policy.Begin(); advice != spin.Sleep; advice = s.policy.Next(&wait) {
		if advice != spin.Poll {
			s.policy.Yielded(advice, spin.Yield(advice))
		}
		if t.polled.attempt(fd) {
			s.policy.Succeeded()
			return true
		}
	}
	return false
}

func (t *TCP) readPolling(p []byte) (int, error) {
	r := t.polled
	r.Lock()
	defer r.Unlock()
	r.into, r.spun = p, false
	err := t.raw.Read(r.callback)
	r.into = nil
	switch {
	case err != nil:
		return 0, err
	case r.err != nil:
		return 0, os.NewSyscallError("read", r.err)
	case r.n == 0:
		return 0, io.EOF
	}
	return r.n, nil
}
