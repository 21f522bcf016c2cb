package runtime_test

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/verbena-rdma/verbena/internal/testenv"
	"github.com/verbena-rdma/verbena/mr"
	"github.com/verbena-rdma/verbena/rdmatest"
	"github.com/verbena-rdma/verbena/runtime"
)

func TestEveryCallAfterRuntimeCloseIsErrClosed(t *testing.T) {
	eachPair(t, func(t *testing.T, a, b rdmatest.End) {
		ctx, src := testenv.Context(t), region(t, a.Runtime, make([]byte, 100_000))
		_, _, remote := share(t, b, a, make([]byte, 100_000), mr.Read|mr.Write)
		check(t, a.Runtime.Close())
		_, async := a.Conn.WriteAsync(ctx, remote, src).Wait(ctx)
		_, batch := a.Conn.ReadBatch(ctx, []runtime.Transfer{{Local: src, Remote: remote}}).Wait(ctx)
		_, lend := a.Conn.Lend(ctx, src, mr.Read, 0)
		for _, err := range []error{a.Conn.Read(ctx, remote, src), a.Conn.Write(ctx, remote, src), a.Conn.Send(ctx, src), async, batch, lend} {
			wantError(t, err, runtime.ErrClosed)
		}
	})
}

func TestEveryCloseThatWaitsHearsOfALoss(t *testing.T) {
	eachFaultyPair(t, func(t *testing.T, a, _ rdmatest.End) {
		rdmatest.Hold(t, a.Conn)
		check(t, a.Conn.SendBytes(testenv.Context(t), []byte("stuck")))
		runtimeClosed := inBackground(a.Runtime.Close)
		eventually(t, "the runtime is closing", func() bool { return a.Conn.Err() != nil })
		rdmatest.Cut(t, a.Conn)
		wantError(t, a.Conn.Close(), runtime.ErrPeerLost)
		wantError(t, runtimeClosed(), runtime.ErrPeerLost)
		check(t, a.Conn.Close())
	})
}

func TestEmptyRemoteAllocationsAreLimited(t *testing.T) {
	cfg := only(runtime.SHM)
	cfg.RemoteAllocLimit = 64
	a, b := rdmatest.Pair(t, cfg)
	ctx := testenv.Context(t)
	var err error
	for err == nil {
		_, err = a.Conn.AllocRemote(ctx, 0)
	}
	wantError(t, err, mr.ErrNoMemory)
	if n := b.Runtime.Stats().Leases; n != 16384 {
		t.Fatalf("the peer holds %d leases", n)
	}
	share(t, b, a, make([]byte, 8), mr.Read)
}

func TestCancelledRecvIntoWithoutMemoryLosesNothing(t *testing.T) {
	testenv.Each(t, func(t *testing.T, cfg runtime.Config) {
		tight := cfg
		tight.MaxMemory = 128 << 10
		a, b := connect(t, cfg, tight)
		ctx, data := testenv.Context(t), pattern(1, 256<<10)
		sent := inBackground(func() error {
			return errors.Join(a.Conn.Send(ctx, region(t, a.Runtime, data[:999]), region(t, a.Runtime, data[999:])), a.Conn.SendBytes(ctx, nil))
		})
		for patience := time.Microsecond; ; patience += patience / 4 {
			_, err := b.Conn.Recv(ctx)
			wantError(t, err, mr.ErrNoMemory)
			into := make([]byte, len(data))
			if _, err = b.Conn.RecvInto(testenv.Within(t, patience), into); err == nil {
				wantBytes(t, into, data)
				break
			}
			wantNothingHappened(t, err, context.DeadlineExceeded)
			clear(into) // the race detector sees it if it was kept
		}
		check(t, sent())
		wantMessage(t, b.Conn, nil)
	})
}

func TestFailNextWaitsForARealRequest(t *testing.T) {
	eachFaultyPair(t, func(t *testing.T, a, b rdmatest.End) {
		_, _, remote := share(t, b, a, make([]byte, 8), mr.Write)
		rdmatest.FailNext(t, a.Conn)
		check(t, a.Conn.Write(testenv.Context(t), remote))
		wantError(t, a.Conn.SendBytes(testenv.Context(t), nil), runtime.ErrPeerLost)
	})
}

func TestZeroLease(t *testing.T) {
	wantText(t, new(runtime.Lease).Revoke(context.Background()), "Lend")
}
