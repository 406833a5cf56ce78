package main

import (
	"context"
	"fmt"
	"math"
	"os/exec"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/rdmamsgr/rdmamsgr/config"
)

// A network is where the nodes listen, and how they connect.
type network struct {
	hosts          []string
	setting, ought config.Transport // what the nodes are told, and what they use while all is well
	driver, netdev string           // in the lab: the stem of the names of its devices and interfaces
}

func networks() map[string]network {
	loopback, roce := []string{"127.0.0.1"}, []string{"192.0.2.1", "192.0.2.2"}
	return map[string]network{
		"shm":      {hosts: loopback, setting: config.SHM, ought: config.SHM},
		"tcp":      {hosts: loopback, setting: config.TCP, ought: config.TCP},
		"rxe":      {roce, config.Verbs, config.Verbs, "rxe", "roce"},
		"siw":      {[]string{"198.51.100.1", "198.51.100.2"}, config.Verbs, config.Verbs, "siw", "iwarp"},
		"failover": {roce, config.Auto, config.Verbs, "rxe", "roce"},
	}
}

func (n network) inLab() bool { return n.driver != "" }

func (n network) env() []string {
	return []string{"RDMAMSGR_TRANSPORT=" + n.setting.String(), fmt.Sprint("RDMAMSGR_NO_SHM=", n.inLab()), fmt.Sprint("RDMAMSGR_INSECURE=", n.inLab())}
}

type fault string

// A burst applies its faults in this order, since removing a device waits for every process to let go of it.
const (
	removal fault = "device removals"
	pull    fault = "cable pulls"
	loss    fault = "spells of packet loss"
	freeze  fault = "freezes"
	kill    fault = "kills"
)

func (n network) faults() []fault {
	if n.inLab() {
		return []fault{removal, pull, loss, freeze, kill}
	}
	return []fault{freeze, kill}
}

// burst applies lead and perhaps other faults on top of each other, holds them, and undoes them.
func (s *supervisor) burst(lead fault) error {
	longest := min(7*time.Second, s.duration/4) // past the default keepalive timeout
	victims := s.random.Perm(s.nodes)
	var undos []func() error
	for _, f := range s.network.faults() {
		if f != lead && s.random.IntN(5) > 0 {
			continue
		}
		at := slices.IndexFunc(victims, func(id int) bool { return f != kill || id != survivor })
		if at < 0 {
			continue
		}
		victim := victims[at]
		if f == freeze || f == kill {
			victims = slices.Delete(victims, at, at+1)
		} else {
			victim %= len(s.network.hosts)
		}
		s.trace("%s: %d", f, victim)
		undo, err := s.apply(f, victim)
		if err != nil {
			return err
		}
		s.applied[f]++
		undos = append(undos, undo)
		s.pause(longest)
	}
	for _, undo := range slices.Backward(undos) {
		if err := undo(); err != nil {
			return err
		}
	}
	s.trace("healed")
	s.pause(longest / 2)
	return context.Cause(s.ctx)
}

// pause waits for a random time, of any magnitude from a thousandth of longest.
func (s *supervisor) pause(longest time.Duration) {
	u := s.random.Float64()
	s.sleep(time.Duration(float64(longest) * math.Pow(1e-3, u*u)))
}

// apply takes the number of a node, or of one end of the lab's network.
func (s *supervisor) apply(f fault, victim int) (undo func() error, err error) {
	device, netdev := fmt.Sprint(s.network.driver, victim), fmt.Sprint(s.network.netdev, victim)
	commands := func(do, undo string) (func() error, error) {
		return func() error { return s.command(undo) }, s.command(do)
	}
	switch f {
	case removal:
		return commands("rdma link del "+device, "rdma link add "+device+" type "+s.network.driver+" netdev "+netdev)
	case pull:
		return commands("ip link set "+netdev+"-cable down", "ip link set "+netdev+"-cable up")
	case loss:
		return commands(fmt.Sprintf("tc qdisc add dev %s root netem loss %d%%", netdev, 1+s.random.IntN(10)), "tc qdisc del dev "+netdev+" root")
	case freeze:
		p := s.processes[victim].cmd.Process
		return func() error { return p.Signal(syscall.SIGCONT) }, p.Signal(syscall.SIGSTOP)
	default:
		return func() error { return s.start(victim) }, s.processes[victim].end(syscall.SIGKILL, s.patience)
	}
}

func (s *supervisor) command(line string) error {
	words := strings.Fields(line)
	done := make(chan error, 1)
	go func() {
		out, err := exec.Command(words[0], words[1:]...).CombinedOutput()
		if err != nil {
			err = fmt.Errorf("%s: %w: %s", line, err, out)
		}
		done <- err
	}()
	select { // no signal ends a removal that waits in the kernel
	case err := <-done:
		return err
	case <-time.After(s.patience):
		return fmt.Errorf("hang: %q took over %v", line, s.patience)
	}
}
