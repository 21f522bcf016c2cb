package runtime

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	goruntime "runtime"
	"sync"

	"go.uber.org/zap"

	"github.com/verbena-rdma/verbena/internal/conn"
	"github.com/verbena-rdma/verbena/internal/dial"
	"github.com/verbena-rdma/verbena/internal/establish"
	"github.com/verbena-rdma/verbena/internal/handshake"
	"github.com/verbena-rdma/verbena/internal/inside"
	"github.com/verbena-rdma/verbena/mr"
	"github.com/verbena-rdma/verbena/pollers"
)

var (
	// ErrClosed is the error of a call on something that was closed, and of a
	// request on a connection that the peer closed. It matches [net.ErrClosed].
	ErrClosed = conn.ErrClosed
	// ErrPeerLost means that the connection ended without a Close: the peer died,
	// froze, was cut off or broke the protocol, or a request failed in the device.
	ErrPeerLost = conn.ErrPeerLost
	// ErrMessageTooLarge means that a message is over either side's MaxMessageSize.
	ErrMessageTooLarge = conn.ErrMessageTooLarge
	// ErrInFlight means that a call returned while its request was still running.
	ErrInFlight = pollers.ErrInFlight
	// ErrNotVerbena means that the server answered Dial or Client as Verbena does not, or hung up
	// without a word. HTTP, TLS and gRPC servers do so within a round trip. Silence is not this error.
	ErrNotVerbena = handshake.ErrNotVerbena
)

type door = inside.Door //nolint:unused // inside.Of calls its method

// Runtime owns devices, registered memory and connections. One is enough for a process.
type Runtime struct {
	door       //nolint:unused // as above
	env        *conn.Env
	transports *establish.Transports
	log        *zap.Logger

	instance  uint64 // tells a dialler which of its dead paths lead here
	deadPaths handshake.DeadPaths

	// ctx ends at Close, and with it every listener and handshake.
	ctx    context.Context
	cancel context.CancelFunc
	mu     sync.Mutex // orders tasks.Add before the end of ctx
	tasks  sync.WaitGroup

	closeOnce sync.Once
}

// goos is a variable so that a test on Linux can reach the refusal of other systems.
var goos = goruntime.GOOS

// New returns a runtime. It opens devices as connections need them.
func New(cfg Config) (*Runtime, error) {
	if goos != "linux" {
		return nil, fmt.Errorf("verbena: it runs only on Linux: %w", errors.ErrUnsupported)
	}
	resolved, transports, err := cfg.resolve()
	if err != nil {
		return nil, err
	}
	env := conn.NewEnv(resolved)
	rt := &Runtime{env: env, transports: establish.New(transports, env), log: resolved.Log, instance: rand.Uint64()}
	inside.Of(rt).Env = env
	rt.ctx, rt.cancel = context.WithCancel(context.Background())
	return rt, nil
}

// beginTask reports whether the runtime is open. If so, Close waits for tasks.Done.
func (rt *Runtime) beginTask() bool {
	rt.mu.Lock()
	defer rt.mu.Unlock()
	if rt.ctx.Err() != nil {
		return false
	}
	rt.tasks.Add(1)
	return true
}

// Dial connects to a [Listener] at a TCP address, such as "host:7471". It does
// not wait for the peer to call Accept. Once it has returned, ctx has no effect.
//
// If a name's first address fails, or is silent for 250 ms, the next is tried beside it.
//
// A transport that another can follow gets half of the time that ctx has left. If its
// path is dead, later dials to that peer pass it over for up to 30 s, as [Info.Fallback] says.
func (rt *Runtime) Dial(ctx context.Context, addr string) (*Conn, error) {
	return rt.connect(ctx, addr, func(ctx context.Context) (*conn.Conn, error) {
		return dial.Race(ctx, addr, func(ctx context.Context, addr string) (*conn.Conn, error) {
			// Heartbeats do the work of keep-alives.
			sock, err := (&net.Dialer{KeepAlive: -1}).DialContext(ctx, "tcp", addr)
			if err != nil {
				return nil, err
			}
			return rt.establish(ctx, handshake.Socket{Conn: sock, Dialer: true, Exclusive: true})
		})
	})
}

// Client is Dial on the caller's socket, which may speak TLS. It owns c from
// now on, and closes it if it fails. RDMA traffic bypasses the socket, so unless c is a bare
// [*net.TCPConn] or [*net.UnixConn], [Verbs] is used only if [Config.Transports] names it.
func (rt *Runtime) Client(ctx context.Context, c net.Conn) (*Conn, error) {
	if c == nil {
		return nil, errors.New("verbena: Client needs a connected socket, not nil")
	}
	result, err := rt.connect(ctx, fmt.Sprint(c.RemoteAddr()), func(ctx context.Context) (*conn.Conn, error) {
		return rt.establish(ctx, handshake.Socket{Conn: c, Dialer: true})
	})
	if err != nil {
		_ = c.Close()
	}
	return result, err
}

func (rt *Runtime) connect(ctx context.Context, addr string, open func(context.Context) (*conn.Conn, error)) (*Conn, error) {
	if !rt.beginTask() {
		return nil, ErrClosed
	}
	defer rt.tasks.Done()
	either, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(rt.ctx, cancel)()

	c, err := open(either)
	switch {
	case err == nil:
		return (*Conn)(c), nil
	case ctx.Err() != nil:
		err = ctx.Err()
	case rt.ctx.Err() != nil:
		err = ErrClosed
	}
	return nil, fmt.Errorf("verbena: connecting to %s: %w", addr, err)
}

func (rt *Runtime) establish(ctx context.Context, s handshake.Socket) (*conn.Conn, error) {
	if s.Dialer {
		s.Behind, s.DeadPaths = &rt.tasks, &rt.deadPaths
	}
	c, err := rt.transports.Establish(ctx, s)
	if opened := inside.Of(rt).Opened.Load(); opened != nil && err == nil {
		(*opened)(c)
	}
	return c, err
}

// Alloc returns n zeroed bytes that work on every connection of the runtime.
// The caller frees them. It never waits: at MaxMemory it returns [mr.ErrNoMemory].
func (rt *Runtime) Alloc(n int) (mr.LocalMemoryRegion, error) {
	r, err := rt.env.Heap.Alloc(n)
	return mr.LocalMemoryRegion(r), rt.closedOr(err)
}

// Register makes a region of the caller's heap or mapped memory, without
// copying it. buf is the caller's again once Free and then Settle have returned nil.
func (rt *Runtime) Register(buf []byte) (mr.LocalMemoryRegion, error) {
	r, err := rt.env.Heap.Register(buf)
	return mr.LocalMemoryRegion(r), rt.closedOr(err)
}

func (rt *Runtime) closedOr(err error) error {
	if err != nil && rt.ctx.Err() != nil {
		return ErrClosed
	}
	return err
}

// Close closes every listener and connection, and waits as [Conn.Close] does.
// It also waits for streams that are still delivering behind their own Close, and
// reports it if any could not. Regions that are not yet freed stay readable.
func (rt *Runtime) Close() (err error) {
	rt.closeOnce.Do(func() {
		rt.mu.Lock()
		rt.cancel()
		rt.mu.Unlock()
		err = rt.env.Close()
		rt.tasks.Wait()
		err = errors.Join(err, rt.transports.Close(), rt.env.Heap.Close())
	})
	return err
}
