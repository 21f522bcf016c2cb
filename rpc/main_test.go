package rpc_test

import (
	"bytes"
	"context"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/verbena-rdma/verbena/internal/testenv"
	"github.com/verbena-rdma/verbena/rdmatest"
	"github.com/verbena-rdma/verbena/rpc"
	"github.com/verbena-rdma/verbena/runtime"
)

func TestMain(m *testing.M) { testenv.Main(m) }

var (
	check     = testenv.Check
	wantError = testenv.WantError
)

// scaled returns n on the host, and less in the lab, which is far slower.
func scaled(n int) int {
	if testenv.Device() != "" {
		return max(n/10, 1)
	}
	return n
}

func echo(_ context.Context, req, reply []byte) ([]byte, error) { return append(reply, req...), nil }

// fixture is a listening server with an "echo" method, and a client of it.
type fixture struct {
	t                  testing.TB
	clientRT, serverRT *runtime.Runtime
	server             *rpc.Server
	client             *rpc.Client
	addr               string
	served             chan error
	dials              atomic.Int32
}

func start(t testing.TB, cfg runtime.Config, workers int) *fixture {
	t.Helper()
	a, b := rdmatest.Pair(t, cfg)
	check(t, a.Conn.Close())
	f := &fixture{t: t, clientRT: a.Runtime, serverRT: b.Runtime, addr: "127.0.0.1:0"}
	f.listen(workers)
	f.client = f.newClient()
	return f
}

// listen starts a new server, at the last one's address.
func (f *fixture) listen(workers int) {
	l, err := f.serverRT.Listen(f.addr)
	check(f.t, err)
	server, served := rpc.NewServer(rpc.ServerConfig{Workers: workers}), make(chan error, 1)
	server.Handle("echo", echo)
	go func() { served <- server.Serve(l) }()
	f.t.Cleanup(func() {
		check(f.t, server.Close())
		check(f.t, server.Shutdown(testenv.Context(f.t)))
	})
	f.server, f.served, f.addr = server, served, l.Addr().String()
}

func (f *fixture) newClient() *rpc.Client {
	addr := f.addr
	c := rpc.NewClient(func(ctx context.Context) (*runtime.Conn, error) {
		f.dials.Add(1)
		return f.clientRT.Dial(ctx, addr)
	})
	f.t.Cleanup(func() { check(f.t, c.Close()) })
	return c
}

func (f *fixture) conn() *runtime.Conn {
	c, err := f.client.Conn(testenv.Context(f.t))
	check(f.t, err)
	return c
}

// wantEcho may be called from any goroutine.
func wantEcho(t testing.TB, c *rpc.Client, req []byte) {
	t.Helper()
	ctx, cancel := context.WithTimeout(context.Background(), testenv.Patience)
	defer cancel()
	if got, err := c.Call(ctx, "echo", req, nil); err != nil || !bytes.Equal(got, req) {
		t.Errorf("an echo of %d bytes gave %d bytes and error %v", len(req), len(got), err)
	}
}

// goCall makes a call in the background.
func goCall(ctx context.Context, c *rpc.Client, method string, req []byte) <-chan error {
	done := make(chan error, 1)
	go func() {
		_, err := c.Call(ctx, method, req, nil)
		done <- err
	}()
	return done
}

// gate is a handler that echoes once it is opened, unless its context ends first.
type gate struct {
	entered atomic.Int32
	ended   chan error // the errors of those contexts
	opened  chan struct{}
	open    func()
}

func (f *fixture) gate(method string) *gate {
	g := &gate{ended: make(chan error, 4096), opened: make(chan struct{})}
	g.open = sync.OnceFunc(func() { close(g.opened) })
	f.server.Handle(method, func(ctx context.Context, req, reply []byte) ([]byte, error) {
		g.entered.Add(1)
		select {
		case <-g.opened:
			return append(reply, req...), nil
		case <-ctx.Done():
			g.ended <- ctx.Err()
			return nil, ctx.Err()
		}
	})
	return g
}

func (g *gate) await(t testing.TB, n int) {
	t.Helper()
	testenv.Eventually(t, "the handlers have started", func() bool { return int(g.entered.Load()) >= n })
}
