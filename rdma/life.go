package rdma

import (
	"errors"
	"sync/atomic"
)

// life destroys an object once it is closed and nothing holds it. Children hold
// their parents, and a call that is not on the data path holds its receiver.
type life struct {
	state   atomic.Int64 // holds<<1 | closed
	destroy func() error
	parents []*life

	// An open child can keep its parent supplying what it needs in order to be of
	// use: a PD its device's CQs, and a queue its PD's registrations.
	supplier   *life
	dependants atomic.Int32
}

const (
	closedBit = 1
	oneHold   = 2
)

// hold fails once the object is closed.
func (l *life) hold() bool { return l.take(false) }

// holdToSupply is hold, but works after Close while a dependant is open.
func (l *life) holdToSupply() bool { return l.take(l.dependants.Load() > 0) }

func (l *life) take(evenClosed bool) bool {
	for {
		s := l.state.Load()
		if s == closedBit || s&closedBit != 0 && !evenClosed {
			return false
		}
		if l.state.CompareAndSwap(s, s+oneHold) {
			return true
		}
	}
}

func (l *life) release() error {
	if l.state.Add(-oneHold) != closedBit {
		return nil
	}
	return l.end()
}

// done ends a call's own hold. If that call outlasted Close, nobody is left to
// hear how the destruction went.
func (l *life) done() { _ = l.release() }

func (l *life) closed() bool { return l.state.Load()&closedBit != 0 }

func (l *life) close() error {
	before := l.state.Or(closedBit)
	if before&closedBit == 0 && l.supplier != nil {
		l.supplier.dependants.Add(-1)
	}
	if before != 0 {
		return nil
	}
	return l.end()
}

// dependOn keeps parent supplying until the object, which is new, is closed.
func (l *life) dependOn(parent *life) {
	l.supplier = parent
	parent.dependants.Add(1)
}

// end keeps the parents if the device refuses, since the object still uses them.
func (l *life) end() error {
	if err := l.destroy(); err != nil {
		return err
	}
	return l.disown()
}

// adopt holds parent for as long as the object lives.
func (l *life) adopt(parent *life) bool {
	if !parent.hold() {
		return false
	}
	l.parents = append(l.parents, parent)
	return true
}

func (l *life) disown() error {
	var err error
	for _, parent := range l.parents {
		err = errors.Join(err, parent.release())
	}
	l.parents = nil
	return err
}
