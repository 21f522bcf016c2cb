package handshake

import (
	"container/list"
	"context"
	"errors"
	"fmt"
	"net"
	"sync"
	"syscall"
	"time"

	"github.com/panjf2000/ants/v2"
	"go.uber.org/zap"
)

const (
	// MaxPending is how many handshakes one listener runs at once.
	MaxPending = 2048
	// When all places are taken, a newcomer gets that of the oldest socket that
	// has had this long to say hello.
	helloGrace = 100 * time.Millisecond

	maxAcceptPause = time.Second
)

// Greeter runs the handshake on one socket, which it owns. It calls greeted
// when the peer has sent a valid hello.
type Greeter func(ctx context.Context, sock net.Conn, greeted func())

type stranger struct {
	since time.Time
	evict context.CancelFunc
}

type server struct {
	pool    *ants.Pool
	places  chan struct{}
	running sync.WaitGroup

	mu        sync.Mutex
	strangers list.List // of stranger, oldest first
}

// Serve accepts sockets until the listener fails, and returns once their
// handshakes have ended. The caller closes the listener when ctx ends.
func Serve(ctx context.Context, l net.Listener, log *zap.Logger, greet Greeter) error {
	// The places bound the pool. Its own limit would count a worker that has
	// given up its place and not yet gone idle.
	pool, err := ants.NewPool(-1, ants.WithNonblocking(true), ants.WithExpiryDuration(10*time.Second))
	if err != nil {
		return err
	}
	s := &server{pool: pool, places: make(chan struct{}, MaxPending)}
	ctx, cancel := context.WithCancel(ctx)
	defer func() {
		cancel()
		s.running.Wait()
		pool.Release()
	}()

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
			if s.evictStranger() { // its descriptor is about to come free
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
	ctx, cancel := context.WithCancel(ctx)
	s.mu.Lock()
	entry := s.strangers.PushBack(stranger{time.Now(), cancel})
	s.mu.Unlock()
	forget := func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.strangers.Remove(entry)
	}
	finish := func() {
		forget()
		cancel()
		<-s.places
		s.running.Done()
	}
	s.running.Add(1)
	err := s.pool.Submit(func() {
		defer finish()
		greet(ctx, sock, forget)
	})
	if err != nil {
		_ = sock.Close()
		finish()
	}
}

func (s *server) takePlace(ctx context.Context) bool {
	for {
		select {
		case s.places <- struct{}{}:
			return true
		default:
		}
		s.evictStranger()
		select {
		case s.places <- struct{}{}:
			return true
		case <-time.After(helloGrace / 10):
		case <-ctx.Done():
			return false
		}
	}
}

func (s *server) evictStranger() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	oldest := s.strangers.Front()
	if oldest == nil {
		return false
	}
	who, _ := oldest.Value.(stranger)
	if time.Since(who.since) < helloGrace {
		return false
	}
	s.strangers.Remove(oldest)
	who.evict()
	return true
}
