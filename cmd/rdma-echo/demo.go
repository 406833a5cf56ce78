package main

import (
	"bufio"
	"bytes"
	"context"
	"crypto/rand"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"time"

	"github.com/rdmamsgr/rdmamsgr/cmd/rdma-echo/internal/echo"
	"github.com/rdmamsgr/rdmamsgr/config"
)

// demoRow is one line of the demo's table. Echoes show latency and sinks throughput.
type demoRow struct {
	title, api, mode string
	size             config.Size
}

func (a *app) demo(ctx context.Context) error {
	servers := map[string]string{}
	for _, api := range []string{echo.APIMessenger, echo.APIStream} {
		addr, stop, err := startServer(api)
		if err != nil {
			return err
		}
		defer stop()
		servers[api] = addr
	}
	servers[echo.APICall] = servers[echo.APIMessenger]

	sent := make([]byte, 8*config.MiB)
	_, _ = rand.Read(sent)
	var back bytes.Buffer
	if err := echo.CatMessages(ctx, a.cfg, servers[echo.APIMessenger], bytes.NewReader(sent), &back); err != nil {
		return err
	}
	if !bytes.Equal(sent, back.Bytes()) {
		return fmt.Errorf("%w: the echo differs from what was sent", echo.ErrDifference)
	}
	fmt.Printf("Sent %v of random bytes through a server process; they came back unchanged.\n", config.Size(len(sent)))

	tcp := a.cfg
	tcp.Transport = config.TCP
	const layout = "%-34s %11v %11v %10s\n"
	for i, row := range []demoRow{
		{"stream round trip, 64 B", echo.APIStream, echo.ModeEcho, 64},
		{"call round trip, 64 B", echo.APICall, echo.ModeEcho, 64},
		{"one-way messages, 64 B", echo.APIMessenger, echo.ModeSink, 64},
		{"one-way messages, 4 MiB, pooled", echo.APIMessenger, echo.ModeSink, 4 * config.MiB},
	} {
		o := echo.Options{
			API: row.api, Mode: row.mode, Size: row.size, Pooled: row.size >= config.MiB,
			Conns: 1, Duration: 300 * time.Millisecond, Timeout: defaultTimeout,
		}
		chosen, err := measure(ctx, a.cfg, servers[row.api], o)
		if err != nil || chosen.Interrupted {
			return err
		}
		plain, err := measure(ctx, tcp, servers[row.api], o)
		if err != nil || plain.Interrupted {
			return err
		}
		if i == 0 {
			fmt.Printf("Transport: %v (%s)\n\n"+layout, chosen.Transport, chosen.Reason, "", chosen.Transport, plain.Transport, "speed-up")
		}
		ours, speed := row.figure(chosen)
		theirs, tcpSpeed := row.figure(plain)
		fmt.Printf(layout, row.title, ours, theirs, fmt.Sprintf("%.1fx", speed/tcpSpeed))
	}
	fmt.Println("\nBoth ends ran on this host. Round trips are medians.\n" +
		"Next: 'rdma-echo doctor' checks this host for RDMA; 'rdma-echo --help' has the rest.")
	return nil
}

// figure returns the row's headline number as text, and as a value that is higher when faster.
func (row demoRow) figure(r *echo.Result) (string, float64) {
	switch {
	case row.mode == echo.ModeEcho:
		return latency(r.P50), 1 / r.P50
	case r.Pooled:
		return bandwidth(r.BytesPerSec), r.BytesPerSec
	}
	return messageRate(r.OpsPerSec), r.OpsPerSec
}

// startServer runs this program again as a server with the same settings, for any transport.
func startServer(api string) (addr string, stop func(), err error) {
	self, err := os.Executable()
	if err != nil {
		return "", nil, err
	}
	args := append([]string{"serve"}, os.Args[1:]...)
	cmd := exec.Command(self, append(args, "--api", api, "--listen", "127.0.0.1:0", "--transport", "auto", "--cpu-profile=")...)
	cmd.Stderr = os.Stderr
	// Ctrl-C is for the demo alone, which then stops its servers. They also end if it is killed.
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true, Pdeathsig: syscall.SIGKILL}
	out, err := cmd.StdoutPipe()
	if err == nil {
		err = cmd.Start()
	}
	if err != nil {
		return "", nil, fmt.Errorf("starting the demo's server: %w", err)
	}
	stop = func() {
		_ = cmd.Process.Kill()
		_ = cmd.Wait()
	}
	line, _ := bufio.NewReader(out).ReadString('\n')
	addr, ok := strings.CutPrefix(strings.TrimSpace(line), listeningOn)
	if !ok {
		stop()
		return "", nil, fmt.Errorf("the demo's server did not start (%v)", cmd.ProcessState)
	}
	return addr, stop, nil
}
