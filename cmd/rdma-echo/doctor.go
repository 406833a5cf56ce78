package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/spf13/cobra"

	"github.com/rdmamsgr/rdmamsgr/cmd/rdma-echo/internal/doctor"
)

func (a *app) doctorCommand() *cobra.Command {
	var asJSON bool
	cmd := &cobra.Command{
		Use:   "doctor [ADDR]",
		Short: "Check this host for RDMA, and the path to a peer",
		Long: `Check libraries, devices, ports, addresses, permissions and memlock, and send bytes over RDMA:
to the server at ADDR, or else within this host. Each problem comes with its fix.

Run it as the daemon's user, in the daemon's container. The exit status is 0 if RDMA is usable, else 3.`,
		Example: "  rdma-echo doctor\n  rdma-echo doctor node2:7400 --insecure",
		Args: func(cmd *cobra.Command, args []string) error {
			if len(args) == 0 {
				return nil
			}
			return oneAddress(cmd, args)
		},
		RunE: func(cmd *cobra.Command, args []string) error {
			report := doctor.Examine(cmd.Context(), a.cfg, strings.Join(args, ""))
			if err := cmd.Context().Err(); err != nil {
				return err
			}
			if asJSON {
				_ = json.NewEncoder(os.Stdout).Encode(report)
			} else {
				showReport(report)
			}
			if !report.Usable {
				return statusError{errors.New("RDMA is not usable; the transport auto will use shared memory or TCP"), exitUnreachable}
			}
			return nil
		},
	}
	cmd.Flags().BoolVar(&asJSON, "json", false, "print one JSON object")
	return cmd
}

func showReport(report *doctor.Report) {
	width := 0
	for _, f := range report.Findings {
		width = max(width, len(f.Check))
	}
	indent := "\n" + strings.Repeat(" ", width+8)
	for _, f := range report.Findings {
		text := strings.Join(append([]string{f.Detail}, f.Fix...), "\nfix: ")
		fmt.Printf("%-4s  %-*s  %s\n", f.Status, width, f.Check, strings.ReplaceAll(printable(text), "\n", indent))
	}
	if report.Usable {
		fmt.Println("\nRDMA is usable.")
	}
}
