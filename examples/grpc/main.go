// Command grpc runs unmodified gRPC-Go and net/http over rdmamsgr's streams: a server takes our
// listener, and a client our dialer. Nothing else about either changes.
package main

import (
	"context"
	"flag"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/health"
	"google.golang.org/grpc/health/grpc_health_v1"

	"github.com/rdmamsgr/rdmamsgr/config"
	"github.com/rdmamsgr/rdmamsgr/rdma"
)

func main() {
	loader := config.NewLoader(flag.CommandLine)
	flag.Parse()
	cfg, err := loader.Load(os.Environ())
	if err == nil {
		err = run(cfg)
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

func run(cfg config.Config) error {
	stack, err := rdma.Open(cfg)
	if err != nil {
		return err
	}
	defer stack.Close()
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	if err := callGRPC(ctx, stack); err != nil {
		return err
	}
	return getHTTP(ctx, stack)
}

// dialer returns a plain nil with an error, where a nil *rdma.Conn would make a net.Conn that is not nil.
func dialer(stack *rdma.Stack) func(context.Context, string) (net.Conn, error) {
	return func(ctx context.Context, addr string) (net.Conn, error) {
		conn, err := stack.Dial(ctx, addr)
		if err != nil {
			return nil, err
		}
		fmt.Println("connected over", conn.Transport())
		return conn, nil
	}
}

func callGRPC(ctx context.Context, stack *rdma.Stack) error {
	ln, err := stack.Listen("127.0.0.1:0")
	if err != nil {
		return err
	}
	server := grpc.NewServer()
	grpc_health_v1.RegisterHealthServer(server, health.NewServer())
	go func() { _ = server.Serve(ln) }()
	defer server.Stop()

	// Encryption is the stack's job here: see Config.TLS.
	client, err := grpc.NewClient("passthrough:///"+ln.Addr().String(),
		grpc.WithContextDialer(dialer(stack)), grpc.WithTransportCredentials(insecure.NewCredentials()))
	if err != nil {
		return err
	}
	defer client.Close()
	reply, err := grpc_health_v1.NewHealthClient(client).Check(ctx, &grpc_health_v1.HealthCheckRequest{})
	if err != nil {
		return err
	}
	fmt.Println("gRPC:", reply.GetStatus())
	return nil
}

func getHTTP(ctx context.Context, stack *rdma.Stack) error {
	ln, err := stack.Listen("127.0.0.1:0")
	if err != nil {
		return err
	}
	server := &http.Server{ReadHeaderTimeout: 10 * time.Second, Handler: http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		_, _ = io.WriteString(w, "hello")
	})}
	go func() { _ = server.Serve(ln) }()
	defer server.Close()

	client := &http.Client{Transport: &http.Transport{DialContext: func(ctx context.Context, _, addr string) (net.Conn, error) {
		return dialer(stack)(ctx, addr)
	}}}
	defer client.CloseIdleConnections()
	for range 2 { // the second request reuses the connection
		request, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://"+ln.Addr().String(), nil)
		if err != nil {
			return err
		}
		response, err := client.Do(request)
		if err != nil {
			return err
		}
		body, err := io.ReadAll(response.Body)
		_ = response.Body.Close()
		if err != nil {
			return err
		}
		fmt.Printf("HTTP: %s, %s\n", response.Status, body)
	}
	return nil
}
