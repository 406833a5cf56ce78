// Command blockstore is a three-way replicated store of write-once blocks, built on package msgr.
//
// With no --node it starts three nodes as processes, writes to them while each in turn is killed and
// restarted, and then reads every acknowledged block back from all three.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/rs/zerolog"

	"github.com/rdmamsgr/rdmamsgr/config"
)

func main() {
	if err := run(os.Args[1:]); err != nil {
		fmt.Fprintln(os.Stderr, "blockstore:", err)
		os.Exit(1)
	}
}

func run(args []string) error {
	flags := flag.NewFlagSet("blockstore", flag.ExitOnError)
	self := flags.String("node", "", "run one node at this `address`")
	peers := flags.String("peers", "", "with --node: the other two `addresses`, with a comma between")
	dir := flags.String("dir", os.TempDir(), "the `folder` for the data, on a file system that has O_DIRECT")
	host := flags.String("host", "127.0.0.1", "the `address` of this host that the three nodes listen on")
	writes := flags.Int("writes", 500, "blocks to write before the first kill, and after each restart")
	loader := config.NewLoader(flags)
	_ = flags.Parse(args)                                // exits on an error
	if flags.NArg() > 0 || slices.Contains(args, "--") { // a node would not see the flags that are added to these
		return errors.New("only flags are allowed, and a switch takes its value as --name=value")
	}
	cfg, err := loader.Load(os.Environ())
	if err != nil {
		return err
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	if *self == "" {
		return runCluster(ctx, cfg, args, *host, *dir, *writes)
	}
	log := zerolog.New(zerolog.ConsoleWriter{Out: os.Stderr, NoColor: true, TimeFormat: time.TimeOnly})
	log = log.With().Timestamp().Str("node", *self).Logger()
	cfg.Log = log.Level(zerolog.ErrorLevel)
	return runNode(ctx, cfg, log, *self, strings.FieldsFunc(*peers, func(r rune) bool { return r == ',' }), *dir)
}
