package main

import (
	"bytes"
	"context"
	"errors"
	"sync"
	"sync/atomic"

	"github.com/verbena-rdma/verbena/mr"
	"github.com/verbena-rdma/verbena/rpc"
	"github.com/verbena-rdma/verbena/runtime"
)

const maxHints = 4096

// ErrNotFound means that a key was never put, or was deleted or evicted.
var ErrNotFound = errors.New("no such key")

// Client uses a cache. Its methods are safe for concurrent use, and linearizable.
type Client struct {
	rt    *runtime.Runtime
	rpc   *rpc.Client
	arena atomic.Pointer[arenaView]

	mu    sync.Mutex
	hints map[string]location // where hot keys were last seen
}

// arenaView is the server's arena, as one connection may read it.
type arenaView struct {
	conn   *runtime.Conn
	region mr.RemoteMemoryRegion
}

// Dial connects to a server. After a loss, the client connects again by itself.
func Dial(ctx context.Context, rt *runtime.Runtime, addr string) (*Client, error) {
	c, err := rpc.Dial(ctx, rt, addr)
	if err != nil {
		return nil, err
	}
	return &Client{rt: rt, rpc: c, hints: map[string]location{}}, nil
}

// Close fails the calls that are under way.
func (c *Client) Close() error { return c.rpc.Close() }

// Put stores a copy of value. If the error matches runtime.ErrInFlight, it may or may not have.
func (c *Client) Put(ctx context.Context, key string, value []byte) error {
	c.forget(key)
	buf, err := c.rt.Alloc(len(value))
	if err != nil {
		return err
	}
	defer buf.Free() // safe even while the server still reads it
	copy(buf.Bytes(), value)
	_, err = c.rpc.CallLend(ctx, methodPut, []byte(key), nil, buf, mr.Read)
	return err
}

// Delete removes key, if it is there.
func (c *Client) Delete(ctx context.Context, key string) error {
	c.forget(key)
	_, err := c.rpc.Call(ctx, methodDelete, []byte(key), nil)
	return err
}

// Get returns key's value, or ErrNotFound.
func (c *Client) Get(ctx context.Context, key string) ([]byte, error) {
	at, hinted := c.hint(key)
	if hinted {
		// Whatever is wrong, the server can put it right or say so.
		if value, err := c.readDirectly(ctx, at); err == nil {
			return value, nil
		}
		c.forget(key)
	}
	// The first call may only find out how much room the value needs, and the value
	// may have grown by the next.
	for {
		room := int(at.Size)
		value, found, err := c.fetch(ctx, key, room)
		if remote, ok := errors.AsType[*rpc.RemoteError](err); ok && remote.Code == codeNotFound {
			return nil, ErrNotFound
		} else if err != nil {
			return nil, err
		}
		if at = found; uint64(len(value)) == at.Size {
			c.remember(key, at)
			return value, nil
		}
	}
}

// fetch asks the server for a value. A large one comes only if it fits in room.
func (c *Client) fetch(ctx context.Context, key string, room int) (value []byte, at location, err error) {
	var reply []byte
	var buf mr.LocalMemoryRegion
	if room <= maxInline {
		reply, err = c.rpc.Call(ctx, methodGet, []byte(key), nil)
	} else if buf, err = c.rt.Alloc(room); err == nil {
		defer buf.Free()
		reply, err = c.rpc.CallLend(ctx, methodGet, []byte(key), nil, buf, mr.Write)
	}
	if err == nil {
		at, value, err = parseLocation(reply)
	}
	if err == nil && at.Size > maxInline && at.Size <= uint64(buf.Len()) {
		value = bytes.Clone(buf.Bytes()[:at.Size])
	}
	return value, at, err
}

var errStale = errors.New("the record was replaced, evicted or torn")

// readDirectly fetches a value with a one-sided read, which no handler sees.
func (c *Client) readDirectly(ctx context.Context, at location) ([]byte, error) {
	arena, err := c.borrowArena(ctx)
	if err != nil {
		return nil, err
	}
	record, err := arena.region.Slice(int(at.Offset), stampSize+int(at.Size))
	if err != nil {
		return nil, err
	}
	buf, err := c.rt.Alloc(record.Len())
	if err != nil {
		return nil, err
	}
	defer buf.Free()
	if err := arena.conn.Read(ctx, record, buf); err != nil {
		return nil, err
	}
	if !at.matches(buf.Bytes()) {
		return nil, errStale
	}
	return bytes.Clone(buf.Bytes()[stampSize:]), nil
}

// borrowArena asks for a token once on each connection, since a token is good on no other.
func (c *Client) borrowArena(ctx context.Context) (*arenaView, error) {
	conn, err := c.rpc.Conn(ctx)
	if err != nil {
		return nil, err
	}
	if view := c.arena.Load(); view != nil && view.conn == conn {
		return view, nil
	}
	token, err := c.rpc.Call(ctx, methodArena, nil, nil)
	if err != nil {
		return nil, err
	}
	region, err := conn.Borrow(token)
	if err != nil {
		return nil, err
	}
	view := &arenaView{conn, region}
	c.arena.Store(view)
	return view, nil
}

func (c *Client) hint(key string) (location, bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	at, ok := c.hints[key]
	return at, ok
}

func (c *Client) forget(key string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(c.hints, key)
}

func (c *Client) remember(key string, at location) {
	if !at.Hot {
		return
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	for victim := range c.hints {
		if len(c.hints) < maxHints {
			break
		}
		delete(c.hints, victim)
	}
	c.hints[key] = at
}
