// Grpc runs unmodified grpc-go over Verbena, with mutual TLS above the stream, so
// that the traffic is encrypted on RDMA too. It starts a server, and makes a unary
// and a streaming call to it.
//
// Only the two lines that mention package stream differ from gRPC on TCP.
package main

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"os"
	"slices"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	pb "google.golang.org/grpc/interop/grpc_testing" // any generated service would do

	"github.com/verbena-rdma/verbena/runtime"
	"github.com/verbena-rdma/verbena/stream"
)

func main() {
	if err := run(runtime.Config{}, os.Stdout); err != nil {
		log.Fatal(err)
	}
}

func serve(l *runtime.Listener, creds credentials.TransportCredentials) *grpc.Server {
	server := grpc.NewServer(grpc.Creds(creds))
	pb.RegisterBenchmarkServiceServer(server, echo{})
	go func() { _ = server.Serve(stream.NewListener(l)) }()
	return server
}

func dial(rt *runtime.Runtime, addr string, creds credentials.TransportCredentials) (*grpc.ClientConn, error) {
	return grpc.NewClient("passthrough:///"+addr, grpc.WithTransportCredentials(creds),
		grpc.WithContextDialer(func(ctx context.Context, addr string) (net.Conn, error) {
			c, err := rt.Dial(ctx, addr)
			if err != nil {
				return nil, err
			}
			return stream.New(c), nil
		}))
}

func run(cfg runtime.Config, out io.Writer) error {
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	serverTLS, clientTLS, err := mutualTLS()
	if err != nil {
		return err
	}
	rt, err := runtime.New(cfg)
	if err != nil {
		return err
	}
	defer rt.Close()
	l, err := rt.Listen("127.0.0.1:0")
	if err != nil {
		return err
	}
	defer serve(l, credentials.NewTLS(serverTLS)).GracefulStop()
	conn, err := dial(rt, l.Addr().String(), credentials.NewTLS(clientTLS))
	if err != nil {
		return err
	}
	defer conn.Close()
	client := pb.NewBenchmarkServiceClient(conn)

	reply, err := client.UnaryCall(ctx, &pb.SimpleRequest{Payload: &pb.Payload{Body: []byte("hello")}})
	if err != nil {
		return err
	}
	fmt.Fprintf(out, "unary: %q came back, and the server knows the caller as %q\n", reply.GetPayload().GetBody(), reply.GetUsername())

	const count, size = 16, 256 << 10
	if err := echoStream(ctx, client, count, size); err != nil {
		return err
	}
	fmt.Fprintf(out, "streaming: %d messages of %d KiB came back\n", count, size>>10)
	return nil
}

func echoStream(ctx context.Context, client pb.BenchmarkServiceClient, count, size int) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	call, err := client.StreamingCall(ctx)
	if err != nil {
		return err
	}
	data := make([]byte, count*size)
	_, _ = rand.Read(data)
	go func() {
		// Recv reports whatever makes a Send fail.
		for body := range slices.Chunk(data, size) {
			_ = call.Send(&pb.SimpleRequest{Payload: &pb.Payload{Body: body}})
		}
		_ = call.CloseSend()
	}()
	var echoed []byte
	for {
		reply, err := call.Recv()
		switch {
		case err == nil:
			echoed = append(echoed, reply.GetPayload().GetBody()...)
		case err != io.EOF:
			return err
		case !bytes.Equal(echoed, data):
			return errors.New("the stream came back changed")
		default:
			return nil
		}
	}
}
