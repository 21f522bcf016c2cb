package rpc_test

import (
	"bytes"
	"context"
	"errors"
	"math/rand/v2"
	"sync"
	"testing"
	"time"

	"github.com/verbena-rdma/verbena/internal/testenv"
	"github.com/verbena-rdma/verbena/rdmatest"
	"github.com/verbena-rdma/verbena/runtime"
)

func TestCancellationReachesTheHandler(t *testing.T) {
	testenv.Each(t, func(t *testing.T, cfg runtime.Config) {
		f := start(t, cfg, 0)
		g := f.gate("wait")
		ctx, cancel := context.WithCancel(testenv.Context(t))
		done := goCall(ctx, f.client, "wait", nil)
		g.await(t, 1)
		cancel()
		err := <-done
		wantError(t, err, context.Canceled)
		wantError(t, err, runtime.ErrInFlight)
		wantError(t, <-g.ended, context.Canceled)

		if _, err := f.client.Call(ctx, "wait", nil, nil); !errors.Is(err, context.Canceled) || errors.Is(err, runtime.ErrInFlight) {
			t.Errorf("a call that was cancelled before it began gave %v", err)
		}
		wantEcho(t, f.client, nil)
	})
}

// unwatched has a deadline that only the server enforces.
type unwatched struct {
	context.Context
	deadline time.Time
}

func (c unwatched) Deadline() (time.Time, bool) { return c.deadline, true }

// overdue ends like a context whose deadline has passed, long before the one that it states.
type overdue struct{ context.Context }

func (c overdue) Err() error {
	if c.Context.Err() != nil {
		return context.DeadlineExceeded
	}
	return nil
}

func TestExpiryLooksTheSameWhicheverSideNotices(t *testing.T) {
	testenv.Each(t, func(t *testing.T, cfg runtime.Config) {
		f := start(t, cfg, 0)
		entered, ended := make(chan time.Time, 1), make(chan error, 1)
		f.server.Handle("wait", func(ctx context.Context, _, _ []byte) ([]byte, error) {
			deadline, _ := ctx.Deadline()
			entered <- deadline
			child, cancel := context.WithCancel(ctx)
			defer cancel()
			<-child.Done()
			ended <- child.Err()
			return nil, errors.New("gave up")
		})

		ctx, expire := context.WithCancel(testenv.Context(t))
		done := goCall(overdue{ctx}, f.client, "wait", nil)
		want, _ := ctx.Deadline()
		if got := <-entered; got.Before(want) || got.After(want.Add(testenv.Patience/2)) {
			t.Errorf("the handler's deadline is %v, and the caller's %v", got, want)
		}
		expire()
		wantError(t, <-done, context.DeadlineExceeded)
		wantError(t, <-ended, context.DeadlineExceeded)

		for len(ended) == 0 { // on a slow machine it may expire before the handler starts
			_, err := f.client.Call(unwatched{testenv.Context(t), time.Now().Add(20 * time.Millisecond)}, "wait", nil, nil)
			wantError(t, err, context.DeadlineExceeded)
			if len(ended) > 0 {
				wantError(t, err, runtime.ErrInFlight)
			}
		}
		wantError(t, <-ended, context.DeadlineExceeded)
	})
}

func TestContextEndsWithItsHandler(t *testing.T) {
	f := start(t, testenv.Configs()[0], 0)
	kept := make(chan context.Context, 1)
	f.server.Handle("keep", func(ctx context.Context, _, _ []byte) ([]byte, error) { kept <- ctx; return nil, nil })
	check(t, <-goCall(context.Background(), f.client, "keep", nil))
	ctx := <-kept
	<-ctx.Done()
	wantError(t, context.Cause(ctx), context.Canceled)
	if _, ok := ctx.Deadline(); ok {
		t.Error("the handler has a deadline that the caller did not set")
	}
}

// Callers send and receive for each other, so one may leave with others' frames in its hands.
func TestCancelledCallersDisturbNoOther(t *testing.T) {
	testenv.Each(t, func(t *testing.T, cfg runtime.Config) {
		f := start(t, cfg, 4)
		var callers sync.WaitGroup
		for seed := range uint64(12) {
			callers.Go(func() {
				rng := rand.New(rand.NewPCG(seed, 0))
				for range scaled(150) {
					req := testenv.Pattern(rng.Uint64(), rng.IntN(2<<rng.IntN(17)))
					if seed%3 == 0 {
						wantEcho(t, f.client, req)
						continue
					}
					ctx, cancel := context.WithTimeout(context.Background(), time.Duration(rng.IntN(2<<rng.IntN(21))))
					got, err := f.client.Call(ctx, "echo", req, nil)
					cancel()
					if err == nil && !bytes.Equal(got, req) || err != nil && !errors.Is(err, context.DeadlineExceeded) {
						t.Errorf("an echo of %d bytes gave %d bytes and error %v", len(req), len(got), err)
					}
				}
			})
		}
		callers.Wait()
		if n := f.dials.Load(); n != 1 {
			t.Errorf("dialled %d times", n)
		}
		check(t, f.server.Shutdown(testenv.Context(t)))
	})
}

func TestCancelledSenderLeavesOthersFramesToBeSent(t *testing.T) {
	testenv.Each(t, func(t *testing.T, cfg runtime.Config) {
		f := start(t, cfg, 0)
		wantEcho(t, f.client, nil) // or the hold might keep back the server's Hello
		release := rdmatest.Hold(t, f.conn())
		ctx, cancel := context.WithCancel(testenv.Context(t))
		sender := goCall(ctx, f.client, "echo", make([]byte, 200_000))
		testenv.Eventually(t, "the large request is stuck", func() bool { return f.clientRT.Stats().InFlight > 0 })
		other := goCall(testenv.Context(t), f.client, "echo", nil)
		cancel()
		wantError(t, <-sender, context.Canceled)
		release()
		check(t, <-other)
	})
}

func TestHandlersContextKeepsItsFirstReasonToEnd(t *testing.T) {
	f := start(t, testenv.Configs()[0], 0)
	kept := make(chan context.Context, 1)
	f.server.Handle("outlast", func(ctx context.Context, _, _ []byte) ([]byte, error) {
		<-ctx.Done()
		kept <- ctx
		return nil, nil
	})
	// This caller states a deadline, and does not cancel when that passes.
	<-goCall(statedDeadline{context.Background(), time.Now().Add(500 * time.Millisecond)}, f.client, "outlast", nil)
	ctx := <-kept
	check(t, f.server.Close())
	wantError(t, ctx.Err(), context.DeadlineExceeded)
}

type statedDeadline struct {
	context.Context
	at time.Time
}

func (d statedDeadline) Deadline() (time.Time, bool) { return d.at, true }
