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
}

const (
	closedBit = 1
	oneHold   = 2
)

// hold fails once the object is closed.
func (l *life) hold() bool {
	for {
		s := l.state.Load()
		if s&closedBit != 0 {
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
	if l.state.Or(closedBit) != 0 {
		return nil
	}
	return l.end()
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

// abandon gives up an object that could not be made.
func (l *life) abandon(cause error) error {
	if err := l.disown(); err != nil {
		return errors.Join(cause, err)
	}
	return cause
}
