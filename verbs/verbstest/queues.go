package verbstest

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/rdmamsgr/rdmamsgr/verbs"
)

// slipPolls is how many polls miss a slipping completion, if Arm does not come first.
const slipPolls = 500

// queues is one shard. Its engine (engine.go) plays the NIC and is the only user of the inner
// queues, so what the caller sees of completions and wake-ups is decided here alone.
type queues struct {
	fabric   *Fabric
	device   *device
	inner    verbs.Queues
	wakeFD   int
	notifier *os.File // owns wakeFD
	kick     chan struct{}
	engine   sync.WaitGroup
	token    soleUser
	domain   soleUser

	// Guarded by fabric.mu. A completion moves from arrived (receives only) to slipping to visible.
	qps      map[uint32]*queuePair // by inner number
	busy     []*queuePair          // with something left to run or to report
	arrived  []*completion
	slipping []*completion
	visible  [2][]*completion // sends, receives
	loans    map[verbs.Loan]*completion
	missed   int // polls since the first of slipping came
	armed    bool
	closed   bool
	batch    [64]verbs.Completion
}

type completion struct {
	verbs.Completion
	qp        *queuePair
	request   *request   // nil on a receive, and on a stale completion
	innerLoan verbs.Loan // kept until the caller's release, so that the inner room means the same
}

func (d *device) NewQueues() (verbs.Queues, error) {
	if err := d.allocate("a shard"); err != nil {
		return nil, err
	}
	inner, err := d.inner.NewQueues()
	if err != nil {
		return nil, err
	}
	fd, err := unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK)
	if err != nil {
		return nil, errors.Join(fmt.Errorf("verbstest: create an eventfd: %w", err), inner.Close())
	}
	s := &queues{
		fabric: d.fabric, device: d, inner: inner, wakeFD: fd, notifier: os.NewFile(uintptr(fd), "verbstest"),
		kick: make(chan struct{}, 1), qps: map[uint32]*queuePair{}, loans: map[verbs.Loan]*completion{},
	}
	d.fabric.mu.Lock()
	defer d.fabric.mu.Unlock()
	d.queues = append(d.queues, s)
	s.engine.Go(s.listen)
	s.engine.Go(s.work)
	return s, nil
}

func (s *queues) Notifier() *os.File { return s.notifier }
func (s *queues) ThreadDomain() bool { return s.fabric.options.ThreadDomain }
func (s *queues) Disarm() bool       { return false }

func (s *queues) Usage() verbs.Usage {
	usage := s.inner.Usage()
	s.fabric.mu.Lock()
	defer s.fabric.mu.Unlock()
	usage.Lent = len(s.loans)
	return usage
}

// publishLocked puts a completion in its queue.
func (s *queues) publishLocked(c *completion) {
	if s.device.removed && !c.Receive {
		return
	}
	s.slipping = append(s.slipping, c)
	if s.armed || !s.fabric.options.SlipCompletions {
		s.revealLocked()
	}
}

func (s *queues) revealLocked() {
	for _, c := range s.slipping {
		side := &s.visible[0]
		if c.Receive {
			side = &s.visible[1]
		}
		*side = append(*side, c)
	}
	if s.armed && len(s.slipping) > 0 {
		s.armed = false
		_, _ = unix.Write(s.wakeFD, []byte{1, 0, 0, 0, 0, 0, 0, 0}) // the count is never read, and never fills
	}
	s.slipping, s.missed = nil, 0
}

func (s *queues) Arm() error {
	f := s.fabric
	defer s.token.enter(f, "Poll and Arm")()
	f.mu.Lock()
	defer f.mu.Unlock()
	if err := s.usableLocked("Arm"); err != nil {
		return err
	}
	s.revealLocked()
	s.armed = true
	return nil
}

func (s *queues) usableLocked(call string) error {
	if s.closed {
		return s.fabric.violation("%s is called on closed queues", call)
	}
	if s.device.removed {
		return errRemoved
	}
	return nil
}

func (s *queues) Poll(out []verbs.Completion) (n int, err error) {
	f := s.fabric
	defer s.token.enter(f, "Poll and Arm")()
	f.mu.Lock()
	defer f.mu.Unlock()
	if err := s.usableLocked("Poll"); err != nil {
		return 0, err
	}
	if len(s.slipping) > 0 {
		if s.missed++; s.missed > slipPolls {
			s.revealLocked()
		}
	}
	for ; n < len(out) && len(s.visible[0])+len(s.visible[1]) > 0; n++ {
		side := f.random.IntN(2) // the two sides keep no order between them
		if len(s.visible[side]) == 0 {
			side = 1 - side
		}
		c := s.visible[side][0]
		s.visible[side] = s.visible[side][1:]
		if c.Receive {
			c.Loan, c.ID = verbs.Loan(f.nextIDLocked()), f.random.Uint64()
			s.loans[c.Loan] = c
			c.qp.lent++
		} else if c.request != nil {
			c.qp.retireThroughLocked(c.request)
		}
		out[n] = c.Completion
	}
	return n, nil
}

func (s *queues) Release(loans []verbs.Loan) error {
	f := s.fabric
	f.mu.Lock()
	defer f.mu.Unlock()
	var errs []error
	for _, loan := range loans {
		c := s.loans[loan]
		if c == nil {
			if loan != 0 {
				errs = append(errs, f.violation("loan %d is released, but is not lent", loan))
			}
			continue
		}
		delete(s.loans, loan)
		c.qp.lent--
		if c.Status == verbs.StatusOK {
			c.qp.occupied--
		}
		poison(c.Data)
		errs = append(errs, s.releaseInner(c))
	}
	return errors.Join(errs...)
}

// poison makes a use after release show, to a checksum and to the race detector.
func poison(data []byte) {
	for filled := copy(data, "\xdb"); filled < len(data); filled *= 2 {
		copy(data[filled:], data[:filled])
	}
}

func (s *queues) releaseInner(c *completion) error {
	loan := c.innerLoan
	if c.innerLoan = 0; loan == 0 {
		return nil
	}
	return s.inner.Release([]verbs.Loan{loan})
}

// forgetLocked deals with the unpolled completions of a QP that is being destroyed, and returns how
// many of them were receives.
func (s *queues) forgetLocked(q *queuePair) (receives int) {
	for _, list := range []*[]*completion{&s.arrived, &s.slipping, &s.visible[0], &s.visible[1]} {
		*list = slices.DeleteFunc(*list, func(c *completion) bool {
			if c.qp != q {
				return false
			}
			if c.Receive {
				receives++
			}
			c.request = nil
			_ = s.releaseInner(c) // the inner queues report what is wrong with them on the next poll
			return s.fabric.options.DropCompletionsOnDestroy
		})
	}
	return receives
}

func (s *queues) Close() error {
	f := s.fabric
	f.mu.Lock()
	if s.closed || len(s.qps) > 0 || len(s.loans) > 0 {
		defer f.mu.Unlock()
		return f.violation("queues are closed twice, or with %d QPs and %d loans left", len(s.qps), len(s.loans))
	}
	s.closed = true
	s.device.queues = without(s.device.queues, s)
	s.wakeEngine()
	f.mu.Unlock()
	err := s.inner.Notifier().SetReadDeadline(time.Now())
	s.engine.Wait()
	return errors.Join(err, s.notifier.Close(), s.inner.Close())
}
