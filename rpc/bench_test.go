package rpc_test

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/verbena-rdma/verbena/internal/testenv"
	"github.com/verbena-rdma/verbena/mr"
	"github.com/verbena-rdma/verbena/rpc"
)

// Both ends are in this process, so the allocations are those of both.
func BenchmarkCall(b *testing.B) {
	for _, cfg := range testenv.Configs() {
		for _, c := range []struct{ size, callers int }{{64, 1}, {64, 64}, {64 << 10, 8}, {1 << 20, 1}, {16 << 20, 1}} {
			b.Run(fmt.Sprintf("%s/%dB/callers=%d", cfg.Transports[0], c.size, c.callers), func(b *testing.B) {
				f := start(b, cfg, 0)
				wantEcho(b, f.client, nil)
				var started atomic.Int64
				var callers sync.WaitGroup
				b.ReportAllocs()
				b.ResetTimer()
				for range c.callers {
					callers.Go(func() {
						req, reply := make([]byte, c.size), make([]byte, 0, c.size)
						for started.Add(1) <= int64(b.N) {
							if _, err := f.client.Call(context.Background(), "echo", req, reply); err != nil {
								b.Error(err)
								return
							}
						}
					})
				}
				callers.Wait()
				b.StopTimer()
			})
		}
	}
}

func BenchmarkCallLend(b *testing.B) {
	for _, cfg := range testenv.Configs() {
		for _, size := range []int{4 << 10, 1 << 20} {
			b.Run(fmt.Sprintf("%s/%dB", cfg.Transports[0], size), func(b *testing.B) {
				f := start(b, cfg, 0)
				value, buf := testenv.Region(b, f.serverRT, make([]byte, size)), testenv.Region(b, f.clientRT, make([]byte, size))
				f.server.Handle("get", func(ctx context.Context, _, reply []byte) ([]byte, error) {
					lent, _ := rpc.RegionFrom(ctx)
					return reply, rpc.ConnFrom(ctx).Write(ctx, lent, value)
				})
				wantEcho(b, f.client, nil)
				b.SetBytes(int64(size))
				b.ReportAllocs()
				for b.Loop() {
					_, err := f.client.CallLend(context.Background(), "get", nil, nil, buf, mr.Write)
					check(b, err)
				}
			})
		}
	}
}
