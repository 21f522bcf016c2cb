package rpc_test

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/verbena-rdma/verbena/internal/rpcwire"
	"github.com/verbena-rdma/verbena/internal/testenv"
	"github.com/verbena-rdma/verbena/rpc"
	"github.com/verbena-rdma/verbena/runtime"
)

func TestTenThousandCallersAgainstEightWorkers(t *testing.T) {
	testenv.Each(t, func(t *testing.T, cfg runtime.Config) {
		const workers = 8
		callers := scaled(10_000)
		f := start(t, cfg, workers)
		var running, answered, peak atomic.Int32
		begin := make(chan struct{})
		f.server.Handle("echo", func(_ context.Context, req, reply []byte) ([]byte, error) {
			if n := running.Add(1); n > workers {
				t.Errorf("%d handlers are running", n)
			}
			defer running.Add(-1)
			<-begin
			if held := int32(rpc.CallsHeld(f.server)); held > peak.Load() {
				peak.Store(held)
			}
			return append(reply, req...), nil
		})
		var all sync.WaitGroup
		for i := range callers {
			all.Go(func() {
				wantEcho(t, f.client, fmt.Append(nil, i))
				answered.Add(1)
			})
		}
		testenv.Eventually(t, "the server holds a window of calls", func() bool {
			return running.Load() == workers && rpc.CallsHeld(f.server) == rpcwire.MinWindow
		})
		close(begin)
		all.Wait()
		if int(answered.Load()) != callers || peak.Load() > rpcwire.MinWindow {
			t.Errorf("%d calls were answered, and the server held up to %d", answered.Load(), peak.Load())
		}
	})
}

func TestWindowFollowsWorkers(t *testing.T) {
	const workers = 300
	f := start(t, testenv.Configs()[0], workers)
	g := f.gate("wait")
	var calls []<-chan error
	for range workers {
		calls = append(calls, goCall(testenv.Context(t), f.client, "wait", nil))
	}
	g.await(t, workers)
	g.open()
	for _, done := range calls {
		check(t, <-done)
	}
}

func TestCancellationNeedsNoCredit(t *testing.T) {
	testenv.Each(t, func(t *testing.T, cfg runtime.Config) {
		f := start(t, cfg, 1)
		g := f.gate("wait")
		running, cancelRunning := context.WithCancel(testenv.Context(t))
		queued, cancelQueued := context.WithCancel(testenv.Context(t))
		goCall(running, f.client, "wait", nil)
		g.await(t, 1)
		for range rpcwire.MinWindow - 1 {
			goCall(queued, f.client, "wait", nil)
		}
		testenv.Eventually(t, "the window is full", func() bool { return rpc.CallsHeld(f.server) == rpcwire.MinWindow })

		_, err := f.client.Call(testenv.Within(t, 20*time.Millisecond), "echo", nil, nil)
		if !errors.Is(err, context.DeadlineExceeded) || errors.Is(err, runtime.ErrInFlight) {
			t.Errorf("a call that had no credit gave %v", err)
		}
		blocked := goCall(testenv.Context(t), f.client, "echo", nil)
		cancelQueued()
		testenv.Eventually(t, "the blocked call has its credit", func() bool { return rpc.CallsHeld(f.server) == 2 })
		cancelRunning()
		wantError(t, <-g.ended, context.Canceled)
		check(t, <-blocked)
		if n := g.entered.Load(); n != 1 {
			t.Errorf("%d handlers started, though all but one call were cancelled in the queue", n)
		}
	})
}

func TestLargeRequestsWaitForBytesAndSmallOnesPass(t *testing.T) {
	f := start(t, testenv.Software()[0], 0)
	const size, fit = rpcwire.WindowBytes / 4, 4
	g, req := f.gate("wait"), make([]byte, size)
	var calls []<-chan error
	for range fit + 2 {
		calls = append(calls, goCall(testenv.Context(t), f.client, "wait", req))
	}
	g.await(t, fit)
	wantEcho(t, f.client, []byte("small"))
	if n := rpc.CallsHeld(f.server); n != fit {
		t.Errorf("the server holds %d large calls, want %d", n, fit)
	}
	g.open()
	for _, done := range calls {
		check(t, <-done)
	}
}

func TestConnectionsTakeTurns(t *testing.T) {
	f := start(t, testenv.Configs()[0], 1)
	var served atomic.Int32
	proceed := make(chan struct{})
	f.server.Handle("turn", func(_ context.Context, _, reply []byte) ([]byte, error) {
		<-proceed
		return append(reply, byte(served.Add(1))), nil
	})
	const flood = 50
	for range flood {
		goCall(testenv.Context(t), f.client, "turn", nil)
	}
	testenv.Eventually(t, "the flood has arrived", func() bool { return rpc.CallsHeld(f.server) == flood })
	var other sync.WaitGroup
	other.Go(func() {
		if turn, err := f.newClient().Call(testenv.Context(t), "turn", nil, nil); err != nil || turn[0] > 3 {
			t.Errorf("the other client got turn %v and error %v", turn, err)
		}
	})
	testenv.Eventually(t, "both clients are in line", func() bool { return rpc.ConnsInLine(f.server) == 2 })
	close(proceed)
	other.Wait()
}

func TestClientThatTakesNoRepliesGetsNoMore(t *testing.T) {
	f := start(t, testenv.Software()[0], 1)
	const size, calls = 1 << 20, 24
	var served atomic.Int32
	f.server.Handle("big", func(context.Context, []byte, []byte) ([]byte, error) {
		served.Add(1)
		return make([]byte, size), nil
	})
	raw := f.dialRaw()
	frames := []rpcwire.Frame{clientHello}
	for id := range uint16(calls) {
		frames = append(frames, rpcwire.Frame{Kind: rpcwire.Call, ID: id, Method: []byte("big")})
	}
	raw.send(frames...)
	testenv.Eventually(t, "replies have piled up", func() bool { return served.Load() >= 7 })
	for range 2 * calls { // enough turns for all of its calls
		wantEcho(t, f.client, nil)
	}
	if n := served.Load(); n > 9 {
		t.Errorf("%d replies of 1 MiB were made, where the peer takes 4 and the outbox 4", n)
	}
	for left := calls * size; left > 0; {
		left -= len(raw.await(rpcwire.Piece).Data)
	}
}
