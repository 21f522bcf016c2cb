package mem

import "time"

// sweepInterval is the time between sweeps. A slab or a page is returned by the
// second one that finds it free.
const sweepInterval = 750 * time.Millisecond

func everySlab(*slab) bool { return true }

// scheduleSweep is called when there is something to return.
func (a *Allocator) scheduleSweep() {
	if !a.sweepDue.Load() && !a.closed.Load() && !a.sweepDue.Swap(true) {
		a.sweeper.Reset(sweepInterval)
	}
}

// sweep empties the caches, releases the slabs that have stayed idle, or after
// Close every idle one, and returns the pages that have stayed free.
func (a *Allocator) sweep() {
	a.sweeping.Lock()
	defer a.sweeping.Unlock()
	a.sweepDue.Store(false)
	a.flushCaches()
	release(a.heap.evict(func(sl *slab) bool { return a.closed.Load() || sl.idleSince < a.heap.sweeps }))
	if a.heap.trim() {
		a.scheduleSweep()
	}
	a.heap.endTenancies()
}

// slabIdled arranges for an idle slab's release, and does not wait for a device.
func (a *Allocator) slabIdled() {
	if !a.closed.Load() {
		a.scheduleSweep()
		return
	}
	for _, sl := range a.heap.evict(everySlab) {
		if !sl.everRegistered.Load() {
			sl.release()
		} else {
			go sl.release()
		}
	}
}

func release(slabs []*slab) {
	for _, sl := range slabs {
		sl.release()
	}
}

// release deregisters an evicted slab and returns its pages. If a device will
// not let go of it, its addresses are never used again.
func (sl *slab) release() {
	err := sl.deregisterUnused()
	discard(sl.mapping)
	if err == nil {
		addresses.put(sl.mapping)
	}
}
