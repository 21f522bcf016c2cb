package rpc

import (
	"sync"

	"github.com/panjf2000/ants/v2"

	"github.com/verbena-rdma/verbena/internal/fifo"
)

const (
	// By default any connection may have the first so many workers. As many again are
	// kept for those that run fewer than defaultFew handlers.
	defaultWorkers = 1024
	defaultFew     = 8
	// Of a number that was configured, at most this part is kept back.
	keptPart = 8
)

// workers bounds the handlers that run at once: each needs a permit. The last
// permits are kept for connections that have few, so that those with many calls
// that wait cannot shut the others out. Its lock is taken after a connection's.
type workers struct {
	pool   *ants.Pool
	shared int // the most that one connection can count on
	extra  int // the permits beyond those
	few    int

	mu     sync.Mutex
	free   int
	idle   int                   // connections with no permit
	modest fifo.List[serverConn] // those that wait, and have few
	busy   fifo.List[serverConn] // the others that wait
}

// seat is a connection's standing among the workers, whose lock guards it.
type seat struct {
	line    fifo.Link[serverConn]
	permits int
	left    bool
}

func newWorkers(configured int) *workers {
	// The pool has no limit of its own: its goroutines also read and write the connections.
	pool, _ := ants.NewPool(-1, ants.WithNonblocking(true)) // only other options can be refused
	w := &workers{pool: pool, shared: configured, few: 1}
	if configured == 0 {
		w.shared, w.extra, w.few = defaultWorkers, defaultWorkers, defaultFew
	}
	w.free = w.shared + w.extra
	return w
}

func (w *workers) start(task func()) {
	if w.pool.Submit(task) != nil { // a connection that has ended may outlast the pool
		go task()
	}
}

// kept is how many permits are only for connections that have few.
func (w *workers) kept() int { return max(w.extra, min(w.idle, w.shared/keptPart)) }

func (w *workers) join() {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.idle++
}

// leave is for a connection that has ended. It may still hold permits.
func (w *workers) leave(sc *serverConn) {
	w.mu.Lock()
	sc.seat.line.Leave()
	if sc.seat.left = true; sc.seat.permits == 0 {
		w.idle--
	}
	w.handOut()
}

// acquire takes a permit, or else puts sc in line for one.
func (w *workers) acquire(sc *serverConn) bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	line, leave := &w.busy, w.kept()
	if sc.seat.permits < w.few {
		line, leave = &w.modest, 0
	}
	if w.free > leave {
		w.take(sc)
		return true
	}
	if sc.seat.line.In() == nil {
		line.Push(&sc.seat.line, sc)
	}
	return false
}

// release gives up one of sc's permits. No connection's lock may be held.
func (w *workers) release(sc *serverConn) {
	w.mu.Lock()
	w.giveBack(sc)
	w.handOut()
}

func (w *workers) take(sc *serverConn) {
	s := &sc.seat
	w.free--
	if s.permits++; s.permits == 1 && !s.left {
		w.idle--
	}
	if s.permits == w.few && s.line.Leave() {
		w.busy.Push(&s.line, sc)
	}
}

func (w *workers) giveBack(sc *serverConn) {
	s := &sc.seat
	w.free++
	if s.permits--; s.permits == 0 && !s.left {
		w.idle++
	}
	if s.permits == w.few-1 && s.line.Leave() {
		w.modest.Push(&s.line, sc)
	}
}

// handOut gives the free permits to the connections in line, and unlocks.
func (w *workers) handOut() {
	for w.free > 0 {
		sc := w.modest.Front()
		if sc == nil && w.free > w.kept() {
			sc = w.busy.Front()
		}
		if sc == nil {
			break
		}
		sc.seat.line.Leave()
		w.take(sc)
		w.mu.Unlock()
		used := sc.usePermit()
		w.mu.Lock()
		if !used {
			w.giveBack(sc)
		}
	}
	w.mu.Unlock()
}
