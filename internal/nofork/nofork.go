// Package nofork keeps registrations from splitting the process's mappings.
//
// Before Linux 5.13, a fork may make registered pages copy-on-write, and the
// parent's next store then moves it to a page that the card does not see. os/exec
// shares the address space and copies nothing, unless it is asked for a user
// namespace; then it forks, as C can. So libibverbs is told to keep its queues and
// each registration from children, which splits a mapping at both ends. But it counts
// references, so inside a range that it already keeps, a registration changes nothing.
package nofork

import (
	"os"
	"sync"
)

// Keeper keeps n bytes from children, until the function that it returns is called.
// That is nil if it could not.
type Keeper func(start, n uintptr) (release func())

var state struct {
	mu      sync.Mutex
	decided bool
	keep    Keeper
	waiting map[*Range]struct{} // for the decision
}

// Decide is called before a kernel device registers anything, with nil if the kernel
// needs no help. Only the first call counts.
func Decide(keep Keeper) {
	state.mu.Lock()
	defer state.mu.Unlock()
	if state.decided {
		return
	}
	state.decided, state.keep = true, keep
	for r := range state.waiting {
		if keep != nil {
			r.release = keep(r.start, r.n)
		}
	}
	state.waiting = nil
}

// Range is memory in which there may be many registrations.
type Range struct {
	start, n uintptr
	release  func()
}

// Enclose takes only the pages that lie wholly in the n bytes, since a child may need what
// shares the others. They must stay mapped until Release. The result may be nil.
func Enclose(first uintptr, n int) *Range {
	mask := uintptr(os.Getpagesize() - 1)
	start, end := (first+mask)&^mask, (first+uintptr(n))&^mask
	if start >= end {
		return nil
	}
	state.mu.Lock()
	defer state.mu.Unlock()
	if state.decided && state.keep == nil {
		return nil
	}
	r := &Range{start: start, n: end - start}
	if state.decided {
		r.release = state.keep(r.start, r.n)
		return r
	}
	if state.waiting == nil {
		state.waiting = make(map[*Range]struct{})
	}
	state.waiting[r] = struct{}{}
	return r
}

// Release lets children have the pages again, except for those still registered.
func (r *Range) Release() {
	if r == nil {
		return
	}
	state.mu.Lock()
	defer state.mu.Unlock()
	delete(state.waiting, r)
	if r.release != nil {
		r.release()
		r.release = nil
	}
}
