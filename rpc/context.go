package rpc

import (
	"cmp"
	"context"
	"sync"
	"time"

	"github.com/verbena-rdma/verbena/internal/rpcwire"
	"github.com/verbena-rdma/verbena/mr"
	"github.com/verbena-rdma/verbena/runtime"
)

type contextKey struct{}

// ConnFrom returns the connection that a handler's call came on, for Read, Write,
// Lend and Info. Its messages are the server's. Outside a handler it returns nil.
func ConnFrom(ctx context.Context) *runtime.Conn {
	if c, ok := ctx.Value(contextKey{}).(*callContext); ok {
		return c.conn
	}
	return nil
}

// RegionFrom returns what the caller lent with [Client.CallLend], if anything.
// The lease ends when the handler returns. Any request through it that is refused
// or fails, fails the call.
func RegionFrom(ctx context.Context) (mr.RemoteMemoryRegion, bool) {
	if c, ok := ctx.Value(contextKey{}).(*callContext); ok && c.region != nil {
		return *c.region, true
	}
	return mr.RemoteMemoryRegion{}, false
}

// callContext is a handler's context. Most handlers never wait for theirs, so it
// gets its channel and timer only when asked. It is not pooled, since a goroutine
// that the handler started may keep it.
type callContext struct {
	conn     *runtime.Conn
	region   *mr.RemoteMemoryRegion
	headers  rpcwire.Headers // set as the handler starts
	deadline time.Time

	mu     sync.Mutex
	err    error
	signal context.Context // is done once c is
	fire   context.CancelFunc
}

func (c *callContext) Deadline() (time.Time, bool) { return c.deadline, !c.deadline.IsZero() }

func (c *callContext) Value(key any) any {
	if key == (contextKey{}) {
		return c
	}
	return nil
}

func (c *callContext) Err() error {
	if !c.deadline.IsZero() && time.Until(c.deadline) <= 0 {
		c.end(context.DeadlineExceeded)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.err
}

func (c *callContext) Done() <-chan struct{} { return c.watch().Done() }

// AfterFunc lets package context derive from c without starting a goroutine.
func (c *callContext) AfterFunc(f func()) (stop func() bool) { return context.AfterFunc(c.watch(), f) }

func (c *callContext) watch() context.Context {
	c.mu.Lock()
	defer c.mu.Unlock()
	switch {
	case c.signal != nil:
	case c.deadline.IsZero():
		c.signal, c.fire = context.WithCancel(context.Background())
	default:
		c.signal, c.fire = context.WithDeadline(context.Background(), c.deadline)
	}
	if c.err != nil {
		c.fire()
	}
	return c.signal
}

func (c *callContext) end(why error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.signal != nil {
		why = cmp.Or(c.signal.Err(), why) // its deadline may have come first
		c.fire()
	}
	c.err = cmp.Or(c.err, why)
}
