package mem

import (
	"fmt"
	"math/bits"
	"net"
	"runtime"
	"sync"
	"sync/atomic"
	"time"
)

// maxLimit is beyond any machine, and keeps sums of sizes from overflowing.
const maxLimit = 1 << 46

var errClosed = fmt.Errorf("mr: allocator is closed: %w", net.ErrClosed)

// Config configures an Allocator.
type Config struct {
	MaxMemory int64 // 0: half of the machine's or the cgroup's memory
	// Sparse is for the connections' own buffers. It forgoes huge pages, so that only
	// the pages that are touched are resident, and may pin the last of the locked memory.
	Sparse bool
}

// Stats is a snapshot of an Allocator.
type Stats struct {
	Regions   int   // from Alloc, Register and Adopt, until they are recycled
	SlabBytes int64 // what counts against MaxMemory: the slabs' pages that have not been returned
}

// Allocator hands out memory that devices can use. The zero value has the
// default configuration.
type Allocator struct {
	config Config

	once    sync.Once // sets the next five
	limit   int
	caching bool
	errFull error
	caches  []cache // a power of two of them
	sweeper *time.Timer

	closed   atomic.Bool
	sweepDue atomic.Bool
	tracer   tracer

	growing  sync.Mutex // one goroutine at a time spends the limit
	sweeping sync.Mutex
	heap     heap
}

// NewAllocator maps nothing until memory is asked for.
func NewAllocator(cfg Config) *Allocator { return &Allocator{config: cfg} }

func (a *Allocator) setUp() {
	limit := a.config.MaxMemory
	if limit == 0 {
		limit = availableMemory() / 2
	}
	a.limit = int(min(limit, maxLimit))
	a.heap.limit = a.limit
	a.heap.roomy = !a.config.Sparse && min(int64(a.limit), pinnableMemory()) >= plentiful
	a.caching = a.limit >= minCachingLimit
	a.errFull = fmt.Errorf("%w: MaxMemory (%d bytes) has no room left; free some regions, or raise it", ErrNoMemory, limit)
	a.caches = make([]cache, min(1<<bits.Len(uint(runtime.GOMAXPROCS(0)-1)), maxCaches))
	for i := range a.caches {
		a.caches[i].owner = a
	}
	a.sweeper = time.AfterFunc(sweepInterval, a.sweep)
	a.sweeper.Stop() // until there is something to return
}

// Alloc gives n zeroed bytes, which are the application's.
func (a *Allocator) Alloc(n int) (Local, error) {
	b, dirty, err := a.take(n, true)
	if err != nil {
		return Local{}, err
	}
	clear(b.data[:min(dirty, n)])
	a.tracer.record(b, n)
	return newLocal(b, n), nil
}

// AllocInternal gives n bytes that are not zeroed, and not counted until Adopt.
func (a *Allocator) AllocInternal(n int) (Local, error) {
	b, _, err := a.take(n, false)
	if err != nil {
		return Local{}, err
	}
	return newLocal(b, n), nil
}

// take gives a block for n bytes, and how many of its first may not be zero.
func (a *Allocator) take(n int, counted bool) (b *block, dirty int, err error) {
	a.once.Do(a.setUp)
	if n < 0 || n > a.limit || a.closed.Load() {
		return nil, 0, a.refuse(n)
	}
	c, size := classOf(n)
	home := a.lockCache()
	if b, dirty = home.pop(c), size; b == nil {
		b, dirty = a.heap.get(c, size, usual)
	}
	if b == nil {
		home.mu.Unlock()
		if b, dirty, err = a.grow(c, size); err != nil {
			return nil, 0, err
		}
		home.mu.Lock()
	}
	b.home, b.counted = home, counted
	if counted {
		home.regions++
	}
	home.mu.Unlock()
	return b, dirty, nil
}

func (a *Allocator) refuse(n int) error {
	switch {
	case a.closed.Load():
		return errClosed
	case n < 0:
		return fmt.Errorf("%w: cannot allocate %d bytes: the size is negative", ErrOutOfRange, n)
	case a.limit < 0:
		return fmt.Errorf("%w: MaxMemory is %d; give a number of bytes, or 0 for the default", ErrNoMemory, a.limit)
	}
	return fmt.Errorf("%w: %d bytes are more than MaxMemory (%d bytes); raise it, or use memory of your own with Register or RecvInto", ErrNoMemory, n, a.limit)
}

// grow gets a block from a new slab. At the limit it turns to the caches, and
// then trades the idle slabs and the free pages for what it needs.
func (a *Allocator) grow(c class, size int) (b *block, dirty int, err error) {
	a.growing.Lock()
	defer a.growing.Unlock()
	if b, dirty, err = a.getOrMap(c, size, usual); b != nil || err != nil {
		return b, dirty, err
	}
	a.flushCaches()
	// Other goroutines may take the room that this one makes, and then it makes more.
	for need, roomMade := max(size, pageSize), true; ; roomMade = a.heap.makeRoom(need) {
		if b, dirty, err = a.getOrMap(c, size, desperate); b != nil || err != nil {
			return b, dirty, err
		}
		if _, _, used := a.heap.size(); used+need > a.limit {
			return nil, 0, a.errFull
		}
		idle := a.heap.evict(everySlab)
		if !roomMade && idle == nil {
			break
		}
		release(idle)
	}
	if b, dirty = a.heap.get(c, size, lastResort); b == nil {
		return nil, 0, a.errFull
	}
	return b, dirty, nil
}

// getOrMap gives nil if the limit has no room.
func (a *Allocator) getOrMap(c class, size int, how effort) (b *block, dirty int, err error) {
	if b, dirty = a.heap.get(c, size, how); b != nil {
		return b, dirty, nil
	}
	n := a.heap.plan(max(size, pageSize))
	if n == 0 {
		return nil, 0, nil
	}
	sl, err := a.newSlab(n)
	if err != nil {
		return nil, 0, fmt.Errorf("%w: cannot map %d bytes: %w", ErrNoMemory, n, err)
	}
	if b, dirty = a.heap.grow(sl, c, size); b == nil {
		addresses.put(sl.mapping)
	} else if _, idle, _ := a.heap.size(); idle > 0 { // a Free came in between, and the block is from there
		a.slabIdled()
	}
	return b, dirty, nil
}

func (a *Allocator) newSlab(n int) (*slab, error) {
	mapping, err := addresses.take(n, !a.config.Sparse)
	if err != nil {
		return nil, err
	}
	sl := &slab{owner: a, mapping: mapping}
	sl.data, sl.slab, sl.first = mapping[:n:n], sl, span{slab: sl, size: n}
	sl.states = make([]byte, n/pageSize)
	sl.markFresh(run{0, n})
	if !a.config.Sparse {
		sl.huge = n - n%hugePage
	}
	return sl, nil
}

// Limit is MaxMemory, with the default filled in.
func (a *Allocator) Limit() int {
	a.once.Do(a.setUp)
	return a.limit
}

// Stats reports what is allocated and mapped.
func (a *Allocator) Stats() Stats {
	a.once.Do(a.setUp)
	slabBytes, _, _ := a.heap.size()
	stats := Stats{SlabBytes: int64(slabBytes)}
	for i := range a.caches {
		c := &a.caches[i]
		c.mu.Lock()
		stats.Regions += c.regions
		c.mu.Unlock()
	}
	return stats
}

// Close returns the idle slabs and refuses further allocations. Regions that
// have not been freed stay usable, and their slabs are returned when they are.
func (a *Allocator) Close() error {
	a.once.Do(a.setUp)
	a.closed.Store(true)
	a.sweeper.Stop()
	a.sweep()
	a.sweep() // which returns the pages that the first found free
	return nil
}
