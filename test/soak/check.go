package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"time"
)

func (s *supervisor) askAll(o order) ([]status, error) {
	all := make([]status, s.nodes)
	for id, p := range s.processes {
		var err error
		if all[id], err = p.ask(s.ctx, o, s.patience); err != nil {
			return nil, err
		}
		s.handled[p.Life] = all[id].Handled
	}
	return all, nil
}

// await repeats check until it has no complaint, and fails with its last one when patience runs out.
func (s *supervisor) await(kind string, check func() error) error {
	deadline := time.Now().Add(s.patience)
	for pause := 10 * time.Millisecond; ; pause = min(2*pause, 200*time.Millisecond) {
		err := check()
		if err == nil || s.ctx.Err() != nil {
			return context.Cause(s.ctx)
		} else if time.Now().After(deadline) {
			return fmt.Errorf("%s, after %v: %w", kind, s.patience, err)
		}
		s.sleep(pause)
	}
}

// awaitPairs is await for a check of each sender with each receiver.
func (s *supervisor) awaitPairs(kind string, check func(all []status, from, to int) error) error {
	return s.await(kind, func() error {
		all, err := s.askAll(orderStatus)
		for from := range all {
			for to := range all {
				if from == to {
					continue
				} else if complaint := check(all, from, to); complaint != nil {
					err = errors.Join(err, fmt.Errorf("%v to %v: %w", s.processes[from], s.processes[to], complaint))
				}
			}
		}
		return err
	})
}

// awaitProgress waits until every flow has delivered a message that was not yet sent when it began.
func (s *supervisor) awaitProgress() error {
	before, err := s.askAll(orderStatus)
	if err != nil {
		return err
	}
	return s.awaitPairs("hang", func(all []status, from, to int) error {
		for f := range numFlows {
			got, sent := all[to].Received[from][f], before[from].Peers[to].Sent[f]
			if f.ordered() && (got.Life != s.processes[from].Life || got.Seq <= sent+1) {
				return fmt.Errorf("%v are stuck at %+v, with %d sent", f, got, all[from].Peers[to].Sent[f])
			}
		}
		return nil
	})
}

func (s *supervisor) awaitTransport() error {
	return s.awaitPairs("wrong transport", func(all []status, from, _ int) error {
		if used := all[from].Transports; len(used) != 1 || used[s.network.ought] == 0 {
			return fmt.Errorf("the sender's sessions use %v", used)
		}
		return nil
	})
}

// drain stops the senders, and compares their accounts with the receivers' and with the kills.
func (s *supervisor) drain() error {
	all, err := s.askAll(orderStop)
	if err != nil {
		return err
	}
	s.trace("the survivor has resumed %d sessions and replayed %d messages", all[survivor].Reconnects, all[survivor].Replayed)
	return s.awaitPairs("the accounts differ", func(all []status, from, to int) error {
		if all[from].Sending > 0 {
			return fmt.Errorf("%d flows hang in a send", all[from].Sending)
		}
		p := all[from].Peers[to]
		for f := range numFlows {
			if got := all[to].Received[from][f]; f.ordered() && got.Seq != p.Sent[f] {
				return fmt.Errorf("%d %v were sent, and the last to arrive is %d", p.Sent[f], f, got.Seq)
			} else if f.ordered() && p.Unknown[f] > s.restarts[to] {
				return fmt.Errorf("%d %v have an unknown outcome, with %d restarts", p.Unknown[f], f, s.restarts[to])
			}
		}
		for number, lane := range p.Lanes {
			if lane.Losses < lane.Changes || lane.Losses > s.restarts[to] {
				return fmt.Errorf("lane %d reported %d lost sessions; of %d restarts, replies showed %d", number, lane.Losses, s.restarts[to], lane.Changes)
			}
		}
		return nil
	})
}

// awaitRest ends the survivor's sessions, and waits until it is back at the baseline. Without one,
// it waits until nothing is held and nothing has changed for longer than the pool keeps unused memory.
func (s *supervisor) awaitRest(baseline *footprint) (now footprint, err error) {
	const settled = 4500 * time.Millisecond
	p, changed := s.processes[survivor], time.Now()
	err = s.await("leak", func() error {
		// A killed node's last dial may still open a session.
		if _, err := p.ask(s.ctx, orderForget, s.patience); err != nil {
			return err
		}
		before := now
		measured, err := p.ask(s.ctx, orderMeasure, s.patience)
		if now = measured.Footprint; err != nil {
			return err
		} else if baseline != nil {
			return now.exceeds(*baseline)
		}
		if err := errors.Join(now.exceeds(before), before.exceeds(now)); err != nil {
			changed = time.Now()
			return err
		} else if time.Since(changed) < settled {
			return errors.New("the footprint keeps changing")
		}
		return nil
	})
	return now, err
}

// postMortem quotes the lines of the log that say why a node ended, and says where the rest is.
func postMortem(path string) string {
	log, _ := os.ReadFile(path)                 // it only adds to an error
	if out := os.Getenv("LAB_OUT"); out != "" { // the guest's other files vanish with it
		name := filepath.Base(filepath.Dir(path)) + ".log"
		if os.WriteFile(filepath.Join(out, name), log, 0o644) == nil {
			path = name + ", in the folder that rdma-lab was given with -o"
		}
	}
	causes := regexp.MustCompile(`(?m)^(FAILED|panic|fatal error|WARNING): .*\n`).FindAllString(string(log), 10)
	return strings.Join(causes, "") + "the log and the stacks are in " + path
}
