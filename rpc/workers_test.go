package rpc_test

import (
	"testing"

	"github.com/verbena-rdma/verbena/internal/testenv"
	"github.com/verbena-rdma/verbena/rpc"
	"github.com/verbena-rdma/verbena/runtime"
)

// poll makes n calls in the background, and waits until the server holds them.
func (f *fixture) poll(c *rpc.Client, n int) (calls []<-chan error) {
	want, ctx := rpc.CallsHeld(f.server)+n, testenv.Context(f.t)
	for range n {
		calls = append(calls, goCall(ctx, c, "wait", nil))
	}
	testenv.Eventually(f.t, "the polls have arrived", func() bool { return rpc.CallsHeld(f.server) == want })
	return calls
}

func wantAnswered(t testing.TB, calls []<-chan error) {
	t.Helper()
	for _, done := range calls {
		check(t, <-done)
	}
}

func TestLongPollsShutNoOtherClientOut(t *testing.T) {
	testenv.Each(t, func(t *testing.T, cfg runtime.Config) {
		f := start(t, cfg, 0)
		g := f.gate("wait")
		calls := f.poll(f.client, 1024)
		g.await(t, 1024)
		for range 2 {
			calls = append(calls, f.poll(f.newClient(), scaled(1024))...)
		}
		other := f.newClient()
		calls = append(calls, f.poll(other, 1)...)
		wantEcho(t, other, nil)
		g.open()
		wantAnswered(t, calls)
	})
}

func TestConfiguredWorkersAreKeptOnlyForClientsThatAreThere(t *testing.T) {
	testenv.Each(t, func(t *testing.T, cfg runtime.Config) {
		const workers = 16
		f := start(t, cfg, workers)
		g, other := f.gate("wait"), f.newClient()
		wantEcho(t, other, nil)
		calls := f.poll(f.client, 2*workers)
		g.await(t, workers-1)
		wantEcho(t, other, nil)
		check(t, other.Close())
		g.await(t, workers)
		calls = append(calls, f.poll(f.newClient(), 1)...)
		if n := g.entered.Load(); n != workers {
			t.Errorf("%d handlers are running", n)
		}
		g.open()
		wantAnswered(t, calls)
	})
}
