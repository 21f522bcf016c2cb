package main

import (
	"context"
	"fmt"
	"net"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/mem"

	"github.com/verbena-rdma/verbena/internal/perf"
)

const (
	grpcService = "bench.Bench"
	grpcMethod  = "/" + grpcService + "/" + perf.Method

	// Fixed windows stop the pings with which grpc-go sizes them, which otherwise
	// accompany most calls. Its 32 KiB buffers already hold all the calls in flight.
	grpcWindow = 16 * mib
)

// rawCodec carries a *[]byte as it is, since Verbena's calls have no encoding either.
type rawCodec struct{}

func (rawCodec) Name() string { return "raw" }

func (rawCodec) Marshal(v any) (mem.BufferSlice, error) {
	p, ok := v.(*[]byte)
	if !ok {
		return nil, fmt.Errorf("cannot send a %T", v)
	}
	return mem.BufferSlice{mem.SliceBuffer(*p)}, nil
}

func (rawCodec) Unmarshal(data mem.BufferSlice, v any) error {
	p, ok := v.(*[]byte)
	if !ok {
		return fmt.Errorf("cannot receive a %T", v)
	}
	for _, piece := range data {
		*p = append(*p, piece.ReadOnlyData()...)
	}
	return nil
}

func serveGRPC(w *worker) {
	w.serveMethod(w.netListen(), func(_ any, _ context.Context, decode func(any) error, _ grpc.UnaryServerInterceptor) (any, error) {
		message := new([]byte)
		return message, decode(message)
	})
}

// serveMethod starts a server whose only method is grpcMethod.
func (w *worker) serveMethod(l net.Listener, h grpc.MethodHandler) {
	// Workers spare each call a new goroutine, and the growing of its stack.
	server := grpc.NewServer(grpc.ForceServerCodecV2(rawCodec{}), grpc.NumStreamWorkers(uint32(w.Spec.Unit()+1)),
		grpc.StaticStreamWindowSize(grpcWindow), grpc.StaticConnWindowSize(grpcWindow), grpc.WriteBufferSize(w.grpcBuffer()))
	server.RegisterService(&grpc.ServiceDesc{ServiceName: grpcService, Methods: []grpc.MethodDesc{{MethodName: perf.Method, Handler: h}}}, nil)
	go func() { w.complain(server.Serve(l)) }()
}

// grpcBuffer is grpc-go's default, or more for large replies, which then take fewer system calls.
func (j job) grpcBuffer() int { return min(max(j.Spec.Size, 32*kib), 256*kib) }

func (j job) dialGRPC(dial func(context.Context, string) (net.Conn, error)) *grpc.ClientConn {
	return must(grpc.NewClient("passthrough:///"+j.Server[0], grpc.WithContextDialer(dial), grpc.WithReadBufferSize(j.grpcBuffer()),
		grpc.WithStaticStreamWindowSize(grpcWindow), grpc.WithStaticConnWindowSize(grpcWindow), grpc.WithIdleTimeout(0),
		grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithDefaultCallOptions(grpc.ForceCodecV2(rawCodec{}))))
}

func connectGRPC(w *worker) measurer {
	conn := w.dialGRPC(w.netDial)
	return w.timing(perf.Calls(w.Spec, func(req, reply []byte) ([]byte, error) {
		err := conn.Invoke(w.ctx, grpcMethod, &req, &reply)
		return reply, err
	}))
}
