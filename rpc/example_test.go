//go:build linux

package rpc_test

import (
	"bytes"
	"context"
	"fmt"
	"log"

	"github.com/verbena-rdma/verbena/mr"
	"github.com/verbena-rdma/verbena/rpc"
	"github.com/verbena-rdma/verbena/runtime"
)

func must[T any](v T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return v
}

func Example() {
	ctx := context.Background()
	rt := must(runtime.New(runtime.Config{}))
	defer rt.Close()

	server := rpc.NewServer(rpc.ServerConfig{})
	server.Handle("upper", func(_ context.Context, req, reply []byte) ([]byte, error) {
		return append(reply, bytes.ToUpper(req)...), nil
	})
	l := must(rt.Listen("127.0.0.1:0"))
	go func() { _ = server.Serve(l) }()
	defer server.Close()

	client := must(rpc.Dial(ctx, rt, l.Addr().String()))
	defer client.Close()
	fmt.Printf("%s\n", must(client.Call(ctx, "upper", []byte("hello"), nil)))
	// Output: HELLO
}

// The handler writes straight into the caller's buffer.
func ExampleClient_CallLend() {
	ctx := context.Background()
	rt := must(runtime.New(runtime.Config{}))
	defer rt.Close()

	value := must(rt.Alloc(1 << 20))
	defer value.Free()
	copy(value.Bytes(), "a large value")
	server := rpc.NewServer(rpc.ServerConfig{})
	server.Handle("get", func(ctx context.Context, _, reply []byte) ([]byte, error) {
		lent, _ := rpc.RegionFrom(ctx) // if nothing was lent, Write says so
		return reply, rpc.ConnFrom(ctx).Write(ctx, lent, value)
	})
	l := must(rt.Listen("127.0.0.1:0"))
	go func() { _ = server.Serve(l) }()
	defer server.Close()

	client := must(rpc.Dial(ctx, rt, l.Addr().String()))
	defer client.Close()
	buf := must(rt.Alloc(1 << 20))
	defer buf.Free()
	must(client.CallLend(ctx, "get", nil, nil, buf, mr.Write))
	fmt.Printf("%s\n", buf.Bytes()[:13])
	// Output: a large value
}
