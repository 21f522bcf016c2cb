package conn

import (
	"cmp"
	"errors"
	"maps"
	"slices"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/verbena-rdma/verbena/internal/engine"
	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/wire"
)

// Config is a runtime's settings, with the defaults filled in.
type Config struct {
	Transports                 []wire.Transport
	VerbsBypassesTLS           bool // Verbs may be used on a TLS socket
	MaxMessageSize             int
	Device                     string // "": chosen for each connection
	Port                       int    // 0: any
	GIDIndex                   *int
	TrafficClass, ServiceLevel uint8
	Partition                  uint16 // 0: any
	Poll                       engine.Mode
	MaxMemory                  int64
	RemoteAllocLimit           int64
	PeerTimeout                time.Duration
	Log                        *zap.Logger
}

// Counters are totals, kept by each connection under its own lock.
type Counters struct {
	Sends, Recvs, Reads, Writes, Atomics              uint64
	BytesSent, BytesReceived, BytesRead, BytesWritten uint64
	BytesCopied, Errors, Waits, Fallbacks, PeersLost  uint64
}

func (t *Counters) add(c *Counters) {
	t.Sends += c.Sends
	t.Recvs += c.Recvs
	t.Reads += c.Reads
	t.Writes += c.Writes
	t.Atomics += c.Atomics
	t.BytesSent += c.BytesSent
	t.BytesReceived += c.BytesReceived
	t.BytesRead += c.BytesRead
	t.BytesWritten += c.BytesWritten
	t.BytesCopied += c.BytesCopied
	t.Errors += c.Errors
	t.Waits += c.Waits
	t.Fallbacks += c.Fallbacks
	t.PeersLost += c.PeersLost
}

// Stats is a snapshot of a runtime's connections.
type Stats struct {
	Conns, Leases, InFlight int
	Counters
}

// Env is what the connections of one runtime share.
type Env struct {
	cfg    Config
	poller *engine.Poller

	// Heap holds the application's regions and the messages that wait for it.
	Heap *mem.Allocator
	// reserve holds the connections' slots, where a full Heap cannot starve them.
	reserve *mem.Allocator

	mu      sync.Mutex
	closed  bool
	devices map[string]*Device
	opening map[string]func() (*Device, error) // each waits for the one open that is under way
	retired []*Device                          // failed, and no longer given to new connections
	conns   map[*Conn]struct{}
	past    Counters // of connections that are gone

	undelivered error // the first loss of messages that no Close of a connection could report
}

// NewEnv opens no device yet.
func NewEnv(cfg Config) (*Env, error) {
	poller, err := engine.New(cfg.Poll)
	if err != nil {
		return nil, err
	}
	return &Env{
		cfg:     cfg,
		poller:  poller,
		Heap:    mem.NewAllocator(mem.Config{MaxMemory: cfg.MaxMemory}),
		reserve: mem.NewAllocator(mem.Config{Sparse: true}),
		devices: map[string]*Device{},
		opening: map[string]func() (*Device, error){},
		conns:   map[*Conn]struct{}{},
	}, nil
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
	e.past.add(&c.counters)
}

func (e *Env) noteUndelivered(err error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.undelivered = cmp.Or(e.undelivered, err)
}

func (e *Env) snapshot() ([]*Conn, Counters) {
	e.mu.Lock()
	defer e.mu.Unlock()
	return slices.Collect(maps.Keys(e.conns)), e.past
}

// Stats adds up the connections.
func (e *Env) Stats() Stats {
	conns, past := e.snapshot()
	s := Stats{Counters: past}
	for _, c := range conns {
		c.mu.Lock()
		if c.started && c.state < ended {
			s.Conns++
		}
		s.Leases += c.published
		s.InFlight += len(c.live)
		s.add(&c.counters)
		c.mu.Unlock()
	}
	return s
}

// Close closes every connection, all at once, and then what they shared.
func (e *Env) Close() error {
	e.mu.Lock()
	again := e.closed
	e.closed = true
	e.mu.Unlock()
	if again {
		return nil
	}
	conns, _ := e.snapshot()
	report := make([]bool, len(conns))
	for i, c := range conns {
		// A loss that came earlier is not this call's to report.
		report[i] = c.Err() == nil
		c.beginClose()
	}
	for i, c := range conns {
		if err := c.finishClose(); report[i] {
			e.noteUndelivered(err)
		}
	}
	e.poller.Close()
	e.mu.Lock()
	devices := slices.AppendSeq(e.retired, maps.Values(e.devices))
	errs := []error{e.undelivered}
	e.mu.Unlock()
	for _, d := range devices {
		errs = append(errs, d.close())
	}
	return errors.Join(append(errs, e.Heap.Close(), e.reserve.Close())...)
}
