package conn

import (
	"cmp"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/verbena-rdma/verbena/internal/credit"
	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/observe"
)

// Config is a runtime's settings, with the defaults filled in.
type Config struct {
	MaxMemory        int64
	RemoteAllocLimit int64
	PeerTimeout      time.Duration
	Log              *zap.Logger
}

// A runtime with at least minWideMemory gives so many connections at a time a wide room.
const (
	maxWideRooms  = 32
	minWideMemory = 256 << 20
)

// Env is what the connections of one runtime share.
type Env struct {
	cfg Config
	// Heap holds the application's regions and the messages that wait for it.
	Heap      *mem.Allocator
	Hooks     observe.Hooks
	wideRooms atomic.Int32

	mu     sync.Mutex
	closed bool
	conns  map[*Conn]struct{}
	past   Stats // of connections that are gone

	undelivered error // the first loss of messages that no Close of a connection could report
}

// NewEnv returns one with no connections. The caller closes its Heap, after Close.
func NewEnv(cfg Config) *Env {
	return &Env{cfg: cfg, Heap: mem.NewAllocator(mem.Config{MaxMemory: cfg.MaxMemory}), conns: map[*Conn]struct{}{}}
}

// takeWideRoom returns memory that is never touched, and stands in MaxMemory for what a store may grow to.
func (e *Env) takeWideRoom() (collateral mem.Local, ok bool) {
	if e.cfg.MaxMemory != 0 && e.cfg.MaxMemory < minWideMemory || e.wideRooms.Load() >= maxWideRooms {
		return collateral, false
	}
	collateral, err := e.Heap.AllocInternal(credit.WideRoom)
	if err == nil {
		e.wideRooms.Add(1)
	}
	return collateral, err == nil
}

func (e *Env) returnWideRoom(collateral mem.Local) {
	e.wideRooms.Add(-1)
	_ = collateral.Free()
}

// Config returns the runtime's settings.
func (e *Env) Config() Config { return e.cfg }

func (e *Env) add(c *Conn) error {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.closed {
		return ErrClosed
	}
	e.conns[c] = struct{}{}
	return nil
}

// forget is called, with c's lock held, once c has ended and has nothing left to receive.
func (e *Env) forget(c *Conn) {
	e.mu.Lock()
	defer e.mu.Unlock()
	delete(e.conns, c)
	e.past.addConn(c)
}

func (e *Env) noteUndelivered(err error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.undelivered = cmp.Or(e.undelivered, err)
}

func (e *Env) snapshot() ([]*Conn, Stats) {
	e.mu.Lock()
	defer e.mu.Unlock()
	return slices.Collect(maps.Keys(e.conns)), e.past
}

// Stats adds up the connections.
func (e *Env) Stats() Stats {
	conns, s := e.snapshot()
	for _, c := range conns {
		c.mu.Lock()
		s.addConn(c)
		c.mu.Unlock()
	}
	return s
}

// Close closes every connection, all at once. It is called once.
func (e *Env) Close() error {
	e.mu.Lock()
	e.closed = true
	e.mu.Unlock()
	conns, _ := e.snapshot()
	report := make([]bool, len(conns))
	for i, c := range conns {
		// A loss that came earlier is not this call's to report.
		report[i] = c.Err() == nil
		c.life.beginClose()
	}
	for i, c := range conns {
		if err := c.life.finishClose(); report[i] {
			e.noteUndelivered(err)
		}
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.undelivered
}
