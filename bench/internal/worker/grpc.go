package worker

import (
	"context"
	"fmt"
	"net"
	"runtime"
	"runtime/debug"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/mem"
)

// gRPC at its best: no protobuf, windows that never stall or probe, large socket buffers, handlers
// on standing goroutines, and a garbage collector that seldom runs.
const (
	grpcWindow    = 16 << 20
	grpcBuffer    = 256 << 10
	grpcGCPercent = 800
)

// rawCodec passes bytes through: the client's as a *[]byte, the server's uncopied as a *mem.BufferSlice.
type rawCodec struct{}

func (rawCodec) Name() string { return "raw" }

func (rawCodec) Marshal(v any) (mem.BufferSlice, error) {
	if p, ok := v.(*[]byte); ok {
		return mem.BufferSlice{mem.SliceBuffer(*p)}, nil
	}
	return *v.(*mem.BufferSlice), nil
}

func (rawCodec) Unmarshal(data mem.BufferSlice, v any) error {
	if p, ok := v.(*[]byte); ok {
		if data.Len() != len(*p) {
			return fmt.Errorf("the echo has %d bytes, want %d", data.Len(), len(*p))
		}
		data.CopyTo(*p)
		return nil
	}
	data.Ref() // sending it back frees it
	*v.(*mem.BufferSlice) = data
	return nil
}

func serveGRPC(job Job) error {
	debug.SetGCPercent(grpcGCPercent)
	ln, err := net.Listen("tcp", job.Addr)
	if err != nil {
		return err
	}
	server := grpc.NewServer(grpc.ForceServerCodecV2(rawCodec{}),
		grpc.StaticStreamWindowSize(grpcWindow), grpc.StaticConnWindowSize(grpcWindow),
		grpc.ReadBufferSize(grpcBuffer), grpc.WriteBufferSize(grpcBuffer),
		grpc.NumStreamWorkers(uint32(max(runtime.GOMAXPROCS(0), job.Callers))))
	echo := func(_ any, _ context.Context, decode func(any) error, _ grpc.UnaryServerInterceptor) (any, error) {
		body := new(mem.BufferSlice)
		return body, decode(body)
	}
	server.RegisterService(&grpc.ServiceDesc{ServiceName: "bench", Methods: []grpc.MethodDesc{{MethodName: "Echo", Handler: echo}}}, nil)
	fmt.Println(Listening + ln.Addr().String())
	return server.Serve(ln)
}

type grpcClient struct{ job Job }

func (c grpcClient) connect() (func() sender, error) {
	debug.SetGCPercent(grpcGCPercent)
	conn, err := grpc.NewClient("passthrough:///"+c.job.Addr, grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithDefaultCallOptions(grpc.ForceCodecV2(rawCodec{})), grpc.WithDisableRetry(), grpc.WithNoProxy(),
		grpc.WithStaticStreamWindowSize(grpcWindow), grpc.WithStaticConnWindowSize(grpcWindow),
		grpc.WithReadBufferSize(grpcBuffer), grpc.WithWriteBufferSize(grpcBuffer))
	return func() sender {
		request, reply := payload(c.job.Size), make([]byte, c.job.Size)
		return func() error { return conn.Invoke(context.Background(), "/bench/Echo", &request, &reply) }
	}, err
}

func (grpcClient) settle() (Figures, error) { return nil, nil }
