package main

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/rdmamsgr/rdmamsgr/msgr"
)

func TestMain(m *testing.M) {
	runNodeIfAsked()
	os.Exit(m.Run())
}

// shortSoak shortens the timers too, so that brief faults outlast them.
func shortSoak(t *testing.T, net string, duration, keepalive time.Duration) {
	o := defaultOptions()
	o.settings = []string{"RDMAMSGR_KEEPALIVE_TIMEOUT=" + keepalive.String(), "RDMAMSGR_MAX_BACKOFF=200ms"}
	o.net, o.seed, o.duration, o.verbose = net, 1, duration, true
	if err := soak(t.Context(), o, t.Output()); err != nil {
		t.Fatal(err)
	}
}

func TestSoak(t *testing.T) {
	for _, net := range []string{"shm", "tcp"} {
		t.Run(net, func(t *testing.T) {
			t.Parallel()
			shortSoak(t, net, 3*time.Second, 500*time.Millisecond)
		})
	}
}

func TestLedgerFindsEachBreach(t *testing.T) {
	const sender, first, second life = 1, 2, 3
	at := func(seq uint64) header { return header{mark: mark{sender, seq}} }
	for name, c := range map[string]struct {
		before, after []header // a restart of the receiver
		want          string
	}{
		"in order":                     {before: []header{at(1), at(2)}},
		"the first is missing":         {before: []header{at(2)}, want: "lost"},
		"a gap":                        {before: []header{at(1), at(3)}, want: "lost"},
		"a repeat":                     {before: []header{at(1), at(1)}, want: "repeated"},
		"a gap across a restart":       {before: []header{at(1)}, after: []header{at(5), at(6)}},
		"a gap after a restart":        {before: []header{at(1)}, after: []header{at(5), at(7)}, want: "lost"},
		"a replay across a restart":    {before: []header{at(1), at(2)}, after: []header{at(2)}, want: "repeated"},
		"a gap in what it is owed":     {before: []header{at(1)}, after: []header{{mark: mark{sender, 5}, To: second, Since: 4}}, want: "lost"},
		"a new sender's first is lost": {before: []header{at(1)}, after: []header{{mark: mark{second + 1, 2}}}, want: "lost"},
	} {
		t.Run(name, func(t *testing.T) {
			path, got := filepath.Join(t.TempDir(), "ledger"), ""
			for i, headers := range [][]header{c.before, c.after} {
				l, err := openLedger(path, 1, first+life(i))
				if err != nil {
					t.Fatal(err)
				}
				defer l.file.Close()
				for _, h := range headers {
					if err := l.record(h); err != nil {
						got += err.Error()
					}
				}
			}
			if !strings.HasPrefix(got, c.want) || c.want == "" && got != "" {
				t.Errorf("the ledger said %q, want %q", got, c.want)
			}
		})
	}
}

func TestChangedBodyIsFound(t *testing.T) {
	c, h := newContents(1, 1<<16), header{mark: mark{1, 1}, Flow: pooledMessages}
	msg := msgr.Message{Front: h.encode(), Data: append([]byte(nil), c.body(h)...)}
	if _, err := c.check(&msg); err != nil {
		t.Fatal(err)
	}
	msg.Data[len(msg.Data)/2] ^= 1
	if _, err := c.check(&msg); err == nil {
		t.Error("a flipped bit passed")
	}
}
