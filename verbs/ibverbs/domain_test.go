//go:build lab

package ibverbs

import (
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/rdmamsgr/rdmamsgr/verbs"
)

// underShim is a command prefix that loads testdata/tdshim.c. test/lab/run builds that outside the
// guest, which is much quicker.
func underShim(t *testing.T) string {
	shim := os.Getenv("LAB_TD_SHIM")
	if shim == "" && !isChild() {
		shim = filepath.Join(t.TempDir(), "tdshim.so")
		shell(t, "cc -shared -fPIC -o "+shim+" testdata/tdshim.c")
	}
	return "env LD_PRELOAD=" + shim
}

func TestQPsAreMadeInAThreadDomainAndKeysMayRepeat(t *testing.T) {
	if !rerun(t, underShim(t)) {
		return
	}
	each(t, func(t *testing.T, f fabric) {
		a, b := f.open(t)
		_, first := a.memory(4096, verbs.AccessLocal)
		_, second := a.memory(4096, verbs.AccessLocal)
		if !a.queues.ThreadDomain() || first.(*region).lkey != second.(*region).lkey {
			t.Fatal("the shim is not in effect")
		}
		qa, qb := connect(a, b)
		exchange(a, b, qa, qb)
	}, rxe(), rxe().withoutSRQ())
}

func TestTheShimAbortsOnPostsThatOverlap(t *testing.T) {
	if !isChild() {
		if out, err := runChild(t, underShim(t)); err == nil || !strings.Contains(out, "two threads are in one thread domain") {
			t.Fatalf("%v\n%s", err, out)
		}
		return
	}
	a, b := rxe().open(t)
	var posters sync.WaitGroup
	defer posters.Wait()
	for range 2 {
		q, _ := connect(a, b)
		posters.Go(func() {
			for deadline := time.Now().Add(patience); time.Now().Before(deadline); {
				_, _ = q.Post(make([]verbs.Work, 1)) // a full queue is as good
			}
		})
	}
}
