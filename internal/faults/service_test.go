package faults

import (
	"context"
	"errors"
	"sync"
	"testing"

	"github.com/verbena-rdma/verbena/internal/testenv"
	"github.com/verbena-rdma/verbena/mr"
	"github.com/verbena-rdma/verbena/runtime"
)

const scratchSize = 256 << 10

// serve lends its peer a scratch region, and then echoes messages until the connection ends.
func serve(rt *runtime.Runtime, c *runtime.Conn) {
	defer c.Close()
	ctx := context.Background()
	scratch, err := rt.Alloc(scratchSize)
	if err != nil {
		return
	}
	defer scratch.Free()
	lease, err := c.Lend(ctx, scratch, mr.Read|mr.Write, 0)
	if err == nil {
		err = c.SendBytes(ctx, lease.Token())
	}
	for err == nil {
		var m mr.LocalMemoryRegion
		if m, err = c.Recv(ctx); err == nil {
			err = errors.Join(c.Send(ctx, m), m.Free())
		}
	}
}

// serveAll serves every connection, and returns once l and all of them have ended.
func serveAll(rt *runtime.Runtime, l *runtime.Listener) {
	var served sync.WaitGroup
	defer served.Wait()
	for {
		c, err := l.Accept(context.Background())
		if err != nil {
			return
		}
		served.Go(func() { serve(rt, c) })
	}
}

// startServer serves l until the test ends, and returns its address.
func startServer(t testing.TB, rt *runtime.Runtime, l *runtime.Listener) string {
	var server sync.WaitGroup
	server.Go(func() { serveAll(rt, l) })
	t.Cleanup(func() {
		_ = rt.Close()
		server.Wait()
	})
	return l.Addr().String()
}

// client is the peer of serve.
type client struct {
	*runtime.Conn
	rt      *runtime.Runtime
	scratch mr.RemoteMemoryRegion
}

func newClient(ctx context.Context, rt *runtime.Runtime, c *runtime.Conn) (*client, error) {
	token := make([]byte, 64)
	n, err := c.RecvInto(ctx, token)
	if err != nil {
		return nil, err
	}
	scratch, err := c.Borrow(token[:n])
	return &client{c, rt, scratch}, err
}

func greet(t testing.TB, rt *runtime.Runtime, c *runtime.Conn) *client {
	t.Helper()
	cl, err := newClient(testenv.Context(t), rt, c)
	check(t, err)
	return cl
}

var roundSizes = [...]int{64, 3000, 50_000, 0, scratchSize, 20_000}

// round sends a message, writes and reads, and compares what comes back.
func (c *client) round(ctx context.Context, i int) error {
	data := noise(i, roundSizes[i%len(roundSizes)])
	if err := c.echo(ctx, data); err != nil {
		return err
	}
	return c.writeAndRead(ctx, c.scratch, data)
}

func (c *client) echo(ctx context.Context, data []byte) error {
	if err := c.SendBytes(ctx, data); err != nil {
		return err
	}
	m, err := c.Recv(ctx)
	if err != nil {
		return err
	}
	defer m.Free()
	return compare(m.Bytes(), data)
}

func (c *client) writeAndRead(ctx context.Context, remote mr.RemoteMemoryRegion, data []byte) error {
	buf, err := c.rt.Alloc(len(data))
	if err != nil {
		return err
	}
	defer buf.Free()
	copy(buf.Bytes(), data)
	if err := c.Write(ctx, remote, buf); err != nil {
		return err
	}
	clear(buf.Bytes())
	if err := c.Read(ctx, remote, buf); err != nil {
		return err
	}
	return compare(buf.Bytes(), data)
}

// wantWorking runs a round of every size.
func (c *client) wantWorking(t testing.TB) {
	t.Helper()
	for i := range roundSizes {
		check(t, c.round(testenv.Context(t), i))
	}
}

// useAndClose shows that a new connection to serve works.
func useAndClose(t testing.TB, rt *runtime.Runtime, c *runtime.Conn) {
	t.Helper()
	greet(t, rt, c).wantWorking(t)
	check(t, c.Close())
}
