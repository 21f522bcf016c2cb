package conn

import (
	"bytes"
	"context"
	"errors"
	"net"
	"strings"
	"testing"
	"time"

	"go.uber.org/goleak"
	"go.uber.org/zap"

	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/wire"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m, goleak.IgnoreCurrent()) }

const patience = time.Minute

func patient(t testing.TB) context.Context {
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	t.Cleanup(cancel)
	return ctx
}

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func eventually(t testing.TB, what string, cond func() bool) {
	t.Helper()
	for deadline := time.Now().Add(patience); !cond(); time.Sleep(200 * time.Microsecond) {
		if time.Now().After(deadline) {
			t.Fatalf("timed out waiting until %s", what)
		}
	}
}

func isClosed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}

func wantLost(t testing.TB, c *Conn, why string) {
	t.Helper()
	eventually(t, "the connection ends", func() bool { return isClosed(c.Done()) })
	if err := c.Err(); !errors.Is(err, ErrPeerLost) || !strings.Contains(err.Error(), why) {
		t.Fatalf("it ended with %v, want a loss that mentions %q", err, why)
	}
}

// newEnv returns one that must have given back all of its memory once it is closed.
func newEnv(t testing.TB, peerTimeout time.Duration) *Env {
	e, err := NewEnv(Config{
		Transports: []wire.Transport{wire.TCP}, MaxMessageSize: 8 << 20, MaxMemory: 64 << 20, RemoteAllocLimit: 1 << 20,
		PeerTimeout: peerTimeout, Log: zap.NewNop(),
	})
	check(t, err)
	t.Cleanup(func() {
		_ = e.Close()
		if own, heap := e.reserve.Stats(), e.Heap.Stats(); own.SlabBytes+heap.SlabBytes != 0 || len(e.conns) != 0 {
			t.Errorf("after Close there are %d connections, and the allocators have %+v and %+v", len(e.conns), own, heap)
		}
	})
	return e
}

func alloc(t testing.TB, e *Env, n int, fill byte) mem.Local {
	region, err := e.Heap.Alloc(n)
	check(t, err)
	t.Cleanup(func() { _ = region.Free() })
	copy(region.Bytes(), bytes.Repeat([]byte{fill}, n))
	return region
}

// accept has e take a connection over loopback from whatever dial does.
func accept(t testing.TB, e *Env, dial func(context.Context, net.Conn) error) *Conn {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	check(t, err)
	defer l.Close()
	near, err := net.Dial("tcp", l.Addr().String())
	check(t, err)
	far, err := l.Accept()
	check(t, err)
	ctx, dialled := patient(t), make(chan error)
	go func() { dialled <- dial(ctx, near) }()
	c, err := e.Establish(ctx, Socket{Conn: far, Exclusive: true})
	check(t, errors.Join(err, <-dialled))
	return c
}

// honestPair connects another runtime to e.
func honestPair(t testing.TB, e *Env) (ours, theirs *Conn) {
	other := newEnv(t, time.Hour)
	ours = accept(t, e, func(ctx context.Context, sock net.Conn) (err error) {
		theirs, err = other.Establish(ctx, Socket{Conn: sock, Dialer: true, Exclusive: true})
		return err
	})
	return ours, theirs
}

func wantUsable(t testing.TB, a, b *Conn) {
	t.Helper()
	for _, size := range []int{10, 50_000} {
		sent, got := bytes.Repeat([]byte{'m'}, size), make([]byte, size)
		check(t, a.SendBytes(patient(t), sent))
		if n, err := b.RecvInto(patient(t), got); err != nil || !bytes.Equal(got[:n], sent) {
			t.Fatalf("a message of %d bytes arrived as %d, with error %v", size, n, err)
		}
		a, b = b, a
	}
}
