package shm

import (
	"context"
	"crypto/rand"
	"crypto/subtle"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/rdmamsgr/rdmamsgr/verbs"
)

// The two ends meet on an abstract Unix socket that exists for this one QP. Reaching it proves that
// they share a host, its credentials that they are one user, and the token that they are the two
// ends of the same hello. Each then sends one packet: the passive end's token, its own stamp seed
// and slot, and four descriptors.
const (
	network     = "unix" // a packet socket can report EOF ahead of a packet sent just before the close
	packetSize  = 16 + 8 + 4
	packetFiles = 4
)

// handover is what a peer sent.
type handover struct {
	seed                    uint64
	slot                    uint32
	inbox, bell, pool, wake int
}

func socketName(id [16]byte) string { return fmt.Sprintf("@rdmamsgr-%x", id) }

func (q *queuePair) Prepare(path verbs.Path) (verbs.Endpoint, error) {
	q.local = verbs.Endpoint{QPN: q.Number()}
	if !path.Passive {
		return q.local, nil
	}
	_, _ = rand.Read(q.local.GID[:]) // never fails
	_, _ = rand.Read(q.local.Token[:])
	var err error
	if q.listener, err = net.ListenUnix(network, &net.UnixAddr{Name: socketName(q.local.GID)}); err != nil {
		return q.local, fmt.Errorf("shm: %w", err)
	}
	return q.local, nil
}

func (q *queuePair) Connect(ctx context.Context, peer verbs.Endpoint) error {
	var err error
	if q.listener != nil {
		err = q.accept(ctx)
	} else {
		err = q.dial(ctx, peer)
	}
	if err != nil {
		if ctx.Err() != nil {
			err = context.Cause(ctx)
		}
		return fmt.Errorf("shm: %w", err)
	}
	q.inbox.CloseFD()
	return nil
}

var (
	errOtherUser = errors.New("the peer runs as another user")
	errStranger  = errors.New("the peer did not present this connection's token")
)

func (q *queuePair) accept(ctx context.Context) error {
	listener := q.listener
	q.listener = nil
	defer listener.Close()
	defer interruptWith(ctx, listener)()
	for {
		conn, err := listener.AcceptUnix()
		if err != nil {
			return err
		}
		// Anyone can see the socket's name, and must not be able to spoil the meeting.
		if err = q.exchange(ctx, conn, q.local.Token); !errors.Is(err, errOtherUser) && !errors.Is(err, errStranger) {
			return err
		}
	}
}

func (q *queuePair) dial(ctx context.Context, peer verbs.Endpoint) error {
	conn, err := new(net.Dialer).DialContext(ctx, network, socketName(peer.GID))
	if err != nil {
		return fmt.Errorf("the peer is on another host or in another network namespace: %w", err)
	}
	return q.exchange(ctx, conn.(*net.UnixConn), peer.Token)
}

func interruptWith(ctx context.Context, c interface{ SetDeadline(time.Time) error }) (stop func() bool) {
	return context.AfterFunc(ctx, func() { _ = c.SetDeadline(time.Unix(1, 0)) })
}

// exchange swaps packets and maps the peer's memory. The passive end reads first, so that it shows
// its token and memory only to a process that already knows the token.
func (q *queuePair) exchange(ctx context.Context, conn *net.UnixConn, token [16]byte) error {
	defer conn.Close()
	defer interruptWith(ctx, conn)()
	pid, err := sameUser(conn)
	if err != nil {
		return err
	}
	passive := token == q.local.Token
	if !passive {
		if err := q.sendFiles(conn, token); err != nil {
			return err
		}
	}
	if err := receiveFiles(conn, token, func(h *handover) error { return q.attach(pid, h) }); err != nil {
		return err
	}
	if passive {
		return q.sendFiles(conn, token)
	}
	return nil
}

func sameUser(conn *net.UnixConn) (pid int32, err error) {
	raw, err := conn.SyscallConn()
	if err != nil {
		return 0, err
	}
	var cred *unix.Ucred
	if ctlErr := raw.Control(func(fd uintptr) {
		cred, err = unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED)
	}); ctlErr != nil || err != nil {
		return 0, fmt.Errorf("read the peer's credentials: %w", errors.Join(ctlErr, err))
	}
	if int(cred.Uid) != os.Geteuid() {
		return 0, errOtherUser
	}
	return cred.Pid, nil
}

func (q *queuePair) sendFiles(conn *net.UnixConn, token [16]byte) error {
	packet := binary.LittleEndian.AppendUint64(token[:], q.seed)
	packet = binary.LittleEndian.AppendUint32(packet, q.slot)
	s := q.queues
	_, _, err := conn.WriteMsgUnix(packet, unix.UnixRights(q.inbox.FD, s.bellMem.FD, s.device.pool.FD, s.wakeFD), nil)
	return err
}

// receiveFiles lends the peer's descriptors to use.
func receiveFiles(conn *net.UnixConn, token [16]byte, use func(*handover) error) error {
	packet, rights := make([]byte, packetSize+1), make([]byte, unix.CmsgSpace(4*packetFiles))
	n, rightsLen, _, _, err := conn.ReadMsgUnix(packet, rights)
	if err != nil {
		return fmt.Errorf("%w: %w", errStranger, err)
	}
	var fds []int
	messages, _ := unix.ParseSocketControlMessage(rights[:rightsLen]) // the kernel wrote them
	for i := range messages {
		more, _ := unix.ParseUnixRights(&messages[i])
		fds = append(fds, more...)
	}
	defer func() {
		for _, fd := range fds {
			_ = unix.Close(fd)
		}
	}()
	if n != packetSize || subtle.ConstantTimeCompare(packet[:16], token[:]) != 1 {
		return errStranger
	}
	if len(fds) != packetFiles {
		return fmt.Errorf("%d of the peer's %d descriptors arrived; check the open-file limit", len(fds), packetFiles)
	}
	return use(&handover{
		seed: binary.LittleEndian.Uint64(packet[16:]), slot: binary.LittleEndian.Uint32(packet[24:]),
		inbox: fds[0], bell: fds[1], pool: fds[2], wake: fds[3],
	})
}

func (q *queuePair) attach(pid int32, h *handover) error {
	if h.slot >= maxQPs {
		return fmt.Errorf("the peer's slot %d is out of range", h.slot)
	}
	if _, err := inspect(h.inbox, inboxSize); err != nil {
		return err
	}
	outbox, err := mapFile(h.inbox, inboxSize, unix.PROT_READ|unix.PROT_WRITE)
	if err != nil {
		return err
	}
	p, err := q.queues.device.peers.get(pid, h)
	if err != nil {
		return errors.Join(err, verbs.Unmap(outbox))
	}
	q.sender = sender{
		peer: p, peerSlot: h.slot, peerHeader: headerOf(outbox),
		outbox: outbox, out: openRing(outbox, floorRing), stamp: h.seed,
	}
	return nil
}
