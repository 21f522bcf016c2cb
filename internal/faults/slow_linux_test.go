package faults

import (
	"context"
	"errors"
	"io"
	"net"
	"net/http"
	"syscall"
	"testing"
	"time"

	"github.com/verbena-rdma/verbena/internal/testenv"
	"github.com/verbena-rdma/verbena/mr"
	"github.com/verbena-rdma/verbena/rdmatest"
	"github.com/verbena-rdma/verbena/runtime"
	"github.com/verbena-rdma/verbena/stream"
)

// The load takes so long to cross a slow link that heartbeats run out of credit.
const (
	slowLoad    = 512 << 10
	slowStep    = slowLoad / 256
	slowTimeout = 750 * time.Millisecond
	slowTime    = 9 * slowTimeout
)

// slowReader is the far end of a slow and steady link.
type slowReader struct{ net.Conn }

func (r slowReader) Read(p []byte) (int, error) {
	n, err := r.Conn.Read(p[:min(len(p), slowStep)])
	time.Sleep(slowTime * time.Duration(n) / slowLoad)
	return n, err
}

type slowListener struct{ net.Listener }

func (l slowListener) Accept() (net.Conn, error) {
	c, err := l.Listener.Accept()
	return slowReader{c}, err
}

// slowPair's link is slow from a to b.
func slowPair(t *testing.T) (a, b rdmatest.End) {
	cfg := runtime.Config{Transports: []runtime.Transport{runtime.TCP}, PeerTimeout: slowTimeout}
	a.Runtime, b.Runtime = newRuntime(t, cfg), newRuntime(t, cfg)
	socket, err := net.Listen("tcp", "127.0.0.1:0")
	check(t, err)
	l := b.Runtime.NewListener(slowListener{socket})
	a.Conn = dial(t, a.Runtime, l.Addr().String())
	b.Conn, err = l.Accept(testenv.Context(t))
	check(t, err)
	return a, b
}

// writeSlowly begins a write from a to b, and returns what b has lent for it.
func writeSlowly(t *testing.T, a, b rdmatest.End) (mr.LocalMemoryRegion, *runtime.Lease) {
	ctx, lent := testenv.Context(t), testenv.Region(t, b.Runtime, make([]byte, slowLoad))
	lease, err := b.Conn.Lend(ctx, lent, mr.Write, 0)
	check(t, err)
	remote, err := a.Conn.Borrow(lease.Token())
	check(t, err)
	a.Conn.WriteAsync(ctx, remote, testenv.Region(t, a.Runtime, noise(1, slowLoad)))
	return lent, lease
}

func TestSlowLinkIsNotSilence(t *testing.T) {
	t.Parallel()
	g := together{T: t}
	defer g.Wait()
	g.run("a stream closes", func(t *testing.T) {
		a, b := slowPair(t)
		s := stream.New(a.Conn)
		_, err := s.Write(noise(1, slowLoad))
		check(t, errors.Join(err, s.Close()))
		if a.Runtime.Stats().Conns > 0 {
			t.Error("Close returned while the bytes were moving")
		}
		got, err := io.ReadAll(stream.New(b.Conn))
		check(t, errors.Join(err, compare(got, noise(1, slowLoad))))
	})
	for name, end := range map[string]func(a, b rdmatest.End, l *runtime.Lease) error{
		"the writer closes":    func(a, _ rdmatest.End, _ *runtime.Lease) error { return a.Conn.Close() },
		"the owner closes":     func(_, b rdmatest.End, _ *runtime.Lease) error { return b.Conn.Close() },
		"the owner revokes":    func(_, _ rdmatest.End, l *runtime.Lease) error { return l.Revoke(testenv.Context(t)) },
		"a Revoke goes behind": func(a, _ rdmatest.End, _ *runtime.Lease) error { return lendAndRevoke(t, a) },
	} {
		g.run(name, func(t *testing.T) {
			a, b := slowPair(t)
			lent, lease := writeSlowly(t, a, b)
			check(t, end(a, b, lease))
			check(t, errors.Join(a.Conn.Close(), b.Conn.Close(), compare(lent.Bytes(), noise(1, slowLoad))))
			if lost := a.Runtime.Stats().PeersLost + b.Runtime.Stats().PeersLost; lost > 0 {
				t.Fatalf("%d ends lost their peer", lost)
			}
		})
	}
}

func lendAndRevoke(t *testing.T, e rdmatest.End) error {
	nothing, err := e.Runtime.Alloc(0) // which needs no window, whose binding would wait too
	if err != nil {
		return err
	}
	defer nothing.Free()
	lease, err := e.Conn.Lend(testenv.Context(t), nothing, mr.Read, 0)
	if err != nil {
		return err
	}
	return lease.Revoke(testenv.Context(t))
}

// The connections begin at different times, so that the pause finds one of them just before a heartbeat.
func TestPauseShorterThanPeerTimeoutIsSurvived(t *testing.T) {
	const timeout = 2 * peerTimeout
	t.Parallel()
	g := together{T: t}
	defer g.Wait()
	for _, cfg := range testenv.Configs() {
		g.run(string(cfg.Transports[0]), func(t *testing.T) {
			cfg.PeerTimeout = timeout
			rt, peer := newRuntime(t, cfg), startChild(t, childSpec{Config: cfg})
			var clients []*client
			for range 4 {
				clients = append(clients, greet(t, rt, dial(t, rt, peer.addr)))
				time.Sleep(timeout / 32)
			}
			peer.stop(t)
			time.Sleep(timeout * 9 / 10)
			check(t, peer.Process.Signal(syscall.SIGCONT))
			for _, c := range clients {
				check(t, c.round(testenv.Context(t), 0))
			}
		})
	}
}

// PeerTimeout is so long that a client that waited for it would hang the test.
func TestHTTPClientKeepsItsTimeoutWhenThePeerIsStopped(t *testing.T) {
	testenv.Each(t, func(t *testing.T, cfg runtime.Config) {
		cfg.PeerTimeout = time.Hour
		rt, peer := newRuntime(t, cfg), startChild(t, childSpec{Config: cfg})
		c := greet(t, rt, dial(t, rt, peer.addr))
		peer.stop(t)
		client := http.Client{Timeout: 100 * time.Millisecond, Transport: &http.Transport{
			DialContext: func(context.Context, string, string) (net.Conn, error) { return stream.New(c.Conn), nil },
		}}
		returned := make(chan struct{})
		go func() {
			defer close(returned)
			if response, err := client.Get("http://verbena.test/"); !errors.Is(err, context.DeadlineExceeded) {
				t.Errorf("got %v and error %v", response, err)
			}
		}()
		wantClosed(t, "the client's return", returned)
		check(t, peer.Process.Kill())
	})
}
