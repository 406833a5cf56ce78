package main

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"os/exec"
	"sync/atomic"
	"syscall"
	"time"
)

// A process is one life of a node, as the supervisor sees it.
type process struct {
	nodeSpec
	cmd      *exec.Cmd
	orders   io.Writer
	answers  chan status
	expected atomic.Bool // it is meant to end
	ended    chan struct{}
}

// startProcess calls fail if the process ends by itself.
func startProcess(spec nodeSpec, env []string, log *os.File, fail func(error)) (*process, error) {
	self, err := os.Executable()
	if err != nil {
		return nil, err
	}
	encoded, _ := json.Marshal(spec) // plain fields
	p := &process{nodeSpec: spec, cmd: exec.Command(self), answers: make(chan status, 1), ended: make(chan struct{})}
	p.cmd.Env = append(append(os.Environ(), env...), nodeVariable+"="+string(encoded), "GORACE=halt_on_error=1")
	p.cmd.Stderr = log
	p.cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	if p.orders, err = p.cmd.StdinPipe(); err != nil {
		return nil, err
	}
	stdout, err := p.cmd.StdoutPipe()
	if err != nil {
		return nil, err
	}
	if err := p.cmd.Start(); err != nil {
		return nil, err
	}
	go func() {
		defer close(p.ended)
		for decoder := json.NewDecoder(stdout); ; {
			var s status
			if decoder.Decode(&s) != nil {
				break
			}
			p.answers <- s
		}
		if err := p.cmd.Wait(); !p.expected.Load() {
			fail(fmt.Errorf("%v ended by itself: %w", p, err))
		}
	}()
	return p, nil
}

func (p *process) String() string { return fmt.Sprintf("node %d (life %d)", p.ID, p.Life) }

func (p *process) ask(ctx context.Context, o order, patience time.Duration) (status, error) {
	if ctx.Err() == nil {
		_, _ = fmt.Fprintln(p.orders, o) // the end of a node cancels ctx
	}
	select {
	case s := <-p.answers:
		return s, nil
	case <-ctx.Done():
		return status{}, context.Cause(ctx)
	case <-time.After(patience):
		return status{}, fmt.Errorf("hang: %v did not answer %q within %v", p, o, patience)
	}
}

// end sends a signal that ends the process, and waits for that.
func (p *process) end(signal syscall.Signal, patience time.Duration) error {
	p.expected.Store(true)
	_ = p.cmd.Process.Signal(signal)
	_ = p.cmd.Process.Signal(syscall.SIGCONT)
	select {
	case <-p.ended:
		return nil
	case <-time.After(patience):
		return fmt.Errorf("hang: %v outlived the signal %q by %v", p, signal, patience)
	}
}
