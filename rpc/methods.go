package rpc

import (
	"maps"
	"sync"
	"sync/atomic"
	"time"

	"github.com/verbena-rdma/verbena/internal/rpcwire"
)

const (
	// A handler that returns within this is not worth the wake-up of another goroutine.
	quickRun = 10 * time.Microsecond
	// A slow run is forgotten after this many quick ones, and several after at most maxPenalty.
	slowPenalty = 4
	maxPenalty  = 64

	minScratch = 1 << 10
	maxScratch = 1 << 20

	// untriedReply is what a method is expected to return until it has.
	untriedReply = 1 << 20
)

// methods is a table that is read for every call and seldom written. Calls read
// a copy without a lock. After a change, that is made again only once as many
// calls have gone without it as it has entries.
type methods struct {
	snapshot atomic.Pointer[map[string]*method]

	mu     sync.Mutex
	byName map[string]*method
	misses int
}

func (t *methods) find(name []byte) *method {
	if table := t.snapshot.Load(); table != nil {
		return (*table)[string(name)]
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.misses++; t.misses >= len(t.byName) {
		table := maps.Clone(t.byName)
		t.snapshot.Store(&table)
		t.misses = 0
	}
	return t.byName[string(name)]
}

func (t *methods) set(name string, h Handler) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.snapshot.Store(nil)
	if h == nil {
		delete(t.byName, name)
		return
	}
	if t.byName == nil {
		t.byName = map[string]*method{}
	}
	m := &method{name: name, handler: h}
	m.penalty.Store(slowPenalty)
	m.scratch.Store(minScratch)
	m.largest.Store(-1)
	t.byName[name] = m
}

// method is a handler, and what its recent runs were like.
type method struct {
	name    string
	handler Handler
	penalty atomic.Int32
	scratch atomic.Int32 // the room that its next reply gets
	largest atomic.Int32 // about the largest of its last replies; 0 if that is small, and -1 before the first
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
		m.scratch.Store(int32(smallestBuffer << bufferClass(want)))
	}
	largest := int(m.largest.Load())
	next := min(max(replySize, largest-largest/8), maxUnsent)
	if next <= rpcwire.Small {
		next = 0
	}
	if next != largest {
		m.largest.Store(int32(next))
	}
}

func (m *method) tried() bool { return m.largest.Load() >= 0 }

func (m *method) expectedReply() int {
	if largest := m.largest.Load(); largest >= 0 {
		return int(largest)
	}
	return untriedReply
}

var epoch = time.Now()

// now reads only the monotonic clock, which is quicker than time.Now.
func now() time.Duration { return time.Since(epoch) }
