package verbstest_test

import (
	"bytes"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/rdmamsgr/rdmamsgr/verbs"
	"github.com/rdmamsgr/rdmamsgr/verbs/shm"
	"github.com/rdmamsgr/rdmamsgr/verbs/verbstest"
)

// rig is two connected QPs on one wrapped shm device. It collects what the fabric reports.
type rig struct {
	*testing.T
	fabric  *verbstest.Fabric
	device  verbs.Device
	queues  verbs.Queues
	a, b    verbs.QP
	mem     []byte
	region  verbs.Region
	atEnd   func()
	backlog []verbs.Completion

	mu      sync.Mutex
	reports []string
}

func (r *rig) Cleanup(f func()) { r.atEnd = f }

func (r *rig) Errorf(format string, args ...any) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.reports = append(r.reports, fmt.Sprintf(format, args...))
}

func (r *rig) reported() string {
	r.mu.Lock()
	defer r.mu.Unlock()
	return strings.Join(r.reports, "\n")
}

func (r *rig) check(err error) {
	r.Helper()
	if err != nil {
		r.Fatal(err)
	}
}

func newRig(t *testing.T, options verbstest.Options) *rig {
	r := &rig{T: t}
	r.fabric = verbstest.New(r, options)
	arena, err := verbs.NewArena("test", 1<<16)
	r.check(err)
	r.mem = arena.Mem
	r.device = r.fabric.Wrap(shm.Open(shm.Options{Budget: verbs.NewBudget(16<<20, ""), Pool: arena}))
	r.queues, err = r.device.NewQueues()
	r.check(err)
	r.region, err = r.device.Register(r.mem, verbs.AccessBind)
	r.check(err)
	r.connect()
	return r
}

func (r *rig) connect() {
	var ends [2]verbs.Endpoint
	for i, q := range []*verbs.QP{&r.a, &r.b} {
		var err error
		*q, err = r.queues.NewQP(verbs.QPConfig{})
		r.check(err)
		ends[i], err = (*q).Prepare(verbs.Path{Passive: i == 1})
		r.check(err)
	}
	accepted := make(chan error)
	go func() { accepted <- r.b.Connect(r.Context(), ends[0]) }()
	r.check(errors.Join(r.a.Connect(r.Context(), ends[1]), <-accepted))
}

func (r *rig) post(q verbs.QP, work ...verbs.Work) {
	r.Helper()
	_, err := q.Post(work)
	r.check(err)
}

func (r *rig) send(id uint64, n int) verbs.Work {
	return verbs.Work{ID: id, Signalled: true, Data: r.mem[:n], Region: r.region}
}

func (r *rig) until(what string, done func() bool) {
	r.Helper()
	for deadline := time.Now().Add(30 * time.Second); !done(); time.Sleep(100 * time.Microsecond) {
		if time.Now().After(deadline) {
			r.Fatalf("gave up waiting for %s", what)
		}
	}
}

func (r *rig) poll() int {
	var out [2 * verbs.SendDepth]verbs.Completion
	n, err := r.queues.Poll(out[:])
	r.check(err)
	r.backlog = append(r.backlog, out[:n]...)
	return n
}

func (r *rig) next(receive bool) (c verbs.Completion) {
	r.Helper()
	r.until("a completion", func() bool {
		r.check(r.queues.Arm())
		r.poll()
		i := slices.IndexFunc(r.backlog, func(c verbs.Completion) bool { return c.Receive == receive })
		if i >= 0 {
			c = r.backlog[i]
			r.backlog = slices.Delete(r.backlog, i, i+1)
		}
		return i >= 0
	})
	return c
}

func (r *rig) sent(id uint64, status verbs.Status) {
	r.Helper()
	if c := r.next(false); c.ID != id || c.Status != status {
		r.Fatalf("got %+v; want request %d with %q", c, id, status)
	}
}

// reap ends both QPs by the book.
func (r *rig) reap() {
	drained := map[uint32]bool{}
	for _, q := range []verbs.QP{r.a, r.b} {
		r.check(q.Fail())
		for r.device.Caps().LastReceiveEvent && !drained[q.Number()] {
			event, err := r.device.NextEvent()
			r.check(err)
			drained[event.QP] = drained[event.QP] || event.Kind == verbs.EventLastReceive
		}
		r.poll()
		for _, c := range r.backlog {
			r.check(r.queues.Release([]verbs.Loan{c.Loan}))
		}
		r.backlog = nil
		r.check(q.Destroy())
	}
}

func (r *rig) finish() {
	r.Helper()
	r.reap()
	r.check(errors.Join(r.queues.Close(), r.region.Close(), r.device.Close()))
	if r.atEnd(); r.reported() != "" {
		r.Fatal(r.reported())
	}
}

func TestASoundCallerPassesEveryMix(t *testing.T) {
	for seed := range uint64(50) {
		r := newRig(t, verbstest.Mix(seed))
		for i := range uint64(10) {
			r.mem[i]++
			r.post(r.a, r.send(i, verbs.BaseCost), r.send(i+100, verbs.BaseCost))
			for _, id := range []uint64{i, i + 100} {
				c := r.next(true)
				if c.QP != r.b.Number() || !bytes.Equal(c.Data, r.mem[:verbs.BaseCost]) {
					t.Fatalf("seed %d: message %d arrived changed", seed, id)
				}
				r.check(r.queues.Release([]verbs.Loan{c.Loan}))
				if c.Data[verbs.BaseCost-1] == 0 {
					t.Fatal("a released buffer is not poisoned")
				}
				r.sent(id, verbs.StatusOK)
			}
		}
		r.finish()
	}
}

func TestEachBrokenRuleIsReported(t *testing.T) {
	try := func(q verbs.QP, work ...verbs.Work) { _, _ = q.Post(work) }
	bind := func(r *rig) verbs.Work {
		window, err := r.a.NewWindow()
		r.check(err)
		window.Next(r.mem)
		work := verbs.Work{Op: verbs.OpBind, Signalled: true, Window: window, Data: r.mem, Region: r.region}
		r.post(r.a, work)
		r.next(false)
		return work
	}
	for want, misuse := range map[string]func(*rig){
		"send queue overflows":    func(r *rig) { try(r.a, make([]verbs.Work, verbs.SendDepth+1)...) },
		"bytes are inline":        func(r *rig) { try(r.a, verbs.Work{Inline: [][]byte{{1}}}) },
		"not inside an open":      func(r *rig) { try(r.a, verbs.Work{Data: []byte{1}, Region: r.region}) },
		"larger than the buffer":  func(r *rig) { try(r.a, r.send(1, verbs.BaseCost+1)) },
		"found no receive buffer": func(r *rig) { try(r.a, slices.Repeat([]verbs.Work{r.send(1, 1)}, 5)...) },
		"buffer changed":          func(r *rig) { r.post(r.a, r.send(1, 1)); r.mem[0]++; r.next(false) },
		"a request or a window":   func(r *rig) { bind(r); _ = r.region.Close() },
		"still bound":             func(r *rig) { try(r.a, bind(r)) },
		"is not lent":             func(r *rig) { _ = r.queues.Release([]verbs.Loan{7}) },
		"loans not released":      func(r *rig) { r.post(r.a, r.send(1, 1)); r.next(true); _ = r.b.Destroy() },
		"failed and drained":      func(r *rig) { _ = r.a.Destroy() },
		"on a destroyed QP":       func(r *rig) { r.reap(); try(r.a, verbs.Work{}) },
		"2 QPs and 0 loans left":  func(r *rig) { _ = r.queues.Close() },
		"leaked 1 devices, 2 QPs": func(r *rig) { r.atEnd() },
		"one thread domain": func(r *rig) {
			r.until("two posts to meet", func() bool {
				var posts sync.WaitGroup
				posts.Go(func() { try(r.a) })
				posts.Go(func() { try(r.b) })
				posts.Wait()
				return r.reported() != ""
			})
		},
	} {
		t.Run(want, func(t *testing.T) {
			r := newRig(t, verbstest.Options{ThreadDomain: true, DropEmptySends: true})
			misuse(r)
			r.until("a report", func() bool { return r.reported() != "" })
			if !strings.Contains(r.reported(), want) {
				t.Errorf("reported %q", r.reported())
			}
		})
	}
}

func TestASlippedCompletionComesWithArm(t *testing.T) {
	r := newRig(t, verbstest.Options{SlipCompletions: true})
	r.post(r.a, r.send(1, 1))
	before := r.poll()
	r.check(r.queues.Arm())
	if after := r.poll(); before != 0 || after == 0 {
		t.Errorf("%d completions before Arm and %d after", before, after)
	}
	r.finish()
}

func TestAHeldReadSeesTheBytesOfItsRelease(t *testing.T) {
	r := newRig(t, verbstest.Options{})
	window, err := r.a.NewWindow()
	r.check(err)
	source, target := r.mem[:64], r.mem[4096:][:64]
	read := verbs.Work{ID: 2, Op: verbs.OpRead, Signalled: true, Data: target, Region: r.region, Remote: window.Next(source)}
	r.post(r.a, verbs.Work{Op: verbs.OpBind, Window: window, Data: source, Region: r.region})
	release := r.fabric.Hold(verbstest.Reads)
	r.post(r.b, read)
	if held := r.fabric.Stats().Held; held != 1 || r.poll() != 0 {
		t.Fatalf("%d requests are held", held)
	}
	source[0] = 42
	release()
	if r.sent(2, verbs.StatusOK); target[0] != 42 {
		t.Error("the READ ran early")
	}
	read.Remote.Addr++
	r.post(r.b, read, verbs.Work{ID: 3})
	r.sent(2, verbs.StatusRemoteAccess)
	r.sent(3, verbs.StatusFlushed)
	r.finish()
}

func TestAReusedNumberMeetsAStaleCompletion(t *testing.T) {
	r := newRig(t, verbstest.Options{StaleCompletions: true, NoLastReceiveEvent: true})
	r.post(r.b, r.send(7, 1))
	old := r.b.Number()
	r.reap()
	r.connect()
	r.post(r.a, r.send(8, 1))
	r.sent(7, verbs.StatusFlushed)
	r.sent(8, verbs.StatusOK)
	if r.a.Number() != old {
		t.Errorf("QP %d followed QP %d", r.a.Number(), old)
	}
	r.finish()
}

func TestFaultsTakeEffect(t *testing.T) {
	r := newRig(t, verbstest.Options{PathLimit: 1024, RefusePostsInError: true, FailAllocation: 5})
	if _, err := r.a.NewWindow(); !errors.Is(err, verbs.ErrExhausted) {
		t.Errorf("the fifth allocation: %v", err)
	}
	r.post(r.a, r.send(1, 1024), r.send(2, 1025))
	r.sent(1, verbs.StatusOK)
	r.sent(2, verbs.StatusRetryExceeded)
	if n, err := r.a.Post(make([]verbs.Work, 1)); n != 0 || err == nil {
		t.Errorf("a failed QP took %d requests: %v", n, err)
	}
	r.finish()

	r = newRig(t, verbstest.Options{})
	r.fabric.RemoveDevices()
	event, _ := r.device.NextEvent()
	if _, err := r.queues.Poll(nil); err == nil || event.Kind != verbs.EventDeviceFatal {
		t.Errorf("after a removal: %+v, %v", event, err)
	}
	r.check(errors.Join(r.a.Fail(), r.a.Destroy(), r.b.Destroy(), r.queues.Close(), r.region.Close(), r.device.Close()))
}
