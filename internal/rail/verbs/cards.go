package verbs

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"net"
	"os"
	"slices"
	"sync"
	"sync/atomic"

	"go.uber.org/zap"

	"github.com/verbena-rdma/verbena/internal/engine"
	"github.com/verbena-rdma/verbena/internal/mem"
)

var errClosed = fmt.Errorf("verbena: %w", net.ErrClosed)

// Config is a runtime's settings for verbs.
type Config struct {
	Device                     string // the only one to use; "": those of the kernel's that Ports allows
	Ports                      Selection
	GIDIndex                   *int
	TrafficClass, ServiceLevel uint8
	Partition                  uint16 // 0: any
	Poll                       engine.Mode
	Log                        *zap.Logger
}

// Cards is what the rails of one runtime share.
type Cards struct {
	cfg    Config
	poller *engine.Poller
	broken error // of the config

	// These hold the rails' own memory, where a full heap cannot starve it. What one has is
	// registered by the slab. The other's is registered by each rail, and so is not pinned twice.
	shared, apart *mem.Allocator

	mu      sync.Mutex
	closed  bool
	named   map[string]func() (*device, error) // what new rails get; each waits for the one attempt to open it
	devices map[*device]context.CancelFunc     // all that are not released, with what ends their watchers
	rails   map[*end]struct{}
	load    map[portID]uint32 // how many of them each port has

	enrolled map[string]bool // every device that a rail could have been given
	sole     bool            // no other is enrolled

	watchers sync.WaitGroup
	host     host
	history  history
	turn     atomic.Uint32 // takes dials that begin together to different cards
}

// New opens no device yet.
func New(cfg Config) *Cards {
	if cfg.Log == nil {
		cfg.Log = zap.NewNop()
	}
	c := &Cards{
		cfg: cfg, shared: mem.NewAllocator(mem.Config{Sparse: true}), apart: mem.NewAllocator(mem.Config{Sparse: true}),
		named: map[string]func() (*device, error){}, devices: map[*device]context.CancelFunc{}, rails: map[*end]struct{}{},
		load: map[portID]uint32{}, enrolled: map[string]bool{},
	}
	c.turn.Store(rand.Uint32())
	c.poller, c.broken = engine.New(cfg.Poll)
	return c
}

func (c *Cards) add(r *end) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed {
		return errClosed
	}
	c.rails[r] = struct{}{}
	c.load[r.at.id()]++
	return nil
}

func (c *Cards) forget(r *end) {
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(c.rails, r)
	c.load[r.at.id()]--
}

// enrol returns those of the machine's devices that may be used.
func (c *Cards) enrol(names []string) []string {
	c.mu.Lock()
	defer c.mu.Unlock()
	names = slices.DeleteFunc(names, func(name string) bool { return !c.cfg.Ports.AllowsDevice(name) || c.sole && !c.enrolled[name] })
	for _, name := range names {
		c.enrolled[name] = true
	}
	return names
}

// Present reports whether the machine has a card, usable or not. The kernel lists even those that the library cannot see.
func (c *Cards) Present() bool {
	listed, err := os.ReadDir(sysfsPath("class/infiniband"))
	c.mu.Lock()
	defer c.mu.Unlock()
	return len(listed)+len(c.enrolled) > 0 || err != nil && !errors.Is(err, os.ErrNotExist)
}

// several reports whether rails may be on more than one card. The answer never changes:
// after a no, a card that is plugged in later is not used.
func (c *Cards) several() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.sole = len(c.enrolled) == 1
	return !c.sole
}

func (c *Cards) loadOf(id portID) uint32 {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.load[id]
}

// railsOn lists those of d, or all if d is nil.
func (c *Cards) railsOn(d *device) []*end {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.DeleteFunc(slices.Collect(maps.Keys(c.rails)), func(r *end) bool { return d != nil && r.at.device != d })
}

// Close discards the paths that are left, and closes the devices.
func (c *Cards) Close() error {
	c.mu.Lock()
	again, stops := c.closed, slices.Collect(maps.Values(c.devices))
	c.closed = true
	c.mu.Unlock()
	if again {
		return nil
	}
	for _, r := range c.railsOn(nil) {
		r.Close()
	}
	for _, stop := range stops {
		stop()
	}
	c.watchers.Wait() // after which nothing changes c.devices
	var errs []error
	for d := range c.devices {
		errs = append(errs, d.release())
	}
	return errors.Join(append(errs, c.shared.Close(), c.apart.Close())...)
}
