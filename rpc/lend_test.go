package rpc_test

import (
	"bytes"
	"context"
	"errors"
	"sync/atomic"
	"testing"

	"github.com/verbena-rdma/verbena/internal/rpcwire"
	"github.com/verbena-rdma/verbena/internal/testenv"
	"github.com/verbena-rdma/verbena/mr"
	"github.com/verbena-rdma/verbena/rpc"
	"github.com/verbena-rdma/verbena/runtime"
)

func TestCallLendMovesBytesAndEndsItsLease(t *testing.T) {
	testenv.Each(t, func(t *testing.T, cfg runtime.Config) {
		f, ctx := start(t, cfg, 0), testenv.Context(t)
		want := testenv.Pattern(1, 300_000)
		stored := testenv.Region(t, f.serverRT, make([]byte, len(want)))
		kept := make(chan func() error, 1)
		f.server.Handle("move", func(ctx context.Context, req, _ []byte) ([]byte, error) {
			lent, ok := rpc.RegionFrom(ctx)
			conn := rpc.ConnFrom(ctx)
			kept <- func() error { return conn.Read(context.Background(), lent, stored) }
			switch {
			case !ok:
				return nil, errors.New("nothing was lent")
			case string(req) == "put":
				return nil, conn.Read(ctx, lent, stored)
			}
			return nil, conn.Write(ctx, lent, stored)
		})
		src, dst := testenv.Region(t, f.clientRT, want), testenv.Region(t, f.clientRT, make([]byte, len(want)))
		for _, c := range []struct {
			method, req string
			buf         mr.LocalMemoryRegion
			access      mr.Access
			fails       bool
		}{
			{"move", "put", src, mr.Read, false},
			{"move", "get", dst, mr.Read | mr.Write, false},
			{"move", "get", src, mr.Read, true},
			{"nope", "", src, mr.Read, true},
		} {
			_, err := f.client.CallLend(ctx, c.method, []byte(c.req), nil, c.buf, c.access)
			if leases := f.clientRT.Stats().Leases; (err != nil) != c.fails || leases != 0 {
				t.Fatalf("%s %s gave error %v and left %d leases", c.method, c.req, err, leases)
			}
			if len(kept) > 0 {
				wantError(t, (<-kept)(), mr.ErrRevoked)
			}
		}
		if !bytes.Equal(dst.Bytes(), want) {
			t.Error("the bytes that came back differ")
		}
		if _, err := f.client.Call(ctx, "move", nil, nil); err == nil || err.Error() != "rpc: remote error: nothing was lent" {
			t.Errorf("a plain call gave %v", err)
		}
	})
}

func TestServerReleasesTheLeaseBeforeItReplies(t *testing.T) {
	testenv.Each(t, func(t *testing.T, cfg runtime.Config) {
		f := start(t, cfg, 0)
		raw := f.dialRaw()
		lease, err := raw.conn.Lend(testenv.Context(t), testenv.Region(t, f.clientRT, []byte("x")), mr.Read, 0)
		check(t, err)
		raw.send(clientHello, rpcwire.Frame{Kind: rpcwire.Call, Method: []byte("echo"), Token: lease.Token()})
		raw.await(rpcwire.Reply)
		<-lease.Done() // though nobody revoked it

		raw.send(rpcwire.Frame{Kind: rpcwire.Call, Method: []byte("echo"), Token: []byte("damaged")})
		if reply := raw.await(rpcwire.Reply); reply.Status != rpcwire.Failed || !bytes.Contains(reply.Data, []byte("bad token")) {
			t.Errorf("a damaged token got status %d and %q", reply.Status, reply.Data)
		}
	})
}

func TestBadLoansCostNoCredit(t *testing.T) {
	f, ctx := start(t, testenv.Configs()[0], 1), testenv.Context(t)
	buf := testenv.Region(t, f.clientRT, []byte("x"))
	for range rpcwire.MinWindow {
		_, err := f.client.CallLend(ctx, "echo", nil, nil, mr.LocalMemoryRegion{}, mr.Read)
		wantError(t, err, mr.ErrFreed)
		_, err = f.client.CallLend(ctx, "echo", nil, nil, buf, 0)
		wantError(t, err, mr.ErrAccess)
	}
	wantEcho(t, f.client, nil)
}

func TestLateHandlerCannotTouchAnAbandonedLoan(t *testing.T) {
	testenv.Each(t, func(t *testing.T, cfg runtime.Config) {
		f := start(t, cfg, 0)
		value, buf := testenv.Region(t, f.serverRT, []byte("late")), testenv.Region(t, f.clientRT, make([]byte, 4))
		ctx, cancel := context.WithCancel(testenv.Context(t))
		proceed, wrote := make(chan struct{}), make(chan error, 1)
		f.server.Handle("get", func(ctx context.Context, _, _ []byte) ([]byte, error) {
			cancel()
			<-proceed
			lent, _ := rpc.RegionFrom(ctx)
			wrote <- rpc.ConnFrom(ctx).Write(context.Background(), lent, value)
			return nil, nil
		})
		_, err := f.client.CallLend(ctx, "get", nil, nil, buf, mr.Write)
		wantError(t, err, runtime.ErrInFlight)
		check(t, errors.Join(buf.Free(), buf.Settle(testenv.Context(t))))
		close(proceed)
		wantError(t, <-wrote, mr.ErrRevoked)
		wantEcho(t, f.client, nil)
	})
}

func TestCallLendFailsIfARequestThroughItsRegionDid(t *testing.T) {
	testenv.Each(t, func(t *testing.T, cfg runtime.Config) {
		f := start(t, cfg, 0)
		buf := testenv.Region(t, f.clientRT, make([]byte, 8))
		fits, long := testenv.Region(t, f.serverRT, make([]byte, 8)), testenv.Region(t, f.serverRT, make([]byte, 9))
		type use = func(context.Context, *runtime.Conn, mr.RemoteMemoryRegion) error
		for name, c := range map[string]struct {
			access mr.Access
			use    use
		}{
			"write": {mr.Read, func(ctx context.Context, c *runtime.Conn, r mr.RemoteMemoryRegion) error {
				return c.Write(ctx, r, fits)
			}},
			"read": {mr.Write, func(ctx context.Context, c *runtime.Conn, r mr.RemoteMemoryRegion) error { return c.Read(ctx, r, fits) }},
			"too long": {mr.Write, func(ctx context.Context, c *runtime.Conn, r mr.RemoteMemoryRegion) error {
				return c.Write(ctx, r, long)
			}},
			"bad slice": {mr.Write, func(ctx context.Context, c *runtime.Conn, r mr.RemoteMemoryRegion) error {
				r, _ = r.Slice(0, long.Len())
				return c.Write(ctx, r, long)
			}},
			"async": {mr.Read, func(ctx context.Context, c *runtime.Conn, r mr.RemoteMemoryRegion) error {
				_, err := c.WriteAsync(ctx, r, fits).Wait(ctx)
				return err
			}},
			"atomic": {mr.Read, func(ctx context.Context, c *runtime.Conn, r mr.RemoteMemoryRegion) error {
				_, err := c.FetchAdd(ctx, r, 1)
				return err
			}},
		} {
			refusals := make(chan error, 1)
			f.server.Handle(name, func(ctx context.Context, req, reply []byte) ([]byte, error) {
				lent, _ := rpc.RegionFrom(ctx)
				if refusals <- c.use(ctx, rpc.ConnFrom(ctx), lent); len(req) > 0 {
					return nil, errors.New(string(req))
				}
				return append(reply, "done"...), nil
			})
			reply, err := f.client.CallLend(testenv.Context(t), name, nil, nil, buf, c.access)
			if _, ok := errors.AsType[*rpc.RemoteError](err); !ok || reply != nil {
				t.Fatalf("%s: got %q and error %v", name, reply, err)
			}
			testenv.WantText(t, err, "lent region", (<-refusals).Error())
			_, err = f.client.CallLend(testenv.Context(t), name, []byte("its own"), nil, buf, c.access)
			if err == nil || err.Error() != "rpc: remote error: its own" {
				t.Errorf("%s: the handler's own error came as %v", name, err)
			}
		}
	})
}

func TestSettleAfterACancelledCallLendGivesBackASliceOfAPool(t *testing.T) {
	testenv.Each(t, func(t *testing.T, cfg runtime.Config) {
		const size = 16 << 20
		f := start(t, cfg, 0)
		value := testenv.Region(t, f.serverRT, bytes.Repeat([]byte{1}, size))
		slice, err := testenv.Region(t, f.clientRT, make([]byte, size+8192)).Slice(4096, size)
		check(t, err)
		for range scaled(3) {
			ctx, cancel := context.WithCancel(testenv.Context(t))
			wrote := make(chan error, 1)
			f.server.Handle("get", func(ctx context.Context, _, _ []byte) ([]byte, error) {
				lent, _ := rpc.RegionFrom(ctx)
				write := rpc.ConnFrom(ctx).WriteAsync(context.Background(), lent, value)
				cancel()
				_, err := write.Wait(context.Background())
				wrote <- err
				return nil, err
			})
			if _, err := f.client.CallLend(ctx, "get", nil, nil, slice, mr.Write); err != nil {
				wantError(t, err, runtime.ErrInFlight)
				check(t, slice.Settle(testenv.Context(t)))
			}
			clear(slice.Bytes())
			check(t, <-wrote)
			if at := bytes.IndexByte(slice.Bytes(), 1); at >= 0 {
				t.Fatalf("byte %d was written after the slice had been given back", at)
			}
		}
	})
}

// fuse is cancelled by the use that brings left to 0.
type fuse struct {
	context.Context
	cancel context.CancelFunc
	left   atomic.Int32
}

func (f *fuse) burn() context.Context {
	if f.left.Add(-1) == 0 {
		f.cancel()
	}
	return f.Context
}

func (f *fuse) Err() error            { return f.burn().Err() }
func (f *fuse) Done() <-chan struct{} { return f.burn().Done() }

func TestCallLendCancelledAtAnyStepLeavesNoLeaseOrSaysSo(t *testing.T) {
	testenv.Each(t, func(t *testing.T, cfg runtime.Config) {
		f := start(t, cfg, 0)
		wantEcho(t, f.client, nil)
		for i := range int32(scaled(200)) {
			buf := testenv.Region(t, f.clientRT, make([]byte, 8192))
			ctx := new(fuse)
			ctx.Context, ctx.cancel = context.WithCancel(testenv.Context(t))
			ctx.left.Store(1 + i%10)
			_, err := f.client.CallLend(ctx, "echo", nil, nil, buf, mr.Write)
			if leases := f.clientRT.Stats().Leases; leases != 0 && !errors.Is(err, runtime.ErrInFlight) {
				t.Fatalf("the call gave error %v and left %d leases", err, leases)
			}
			ctx.cancel()
			testenv.Eventually(t, "the lease has ended", func() bool { return f.clientRT.Stats().Leases == 0 })
		}
	})
}
