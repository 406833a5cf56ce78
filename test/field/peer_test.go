package field

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/rdmamsgr/rdmamsgr/msgr"
	"github.com/rdmamsgr/rdmamsgr/rdma"
	"github.com/rdmamsgr/rdmamsgr/test/rig"
)

// peer is another process, with a messenger and an echo server.
type peer struct {
	*os.Process
	messenger, stream string
}

// startPeer runs the calling test again in a child, where this call serves until it is killed.
func startPeer(t *testing.T, g ground) peer {
	const role = "FIELD_TEST_PEER"
	if os.Getenv(role) != "" {
		c := newCorrespondent(t, g)
		fmt.Println(c.address, newWorld(t, g, nil).serveEcho().listener.Addr())
		_, _ = io.Copy(io.Discard, os.Stdin) // which ends if the parent does
		os.Exit(0)
	}
	cmd := exec.Command("/proc/self/exe", "-test.run=^"+strings.ReplaceAll(t.Name(), "/", "$/^")+"$")
	cmd.Env, cmd.Stderr = append(os.Environ(), role+"=1"), os.Stderr
	_, err := cmd.StdinPipe()
	rig.Must(t, err)
	out, err := cmd.StdoutPipe()
	rig.Must(t, errors.Join(err, cmd.Start()))
	t.Cleanup(func() { _, _ = cmd.Process.Kill(), cmd.Wait() }) // it may be dead already
	p := peer{Process: cmd.Process}
	_, err = fmt.Fscanln(bufio.NewReader(out), &p.messenger, &p.stream)
	rig.Must(t, err)
	return p
}

func testKilledPeer(t *testing.T, g ground) {
	p := startPeer(t, g)
	w := newWorld(t, g, nil)
	var conns [2]*rdma.Conn // one idle, and one in the middle of a message
	for i := range conns {
		c, err := w.client.Dial(t.Context(), p.stream)
		rig.Must(t, err)
		rig.Must(t, errors.Join(c.SetDeadline(time.Now().Add(rig.Patience)), echo(c, 100)))
		conns[i] = c
	}
	ended := flood(conns[1])
	_, err := io.CopyN(io.Discard, conns[1], 100<<10)
	rig.Must(t, errors.Join(err, p.Kill()))
	for _, c := range conns {
		if _, err := io.Copy(io.Discard, c); !errors.Is(err, rdma.ErrPeerLost) {
			t.Errorf("a read got %v", err)
		}
	}
	if err := <-ended; !errors.Is(err, rdma.ErrPeerLost) {
		t.Errorf("the write got %v", err)
	}
	w.settle(0)
}

func TestAKilledPeerIsAnErrorAndNeverEOF(t *testing.T) { testKilledPeer(t, shm()) }

// A NIC goes on acknowledging for a stopped process, so only the peer's software can show life.
func testFrozenPeer(t *testing.T, g ground) {
	p := startPeer(t, g)
	rig.NoLeaks(t)
	g.cfg.KeepaliveTimeout = time.Second
	c := newCorrespondent(t, g)
	ctx, silent := context.WithTimeout(t.Context(), rig.Patience)
	defer silent()
	c.OnEvent(func(e msgr.Event) {
		if e.Kind == msgr.Disconnected && errors.Is(e.Err, msgr.ErrTimeout) {
			silent()
		}
	})
	rig.Must(t, c.Peer(p.messenger).Connect(t.Context(), msgr.Main))
	rig.Must(t, p.Signal(syscall.SIGSTOP))
	if <-ctx.Done(); !errors.Is(ctx.Err(), context.Canceled) {
		t.Error("the frozen peer was never given up")
	}
	rig.Must(t, p.Signal(syscall.SIGCONT))
	eventually(t, "the peer answers again", func() bool {
		_, err := c.Peer(p.messenger).Ping(t.Context(), msgr.Main)
		return err == nil
	})
}

func TestAFrozenPeerIsGivenUpAndTakenBack(t *testing.T) { testFrozenPeer(t, shm()) }
