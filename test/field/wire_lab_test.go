//go:build lab

package field

import (
	"bytes"
	"encoding/binary"
	"net"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/rdmamsgr/rdmamsgr/config"
	"github.com/rdmamsgr/rdmamsgr/perf"
	"github.com/rdmamsgr/rdmamsgr/rdma"
	"github.com/rdmamsgr/rdmamsgr/test/rig"
)

// capture starts recording a cable of the lab, and returns a function that gives its frames so far.
func capture(t *testing.T, cable string) func() []byte {
	link, err := net.InterfaceByName(cable)
	rig.Must(t, err)
	everything := binary.NativeEndian.Uint16(binary.BigEndian.AppendUint16(nil, unix.ETH_P_ALL))
	fd, err := unix.Socket(unix.AF_PACKET, unix.SOCK_RAW|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	rig.Must(t, err)
	t.Cleanup(func() { _ = unix.Close(fd) })
	rig.Must(t, unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, 32<<20))
	rig.Must(t, unix.Bind(fd, &unix.SockaddrLinklayer{Protocol: everything, Ifindex: link.Index}))
	return func() (frames []byte) {
		for frame := make([]byte, 64<<10); ; {
			n, err := unix.Read(fd, frame)
			if err != nil {
				return frames
			}
			frames = append(frames, frame[:n]...)
		}
	}
}

func crossBothWays(t *testing.T, a, b *rdma.Conn, data []byte) {
	for _, ends := range [][2]*rdma.Conn{{a, b}, {b, a}} {
		wait := rig.Go(t, func() error { _, err := ends[0].Write(data); return err })
		rig.ExpectRead(t, ends[1], data)
		wait()
	}
}

func TestLabTheCableCarriesNoPayloadUnderTLS(t *testing.T) {
	secret := []byte("for the peer's eyes only.")
	data := bytes.Repeat(secret, 8<<10)
	for _, secure := range []bool{false, true} { // the first shows that the capture would see it
		n, frames := rig.Nets()[0], capture(t, "roce0-cable")
		n.TLS = secure
		e := n.Start(t)
		client, server := e.Connect(t)
		crossBothWays(t, client, server, data)

		b, err := e.Client.Alloc(t.Context(), len(data))
		rig.Must(t, err)
		copy(b.Bytes(), data)
		wait := rig.Go(t, func() error { defer b.Release(); return client.WriteBuffer(b) })
		rig.ExpectRead(t, server, data)
		wait()

		seen := frames()
		if client.Transport() != config.Verbs || len(seen) < 3*len(data) || bytes.Contains(seen, secret) == secure {
			t.Errorf("TLS %v on %v: %d bytes captured, with the payload %d times", secure, client.Transport(), len(seen), bytes.Count(seen, secret))
		}
	}
}

// Destroying a completion queue waits for ever if an event of it was not acknowledged.
func TestLabCloseReturnsAfterEventsOnBothCompletionQueues(t *testing.T) {
	rig.Each(t, func(t *testing.T, n rig.Net) {
		e := n.Start(t, func(c *config.Config) { c.NoSpin = true })
		client, server := e.Connect(t)
		for range 20 {
			crossBothWays(t, client, server, make([]byte, 4096))
		}
		if counts := e.Client.Perf().Snapshot(); counts[perf.TxCompletions] < 10 || counts[perf.Wakeups] < 10 {
			t.Errorf("only %d send completions and %d wake-ups", counts[perf.TxCompletions], counts[perf.Wakeups])
		}
		closed := make(chan error, 1)
		go func() { closed <- e.Client.Close() }()
		select {
		case err := <-closed:
			rig.Must(t, err)
		case <-rig.Context(t).Done():
			t.Fatal("Close hangs")
		}
	})
}
