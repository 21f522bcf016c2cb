package rpc_test

import (
	"bytes"
	"context"
	"errors"
	goruntime "runtime"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/verbena-rdma/verbena/internal/rpcwire"
	"github.com/verbena-rdma/verbena/internal/testenv"
	"github.com/verbena-rdma/verbena/mr"
	"github.com/verbena-rdma/verbena/rdmatest"
	"github.com/verbena-rdma/verbena/rpc"
	"github.com/verbena-rdma/verbena/runtime"
)

const mib = 1 << 20

// memory is the live Go heap of both ends, and the server's slabs.
func (f *fixture) memory() int {
	var stats goruntime.MemStats
	goruntime.GC()
	goruntime.ReadMemStats(&stats)
	return int(stats.HeapAlloc) + int(f.serverRT.Stats().SlabBytes)
}

func (f *fixture) awaitCalls(n int) {
	f.t.Helper()
	testenv.Eventually(f.t, "the server holds the calls", func() bool { return rpc.CallsHeld(f.server) == n })
}

func (f *fixture) wantNothingHeld() {
	f.t.Helper()
	f.awaitCalls(0)
	if n := rpc.BytesHeld(f.server); n != 0 {
		f.t.Errorf("%d bytes are counted with no call left", n)
	}
}

func TestSlowClientsRepliesStayNearFourMiB(t *testing.T) {
	shared := make([]byte, mib)
	for name, value := range map[string]func(reply []byte) []byte{
		"shared":   func([]byte) []byte { return shared },
		"fresh":    func([]byte) []byte { return make([]byte, mib) },
		"appended": func(reply []byte) []byte { return append(reply, shared...) },
	} {
		t.Run(name, func(t *testing.T) {
			testenv.Each(t, func(t *testing.T, cfg runtime.Config) {
				const calls = 256
				f := start(t, cfg, 0)
				var served atomic.Int32
				f.server.Handle("get", func(_ context.Context, _, reply []byte) ([]byte, error) {
					defer served.Add(1)
					return value(reply), nil
				})
				wantEcho(t, f.client, nil)
				raw, frames := f.dialRaw(), []rpcwire.Frame{clientHello}
				for id := range uint16(calls) {
					frames = append(frames, rpcwire.Frame{Kind: rpcwire.Call, ID: id, Method: []byte("get")})
				}
				before := f.memory()
				raw.send(frames...)
				testenv.Eventually(t, "replies have piled up", func() bool { return served.Load() >= 7 })
				for range 50 {
					wantEcho(t, f.client, nil)
				}
				// Each processor may have a reply in the making, and idle slabs are returned late.
				if grown, limit := f.memory()-before, (20+2*goruntime.GOMAXPROCS(0))*mib; grown > limit {
					t.Errorf("%d replies were made, which hold %d MiB", served.Load(), grown/mib)
				}
				if got, err := f.client.Call(testenv.Context(t), "get", nil, nil); err != nil || len(got) != mib {
					t.Errorf("another client got %d bytes and error %v", len(got), err)
				}
				check(t, raw.conn.Close())
				f.wantNothingHeld()
			})
		})
	}
}

func TestHandlersThatAllReturnOneValueDoNotMultiplyIt(t *testing.T) {
	testenv.Each(t, func(t *testing.T, cfg runtime.Config) {
		const calls = 128
		f, shared := start(t, cfg, 0), testenv.Pattern(1, mib)
		var all sync.WaitGroup
		all.Add(calls)
		f.server.Handle("poll", func(context.Context, []byte, []byte) ([]byte, error) {
			all.Done()
			all.Wait()
			return shared, nil
		})
		wantEcho(t, f.client, nil)
		raw, frames := f.dialRaw(), []rpcwire.Frame{clientHello}
		for id := range uint16(calls) {
			frames = append(frames, rpcwire.Frame{Kind: rpcwire.Call, ID: id, Method: []byte("poll")})
		}
		before := f.memory()
		raw.send(frames...)
		testenv.Eventually(t, "all have returned", func() bool { return rpc.BytesHeld(f.server) >= (calls-8)*mib })
		if grown := f.memory() - before; grown > 20*mib {
			t.Errorf("the replies hold %d MiB", grown/mib)
		}
		for range 40 { // well into those that were not copied
			p := raw.await(rpcwire.Piece)
			check(t, testenv.Compare(p.Data, shared[p.Offset:][:len(p.Data)]))
		}
		for i := range frames {
			frames[i] = rpcwire.Frame{Kind: rpcwire.Cancel, ID: frames[i].ID, Status: rpcwire.Cancelled}
		}
		raw.send(frames...)
		f.wantNothingHeld()
	})
}

func TestLargeRequestsOfManyClientsFitInMaxMemory(t *testing.T) {
	testenv.Each(t, func(t *testing.T, cfg runtime.Config) {
		const clients = 16
		limit := min(scaled(32*mib), 8*mib)
		req := testenv.Pattern(1, limit/32*15)
		cfg.MaxMemory = int64(limit)
		f := start(t, cfg, 0)
		var first sync.Once
		var before int
		f.server.Handle("put", func(_ context.Context, got, _ []byte) ([]byte, error) {
			first.Do(func() {
				for deadline := time.Now().Add(testenv.Patience); rpc.CallsHeld(f.server) < clients && time.Now().Before(deadline); {
					time.Sleep(time.Millisecond)
				}
				if grown := f.memory() - before; grown > limit+4*mib {
					t.Errorf("the requests hold %d MiB", grown/mib)
				}
			})
			return nil, testenv.Compare(got, req)
		})
		var all []*rpc.Client
		for i := range clients {
			all = append(all, f.newClient())
			wantEcho(t, all[i], nil)
		}
		before = f.memory()
		var calls []<-chan error
		for _, c := range all {
			calls = append(calls, goCall(testenv.Context(t), c, "put", req))
		}
		wantAnswered(t, calls)
		f.wantNothingHeld()
	})
}

func TestHandlersOfLargeRequestsCanAllocateAndCall(t *testing.T) {
	testenv.Each(t, func(t *testing.T, cfg runtime.Config) {
		cfg.MaxMemory = 8 * mib
		f, req := start(t, cfg, 0), testenv.Pattern(1, 2*mib+4096)
		inner := f.newClient()
		f.server.Handle("inner", func(_ context.Context, got, _ []byte) ([]byte, error) { return nil, testenv.Compare(got, req) })
		f.server.Handle("outer", func(ctx context.Context, got, _ []byte) ([]byte, error) {
			work, err := f.serverRT.Alloc(mib / 4)
			if err != nil {
				return nil, err
			}
			check(t, work.Free())
			return inner.Call(ctx, "inner", got, nil)
		})
		var calls []<-chan error
		for range 3 {
			calls = append(calls, goCall(testenv.Context(t), f.newClient(), "outer", req))
		}
		wantAnswered(t, calls)
		f.wantNothingHeld()
	})
}

func TestSmallCallsAndCancelsPassARequestThatWaitsForMemory(t *testing.T) {
	testenv.Each(t, func(t *testing.T, cfg runtime.Config) {
		cfg.MaxMemory, cfg.PeerTimeout = 2*mib, testenv.Patience
		f := start(t, cfg, 0)
		all := testenv.Region(t, f.serverRT, make([]byte, cfg.MaxMemory))
		ctx, cancel := context.WithCancel(testenv.Context(t))
		cancelled := goCall(ctx, f.client, "echo", make([]byte, mib))
		f.awaitCalls(1)
		var waiting, smaller sync.WaitGroup
		waiting.Go(func() { wantEcho(t, f.client, testenv.Pattern(1, mib)) })
		f.awaitCalls(2)

		for i := range uint64(8) { // more than the connection's own memory holds at once
			smaller.Go(func() { wantEcho(t, f.client, testenv.Pattern(i, 100_000)) })
		}
		wantEcho(t, f.client, nil)
		smaller.Wait()
		cancel()
		wantError(t, <-cancelled, context.Canceled)
		f.awaitCalls(1)
		check(t, all.Free())
		waiting.Wait()
		f.wantNothingHeld()
	})
}

func TestSmallRequestsThatQueueStayFewWhenMaxMemoryIsUsedUp(t *testing.T) {
	testenv.Each(t, func(t *testing.T, cfg runtime.Config) {
		const workers, calls = 128, 256
		cfg.MaxMemory = mib
		f := start(t, cfg, workers)
		testenv.Region(t, f.serverRT, make([]byte, cfg.MaxMemory))
		g := f.gate("echo")
		var callers sync.WaitGroup
		for i := range uint64(calls) {
			callers.Go(func() { wantEcho(t, f.client, testenv.Pattern(i, rpcwire.Small)) })
		}
		g.await(t, workers)
		f.awaitCalls(calls)
		if n := rpc.BytesQueued(f.server); n > 128<<10 {
			t.Errorf("the requests that wait for a worker hold %d bytes", n)
		}
		g.open()
		callers.Wait()
	})
}

func TestRequestThatCannotFitFailsAlone(t *testing.T) {
	t.Parallel()
	testenv.Each(t, func(t *testing.T, cfg runtime.Config) {
		t.Parallel()
		cfg.MaxMemory, cfg.PeerTimeout = 4*mib, 2*time.Second
		if testenv.Device() != "" {
			cfg.PeerTimeout *= 2
		}
		f := start(t, cfg, 0)
		testenv.Region(t, f.serverRT, make([]byte, 2*mib))
		for size, text := range map[int]string{5 * mib: "its MaxMemory is 4194304", 3 * mib: "has had no room for"} {
			err := <-goCall(testenv.Context(t), f.client, "echo", make([]byte, size))
			wantError(t, err, mr.ErrNoMemory)
			if testenv.WantText(t, err, text, "Config.MaxMemory"); errors.Is(err, runtime.ErrInFlight) {
				t.Errorf("%v leaves it in doubt whether the handler ran", err)
			}
		}
		wantEcho(t, f.client, testenv.Pattern(1, mib/2))
		if n := f.dials.Load(); n != 1 {
			t.Errorf("dialled %d times", n)
		}
	})
}

// Together the three hold so much that the request of another fits only if the
// first two lose theirs, and the third's is not held against it.
func TestStalledClientsKeepNoMemoryFromOthers(t *testing.T) {
	t.Parallel()
	testenv.Each(t, func(t *testing.T, cfg runtime.Config) {
		t.Parallel()
		const size = mib
		cfg.MaxMemory = 6 * size
		f := start(t, cfg, 0)
		g := f.gate("wait")
		poll := goCall(testenv.Context(t), f.newClient(), "wait", make([]byte, size))
		g.await(t, 1)

		silent := f.dialRaw()
		silent.send(clientHello, offer(0, "echo", size))
		silent.await(rpcwire.Want)

		deaf, value := f.dialRaw(), make([]byte, 16*mib)
		f.server.Handle("get", func(context.Context, []byte, []byte) ([]byte, error) { return value, nil })
		deaf.send(clientHello, offer(0, "echo", size))
		deaf.await(rpcwire.Want)
		deaf.send(rpcwire.Frame{Kind: rpcwire.Call, ID: 1, Method: []byte("get")})
		deaf.await(rpcwire.Piece)
		deaf.upload(0, size)

		f.server.Handle("put", func(context.Context, []byte, []byte) ([]byte, error) { return nil, nil })
		check(t, <-goCall(testenv.Context(t), f.client, "put", make([]byte, 9*size/2)))

		// Nothing is lost by that: the server asks again.
		g.open()
		check(t, <-poll)
		silent.send(piece(0, 0, 1, size))
		silent.await(rpcwire.Want)
		silent.upload(0, size)
		if got := silent.await(rpcwire.Piece); got.Total != size {
			t.Errorf("the echo has %d bytes", got.Total)
		}
	})
}

func (p *rawPeer) upload(id uint16, size int) {
	const step = rpcwire.MaxMessage / 2
	for offset := 0; offset < size; offset += step {
		p.send(piece(id, offset, min(step, size-offset), size))
	}
}

func TestReplyThatIsPartOfTheRequestOutlivesItsMemory(t *testing.T) {
	testenv.Each(t, func(t *testing.T, cfg runtime.Config) {
		cfg.MaxMemory = 2 * mib // which has no room for a copy
		f := start(t, cfg, 0)
		f.server.Handle("tail", func(_ context.Context, req, _ []byte) ([]byte, error) { return req[1:], nil })
		var callers sync.WaitGroup
		for seed := range uint64(scaled(10) + 2) {
			callers.Go(func() {
				req := testenv.Pattern(seed, 900_000)
				got, err := f.client.Call(testenv.Context(t), "tail", req, []byte{req[0]})
				if err != nil || !bytes.Equal(got, req) {
					t.Errorf("got %d bytes, which differ, and error %v", len(got), err)
				}
			})
		}
		callers.Wait()
		f.wantNothingHeld()
	})
}

func TestHandlerThatRunsAloneMayReuseItsSlice(t *testing.T) {
	testenv.Each(t, func(t *testing.T, cfg runtime.Config) {
		cfg.MaxMemory = mib // which has no room for a copy
		f, value := start(t, cfg, 1), make([]byte, 8*mib)
		f.server.Handle("get", func(_ context.Context, req, _ []byte) ([]byte, error) {
			value[len(value)-1] = req[0]
			return value[len(value)-1<<req[0]:], nil
		})
		raw := f.dialRaw()
		raw.send(clientHello, rpcwire.Frame{Kind: rpcwire.Call, Method: []byte("get"), Data: []byte{23}})
		p := raw.await(rpcwire.Piece)
		check(t, <-goCall(testenv.Context(t), f.client, "get", []byte{1}))
		for p.Offset+len(p.Data) < p.Total {
			p = raw.await(rpcwire.Piece)
		}
		if last := p.Data[len(p.Data)-1]; last != 23 {
			t.Errorf("the reply ends with the byte %d of a later call", last)
		}
	})
}

func TestRequestIsNotReadOnceItsCallHasReturned(t *testing.T) {
	testenv.Each(t, func(t *testing.T, cfg runtime.Config) {
		a, b := rdmatest.Pair(t, cfg)
		client := rpc.NewClient(func(context.Context) (*runtime.Conn, error) { return a.Conn, nil })
		defer client.Close()
		ctx, cancel := context.WithCancel(testenv.Context(t))
		// The first is more than the server's runtime takes unread, and the second waits behind it.
		first, server := goCall(ctx, client, "put", make([]byte, 7*mib)), &rawPeer{t: t, conn: b.Conn}
		server.send(serverHello)
		server.await(rpcwire.Offer)
		second := goCall(testenv.Context(t), client, "put", make([]byte, mib))
		server.await(rpcwire.Offer)
		server.send(rpcwire.Frame{Kind: rpcwire.Want, ID: 0}, rpcwire.Frame{Kind: rpcwire.Want, ID: 1})
		server.await(rpcwire.Piece)
		cancel()
		wantError(t, <-first, context.Canceled)
		for cancelled, left := false, mib; !cancelled || left > 0; {
			switch f := server.next(); {
			case f.Kind == rpcwire.Cancel:
				cancelled = true
			case f.ID == 1:
				left -= len(f.Data)
			case cancelled:
				t.Fatalf("the piece at %d came after the Cancel", f.Offset)
			}
		}
		server.send(rpcwire.Frame{Kind: rpcwire.Reply, ID: 1})
		check(t, <-second)
	})
}

// The caller overwrites both of its slices at once, which the race detector and the echoes would show.
func TestCancelledLargeCallKeepsNeitherSlice(t *testing.T) {
	testenv.Each(t, func(t *testing.T, cfg runtime.Config) {
		cfg.MaxMemory = 4 * mib
		f, want := start(t, cfg, 0), testenv.Pattern(1, 700_000)
		f.server.Handle("echo", func(ctx context.Context, req, reply []byte) ([]byte, error) {
			if err := testenv.Compare(req, want); err != nil {
				t.Error(err)
			}
			return echo(ctx, req, reply)
		})
		var callers sync.WaitGroup
		for range 4 {
			callers.Go(func() {
				req, reply := make([]byte, len(want)), make([]byte, len(want))
				for i := range scaled(30) {
					copy(req, want)
					got, err := f.client.Call(testenv.Within(t, 200*time.Microsecond<<(i%8)), "echo", req, reply[:0])
					if err == nil && !bytes.Equal(got, want) || err != nil && (len(got) > 0 || !errors.Is(err, context.DeadlineExceeded)) {
						t.Errorf("got %d bytes and error %v", len(got), err)
					}
					clear(req)
					clear(reply)
				}
			})
		}
		callers.Wait()
		wantEcho(t, f.client, want)
		f.wantNothingHeld()
	})
}
