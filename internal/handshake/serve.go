package handshake

import (
	"context"
	"errors"
	"fmt"
	"net"
	"sync"
	"syscall"
	"time"

	"go.uber.org/zap"
)

const (
	// MaxPending is how many handshakes one listener runs at once.
	MaxPending = 4096

	evictionPause  = 10 * time.Millisecond
	maxAcceptPause = time.Second
)

// Greeter runs the handshake on one socket, which it owns. It passes seat to its Side.
type Greeter func(ctx context.Context, sock net.Conn, seat *Seat)

type server struct {
	log       *zap.Logger
	places    chan struct{}
	running   sync.WaitGroup
	strangers strangers
}

// Serve accepts sockets until the listener fails, and returns once their
// handshakes have ended. The caller closes the listener when ctx ends.
func Serve(ctx context.Context, l net.Listener, log *zap.Logger, greet Greeter) error {
	s := &server{log: log, places: make(chan struct{}, MaxPending)}
	defer s.running.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()

	for pause := time.Duration(0); ; {
		sock, err := l.Accept()
		switch {
		case err == nil:
			pause = 0
			s.start(ctx, sock, greet)
		case ctx.Err() != nil || !transient(err):
			return fmt.Errorf("verbena: %w", err)
		default:
			pause = min(max(2*pause, time.Millisecond), maxAcceptPause)
			if s.strangers.evictOne() { // its descriptor is about to come free
				pause = time.Millisecond
			} else {
				log.Warn("accepting a socket failed; if descriptors ran out, raise ulimit -n", zap.Error(err))
			}
			select {
			case <-time.After(pause):
			case <-ctx.Done():
			}
		}
	}
}

func transient(err error) bool {
	var temporary interface{ Temporary() bool }
	return errors.As(err, &temporary) && temporary.Temporary() ||
		errors.Is(err, syscall.ENOBUFS) || errors.Is(err, syscall.ENOMEM)
}

func (s *server) start(ctx context.Context, sock net.Conn, greet Greeter) {
	if !s.takePlace(ctx) {
		_ = sock.Close()
		return
	}
	ctx, cancel := context.WithCancelCause(ctx)
	seat := &Seat{among: &s.strangers, evict: cancel}
	seat.await(nil)
	s.running.Go(func() {
		s.survive(sock, func() { greet(ctx, sock, seat) })
		seat.leave()
		cancel(nil)
		<-s.places
	})
}

// survive is for the user's TLS callbacks and sockets, which run on a stranger's input.
func (s *server) survive(sock net.Conn, handshake func()) {
	defer func() {
		if p := recover(); p != nil {
			s.log.Error("a handshake panicked", zap.String("panic", fmt.Sprint(p)), zap.Stack("stack"))
			_ = sock.Close()
		}
	}()
	handshake()
}

func (s *server) takePlace(ctx context.Context) bool {
	for {
		if len(s.places) == MaxPending {
			s.strangers.evictOne()
		}
		select {
		case s.places <- struct{}{}:
			return true
		case <-time.After(evictionPause):
		case <-ctx.Done():
			return false
		}
	}
}
