package main

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"github.com/spf13/cobra"

	"github.com/rdmamsgr/rdmamsgr/cmd/rdma-echo/internal/echo"
	"github.com/rdmamsgr/rdmamsgr/msgr"
	"github.com/rdmamsgr/rdmamsgr/rdma"
)

// listeningOn starts the first line of a server's output. The address follows.
const listeningOn = "listening on "

type serveOptions struct {
	listen, api, metrics string
	registry             *prometheus.Registry
}

func (a *app) serveCommand() *cobra.Command {
	var o serveOptions
	var ceph bool
	cmd := &cobra.Command{
		Use:   "serve",
		Short: "Run a server for cat, bench and ping",
		Long: `Run a server for cat, bench and ping, until Ctrl-C or SIGTERM.

It prints its address once it is ready. Any address but loopback needs mutual TLS or --insecure.`,
		Example: `  rdma-echo serve --listen 127.0.0.1:7400 --metrics 127.0.0.1:9400
  rdma-echo serve --listen :7400 --tls-cert node.pem --tls-key node.key --tls-ca ca.pem
  rdma-echo serve --listen 127.0.0.1:3300 --ceph   # answers "ceph ping mon.a"`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if cmd.Flags().Changed("ceph") {
				a.cfg.Ceph = ceph
			}
			if o.metrics != "" {
				o.registry = prometheus.NewRegistry()
				o.registry.MustRegister(collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
				a.cfg.Metrics = o.registry
			}
			if o.api == echo.APIMessenger {
				return a.serveMessages(cmd.Context(), o)
			} else if a.cfg.Ceph {
				return usageError(errors.New("--ceph needs --api msgr, since Ceph's clients send messages"))
			}
			return a.serveStreams(cmd.Context(), o)
		},
	}
	f := cmd.Flags()
	f.StringVar(&o.listen, "listen", "127.0.0.1:7400", "the `address` to listen on; port 0 picks a free one")
	f.Var(choose(&o.api, echo.APIMessenger, echo.APIStream), "api", "msgr serves calls too")
	f.StringVar(&o.metrics, "metrics", "", "serve /metrics and the page /debug/rdmamsgr by plain HTTP on this `address`")
	f.BoolVar(&ceph, "ceph", false, "also accept Ceph's clients, on TCP and RDMA, and answer their pings")
	return cmd
}

func (a *app) serveMessages(ctx context.Context, o serveOptions) error {
	m, err := msgr.New(a.cfg)
	if err != nil {
		return statusError{err, exitUnreachable}
	}
	defer echo.Shutdown(m)
	echo.HandleMessages(m)
	addr, err := m.Listen(o.listen)
	if err != nil {
		return statusError{err, exitUnreachable}
	}
	stop, err := o.announce(addr, m.DebugHandler())
	if err != nil {
		return err
	}
	defer stop()
	<-ctx.Done()
	return nil
}

func (a *app) serveStreams(ctx context.Context, o serveOptions) error {
	stack, err := rdma.Open(a.cfg)
	if err != nil {
		return statusError{err, exitUnreachable}
	}
	defer stack.Close()
	ln, err := stack.Listen(o.listen)
	if err != nil {
		return statusError{err, exitUnreachable}
	}
	stop, err := o.announce(ln.Addr().String(), msgr.StackDebugHandler(stack))
	if err != nil {
		return err
	}
	defer stop()
	return echo.ServeStreams(ctx, stack, ln)
}

// announce starts the HTTP server, if one is wanted, and then prints the addresses.
func (o serveOptions) announce(addr string, debugPage http.Handler) (stop func(), err error) {
	if o.metrics == "" {
		fmt.Println(listeningOn + addr)
		return func() {}, nil
	}
	ln, err := net.Listen("tcp", o.metrics)
	if err != nil {
		return nil, statusError{fmt.Errorf("--metrics: %w", err), exitUnreachable}
	}
	mux := http.NewServeMux()
	mux.Handle("GET /metrics", promhttp.HandlerFor(o.registry, promhttp.HandlerOpts{}))
	mux.Handle("GET /debug/rdmamsgr", debugPage)
	mux.Handle("GET /{$}", http.RedirectHandler("/debug/rdmamsgr", http.StatusFound))
	server := &http.Server{Handler: mux, ReadHeaderTimeout: 10 * time.Second, IdleTimeout: 5 * time.Minute}
	go func() { _ = server.Serve(ln) }()
	fmt.Printf("%s%s\nmetrics on http://%s/metrics\n", listeningOn, addr, ln.Addr())
	return func() { _ = server.Close() }, nil
}
