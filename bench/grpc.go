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

const grpcService = "bench.Bench"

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

func serveGRPC(ctx context.Context, _ job) ([]string, error) {
	l, err := net.Listen("tcp", loopback)
	if err != nil {
		return nil, err
	}
	echo := func(_ any, _ context.Context, decode func(any) error, _ grpc.UnaryServerInterceptor) (any, error) {
		message := new([]byte)
		return message, decode(message)
	}
	server := grpc.NewServer(grpc.ForceServerCodecV2(rawCodec{}))
	server.RegisterService(&grpc.ServiceDesc{ServiceName: grpcService, Methods: []grpc.MethodDesc{{MethodName: perf.Method, Handler: echo}}}, nil)
	go func() { complain(ctx, server.Serve(l)) }()
	return []string{l.Addr().String()}, nil
}

func connectGRPC(ctx context.Context, j job) (measurer, error) {
	conn, err := grpc.NewClient("passthrough:///"+j.Server[0], grpc.WithNoProxy(),
		grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithDefaultCallOptions(grpc.ForceCodecV2(rawCodec{})))
	return j.timing(perf.Calls(j.Spec, func(req, reply []byte) ([]byte, error) {
		err := conn.Invoke(ctx, "/"+grpcService+"/"+perf.Method, &req, &reply)
		return reply, err
	})), err
}
