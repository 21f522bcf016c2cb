package rpc_test

import (
	"context"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/verbena-rdma/verbena/internal/rpcwire"
	"github.com/verbena-rdma/verbena/internal/testenv"
	"github.com/verbena-rdma/verbena/runtime"
)

// A reply of a round size ends with a tiny piece.
func TestCallsStartOnceALargeReplyHasGone(t *testing.T) {
	testenv.Each(t, func(t *testing.T, cfg runtime.Config) {
		f, value := start(t, cfg, 0), make([]byte, 4*mib)
		f.server.Handle("get", func(context.Context, []byte, []byte) ([]byte, error) { return value, nil })
		check(t, <-goCall(testenv.Context(t), f.client, "get", nil))
		var calls []<-chan error
		for range 3 {
			calls = append(calls, goCall(testenv.Context(t), f.client, "get", nil))
		}
		wantAnswered(t, calls)
	})
}

// The handlers wait for each other, so in the end all must start.
func TestSlowHandlersOfLargeRepliesStartOnlyAsMemoryAllows(t *testing.T) {
	t.Parallel()
	testenv.Each(t, func(t *testing.T, cfg runtime.Config) {
		t.Parallel()
		const calls, size = 24, mib / 4
		cfg.MaxMemory = 16 * size
		f := start(t, cfg, 0)
		var all sync.WaitGroup
		var early atomic.Int32
		var began time.Time
		f.server.Handle("get", func(_ context.Context, req, reply []byte) ([]byte, error) {
			if len(req) > 0 {
				if time.Since(began) < time.Second {
					early.Add(1)
				}
				all.Done()
				all.Wait()
			}
			return append(reply, make([]byte, size)...), nil
		})
		check(t, <-goCall(testenv.Context(t), f.client, "get", nil))
		all.Add(calls)
		began = time.Now()
		var waiting []<-chan error
		for range calls {
			waiting = append(waiting, goCall(testenv.Context(t), f.client, "get", []byte{1}))
		}
		wantAnswered(t, waiting)
		if n := early.Load(); n > 4 {
			t.Errorf("%d handlers started at once, with room for the replies of 4", n)
		}
		f.wantNothingHeld()
	})
}

func TestTricklingClientsKeepNoMemoryFromOthers(t *testing.T) {
	t.Parallel()
	cfg := testenv.Configs()[0]
	cfg.MaxMemory = 4 * mib
	const size = 15 * mib / 8
	f := start(t, cfg, 0)
	var tricklers []*rawPeer
	for range 2 {
		raw := f.dialRaw()
		raw.send(clientHello, offer(0, "echo", size))
		raw.await(rpcwire.Want)
		tricklers = append(tricklers, raw)
	}
	honest := goCall(testenv.Context(t), f.client, "echo", make([]byte, mib))
	for offset := 0; ; offset++ {
		select {
		case err := <-honest:
			check(t, err)
			return
		case <-time.After(100 * time.Millisecond):
		}
		for _, raw := range tricklers {
			raw.send(piece(0, offset, 1, size))
		}
	}
}
