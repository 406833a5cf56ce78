package main

import (
	"os"

	"github.com/spf13/cobra"

	"github.com/rdmamsgr/rdmamsgr/cmd/rdma-echo/internal/echo"
)

func (a *app) catCommand() *cobra.Command {
	var api string
	cmd := &cobra.Command{
		Use:     "cat ADDR",
		Short:   "Copy standard input through a server to standard output",
		Example: "  rdma-echo cat 127.0.0.1:7400 <file | cmp - file",
		Args:    oneAddress,
		RunE: func(cmd *cobra.Command, args []string) error {
			return cat(api)(cmd.Context(), a.cfg, args[0], os.Stdin, os.Stdout)
		},
	}
	cmd.Flags().Var(choose(&api, echo.APIMessenger, echo.APIStream), "api", "the same as the server's")
	return cmd
}

func cat(api string) echo.CatFunc {
	if api == echo.APIStream {
		return echo.CatStream
	}
	return echo.CatMessages
}
