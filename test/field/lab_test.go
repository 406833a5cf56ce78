//go:build lab

package field

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime/debug"
	"strings"
	"testing"
	"time"

	"github.com/rdmamsgr/rdmamsgr/config"
	"github.com/rdmamsgr/rdmamsgr/perf"
	"github.com/rdmamsgr/rdmamsgr/rdma"
	"github.com/rdmamsgr/rdmamsgr/test/rig"
	"github.com/rdmamsgr/rdmamsgr/verbs/verbstest"
)

func lab(name, address string) ground {
	return ground{name, address, config.Config{Transport: config.Verbs, NoSHM: true, Insecure: true, HandshakeTimeout: rig.Patience}}
}

func rxe() ground { return lab("rxe", "192.0.2.1:0") }
func siw() ground { return lab("siw", "198.51.100.1:0") }

func eachDevice(t *testing.T, test func(*testing.T, ground)) {
	for _, g := range []ground{rxe(), siw()} {
		t.Run(g.name, func(t *testing.T) {
			rnr := rnrCounts(t)
			test(t, g)
			if after := rnrCounts(t); after != rnr {
				t.Errorf("a receive queue ran dry: the RNR counts went from %q to %q", rnr, after)
			}
			if left := shell(t, "rdma resource show qp; rdma resource show cm_id"); strings.Contains(left, fmt.Sprintf("pid %d ", os.Getpid())) {
				t.Errorf("the kernel still holds:\n%s", left)
			}
		})
	}
}

func rnrCounts(t *testing.T) (counts string) {
	files, _ := filepath.Glob("/sys/class/infiniband/rxe?/ports/1/hw_counters/send_rnr_err")
	for _, file := range files {
		count, err := os.ReadFile(file)
		rig.Must(t, err)
		counts += string(count)
	}
	return counts
}

// bare gives a world its own test, so that it is gone before eachDevice looks for what is left.
func bare(test func(*world)) func(*testing.T, ground) {
	return func(t *testing.T, g ground) {
		t.Run("bare", func(t *testing.T) { test(newWorld(t, g, nil)) })
	}
}

func shell(t testing.TB, script string) string {
	t.Helper()
	out, err := exec.Command("sh", "-ec", script).CombinedOutput()
	if err != nil {
		t.Errorf("%s: %v\n%s", script, err, out)
	}
	return string(out)
}

// unprivileged runs the calling test again as nobody, with a memlock limit, and reports whether
// this is that run.
func unprivileged(t *testing.T, memlock int) bool {
	if os.Getuid() != 0 {
		return true
	}
	shell(t, "chmod a+rw /dev/infiniband/*")
	self, err := os.Open("/proc/self/exe") // nobody may not reach its directory
	rig.Must(t, err)
	defer self.Close()
	cmd := exec.Command("prlimit", fmt.Sprint("--memlock=", memlock), "setpriv", "--reuid=65534", "--regid=65534",
		"--clear-groups", "/proc/self/fd/3", "-test.v", "-test.run=^"+t.Name()+"$")
	cmd.ExtraFiles, cmd.Dir = []*os.File{self}, "/"
	if out, err := cmd.CombinedOutput(); err != nil || !strings.Contains(string(out), "--- PASS") {
		t.Errorf("%v\n%s", err, out)
	}
	return false
}

func TestLabATinyMemlockLimitIsNamedAndTCPTakesOver(t *testing.T) {
	if !unprivileged(t, 64<<10) {
		return
	}
	if _, err := newWorld(t, rxe(), nil).tryDial(); !errors.Is(err, rdma.ErrExhausted) || !strings.Contains(err.Error(), "ulimit -l") {
		t.Errorf("Dial: %v", err)
	}
	c := newWorld(t, rxe().auto(), nil).serveEcho().dial()
	if c.Transport() != config.TCP || !strings.Contains(c.Reason(), "65536") {
		t.Errorf("%v, because %s", c.Transport(), c.Reason())
	}
	rig.Must(t, echo(c, 65536))
}

func TestLabTheGIDFollowsTheRoute(t *testing.T) {
	shell(t, "ip address add 203.0.113.1/24 dev roce0; ip address add 203.0.113.2/24 dev roce1")
	defer shell(t, "ip address del 203.0.113.1/24 dev roce0; ip address del 203.0.113.2/24 dev roce1")
	for _, g := range []ground{rxe(), lab("rxe IPv6", "[2001:db8:1::1]:0")} {
		t.Run(g.name, func(t *testing.T) { newWorld(t, g, nil).serveEcho().echoSizes() })
	}
}

func TestLabANarrowHopShowsAtDial(t *testing.T) {
	shell(t, "ip link set roce1-cable mtu 1500")
	defer shell(t, "ip link set roce1-cable mtu 9000")
	w := newWorld(t, rxe(), nil)
	if _, err := w.tryDial(); !errors.Is(err, rdma.ErrRefused) || !strings.Contains(err.Error(), "MTU") {
		t.Errorf("Dial: %v", err)
	}
	shell(t, "ip link set roce1 mtu 1500")
	defer shell(t, "ip link set roce1 mtu 9000")
	w.serveEcho().echoSizes()
}

func TestLabChildProcessesNeitherDisturbTrafficNorInheritDescriptors(t *testing.T) {
	testChildProcesses(t, rxe(), 5)
}

func TestLabAReaderThatNeverReadsStallsOnlyItsOwnWriter(t *testing.T) {
	eachDevice(t, bare(func(w *world) { testIdleReader(w, 10) }))
}

func TestLabConnectionsKilledMidSendGiveBackEveryBuffer(t *testing.T) {
	eachDevice(t, bare(func(w *world) {
		if testKills(w, 40); w.count(perf.DrainTimeouts) > 0 {
			w.Errorf("%d QPs did not drain", w.count(perf.DrainTimeouts))
		}
	}))
}

func TestLabFailedDialsLeaveNoQP(t *testing.T) {
	eachDevice(t, bare(func(w *world) { testFailedDials(w, 40) }))
}

func TestLabARemovedDeviceIsReleasedAndFoundAgain(t *testing.T) {
	for netdev, g := range map[string]ground{"roce0": rxe(), "iwarp0": siw()} {
		t.Run(g.name, func(t *testing.T) {
			testRemoval(newWorld(t, g, nil),
				func() { shell(t, "rdma link del "+g.name+"0") }, // which waits until the device is released
				func() { shell(t, fmt.Sprintf("rdma link add %s0 type %[1]s netdev %s", g.name, netdev)) })
		})
	}
}

func TestLabMessagesSurviveLossAndPulledCables(t *testing.T) {
	rig.NoLeaks(t)
	a, b := newCorrespondent(t, rxe()), newCorrespondent(t, rxe())
	rig.Must(t, a.tell(b, 1, 0, 5))
	lostQP := func() bool { return rig.Metric(a.Stack(), perf.TxRetryErrors) > 0 }
	for i, fault := range []struct {
		begin, end string
		lasts      time.Duration // zero for longer than a QP retries
	}{
		{"tc qdisc add dev roce0 root netem loss 5%", "tc qdisc del dev roce0 root", time.Second},
		{"ip link set roce0-cable down", "ip link set roce0-cable up", 100 * time.Millisecond},
		{"ip link set roce0-cable down", "ip link set roce0-cable up", 0},
	} {
		shell(t, fault.begin)
		together(t, 2, func(n int) error {
			if first := uint64(5 + 15*i); n == 0 {
				return a.tell(b, first, first, first+15)
			}
			time.Sleep(fault.lasts)
			for end := time.Now().Add(rig.Patience / 2); fault.lasts == 0 && !lostQP() && time.Now().Before(end); {
				time.Sleep(50 * time.Millisecond)
			}
			shell(t, fault.end)
			return nil
		})
	}
	if !lostQP() {
		t.Error("the long outage cost no QP")
	}
}

// test/lab/run builds with checkptr, which makes this a check of every pointer that C is given.
func TestLabTrafficSurvivesConstantGarbageCollection(t *testing.T) {
	defer debug.SetGCPercent(debug.SetGCPercent(1))
	w := newWorld(t, rxe(), nil)
	w.serveBuffers()
	rig.Must(t, transfer(w.client, w.dial(), 1, 16))
}

func TestLabStreamsUnderFaultsEndInErrorsAndNeverInWrongBytes(t *testing.T) {
	eachSchedule(t, 6, func(t *testing.T, seed uint64) {
		testStreamSchedule(t, []ground{rxe(), rxe(), siw()}[seed%3], verbstest.FaultyMix(seed))
	})
}

func TestLabMessagesUnderFaultsArriveOnceAndInOrder(t *testing.T) {
	eachSchedule(t, 6, func(t *testing.T, seed uint64) { testMessageSchedule(t, []ground{rxe(), rxe(), siw()}[seed%3], seed) })
}

func TestLabAKilledPeerIsAnErrorAndNeverEOF(t *testing.T) {
	for _, g := range []ground{rxe(), siw()} {
		t.Run(g.name, func(t *testing.T) { testKilledPeer(t, g) })
	}
}

func TestLabAFrozenPeerIsGivenUpAndTakenBack(t *testing.T) { testFrozenPeer(t, rxe()) }
