package rpc

import (
	"maps"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// A handler that returns within this is not worth the wake-up of another goroutine.
	quickRun = 10 * time.Microsecond
	// A slow run is forgotten after this many quick ones, and several after at most maxPenalty.
	slowPenalty = 4
	maxPenalty  = 64

	minScratch = 1 << 10
	maxScratch = 1 << 20
)

// methods is a table that is read for every call and seldom written.
type methods struct {
	mu     sync.Mutex
	byName atomic.Pointer[map[string]*method]
}

func (t *methods) find(name []byte) *method {
	if table := t.byName.Load(); table != nil {
		return (*table)[string(name)]
	}
	return nil
}

func (t *methods) set(name string, h Handler) {
	t.mu.Lock()
	defer t.mu.Unlock()
	table := map[string]*method{}
	if old := t.byName.Load(); old != nil {
		table = maps.Clone(*old)
	}
	if delete(table, name); h != nil {
		m := &method{name: name, handler: h}
		m.penalty.Store(slowPenalty)
		m.scratch.Store(minScratch)
		table[name] = m
	}
	t.byName.Store(&table)
}

// method is a handler, and what its recent runs were like.
type method struct {
	name    string
	handler Handler
	penalty atomic.Int32
	scratch atomic.Int32 // the room that its next reply gets
}

func (m *method) quick() bool { return m.penalty.Load() == 0 }

// note records a run. In steady state it writes nothing, and a lost update is harmless.
func (m *method) note(took time.Duration, replySize int) {
	switch p := m.penalty.Load(); {
	case took > quickRun && p < maxPenalty:
		m.penalty.Store(min(p+slowPenalty, maxPenalty))
	case took <= quickRun && p > 0:
		m.penalty.Store(p - 1)
	}
	if want := min(max(replySize, minScratch), maxScratch); bufferClass(want) != bufferClass(int(m.scratch.Load())) {
		m.scratch.Store(int32(want))
	}
}

var epoch = time.Now()

// now reads only the monotonic clock, which is quicker than time.Now.
func now() time.Duration { return time.Since(epoch) }
