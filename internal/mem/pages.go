package mem

import (
	"bytes"
	"os"
	"slices"
)

// The states of a slab's page. All but the last count against the limit.
const (
	pageUsed     byte = iota
	pageFresh         // free
	pageStale         // free, and a sweep has found it so
	pageReturned      // free, and the system's
)

// systemPage is the unit in which the kernel pins memory and takes it back.
var systemPage = max(os.Getpagesize(), pageSize)

var freshPages = bytes.Repeat([]byte{pageFresh}, hugePage/pageSize)

// pages is what a heap knows of a slab's pages. It is under the heap's lock.
type pages struct {
	states   []byte
	pins     []int32 // how many kernel registrations cover each; nil until one does
	spare    int     // bytes that are fresh or stale
	returned int     // bytes

	// The kernel fills a huge page whole, at a touch or by itself. So while a slab
	// asks for them, each is counted or returned whole.
	huge   int  // the bytes for which it asks
	broken bool // it has stopped asking, until it has all its pages again

	bulkSpans int
	bulkUntil uint64 // the sweep from which the last one that was freed no longer matters
}

// run is a range of offsets in a slab.
type run struct{ from, to int }

func (r run) size() int { return r.to - r.from }

// widen rounds r outwards to a power of two.
func (sl *slab) widen(r run, unit int) run {
	return run{r.from &^ (unit - 1), min((r.to+unit-1)&^(unit-1), len(sl.data))}
}

func (p *pages) statesOf(r run) []byte { return p.states[r.from/pageSize : r.to/pageSize] }

func (p *pages) bytesIn(r run, state byte) int {
	return bytes.Count(p.statesOf(r), []byte{state}) * pageSize
}

func (p *pages) markFresh(r run) {
	for states := p.statesOf(r); len(states) > 0; {
		states = states[copy(states, freshPages):]
	}
	p.spare += r.size()
}

// replace changes one state into another, and gives the bytes that it changed.
func replace(states []byte, from, to byte) (changed int) {
	first := bytes.IndexByte(states, from)
	if first < 0 {
		return 0
	}
	for i := first; i < len(states); i++ {
		if states[i] == from {
			states[i] = to
			changed += pageSize
		}
	}
	return changed
}

// occupy marks the pages of s, none of which is returned, as used.
func (h *heap) occupy(s *span) {
	sl := s.slab
	clear(sl.statesOf(s.run()))
	sl.spare -= s.size
	h.usedBytes += s.size
	if s.size >= minBulk {
		sl.bulkSpans++
	}
}

func (h *heap) vacatePages(s *span) {
	sl := s.slab
	sl.markFresh(s.run())
	h.usedBytes -= s.size
	if s.size >= minBulk {
		sl.bulkSpans--
		sl.bulkUntil = h.sweeps + 1
	}
}

// afford counts the returned pages of r against the limit again, if they fit.
func (h *heap) afford(sl *slab, r run) bool {
	if sl.returned == 0 {
		return true
	}
	if sl.huge > 0 && !sl.broken && h.restore(sl, sl.widen(r, hugePage)) {
		return true
	}
	if !h.restore(sl, sl.widen(r, systemPage)) {
		return false
	}
	sl.setBroken(sl.returned > 0)
	return true
}

func (h *heap) restore(sl *slab, r run) bool {
	n := sl.bytesIn(r, pageReturned)
	if n == 0 || n > h.limit-h.slabBytes {
		return n == 0
	}
	replace(sl.statesOf(r), pageReturned, pageFresh)
	sl.returned -= n
	sl.spare += n
	h.slabBytes += n
	return true
}

// setBroken advises the whole slab, since a process may have only so many mappings.
func (sl *slab) setBroken(broken bool) {
	if sl.huge == 0 || broken == sl.broken {
		return
	}
	if sl.broken = broken; broken {
		adviseHugePages(sl.mapping, 0)
	} else {
		adviseHugePages(sl.mapping, sl.huge)
	}
}

// harvest says which free pages to return.
type harvest struct {
	youngest byte // pageFresh or pageStale
	whole    bool // only whole huge pages
}

// returnable reports whether the pages of r are all ripe or returned, and none is pinned.
func (p *pages) returnable(r run, youngest byte) bool {
	return slices.Min(p.statesOf(r)) >= youngest && (p.pins == nil || slices.Max(p.pins[r.from/pageSize:r.to/pageSize]) == 0)
}

// harvestChunk returns pages from within one huge page.
func (h *heap) harvestChunk(sl *slab, chunk run, which harvest) {
	if sl.bytesIn(chunk, pageStale) == 0 && (which.youngest == pageStale || sl.bytesIn(chunk, pageFresh) == 0) {
		return
	}
	step := systemPage
	if which.whole {
		step = hugePage
	}
	ripe := run{chunk.from, chunk.from}
	for at := chunk.from; at < chunk.to; at += step {
		next := min(at+step, chunk.to)
		if sl.returnable(run{at, next}, which.youngest) {
			ripe.to = next
		} else {
			h.giveBack(sl, ripe)
			ripe = run{next, next}
		}
	}
	h.giveBack(sl, ripe)
}

func (h *heap) giveBack(sl *slab, r run) {
	n := r.size() - sl.bytesIn(r, pageReturned)
	if n == 0 {
		return
	}
	memory := sl.data[r.from:r.to]
	if r.from < sl.huge && r.size() < hugePage {
		sl.setBroken(true)
		splitHugePage(memory)
	}
	if !returnToSystem(memory) {
		return
	}
	states := sl.statesOf(r)
	for i := range states {
		states[i] = pageReturned
	}
	sl.spare -= n
	sl.returned += n
	h.slabBytes -= n
}

// A pin that is smaller than this costs about as much.
const minPiece = 64 << 10

// wasteful reports whether enough of r is stale to be worth pinning around.
func (p *pages) wasteful(r run) bool { return 4*p.bytesIn(r, pageStale) >= r.size() }

// pinPages chooses the pages to pin for the used bytes r, which it rounds
// outwards to at most unit. They are not returned before unpinPages.
func (h *heap) pinPages(sl *slab, r run, unit int) run {
	h.mu.Lock()
	defer h.mu.Unlock()
	wide := sl.widen(r, unit)
	for unit > max(minPiece, systemPage) && (sl.bytesIn(wide, pageReturned) > 0 || sl.wasteful(wide)) {
		unit = min(unit, len(sl.mapping)) / 2
		wide = sl.widen(r, max(unit, systemPage))
	}
	if !h.afford(sl, wide) {
		wide = sl.widen(r, systemPage)
	}
	if sl.pins == nil {
		sl.pins = make([]int32, len(sl.states))
	}
	sl.countPin(wide, 1)
	return wide
}

func (h *heap) unpinPages(sl *slab, r run) {
	h.mu.Lock()
	defer h.mu.Unlock()
	sl.countPin(r, -1)
}

func (p *pages) countPin(r run, delta int32) {
	for i := r.from / pageSize; i < r.to/pageSize; i++ {
		p.pins[i] += delta
	}
}
