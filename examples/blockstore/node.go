package main

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/rs/zerolog"

	"github.com/rdmamsgr/rdmamsgr/config"
	"github.com/rdmamsgr/rdmamsgr/msgr"
)

const (
	opWrite     msgr.Type = iota + 1 // from a client to any node, which then leads that write
	opReplicate                      // from that node to the other two
	opRead
	opHeartbeat
)

// Replication has a lane of its own. On the clients' lane, nodes that are full of writes could each
// wait for the others to take a replica.
const replicaLane msgr.Lane = 2

const (
	pageSize = 4 << 10
	maxBlock = 4 << 20
	diskSize = 1 << 40
)

// extent is the front of every request. Each extent is written once, so a repeated write is harmless.
type extent struct{ Offset, Size int64 }

func (e extent) front() []byte {
	b, _ := binary.Append(nil, binary.LittleEndian, e) // fails only for types of no fixed size
	return b
}

func extentOf(r *msgr.Request) (e extent, err error) {
	_, err = binary.Decode(r.Front, binary.LittleEndian, &e)
	if err != nil || e.Offset < 0 || e.Offset > diskSize || e.Size <= 0 || e.Size > maxBlock || (e.Offset|e.Size)%pageSize != 0 {
		return e, errors.New("an extent is whole pages of 4 KiB, at most 4 MiB, within the first TiB")
	}
	return e, nil
}

type node struct {
	m         *msgr.Messenger
	disk      *os.File
	followers []*follower
}

type follower struct {
	*msgr.Peer
	up atomic.Bool
}

func runNode(ctx context.Context, cfg config.Config, log zerolog.Logger, self string, peers []string, dir string) error {
	disk, err := os.OpenFile(filepath.Join(dir, self+".blocks"), os.O_RDWR|os.O_CREATE|syscall.O_DIRECT|syscall.O_DSYNC, 0o600)
	if err != nil {
		return fmt.Errorf("--dir must allow O_DIRECT: %w", err)
	}
	defer disk.Close()
	m, err := msgr.New(cfg)
	if err != nil {
		return err
	}
	defer m.Close()
	n := &node{m: m, disk: disk}
	for _, addr := range peers {
		n.followers = append(n.followers, &follower{Peer: m.Peer(addr)})
	}
	// Borrow has the body arrive in aligned pool memory. Admit can refuse before it moves.
	m.Handle(opWrite, n.lead, msgr.Borrow(), msgr.Admit(n.admit))
	m.Handle(opReplicate, n.store, msgr.Borrow())
	m.Handle(opRead, n.read)
	m.HandleFast(opHeartbeat, func(context.Context, *msgr.Request) error { return nil })
	if _, err := m.Listen(self); err != nil {
		return err
	}
	for _, f := range n.followers {
		go f.watch(ctx, log)
	}
	<-ctx.Done()
	grace, cancel := context.WithTimeout(context.Background(), 5*time.Second)
	defer cancel()
	return m.Shutdown(grace)
}

// watch sends heartbeats on the control lane, where they never wait behind blocks.
func (f *follower) watch(ctx context.Context, log zerolog.Logger) {
	for tick := time.Tick(100 * time.Millisecond); ; <-tick {
		beat, cancel := context.WithTimeout(ctx, 2*time.Second)
		_, err := f.Call(beat, msgr.Message{Type: opHeartbeat, Lane: msgr.Control})
		cancel()
		if ctx.Err() != nil {
			return
		}
		if wasUp := f.up.Swap(err == nil); wasUp && err != nil {
			log.Warn().Stringer("peer", f).Msg("no heartbeat")
		}
	}
}

func (n *node) admit(context.Context, *msgr.Request, int) error {
	for _, f := range n.followers {
		if !f.up.Load() {
			return fmt.Errorf("%v is down", f)
		}
	}
	return nil
}

// lead acknowledges a write once all three disks have it. The one buffer that was received goes to
// this disk and to both followers at once, with no copy and no second checksum.
func (n *node) lead(ctx context.Context, r *msgr.Request) error {
	var calls []*msgr.Call
	for _, f := range n.followers {
		calls = append(calls, f.Start(ctx, msgr.Message{Type: opReplicate, Lane: replicaLane, Front: r.Front, Buffer: r.Buffer}))
	}
	err := n.store(ctx, r)
	for _, call := range calls {
		_, failed := call.Wait()
		err = errors.Join(err, failed)
	}
	return err
}

func (n *node) store(_ context.Context, r *msgr.Request) error {
	e, err := extentOf(r)
	if err != nil {
		return err
	} else if int64(len(r.Data)) != e.Size {
		return fmt.Errorf("%d bytes came for an extent of %d", len(r.Data), e.Size)
	}
	_, err = n.disk.WriteAt(r.Data, e.Offset)
	return err
}

func (n *node) read(ctx context.Context, r *msgr.Request) error {
	e, err := extentOf(r)
	if err != nil {
		return err
	}
	block, err := n.m.Alloc(ctx, int(e.Size))
	if err != nil {
		return err
	}
	defer block.Release() // the reply holds a reference of its own
	if _, err := n.disk.ReadAt(block.Bytes(), e.Offset); err != nil {
		return err
	}
	return r.Reply(msgr.Message{Buffer: block})
}
