package mem

import (
	"math/bits"

	"github.com/verbena-rdma/verbena/internal/fifo"
)

// span is a run of pages in a slab: free, one allocation, or one page of slots.
type span struct {
	node          fifo.Link[span] // in a bin, among the pages with vacant slots, or among the spares
	slab          *slab
	before, after *span // its neighbours in the slab
	off, size     int
	free          bool
	vacant        uint64 // a bit for each slot
}

func (s *span) run() run { return run{s.off, s.off + s.size} }

// binProbes bounds the search among runs that may be slightly too small.
const binProbes = 16

// freeRuns holds the free spans of slabs that are in use, binned by size with
// four bins to each doubling. Neighbours are merged as they are freed.
type freeRuns struct {
	bins     [3 * 64]fifo.List[span]
	occupied [3]uint64 // a bit for each bin that is not empty
	spares   fifo.List[span]
}

func binOf(size int) int {
	pages := uint(size / pageSize)
	shift := max(bits.Len(pages)-3, 0)
	return 4*shift + int(pages>>shift)
}

func (f *freeRuns) insert(s *span) {
	i := binOf(s.size)
	s.free = true
	f.bins[i].PushFront(&s.node, s)
	f.occupied[i/64] |= 1 << (i % 64)
}

func (f *freeRuns) remove(s *span) {
	i := binOf(s.size)
	s.free = false
	s.node.Leave()
	if f.bins[i].Empty() {
		f.occupied[i/64] &^= 1 << (i % 64)
	}
}

// take removes about the smallest run of at least size bytes, or gives nil.
func (f *freeRuns) take(size, probes int) *span {
	bin := binOf(size)
	for s := range f.bins[bin].All {
		if s.size >= size {
			f.remove(s)
			return s
		}
		if probes--; probes == 0 {
			break
		}
	}
	for i := bin + 1; i < len(f.bins); i = i/64*64 + 64 {
		if above := f.occupied[i/64] >> (i % 64); above != 0 {
			s := f.bins[i+bits.TrailingZeros64(above)].Front()
			f.remove(s)
			return s
		}
	}
	return nil
}

// takeResident removes any run whose first size bytes count against the limit already.
func (f *freeRuns) takeResident(size int) *span {
	for i := binOf(size); i < len(f.bins); i++ {
		for s := range f.bins[i].All {
			if s.size >= size && s.slab.bytesIn(run{s.off, s.off + size}, pageReturned) == 0 {
				f.remove(s)
				return s
			}
		}
	}
	return nil
}

// trim cuts s down to size bytes, and frees the rest.
func (f *freeRuns) trim(s *span, size int) {
	if s.size == size {
		return
	}
	rest := f.spares.Front()
	if rest != nil {
		rest.node.Leave()
	} else {
		rest = new(span)
	}
	*rest = span{slab: s.slab, before: s, after: s.after, off: s.off + size, size: s.size - size}
	if s.after != nil {
		s.after.before = rest
	}
	s.after, s.size = rest, size
	f.insert(rest)
}

// merge joins s with its free neighbours, and gives the result, which is in no bin.
func (f *freeRuns) merge(s *span) *span {
	if s.after != nil && s.after.free {
		f.remove(s.after)
		f.absorbNext(s)
	}
	if s.before != nil && s.before.free {
		s = s.before
		f.remove(s)
		f.absorbNext(s)
	}
	return s
}

func (f *freeRuns) absorbNext(s *span) {
	next := s.after
	s.size += next.size
	s.after = next.after
	if s.after != nil {
		s.after.before = s
	}
	*next = span{}
	f.spares.PushFront(&next.node, next)
}
