package mem

import (
	"math"
	"math/bits"
	"slices"
	"sync"

	"github.com/verbena-rdma/verbena/internal/fifo"
)

// A slab counts whole at first, so a new one adds only a fraction to those in use.
const (
	minGrowth      = 64 << 10
	maxGrowth      = 256 << 20
	growthFraction = 8
)

// The kernel copies between processes twice as fast on huge pages. So where memory
// is plentiful, even the first bulk allocation gets a slab that fills one.
const (
	hugePage  = 2 << 20
	minBulk   = 256 << 10
	plentiful = 256 << 20
)

// noBytes is what every empty allocation points to.
var noBytes = make([]byte, 0, slotUnit)

// slab is a mapping that is cut into spans.
type slab struct {
	segment
	owner   *Allocator
	mapping []byte // the reserved addresses, of which data is the start

	// These are under the heap's lock.
	pages
	node      fifo.Link[slab] // among the idle
	first     span            // merging keeps the lower span, so this one lasts
	touched   int             // the bytes beyond have never been handed out, and are zero
	idleSince uint64          // in sweeps
	evicted   bool
}

func (sl *slab) idle() bool { return sl.spare+sl.returned == len(sl.data) }

// counted is what the slab counts against the limit.
func (sl *slab) counted() int { return len(sl.data) - sl.returned }

// effort says how hard to look for a span.
type effort uint8

const (
	usual       effort = iota
	desperate          // look at every run, and cut up a slab of any size
	fromNewSlab        // look only at the slab that has just been added
	lastResort         // the limit has no room, so look for pages that count already
)

// heap cuts an allocator's slabs into blocks, and keeps their pages within the limit.
type heap struct {
	mu        sync.Mutex
	runs      freeRuns
	partial   [lastSlotClass + 1]fifo.List[span] // pages with a vacant slot
	idle      fifo.List[slab]
	spares    *block
	slabs     []*slab
	limit     int
	slabBytes int // of the pages that have not been returned
	idleBytes int // of those, in idle slabs
	usedBytes int // of those, in spans
	sweeps    uint64
	dropped   bool // spares have been, since the last sweep
	roomy     bool // memory is plentiful
}

// get gives a block, and how many of its first bytes may not be zero; or nil.
func (h *heap) get(c class, size int, how effort) (b *block, dirty int) {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.getLocked(c, size, how)
}

func (h *heap) getLocked(c class, size int, how effort) (b *block, dirty int) {
	if c == classEmpty {
		b = h.newBlock()
		b.class, b.data = c, noBytes
		return b, 0
	}
	var s *span
	var off int
	if c <= lastSlotClass {
		s, off = h.takeSlot(c, size, how)
		dirty = size
	} else {
		s, dirty = h.takeSpan(size, how)
	}
	if s == nil {
		return nil, 0
	}
	off += s.off
	b = h.newBlock()
	b.class, b.span, b.segment, b.data = c, s, &s.slab.segment, s.slab.data[off:off+size]
	return b, dirty
}

func (h *heap) newBlock() *block {
	b := h.spares
	if b == nil {
		return new(block)
	}
	h.spares, b.next = b.next, nil
	return b
}

func allVacant(slotSize int) uint64 { return math.MaxUint64 >> (64 - pageSize/slotSize) }

func (h *heap) takeSlot(c class, size int, how effort) (page *span, off int) {
	if page = h.partial[c].Front(); page == nil {
		if page, _ = h.takeSpan(pageSize, how); page == nil {
			return nil, 0
		}
		page.vacant = allVacant(size)
		h.partial[c].PushFront(&page.node, page)
	}
	slot := bits.TrailingZeros64(page.vacant)
	if page.vacant &^= 1 << slot; page.vacant == 0 {
		page.node.Leave()
	}
	return page, slot * size
}

func (h *heap) takeSpan(size int, how effort) (s *span, dirty int) {
	// One small allocation must not keep a huge slab mapped and pinned.
	probes, largest := binProbes, 2*h.slabFor(size)
	if how != usual {
		probes, largest = math.MaxInt, math.MaxInt
	}
	switch how {
	case fromNewSlab:
		h.removeIdle(h.slabs[len(h.slabs)-1])
		s = &h.slabs[len(h.slabs)-1].first
	case lastResort:
		s = h.runs.takeResident(size)
	default:
		s = h.runs.take(size, probes)
	}
	if s == nil {
		sl := h.smallestIdle(size)
		if sl == nil || len(sl.data) > largest {
			return nil, 0
		}
		h.removeIdle(sl)
		s = &sl.first
	}
	if !h.afford(s.slab, run{s.off, s.off + size}) {
		h.shelve(s)
		return nil, 0
	}
	h.runs.trim(s, size)
	h.occupy(s)
	dirty = min(max(s.slab.touched-s.off, 0), size)
	s.slab.touched = max(s.slab.touched, s.off+size)
	return s, dirty
}

// put takes back a block, and reports whether that left its slab idle.
func (h *heap) put(b *block) (idled bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if s := b.span; s != nil && (b.class > lastSlotClass || h.vacate(b)) {
		h.vacatePages(s)
		idled = h.shelve(h.runs.merge(s))
	}
	b.data, b.segment, b.span = nil, nil, nil
	h.spares, b.next = b, h.spares
	return idled
}

// shelve keeps a free run, and reports whether it is all of its slab.
func (h *heap) shelve(s *span) (idled bool) {
	if idled = s.size == len(s.slab.data); idled {
		h.addIdle(s.slab)
	} else {
		h.runs.insert(s)
	}
	return idled
}

// vacate frees b's slot, and reports whether that emptied the page.
func (h *heap) vacate(b *block) bool {
	page, size := b.span, len(b.data)
	if page.vacant == 0 {
		h.partial[b.class].PushFront(&page.node, page)
	}
	page.vacant |= 1 << (int(address(b.data)%pageSize) / size)
	if page.vacant != allVacant(size) {
		return false
	}
	page.node.Leave()
	return true
}

// growth is a power of two, so that a slab made for one round size suits another.
func (h *heap) growth() int {
	n := min(max((h.slabBytes-h.idleBytes)/growthFraction, minGrowth), maxGrowth)
	return 1 << (bits.Len(uint(n)) - 1)
}

// slabFor gives the size of slab that suits spans of size bytes.
func (h *heap) slabFor(size int) int {
	if h.roomy && size >= minBulk {
		size *= (hugePage + size - 1) / size
	}
	return max(size, h.growth())
}

// plan gives the size of a new slab for spans of size bytes, a multiple so that
// none of it is wasted on them, or 0 if the limit leaves no room.
func (h *heap) plan(size int) int {
	h.mu.Lock()
	defer h.mu.Unlock()
	return min(h.slabFor(size), h.limit-h.slabBytes) / size * size
}

// grow adds a slab, and gets a block before anyone else can fill it. It gives nil
// if returned pages have been taken back since the plan, and left no room.
func (h *heap) grow(sl *slab, c class, size int) (b *block, dirty int) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if len(sl.data) > h.limit-h.slabBytes {
		return nil, 0
	}
	h.slabs = append(h.slabs, sl)
	h.slabBytes += len(sl.data)
	h.addIdle(sl)
	return h.getLocked(c, size, fromNewSlab)
}

func (h *heap) addIdle(sl *slab) {
	sl.idleSince = h.sweeps
	h.idle.PushFront(&sl.node, sl)
	h.idleBytes += sl.counted()
}

func (h *heap) removeIdle(sl *slab) {
	sl.node.Leave()
	h.idleBytes -= sl.counted()
}

func (h *heap) smallestIdle(size int) (best *slab) {
	for sl := range h.idle.All {
		if len(sl.data) == size {
			return sl
		}
		if len(sl.data) > size && (best == nil || len(sl.data) < len(best.data)) {
			best = sl
		}
	}
	return best
}

// evict removes the idle slabs for which the function is true. The caller releases them.
func (h *heap) evict(which func(*slab) bool) (evicted []*slab) {
	h.mu.Lock()
	defer h.mu.Unlock()
	for sl := range h.idle.All {
		if which(sl) {
			h.removeIdle(sl)
			h.slabBytes -= sl.counted()
			sl.evicted = true
			evicted = append(evicted, sl)
		}
	}
	if evicted != nil {
		h.slabs = slices.DeleteFunc(h.slabs, func(sl *slab) bool { return sl.evicted })
		h.dropSpares()
	}
	return evicted
}

// dropSpares follows a fall in demand.
func (h *heap) dropSpares() { h.spares, h.runs.spares, h.dropped = nil, fifo.List[span]{}, true }

// endTenancies lets the garbage collector have the blocks that were dropped.
func (h *heap) endTenancies() {
	var slabs []*slab
	h.mu.Lock()
	if h.dropped {
		slabs, h.dropped = slices.Clone(h.slabs), false
	}
	h.mu.Unlock()
	for _, sl := range slabs {
		for _, p := range sl.inService.all() {
			p.endTenancies()
		}
	}
}

func (h *heap) size() (slabBytes, idleBytes, usedBytes int) {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.slabBytes, h.idleBytes, h.usedBytes
}
