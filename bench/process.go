package main

import (
	"bufio"
	"bytes"
	"context"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/rdmamsgr/rdmamsgr/bench/internal/worker"
)

// patience is how long any process may take beyond the time that it measures.
const patience = 3 * time.Minute

type command struct{ env, args []string }

func (b *bench) prepare(ctx context.Context, c command) *exec.Cmd {
	if b.verbose {
		fmt.Fprintln(os.Stderr, "  $", strings.Join(slices.Concat(c.env, c.args), " "))
	}
	cmd := exec.CommandContext(ctx, c.args[0], c.args[1:]...)
	cmd.Env = append(slices.DeleteFunc(os.Environ(), isTuning), c.env...)
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGTERM}
	cmd.WaitDelay = time.Second
	return cmd
}

// isTuning picks the variables that would take a run off its default settings.
func isTuning(variable string) bool {
	name, _, _ := strings.Cut(variable, "=")
	return strings.HasPrefix(name, "RDMAMSGR_") || slices.Contains([]string{"GOGC", "GOMAXPROCS", "GOMEMLIMIT", "GODEBUG"}, name)
}

func failure(cmd *exec.Cmd, err error, output string) error {
	const most = 400
	output = strings.Join(strings.Fields(output), " ")
	return fmt.Errorf("%s: %w: %s", filepath.Base(cmd.Path), err, strings.ToValidUTF8(output[:min(most, len(output))], ""))
}

// output runs c to its end.
func (b *bench) output(c command) (string, error) {
	ctx, cancel := context.WithTimeout(b.ctx, 2*b.duration+patience)
	defer cancel()
	var stderr bytes.Buffer
	cmd := b.prepare(ctx, c)
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	if err != nil {
		return "", failure(cmd, err, stderr.String()+string(out))
	}
	return string(out), nil
}

// A server is a process in the background.
type server struct {
	cmd    *exec.Cmd
	stdin  io.Closer
	stdout io.Reader
	stderr bytes.Buffer // complete once it has ended
}

func (b *bench) start(c command) (s *server, err error) {
	s = &server{cmd: b.prepare(b.ctx, c)}
	s.cmd.Cancel = func() error { return s.cmd.Process.Signal(syscall.SIGTERM) }
	s.cmd.Stderr = &s.stderr
	if s.stdin, err = s.cmd.StdinPipe(); err != nil {
		return nil, err
	}
	if s.stdout, err = s.cmd.StdoutPipe(); err != nil {
		return nil, err
	}
	return s, s.cmd.Start()
}

func (s *server) pid() int { return s.cmd.Process.Pid }

func (s *server) kill() {
	_ = s.cmd.Process.Kill()
	_ = s.cmd.Wait()
}

// finish ends a server that runs until its input closes.
func (s *server) finish() {
	_ = s.stdin.Close()
	_ = s.cmd.Wait()
}

// serve starts a server that prints its address.
func (b *bench) serve(c command) (*server, string, error) {
	s, err := b.start(c)
	if err != nil {
		return nil, "", err
	}
	defer time.AfterFunc(patience, func() { _ = s.cmd.Cancel() }).Stop()
	for lines := bufio.NewScanner(s.stdout); lines.Scan(); {
		if addr, ok := strings.CutPrefix(lines.Text(), worker.Listening); ok {
			return s, addr, nil
		}
	}
	s.kill()
	return nil, "", failure(s.cmd, io.ErrUnexpectedEOF, s.stderr.String())
}

// pair runs a server that has to be given its port and then its client, whose output it returns.
func (b *bench) pair(commands func(port string) (server, client command)) (string, error) {
	port, err := freePort()
	if err != nil {
		return "", err
	}
	serverCommand, clientCommand := commands(port)
	s, err := b.start(serverCommand)
	if err != nil {
		return "", err
	}
	defer s.kill()
	ended := make(chan []byte, 1)
	go func() {
		out, _ := io.ReadAll(s.stdout)
		ended <- out
	}()
	// A trial connection would count as the server's one client.
	for deadline := time.After(patience); !listening(port); {
		select {
		case out := <-ended:
			s.kill()
			return "", failure(s.cmd, io.ErrUnexpectedEOF, s.stderr.String()+string(out))
		case <-deadline:
			return "", fmt.Errorf("%s did not listen within %v", serverCommand.args[0], patience)
		case <-time.After(20 * time.Millisecond):
		}
	}
	return b.output(clientCommand)
}

func freePort() (string, error) {
	ln, err := net.Listen("tcp", loopback+":0")
	if err != nil {
		return "", err
	}
	defer ln.Close()
	return strconv.Itoa(ln.Addr().(*net.TCPAddr).Port), nil
}

func listening(port string) bool {
	const listenState = "0A"
	number, _ := strconv.Atoi(port)
	suffix := fmt.Sprintf(":%04X", number)
	for _, path := range []string{"/proc/net/tcp", "/proc/net/tcp6"} {
		table, _ := os.ReadFile(path) // a host without IPv6 lacks one
		for line := range strings.Lines(string(table)) {
			if f := strings.Fields(line); len(f) > 3 && strings.HasSuffix(f[1], suffix) && f[3] == listenState {
				return true
			}
		}
	}
	return false
}
