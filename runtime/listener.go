package runtime

import (
	"context"
	"errors"
	"fmt"
	"net"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/verbena-rdma/verbena/internal/conn"
	"github.com/verbena-rdma/verbena/internal/handshake"
)

// acceptBacklog is how many connections may wait for Accept. Later diallers are refused.
const acceptBacklog = 4096

var errBacklog = fmt.Errorf("%d connections are already waiting for its Accept; try again later", acceptBacklog)

// Listener accepts connections. It runs their handshakes in the background.
type Listener struct {
	rt     *Runtime
	socket net.Listener

	ctx    context.Context // its cause is what Accept returns
	cancel context.CancelCauseFunc
	ready  chan *conn.Conn // with room for the handshakes that were admitted before the backlog filled

	stopped  chan struct{} // closed when no handshake is left
	closeErr error
}

// Listen listens on a TCP address, such as ":7471" or "127.0.0.1:0".
func (rt *Runtime) Listen(addr string) (*Listener, error) {
	if rt.ctx.Err() != nil {
		return nil, ErrClosed
	}
	socket, err := (&net.ListenConfig{KeepAlive: -1}).Listen(rt.ctx, "tcp", addr)
	if err != nil {
		return nil, fmt.Errorf("verbena: %w", err)
	}
	return rt.NewListener(socket), nil
}

// NewListener is Listen on the caller's listener, which may speak TLS. It owns socket from now on.
// Its connections get [Verbs] on the same terms as that of [Runtime.Client].
func (rt *Runtime) NewListener(socket net.Listener) *Listener {
	l := &Listener{
		rt: rt, socket: socket, stopped: make(chan struct{}),
		ready: make(chan *conn.Conn, acceptBacklog+handshake.MaxPending),
	}
	l.ctx, l.cancel = context.WithCancelCause(context.Background())
	switch {
	case socket == nil:
		l.cancel(errors.New("verbena: NewListener needs a listener, not nil"))
	case !rt.beginTask():
		l.cancel(ErrClosed)
		l.closeErr = socket.Close()
	default:
		go l.run(handshake.Unseen(socket))
		return l
	}
	close(l.stopped)
	return l
}

func (l *Listener) run(exclusive bool) {
	defer l.rt.tasks.Done()
	defer context.AfterFunc(l.rt.ctx, func() { l.cancel(ErrClosed) })()
	var closing sync.WaitGroup
	closing.Go(func() {
		<-l.ctx.Done()
		if err := l.socket.Close(); !errors.Is(err, net.ErrClosed) {
			l.closeErr = err
		}
	})

	err := handshake.Serve(l.ctx, l.socket, l.rt.log, func(ctx context.Context, sock net.Conn, seat *handshake.Seat) {
		// The handshake's place bounds what it left behind, too.
		var behind sync.WaitGroup
		defer behind.Wait()
		l.establish(ctx, handshake.Socket{Conn: sock, Exclusive: exclusive, Instance: l.rt.instance, Behind: &behind, Seat: seat})
	})
	if errors.Is(err, net.ErrClosed) {
		err = ErrClosed
	}
	l.cancel(err)
	closing.Wait()
	close(l.stopped)

	// Close does not wait for these, since a frozen dialler could make that long.
	for {
		select {
		case c := <-l.ready:
			closing.Go(func() { _ = c.Close() })
		default:
			closing.Wait()
			return
		}
	}
}

func (l *Listener) establish(ctx context.Context, s handshake.Socket) {
	admitted := false
	s.Admit = func() error {
		if admitted = len(l.ready) < acceptBacklog; !admitted {
			return errBacklog
		}
		return nil
	}
	// A wrapper may wait for the dialler to learn its address, as with the PROXY protocol.
	stop := context.AfterFunc(ctx, func() { _ = s.Close() })
	start, remote := time.Now(), s.RemoteAddr()
	stop()
	c, err := l.rt.establish(ctx, s)
	if err == nil {
		l.ready <- c
		return
	}
	if errors.Is(err, ctx.Err()) {
		err = context.Cause(ctx)
	}
	// Strangers are common on an open port, and must not flood the log.
	level := zap.DebugLevel
	switch {
	case errors.Is(err, handshake.ErrHungUp) && admitted: // as after a cancelled Dial
		level = zap.InfoLevel
	case admitted || errors.Is(err, handshake.ErrVersion):
		level = zap.WarnLevel
	}
	l.rt.log.Log(level, "handshake failed", zap.Stringer("remote", remote), zap.Duration("after", time.Since(start)), zap.Error(err))
}

// Accept returns the next connection. A failed or slow handshake never fails or delays it.
func (l *Listener) Accept(ctx context.Context) (*Conn, error) {
	if l.ctx.Err() == nil && ctx.Err() == nil {
		select {
		case c := <-l.ready:
			return (*Conn)(c), nil
		case <-l.ctx.Done():
		case <-ctx.Done():
		}
	}
	if l.ctx.Err() != nil {
		return nil, context.Cause(l.ctx)
	}
	return nil, ctx.Err()
}

// Addr returns the address that it listens on.
func (l *Listener) Addr() net.Addr {
	if l.socket == nil {
		return nil
	}
	return l.socket.Addr()
}

// Close stops listening, and closes the connections that were not accepted.
// Those that were stay open.
func (l *Listener) Close() error {
	l.cancel(ErrClosed)
	<-l.stopped
	return l.closeErr
}
