package rpc

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"

	"github.com/verbena-rdma/verbena/internal/conn"
	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/runtime"
)

var errServedTwice = errors.New("rpc: the server is serving this connection already")

// Handler answers a call. It appends its answer to reply, which is empty, and
// returns the result. Both req and reply are reused afterwards: it keeps neither.
// It may instead return a slice of its own, such as a cached value. The server may
// send from that without a copy, so its bytes must not change afterwards, unless Workers is 1.
//
// ctx has the caller's deadline, and ends when the caller gives up, the connection
// ends or the handler returns. An error reaches the caller as a [*RemoteError].
// So does the fact of a panic, but its value and stack go only to the runtime's
// Logger, or to the standard log if that takes no errors.
type Handler func(ctx context.Context, req, reply []byte) ([]byte, error)

// ServerConfig holds a server's settings. Its zero value works.
type ServerConfig struct {
	// Workers is how many handlers may run at once. One is kept back for each
	// connection that runs none, up to an eighth of them. When the rest are busy,
	// the connections take turns.
	//
	// If it is 0, any connection may use 1,024, and another 1,024 are kept for
	// those that run fewer than 8 handlers, so long polls shut no client out.
	Workers int
}

// Server runs handlers for the calls that arrive on its connections. Its methods
// are safe for concurrent use. End it with Shutdown or Close.
type Server struct {
	cfg     ServerConfig
	methods methods

	mu        sync.Mutex
	workers   *workers                   // made for the first connection
	budgets   map[*mem.Allocator]*budget // one for each runtime with a connection here
	listeners map[*runtime.Listener]struct{}
	conns     map[*runtime.Conn]*serverConn // until closed, with no handler left
	idle      chan struct{}                 // made by Shutdown or Close, and closed once conns is empty
}

// NewServer returns a server with no methods.
func NewServer(cfg ServerConfig) *Server { return &Server{cfg: cfg} }

// Handle makes h the handler of the named method, in place of any other. A nil h
// removes the method. It may be called while the server is serving.
func (s *Server) Handle(method string, h Handler) { s.methods.set(method, h) }

// Serve serves each connection that l accepts, and closes l when it returns. That
// is with [ErrServerClosed] as soon as Shutdown or Close is called, or else with l's error.
func (s *Server) Serve(l *runtime.Listener) error {
	if l == nil {
		return errors.New("rpc: Serve needs a listener, not nil")
	}
	defer l.Close()
	if err := s.addListener(l); err != nil {
		return err
	}
	for {
		c, err := l.Accept(context.Background())
		if err != nil {
			return s.removeListener(l, err)
		}
		go func() { _ = s.ServeConn(c) }() // which logs what the runtime does not
	}
}

// ServeConn serves c until it ends, and closes it. It returns nil if the client
// closed it, [ErrServerClosed] after Shutdown or Close, and otherwise what went wrong.
func (s *Server) ServeConn(c *runtime.Conn) error {
	if c == nil {
		return errors.New("rpc: ServeConn needs a connection, not nil")
	}
	sc, err := s.addConn(c)
	if err == nil {
		return sc.serve()
	}
	if !errors.Is(err, errServedTwice) {
		turnAway(c, err)
	}
	return err
}

// Shutdown closes the listeners and refuses new calls. It returns nil once the
// calls that had arrived are answered and the connections closed. If ctx ends
// first it returns that error, and the shutdown goes on: Close cuts it short.
func (s *Server) Shutdown(ctx context.Context) error {
	conns, idle := s.stop()
	for _, sc := range conns {
		sc.drain()
	}
	select {
	case <-idle:
	case <-ctx.Done():
	}
	select {
	case <-idle:
		return nil
	default:
		return ctx.Err()
	}
}

// Close closes the listeners and connections at once, and cancels the contexts of
// running handlers. It does not wait for them to return; a Shutdown after it does.
func (s *Server) Close() error {
	conns, _ := s.stop()
	var closing sync.WaitGroup
	for _, sc := range conns {
		sc.end(ErrServerClosed)
		closing.Go(func() { hangUp(sc.conn) })
	}
	closing.Wait()
	return nil
}

func (s *Server) stop() ([]*serverConn, <-chan struct{}) {
	s.mu.Lock()
	if s.idle == nil {
		s.idle = make(chan struct{})
		s.finishIfIdle()
	}
	listeners, conns := slices.Collect(maps.Keys(s.listeners)), slices.Collect(maps.Values(s.conns))
	s.mu.Unlock()
	for _, l := range listeners {
		_ = l.Close()
	}
	return conns, s.idle
}

func (s *Server) finishIfIdle() {
	if s.idle == nil || len(s.conns) > 0 {
		return
	}
	if s.workers != nil {
		s.workers.pool.Release()
	}
	close(s.idle)
}

// refusal returns why the server takes no listener or connection.
func (s *Server) refusal() error {
	switch {
	case s.cfg.Workers < 0:
		return fmt.Errorf("rpc: ServerConfig.Workers is negative (%d); use a positive number, or 0 for the default", s.cfg.Workers)
	case s.idle != nil:
		return ErrServerClosed
	}
	return nil
}

func (s *Server) addListener(l *runtime.Listener) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if err := s.refusal(); err != nil {
		return err
	}
	if s.listeners == nil {
		s.listeners = map[*runtime.Listener]struct{}{}
	}
	s.listeners[l] = struct{}{}
	return nil
}

func (s *Server) removeListener(l *runtime.Listener, why error) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.listeners, l)
	return cmp.Or(s.refusal(), why)
}

func (s *Server) addConn(c *runtime.Conn) (*serverConn, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.conns[c] != nil {
		return nil, errServedTwice
	}
	limit, err := frameLimit(c)
	if err = cmp.Or(s.refusal(), err); err != nil {
		return nil, err
	}
	if s.workers == nil {
		s.workers, s.conns = newWorkers(s.cfg.Workers), map[*runtime.Conn]*serverConn{}
		s.budgets = map[*mem.Allocator]*budget{}
	}
	heap := heapOf(c)
	if s.budgets[heap] == nil {
		s.budgets[heap] = newBudget(heap)
	}
	sc := newServerConn(s, s.budgets[heap], c, limit)
	sc.budget.conns++
	s.conns[c] = sc
	return sc, nil
}

func heapOf(c *runtime.Conn) *mem.Allocator { return (*conn.Conn)(c).Env().Heap }

func (s *Server) removeConn(sc *serverConn) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.conns, sc.conn)
	if sc.budget.conns--; sc.budget.conns == 0 {
		delete(s.budgets, heapOf(sc.conn))
	}
	s.finishIfIdle()
}
