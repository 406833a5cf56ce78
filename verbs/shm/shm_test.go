package shm

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"math/rand/v2"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/rdmamsgr/rdmamsgr/verbs"
)

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func newQueues(t testing.TB) *queues {
	budget, pool := verbs.NewBudget(64<<20, ""), must(verbs.NewArena("test", 1<<20))
	s := must(Open(Options{Budget: budget, Pool: pool}).NewQueues())
	t.Cleanup(func() {
		if err := errors.Join(s.Close(), pool.Close()); err != nil || budget.Used() != 0 {
			t.Errorf("closed with %d bytes in use: %v", budget.Used(), err)
		}
	})
	return s.(*queues)
}

func newQP(t testing.TB, s *queues) *queuePair {
	q := must(s.NewQP(verbs.QPConfig{}))
	t.Cleanup(func() { must(0, q.Destroy()) })
	return q.(*queuePair)
}

func connect(t testing.TB, from, to *queues) (active, passive *queuePair) {
	active, passive = newQP(t, from), newQP(t, to)
	listening, dialling := must(passive.Prepare(verbs.Path{Passive: true})), must(active.Prepare(verbs.Path{}))
	done := make(chan error)
	go func() { done <- passive.Connect(t.Context(), dialling) }()
	must(0, errors.Join(active.Connect(t.Context(), listening), <-done))
	return active, passive
}

func post(q *queuePair, w verbs.Work) error {
	_, err := q.Post([]verbs.Work{w})
	return err
}

func poll(s *queues) []verbs.Completion {
	out := make([]verbs.Completion, 1024)
	return out[:must(s.Poll(out))]
}

func TestMessagesKeepTheirOrderAcrossWrapsAndResizes(t *testing.T) {
	from, to := newQueues(t), newQueues(t)
	sender, receiver := connect(t, from, to)
	r, source := rand.New(rand.NewPCG(3, 4)), rand.NewChaCha8([32]byte{})
	room := verbs.MinRoom
	for range 2000 {
		if next := verbs.MinRoom << r.IntN(7); r.IntN(10) == 0 && receiver.SetRoom(next) == nil {
			room = next
		}
		var sent [][]byte
		for used, controls := 0, 0; len(sent) < 40; {
			message, control := make([]byte, r.IntN(min(maxCost, max(verbs.BaseCost, room/4))-recordHeader+1)), r.IntN(8) == 0
			if control {
				message = message[:min(len(message), verbs.MaxControl)]
				controls++
			} else {
				used += cost(len(message))
			}
			if used > room || controls > verbs.ControlSlots {
				break
			}
			_, _ = source.Read(message)
			must(0, post(sender, verbs.Work{Data: message, Control: control}))
			sent = append(sent, message)
		}
		got := poll(to)
		if len(got) != len(sent) {
			t.Fatalf("sent %d messages and got %d", len(sent), len(got))
		}
		for i, c := range got {
			if c.Status != verbs.StatusOK || !bytes.Equal(c.Data, sent[i]) {
				t.Fatalf("message %d of %d differs: %v", i, len(sent), c.Status)
			}
			must(0, to.Release([]verbs.Loan{c.Loan}))
		}
	}
}

func TestIdleInboxesAreNotPolledAndAreStillHeard(t *testing.T) {
	from, to := newQueues(t), newQueues(t)
	var senders []*queuePair
	for range 3 * maxWatched {
		sender, _ := connect(t, from, to)
		senders = append(senders, sender)
	}
	for range 2 {
		for _, sender := range senders {
			must(0, post(sender, verbs.Work{Data: []byte("x")}))
		}
		if got := len(poll(to)); got != len(senders) {
			t.Fatalf("%d of %d messages came", got, len(senders))
		}
		out := make([]verbs.Completion, 8)
		for range watchPolls {
			must(to.Poll(out))
		}
		if len(to.watched)+len(to.rung) != 0 {
			t.Fatalf("%d idle inboxes are still polled", len(to.watched)+len(to.rung))
		}
	}
}

func TestOnlyASleepingPeerIsWokenAndOnlyOnce(t *testing.T) {
	from, to := newQueues(t), newQueues(t)
	sender, _ := connect(t, from, to)
	wakeups := func() uint64 {
		for range 3 {
			must(0, post(sender, verbs.Work{Data: []byte("x")}))
		}
		var count [8]byte
		_, _ = unix.Read(to.wakeFD, count[:]) // EAGAIN leaves zero
		return binary.NativeEndian.Uint64(count[:])
	}
	awake := wakeups()
	must(0, to.Arm())
	asleep := wakeups()
	must(0, to.Arm())
	to.Disarm()
	if disarmed := wakeups(); awake != 0 || asleep != 1 || disarmed != 0 {
		t.Errorf("wake-ups: %d awake, %d asleep, %d disarmed", awake, asleep, disarmed)
	}
}

func TestAReadNeedsAnOpenWindowAndStaysInsideIt(t *testing.T) {
	owner, reader := connect(t, newQueues(t), newQueues(t))
	data, window := owner.queues.device.pool.Mem[4096:8192], must(owner.NewWindow())
	copy(data, "open")
	read := func(from verbs.Remote, size int) error {
		into := make([]byte, size)
		err := post(reader, verbs.Work{Op: verbs.OpRead, Data: into, Remote: from})
		if err == nil && !bytes.HasPrefix(into, []byte("open")) {
			t.Errorf("read %q", into[:4])
		}
		return err
	}
	old := window.Next(data)
	must(0, post(owner, verbs.Work{Op: verbs.OpBind, Window: window, Data: data}))
	must(0, read(old, 4096))
	if read(old, 4097) == nil || read(verbs.Remote{Addr: old.Addr - 1, Key: old.Key}, 8) == nil {
		t.Error("a read outside the window succeeded")
	}
	must(0, post(owner, verbs.Work{Op: verbs.OpInvalidate, Window: window}))
	current := window.Next(data)
	must(0, post(owner, verbs.Work{Op: verbs.OpBind, Window: window, Data: data}))
	if read(old, 8) == nil || read(current, 8) != nil {
		t.Error("the old key works, or the new one does not")
	}
}

func TestMemoryThatCouldShrinkIsRefused(t *testing.T) {
	fd := must(unix.MemfdCreate("unsealed", unix.MFD_CLOEXEC))
	defer unix.Close(fd)
	must(0, unix.Ftruncate(fd, inboxSize))
	small := must(verbs.NewArena("small", 4096))
	defer small.Close()
	for _, fd := range []int{fd, small.FD} {
		if _, err := inspect(fd, inboxSize); err == nil {
			t.Errorf("descriptor %d was accepted", fd)
		}
	}
	if unix.Ftruncate(small.FD, 0) == nil {
		t.Error("an arena can be truncated")
	}
}

func TestAStrangerDoesNotSpoilTheMeeting(t *testing.T) {
	s := newQueues(t)
	passive, stranger, active := newQP(t, s), newQP(t, s), newQP(t, s)
	listening := must(passive.Prepare(verbs.Path{Passive: true}))
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	done := make(chan error)
	go func() { done <- passive.Connect(ctx, verbs.Endpoint{}) }()
	guessed := listening
	guessed.Token[0]++
	if stranger.Connect(ctx, guessed) == nil {
		t.Error("a wrong token was accepted")
	}
	must(0, errors.Join(active.Connect(ctx, listening), <-done))
}

// FuzzRing plays a peer that stamps records correctly and fills in the rest as it likes.
func FuzzRing(f *testing.F) {
	f.Add([]byte{0, 5, 0, 0, 0, 0, 0, 0, 0, 1, 8, 0, 0, 0, 0, 0, 0, 0})
	f.Add([]byte{2, 0, 0, 0, 0, 0, 0, 0, 0, 1, 0, 0, 0, 0, 1, 0, 1, 0, 0, 255, 255, 255, 255, 0, 0, 0, 0})
	from, to := newQueues(f), newQueues(f)
	f.Fuzz(func(t *testing.T, input []byte) {
		poll(from) // which unmaps the QPs of the last input
		poll(to)
		peer, q := connect(t, from, to)
		for ; len(input) >= 9 && !q.ended; input = input[9:] {
			length, jump := binary.LittleEndian.Uint32(input[1:]), binary.LittleEndian.Uint32(input[5:])
			slot := q.in.mem[q.in.at:]
			switch input[0] % 4 {
			case 1:
				slot = q.header.control[q.controlsIn%controlRing][:]
			case 2:
				_ = q.SetRoom(4 * verbs.MinRoom) // refused while the last is unfinished
			case 3: // and the victim as a sender
				peer.header.want.Store(jump)
				_ = post(q, verbs.Work{Data: make([]byte, length%(2*maxCost))})
			}
			r := recordAt(slot)
			r.length, r.jump = length, ringID(jump)
			r.stamp.Store(q.expect)
			to.bell.ring(q.slot)
			to.bell.ring(length % maxQPs)
			for _, c := range poll(to) {
				start := uint64(verbs.Address(c.Data) - verbs.Address(q.inbox.Mem))
				if len(c.Data) > 0 && !within(start, uint64(len(c.Data)), 0, inboxSize) {
					t.Fatalf("%d bytes were lent from outside the inbox", len(c.Data))
				}
				must(0, to.Release([]verbs.Loan{c.Loan}))
			}
		}
	})
}
