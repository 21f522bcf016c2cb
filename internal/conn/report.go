package conn

import (
	"time"

	"github.com/verbena-rdma/verbena/internal/engine"
	"github.com/verbena-rdma/verbena/internal/observe"
	"github.com/verbena-rdma/verbena/internal/rail"
)

// Report is Stats for one connection. Once it is final, nothing changes again.
func (c *Conn) Report() (s Stats, final bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	s.addConn(c)
	return s, c.life.released
}

// Conns returns the connections whose reports are not final.
func (e *Env) Conns() []*Conn {
	conns, _ := e.snapshot()
	return conns
}

// stopwatch is the uptime at which a request became live, or 0 if nobody was observing.
type stopwatch time.Duration

func (w *stopwatch) start(hooks *observe.Hooks) {
	if hooks.Runtime.Load() != nil {
		*w = stopwatch(engine.Uptime())
	}
}

func (w stopwatch) stop(c *Conn, op *rail.Op) {
	if w != 0 {
		w.report(c, op)
	}
}

func (w stopwatch) report(c *Conn, op *rail.Op) {
	kind := observe.Atomic
	switch op.Kind {
	case rail.Send:
		kind = observe.Send
	case rail.Read:
		kind = observe.Read
	case rail.Write:
		kind = observe.Write
	}
	c.env.Hooks.Runtime.Load().Finished(c.terms.Transport, kind, engine.Uptime()-time.Duration(w), op.Err != nil)
}
