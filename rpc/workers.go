package rpc

import (
	"sync"

	"github.com/panjf2000/ants/v2"
)

// workers bounds the handlers that run at once: each needs a permit. Its lock is
// taken after a connection's.
type workers struct {
	pool *ants.Pool
	size int

	mu      sync.Mutex
	free    int
	waiting list[serverConn]
}

func (w *workers) start(task func()) {
	if w.pool.Submit(task) != nil { // a connection that has ended may outlast the pool
		go task()
	}
}

// acquire takes a permit, or else puts sc in line for one.
func (w *workers) acquire(sc *serverConn) bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.free > 0 {
		w.free--
		return true
	}
	if sc.line.in == nil {
		w.waiting.push(&sc.line, sc)
	}
	return false
}

// release gives a permit to the first connection in line that can use it.
func (w *workers) release() {
	for {
		w.mu.Lock()
		sc := w.waiting.front()
		if sc == nil {
			w.free++
			w.mu.Unlock()
			return
		}
		sc.line.leave()
		w.mu.Unlock()
		if sc.usePermit() {
			return
		}
	}
}

func (w *workers) leave(sc *serverConn) {
	w.mu.Lock()
	defer w.mu.Unlock()
	sc.line.leave()
}
