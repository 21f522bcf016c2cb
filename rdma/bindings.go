package rdma

import (
	"errors"
	"slices"
	"sync"
)

// bindings guards where a domain's windows have been bound, which matters because
// a device refuses to destroy a region or a queue pair under a bound window. Only
// posts are seen here, not their outcomes, so any of those binds may still stand.
//
// Locks are taken in the order: a QP's send queue, a region, this.
type bindings struct {
	mu sync.Mutex
}

// anchor holds the windows that were ever bound to one region or queue pair.
type anchor struct {
	windows map[*Window]struct{}
}

func (a *anchor) attach(w *Window) {
	if a.windows == nil {
		a.windows = make(map[*Window]struct{})
	}
	a.windows[w], w.anchors[a] = struct{}{}, struct{}{}
}

func (a *anchor) detach(w *Window) {
	delete(a.windows, w)
	delete(w.anchors, a)
	if i := slices.Index(w.last[:], a); i >= 0 {
		w.last[i] = nil
	}
}

// reach says which of an anchor's windows to revoke.
type reach uint8

const (
	noWindows reach = iota
	lastBound       // those that have not been bound elsewhere since
	everyWindow
)

// revoke unbinds windows by replacing each with a new one, the only way that
// works without a live queue pair. One that cannot be replaced stays closed.
func (b *bindings) revoke(a *anchor, r reach) (failures error) {
	if r == noWindows {
		return nil
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	for w := range a.windows {
		w.awaitClose()
		if _, attached := a.windows[w]; !attached || r == lastBound && !slices.Contains(w.last[:], a) {
			continue
		}
		if err := w.deallocate(); err != nil {
			failures = errors.Join(failures, err)
		} else if fresh, err := w.pd.drv.NewWindow(); err == nil {
			w.drv = fresh
		}
	}
	return failures
}

// destroy destroys an anchor's owner, on which no more binds can be posted. It
// revokes windows as far as r, and further only while the device objects, as the
// rest are probably in use elsewhere.
func (b *bindings) destroy(a *anchor, r reach, owner interface{ Close() error }) error {
	for ; ; r++ {
		revoked := b.revoke(a, r)
		err := owner.Close()
		if err == nil {
			break
		}
		if r == everyWindow {
			return errors.Join(err, revoked)
		}
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	for w := range a.windows {
		a.detach(w)
	}
	return nil
}
