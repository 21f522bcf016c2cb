package mem

import "math"

// extension lets one hold serve many parts of an allocation, with no lock for each.
type extension struct {
	unopposed bool   // no hold of the allocation had been abandoned when this one began
	keyless   bool   // it will never be pinned
	more      *parts // made on first use
}

type parts struct {
	runs
	hull, bounds extent // of the runs; of what they may be
	gapsAreFree  bool   // or else a later key, on this card or another, would pin them too
}

func (x *extension) isExtended() bool { return x.more != nil && len(x.more.runs) > 0 }

// Extend has a request's hold take in r too, if that costs next to nothing. Otherwise it reports false, and r
// needs a Use of its own. After the last Extend, Seal comes before any other method but End.
func (u *Use) Extend(r *Local) bool {
	if r.b != u.region.b || !r.live() || !u.unopposed {
		return false
	}
	if !u.isExtended() {
		u.beginParts()
	}
	e, m := r.extent(), u.more
	if e.start < m.bounds.start || e.end > m.bounds.end || !m.gapsAreFree && (e.start > m.hull.end || e.end < m.hull.start) {
		return false
	}
	m.hull.start, m.hull.end = min(m.hull.start, e.start), max(m.hull.end, e.end)
	if last := &m.runs[len(m.runs)-1]; last.end == e.start {
		last.end = e.end
	} else {
		m.runs = append(m.runs, e)
	}
	return true
}

func (u *Use) beginParts() {
	if u.more == nil {
		u.more = new(parts)
	}
	m := u.more
	m.runs, m.hull, m.bounds = append(m.runs, u.held), u.held, extent{0, math.MaxUint64}
	if m.gapsAreFree = u.keyless && !u.region.b.isDMABuf(); u.pin != nil {
		m.bounds, m.gapsAreFree = u.pin.extent, m.gapsAreFree || !u.pin.scarce
	}
}

// Seal has others wait for the parts that Extend took in, and not for the bytes between them.
func (u *Use) Seal() {
	if !u.isExtended() {
		return
	}
	b := u.region.b
	b.mu.Lock()
	defer b.mu.Unlock()
	x := u.index
	u.unindex()
	if u.held, u.only = u.more.hull, &u.more.runs; x != nil {
		x.add(u)
	}
}
