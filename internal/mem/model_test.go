//go:build linux

package mem

import (
	"context"
	"flag"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"github.com/verbena-rdma/verbena/rdma"
)

// model is what an allocator and its holds should do, in the plainest terms.
type model struct {
	a           *Allocator
	limit       int64
	domain      *Domain
	allocations []*allocation
	holds       []*hold
}

type allocation struct {
	whole Local
	bytes []byte
	mark  byte
	freed bool
}

// part is a handle to bytes from..to of an allocation.
type part struct {
	*allocation
	r        Local
	from, to int
}

type hold struct {
	part
	use                      Use
	lease, writes, abandoned bool
	mr                       *rdma.MR // once it has a key
	told                     int
	more                     []part // that it was extended by
	extensible, keyless      bool
}

func (h *hold) Freed() { h.told++ }

func (p part) overlaps(q part) bool { return max(p.from, q.from) < min(p.to, q.to) }

func (m *model) anyHold(p part, such func(*hold) bool) bool {
	return slices.ContainsFunc(m.holds, func(h *hold) bool {
		return h.allocation == p.allocation && (p.overlaps(h.part) || slices.ContainsFunc(h.more, p.overlaps)) && such(h)
	})
}

func (m *model) conflicts(p part, writes bool) bool {
	return m.anyHold(p, func(h *hold) bool { return h.abandoned && (writes || h.writes) })
}

func (m *model) recycled(al *allocation) bool {
	return al.freed && !slices.ContainsFunc(m.holds, func(h *hold) bool { return h.allocation == al })
}

// beginError is what a request on p should get.
func (m *model) beginError(p part, writes bool) error {
	switch {
	case p.freed:
		return ErrFreed
	case m.conflicts(p, writes):
		return ErrConflict
	}
	return nil
}

// drawPart favours recent allocations and quarters, so that holds meet often.
func (m *model) drawPart(t *rapid.T) part {
	al := m.allocations[len(m.allocations)-1-rapid.IntRange(0, len(m.allocations)-1).Draw(t, "age")]
	n := len(al.bytes)
	if al.freed || n < 4 {
		return part{al, al.whole, 0, n}
	}
	quarter := rapid.IntRange(0, 3).Draw(t, "from")
	from, to := n*quarter/4, n*rapid.IntRange(quarter+1, 4).Draw(t, "to")/4
	return part{al, slice(t, al.whole, from, to-from), from, to}
}

func (m *model) alloc(t *rapid.T) {
	n := rapid.OneOf(rapid.IntRange(0, 5000), rapid.IntRange(0, int(m.limit))).Draw(t, "size")
	r, err := m.a.Alloc(n)
	if err != nil && m.mayRefuse(n) {
		wantErr(t, err, ErrNoMemory)
		return
	}
	check(t, err)
	wantEqual(t, "zeroed", filledWith(r.Bytes(), 0), true)
	m.add(r)
}

// mayRefuse says whether n bytes can be too many. Only the pages of allocations,
// and those that a key in use has pinned, may stand in their way.
func (m *model) mayRefuse(n int) bool {
	taken := map[uint64]bool{}
	take := func(e extent) {
		for page := e.start / uint64(systemPage); page*uint64(systemPage) < e.end; page++ {
			taken[page] = true
		}
	}
	for _, al := range m.allocations {
		if !m.recycled(al) && len(al.bytes) > 0 && al.whole.b.buffer == nil {
			take(al.whole.extent())
		}
	}
	for _, h := range m.holds {
		if p := h.use.pin; p != nil && p.domain.locks && p.segment.slab != nil {
			take(p.extent)
		}
	}
	return int64(len(taken)*systemPage+n) > m.limit
}

func (m *model) key(t *rapid.T) {
	if i := rapid.IntRange(0, len(m.holds)).Draw(t, "hold"); i < len(m.holds) {
		h := m.holds[i]
		if !h.lease {
			_, err := h.use.Key(m.domain)
			check(t, err)
		}
		var err error
		h.mr, err = h.use.MR(m.domain)
		check(t, err)
	}
}

// covers reports whether h's key, if it has one, is valid for p.
func (h *hold) covers(p part) bool {
	if h.mr == nil {
		return true
	}
	_, err := h.mr.SGE(int(h.whole.Addr()+uint64(p.from)-h.mr.Addr()), p.to-p.from)
	return err == nil
}

// checkPages compares the heap's sums with its pages, of which none is both pinned and returned.
func (m *model) checkPages(t *rapid.T) {
	h := &m.a.heap
	h.mu.Lock()
	defer h.mu.Unlock()
	var counted, used int
	for _, sl := range h.slabs {
		all := run{0, len(sl.data)}
		counted += len(sl.data) - sl.bytesIn(all, pageReturned)
		used += sl.bytesIn(all, pageUsed)
		for _, p := range m.domain.pins.snapshot() {
			if p.segment.slab == sl && m.domain.locks && p.mr.Addr() != 0 {
				wantEqual(t, "returned under a pin", sl.bytesIn(sl.runOf(p.extent), pageReturned), 0)
			}
		}
	}
	wantEqual(t, "counted and used", [2]int{h.slabBytes, h.usedBytes}, [2]int{counted, used})
}

func (m *model) add(r Local) {
	al := &allocation{whole: r, bytes: r.Bytes(), mark: byte(len(m.allocations)%255 + 1)}
	fill(al.bytes, al.mark)
	m.allocations = append(m.allocations, al)
}

func errIf(condition bool, err error) error {
	if condition {
		return err
	}
	return nil
}

func (m *model) free(t *rapid.T) {
	p := m.drawPart(t)
	wantErr(t, p.r.Free(), errIf(p.freed, ErrFreed))
	p.freed = true
}

func (m *model) begin(t *rapid.T) {
	h := &hold{part: m.drawPart(t), writes: rapid.Bool().Draw(t, "writes")}
	want, domain := m.beginError(h.part, h.writes), rapid.SampledFrom([]*Domain{m.domain, nil}).Draw(t, "domain")
	h.extensible = !slices.ContainsFunc(m.holds, func(o *hold) bool { return o.allocation == h.allocation && o.abandoned })
	h.keyless = domain == nil
	if wantEqual(t, "Begin", h.use.BeginIn(&h.r, h.writes, domain), want); h.use.pin != nil {
		h.mr = h.use.pin.mr
	}
	if want == nil {
		m.holds = append(m.holds, h)
		if h.abandoned = rapid.Bool().Draw(t, "abandon"); h.abandoned {
			h.use.Abandon()
		}
	}
}

func (m *model) lend(t *rapid.T) {
	h := &hold{part: m.drawPart(t), lease: true, writes: rapid.Bool().Draw(t, "writes")}
	wantErr(t, h.use.BeginLease(h.r, h.writes, h), errIf(h.freed, ErrFreed))
	if !h.freed {
		m.holds = append(m.holds, h)
		if h.abandoned = rapid.Bool().Draw(t, "abandon"); h.abandoned {
			h.use.Abandon()
		}
	}
}

// extend may come some steps after Begin, as other goroutines' calls can fall between the two.
func (m *model) extend(t *rapid.T) {
	parts := []part{m.drawPart(t), m.drawPart(t)}
	for _, h := range m.holds {
		if h.lease || h.abandoned || h.more != nil {
			continue
		}
		from, to := h.from, h.to
		for _, p := range parts {
			want := h.allocation == p.allocation && !p.freed && h.extensible && h.covers(p) &&
				(h.mr != nil && m.domain.limit() == unlimited || h.keyless || p.from <= to && from <= p.to)
			if wantEqual(t, "Extend", h.use.Extend(&p.r), want); want {
				h.more, from, to = append(h.more, p), min(from, p.from), max(to, p.to)
			}
		}
		h.use.Seal()
	}
}

func (m *model) end(t *rapid.T) {
	i := rapid.IntRange(0, len(m.holds)).Draw(t, "hold")
	if i < len(m.holds) {
		m.holds[i].use.End()
		m.holds = slices.Delete(m.holds, i, i+1)
	}
}

func (m *model) observe(t *rapid.T) {
	p, writes := m.drawPart(t), rapid.Bool().Draw(t, "writes")
	busy := m.anyHold(p, func(h *hold) bool { return !h.lease || h.abandoned }) || p.freed && !m.recycled(p.allocation)
	wantErr(t, p.r.Settle(cancelled()), errIf(busy, context.Canceled))
	wantErr(t, p.r.AwaitAbandoned(cancelled(), nil, writes), errIf(!p.freed && m.conflicts(p, writes), context.Canceled))
	dst := make([]byte, 16)
	n, err := p.r.CopyTo(dst)
	wantEqual(t, "CopyTo", err, m.beginError(p, false))
	wantEqual(t, "copied", n == min(p.to-p.from, 16) && filledWith(dst[:n], p.mark) || err != nil, true)
}

func (m *model) invariants(t *rapid.T) {
	regions := 0
	for _, al := range m.allocations {
		wantEqual(t, "Bytes is nil", al.whole.Bytes() == nil, al.freed)
		if m.recycled(al) {
			check(t, al.whole.Settle(context.Background())) // a buffer is deregistered in the background
		} else {
			regions++
			wantEqual(t, "bytes intact", filledWith(al.bytes, al.mark), true)
		}
	}
	for _, h := range m.holds {
		wantEqual(t, "held bytes", len(h.use.Bytes()), h.r.Len())
		for _, p := range append(h.more, h.part) {
			wantEqual(t, "the key is valid", h.covers(p), true)
		}
		wantEqual(t, "told once", h.told == 1, h.lease && h.freed)
	}
	stats := m.a.Stats()
	wantEqual(t, "regions", stats.Regions, regions)
	wantEqual(t, "within the limit", stats.SlabBytes <= m.limit, true)
	m.checkPages(t)
}

// fixSeed has a property test run from a fixed seed, unless -rapid.seed gives another.
func fixSeed(t *testing.T) {
	if seed := flag.Lookup("rapid.seed").Value; seed.String() == "0" {
		check(t, seed.Set("1"))
	}
}

func TestModel(t *testing.T) {
	fixSeed(t)
	domains := []*Domain{newDomain(t), newLockingDomain(t, unlimited), newLockingDomain(t, 2*mib), newLockingDomain(t, 1200*kib)}
	rapid.Check(t, func(t *rapid.T) {
		m := &model{limit: rapid.SampledFrom([]int64{64 * kib, 200 * kib, mib}).Draw(t, "limit")}
		m.domain = domains[rapid.IntRange(0, len(domains)-1).Draw(t, "domain")]
		m.a = NewAllocator(Config{MaxMemory: m.limit})
		defer m.a.Close()
		setCaching(m.a, rapid.Bool().Draw(t, "caching"))
		m.alloc(t)
		for range 4 {
			t.Repeat(map[string]func(*rapid.T){
				"": m.invariants, "alloc": m.alloc, "alloc more": m.alloc, "free": m.free, "begin": m.begin, "begin more": m.begin,
				"lend": m.lend, "extend": m.extend, "end": m.end, "observe": m.observe,
				"register": func(t *rapid.T) { m.add(register(t, m.a, make([]byte, 20*kib)[100:])) },
				"key":      m.key, "key more": m.key, "unpin": func(*rapid.T) { evictable.evict(1) },
				"sweep": func(*rapid.T) { m.a.sweep() },
			})
		}
		for _, h := range m.holds {
			h.use.End()
		}
		for _, al := range m.allocations {
			al.whole.Free()
			check(t, al.whole.Settle(context.Background()))
		}
		check(t, alloc(t, m.a, int(m.limit)).Free())
		check(t, m.a.Close())
		wantEqual(t, "stats", m.a.Stats(), Stats{})
	})
}
