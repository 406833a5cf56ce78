// Command rdma-echo demonstrates, measures and diagnoses rdmamsgr, through its public API alone.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"syscall"

	"github.com/rdmamsgr/rdmamsgr/cmd/rdma-echo/internal/echo"
)

// The exit statuses, as the help lists them.
const (
	exitFailed      = 1
	exitUsage       = 2
	exitUnreachable = 3
	exitDifference  = 4
	exitInterrupted = 130
)

// statusError is an error that chooses the exit status.
type statusError struct {
	error
	status int
}

func usageError(err error) error { return statusError{err, exitUsage} }

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, stop) // a second signal ends the process at once

	a := &app{}
	cmd, err := a.rootCommand().ExecuteContextC(ctx)
	a.stopProfile()
	if err == nil {
		return
	}
	status := exitFailed
	var chosen statusError
	switch {
	case !a.started:
		status = exitUsage
	case errors.As(err, &chosen):
		status = chosen.status
	case errors.Is(err, echo.ErrDifference):
		status = exitDifference
	case ctx.Err() != nil:
		status, err = exitInterrupted, errors.New("interrupted")
	case errors.Is(err, echo.ErrConnect):
		status = exitUnreachable
	}
	fmt.Fprintln(os.Stderr, "rdma-echo:", printable(err.Error()))
	if status == exitUsage {
		fmt.Fprintf(os.Stderr, "See '%s --help'.\n", cmd.CommandPath())
	}
	os.Exit(status)
}
