// Command soak runs messengers in real processes under seeded faults, and fails if a message is
// lost, repeated, reordered or changed, if traffic hangs, or if a process leaks.
//
//	go run ./test/soak -duration 10m
//	go build -o /tmp/soak ./test/soak && test/lab/rdma-lab -t 900 /tmp/soak -net rxe -duration 10m
//
// Every node sends one-way messages and calls to every other. Nodes are killed, restarted and
// frozen; in the lab, packets are lost, cables pulled and devices removed as well. Node 0 is never
// killed, and must end with the resources that it had after a warm-up. The seed fixes the faults
// and the messages, but not how they interleave. RDMAMSGR_ variables set the nodes' other settings.
package main

import (
	"context"
	"flag"
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"os/signal"
	"slices"
	"strings"
	"syscall"
	"time"
)

type options struct {
	net         string
	seed        uint64
	duration    time.Duration
	patience    time.Duration
	nodes, rate int
	settings    []string // for the nodes' environment
	verbose     bool
}

func defaultOptions() options {
	return options{net: "shm", seed: rand.Uint64(), duration: time.Minute, patience: 90 * time.Second, nodes: 3}
}

func main() {
	runNodeIfAsked()
	o := defaultOptions()
	flag.StringVar(&o.net, "net", o.net, "one of "+netNames()+"; all but shm and tcp need the lab")
	flag.Uint64Var(&o.seed, "seed", o.seed, "the seed, random unless given")
	flag.DurationVar(&o.duration, "duration", o.duration, "how long to inject faults; each kind happens at least once")
	flag.DurationVar(&o.patience, "patience", o.patience, "how long without progress counts as a hang")
	flag.IntVar(&o.nodes, "nodes", o.nodes, "processes, 2 to 16")
	flag.IntVar(&o.rate, "rate", o.rate, "messages a second on each flow (default 100; in the lab 4)")
	flag.BoolVar(&o.verbose, "v", o.verbose, "print each fault")
	flag.Parse()
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := soak(ctx, o, os.Stdout)
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "soak:", err)
		os.Exit(1)
	}
}

func netNames() string { return strings.Join(slices.Sorted(maps.Keys(networks())), ", ") }
