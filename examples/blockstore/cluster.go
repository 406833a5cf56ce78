package main

import (
	"context"
	"fmt"
	"net"
	"os"
	"os/exec"
	"slices"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/rdmamsgr/rdmamsgr/config"
	"github.com/rdmamsgr/rdmamsgr/msgr"
)

const writers = 8

// cluster is three node processes on this host.
type cluster struct {
	args  []string // for every node
	addrs []string
	stops [3]func()
	fail  context.CancelCauseFunc
}

func runCluster(ctx context.Context, cfg config.Config, args []string, host, dir string, writes int) error {
	dir, err := os.MkdirTemp(dir, "blockstore")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	m, err := msgr.New(cfg)
	if err != nil {
		return err
	}
	defer m.Close()
	c := &cluster{args: append(args, "--dir", dir)}
	ctx, c.fail = context.WithCancelCause(ctx)
	defer c.fail(nil)
	if c.addrs, err = freeAddrs(host, len(c.stops)); err != nil {
		return err
	}
	l := &load{m: m}
	for i, addr := range c.addrs {
		if err := c.start(i); err != nil {
			return err
		}
		defer func() { c.stops[i]() }()
		l.nodes = append(l.nodes, m.Peer(addr))
	}

	if err := c.killUnderLoad(ctx, l, writes); err != nil {
		return err
	}
	for _, node := range l.nodes {
		if err := l.verify(ctx, node); err != nil {
			return err
		}
	}
	fmt.Printf("all 3 nodes hold all %d acknowledged blocks (%d MiB, %d retries) over %v\n",
		len(l.acked), l.end>>20, l.retries, l.nodes[0].Sessions()[0].Stream.Transport)
	return nil
}

func (c *cluster) killUnderLoad(ctx context.Context, l *load, writes int) error {
	writing, stop := context.WithCancel(ctx)
	defer stop()
	var load errgroup.Group
	for range writers {
		load.Go(func() error {
			for writing.Err() == nil {
				if err := l.write(ctx); err != nil {
					c.fail(err)
					return err
				}
			}
			return nil
		})
	}
	for i := 0; ; i++ {
		for goal := l.acknowledged() + writes; l.acknowledged() < goal; {
			if !pause(ctx, 5*time.Millisecond) {
				return context.Cause(ctx)
			}
		}
		if i == len(c.addrs) {
			stop()
			return load.Wait()
		}
		fmt.Printf("%d blocks acknowledged; killing and restarting %s\n", l.acknowledged(), c.addrs[i])
		c.stops[i]()
		if err := c.start(i); err != nil {
			return err
		}
	}
}

func (c *cluster) start(i int) error {
	self, err := os.Executable()
	if err != nil {
		return err
	}
	peers := strings.Join(slices.Concat(c.addrs[:i], c.addrs[i+1:]), ",")
	alive, kill := context.WithCancel(context.Background())
	cmd := exec.CommandContext(alive, self, slices.Concat(c.args, []string{"--node", c.addrs[i], "--peers", peers})...)
	cmd.Stderr, cmd.SysProcAttr = os.Stderr, &syscall.SysProcAttr{Setpgid: true, Pdeathsig: syscall.SIGKILL}
	if err := cmd.Start(); err != nil {
		kill()
		return err
	}
	ended := make(chan struct{})
	go func() {
		defer close(ended)
		if _ = cmd.Wait(); alive.Err() == nil {
			c.fail(fmt.Errorf("node %s ended by itself: %v", c.addrs[i], cmd.ProcessState))
		}
	}()
	c.stops[i] = func() { kill(); <-ended }
	return nil
}

// freeAddrs picks ports below those that the kernel gives to outgoing connections, so that none is
// taken while its node is down.
func freeAddrs(host string, n int) (addrs []string, err error) {
	for port := 20000 + os.Getpid()%1000*10; len(addrs) < n && port < 32768; port++ {
		var ln net.Listener
		if ln, err = net.Listen("tcp", net.JoinHostPort(host, fmt.Sprint(port))); err == nil {
			addrs = append(addrs, ln.Addr().String())
			err = ln.Close()
		}
	}
	return addrs, err
}
