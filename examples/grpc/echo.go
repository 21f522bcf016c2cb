package main

import (
	"context"
	"io"

	"google.golang.org/grpc/credentials"
	pb "google.golang.org/grpc/interop/grpc_testing"
	"google.golang.org/grpc/peer"
)

// echo is an ordinary gRPC service, which knows nothing of Verbena.
type echo struct {
	pb.UnimplementedBenchmarkServiceServer
}

func (echo) UnaryCall(ctx context.Context, req *pb.SimpleRequest) (*pb.SimpleResponse, error) {
	reply := &pb.SimpleResponse{Payload: req.GetPayload()}
	if p, ok := peer.FromContext(ctx); ok {
		if info, ok := p.AuthInfo.(credentials.TLSInfo); ok && len(info.State.VerifiedChains) > 0 {
			reply.Username = info.State.VerifiedChains[0][0].Subject.CommonName
		}
	}
	return reply, nil
}

func (echo) StreamingCall(call pb.BenchmarkService_StreamingCallServer) error {
	for {
		req, err := call.Recv()
		if err == io.EOF {
			return nil
		}
		if err == nil {
			err = call.Send(&pb.SimpleResponse{Payload: req.GetPayload()})
		}
		if err != nil {
			return err
		}
	}
}
