package mem

import (
	"math"
	"math/bits"
	"sync"
)

// A slab is pinned whole, so a new one adds only a fraction to those in use.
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

// slab is a mapping that is registered as a whole and cut into spans.
type slab struct {
	segment
	mapping []byte // the reserved addresses, of which data is the start

	// These are under the heap's lock.
	node      node[slab] // among the idle
	first     span       // merging keeps the lower span, so this one lasts
	touched   int        // the bytes beyond have never been handed out, and are zero
	idleSince uint64     // in sweeps
}

// heap cuts an allocator's slabs into blocks. It makes no system calls.
type heap struct {
	mu        sync.Mutex
	runs      freeRuns
	partial   [lastSlotClass + 1]list[span] // pages with a vacant slot
	idle      list[slab]
	spares    *block
	slabBytes int
	idleBytes int
	sweeps    uint64
	roomy     bool // memory is plentiful
}

// get gives a block, and how many of its first bytes may not be zero; or nil.
// If it is desperate, it looks at every run and cuts up a slab of any size.
func (h *heap) get(c class, size int, desperate bool) (b *block, dirty int) {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.getLocked(c, size, desperate)
}

func (h *heap) getLocked(c class, size int, desperate bool) (b *block, dirty int) {
	if c == classEmpty {
		b = h.newBlock()
		b.class, b.data = c, noBytes
		return b, 0
	}
	var s *span
	var off int
	if c <= lastSlotClass {
		s, off = h.takeSlot(c, size, desperate)
		dirty = size
	} else {
		s, dirty = h.takeSpan(size, desperate)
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

func (h *heap) takeSlot(c class, size int, desperate bool) (page *span, off int) {
	if page = h.partial[c].first(); page == nil {
		if page, _ = h.takeSpan(pageSize, desperate); page == nil {
			return nil, 0
		}
		page.vacant = allVacant(size)
		h.partial[c].push(&page.node, page)
	}
	slot := bits.TrailingZeros64(page.vacant)
	if page.vacant &^= 1 << slot; page.vacant == 0 {
		h.partial[c].remove(&page.node)
	}
	return page, slot * size
}

func (h *heap) takeSpan(size int, desperate bool) (s *span, dirty int) {
	// One small allocation must not keep a huge slab mapped and pinned.
	probes, largest := binProbes, 2*h.slabFor(size)
	if desperate {
		probes, largest = math.MaxInt, math.MaxInt
	}
	if s = h.runs.take(size, probes); s == nil {
		sl := h.smallestIdle(size)
		if sl == nil || len(sl.data) > largest {
			return nil, 0
		}
		h.removeIdle(sl)
		sl.unused.Store(false)
		s = &sl.first
	}
	h.runs.trim(s, size)
	dirty = min(max(s.slab.touched-s.off, 0), size)
	s.slab.touched = max(s.slab.touched, s.off+size)
	return s, dirty
}

// put takes back a block, and reports whether that left its slab idle.
func (h *heap) put(b *block) (idled bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if s := b.span; s != nil && (b.class > lastSlotClass || h.vacate(b)) {
		s = h.runs.merge(s)
		if idled = s.size == len(s.slab.data); idled {
			h.addIdle(s.slab)
		} else {
			h.runs.insert(s)
		}
	}
	b.data, b.segment, b.span = nil, nil, nil
	h.spares, b.next = b, h.spares
	return idled
}

// vacate frees b's slot, and reports whether that emptied the page.
func (h *heap) vacate(b *block) bool {
	page, size := b.span, len(b.data)
	if page.vacant == 0 {
		h.partial[b.class].push(&page.node, page)
	}
	page.vacant |= 1 << (int(address(b.data)%pageSize) / size)
	if page.vacant != allVacant(size) {
		return false
	}
	h.partial[b.class].remove(&page.node)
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
func (h *heap) plan(size, limit int) int {
	h.mu.Lock()
	defer h.mu.Unlock()
	return min(h.slabFor(size), limit-h.slabBytes) / size * size
}

// grow adds a slab, and gets a block before anyone else can fill it.
func (h *heap) grow(sl *slab, c class, size int) (b *block, dirty int) {
	h.mu.Lock()
	defer h.mu.Unlock()
	sl.first = span{slab: sl, size: len(sl.data)}
	h.slabBytes += len(sl.data)
	h.addIdle(sl)
	return h.getLocked(c, size, true)
}

func (h *heap) addIdle(sl *slab) {
	sl.idleSince = h.sweeps
	sl.unused.Store(true)
	h.idle.push(&sl.node, sl)
	h.idleBytes += len(sl.data)
}

func (h *heap) removeIdle(sl *slab) {
	h.idle.remove(&sl.node)
	h.idleBytes -= len(sl.data)
}

func (h *heap) smallestIdle(size int) (best *slab) {
	for sl := range h.idle.all {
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
	for sl := range h.idle.all {
		if which(sl) {
			h.removeIdle(sl)
			h.slabBytes -= len(sl.data)
			evicted = append(evicted, sl)
		}
	}
	if evicted != nil {
		h.spares, h.runs.spares = nil, list[span]{} // demand has fallen for these too
	}
	return evicted
}

// age ends the current sweep, and reports whether any slab is idle.
func (h *heap) age() bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.sweeps++
	return h.idleBytes > 0
}

func (h *heap) size() (slabBytes, idleBytes int) {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.slabBytes, h.idleBytes
}
