package conn

import (
	"math"

	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/rdma"
)

const (
	// A window has 256 keys, and is retired before an old one could work again.
	maxBinds        = 250
	maxSpareWindows = 64
	maxWindowSize   = math.MaxInt32
)

type window struct {
	*rdma.Window
	binds int
}

// makeKey readies the device's side of a lease: a window where the device
// enforces their bounds, and otherwise a registration of just those bytes.
func (c *Conn) makeKey(l *Lease, a mem.Access) (err error) {
	if l.token.Len == 0 {
		return nil
	}
	if a&mem.Read != 0 {
		l.deviceAccess |= rdma.RemoteRead
	}
	if a&mem.Write != 0 {
		l.deviceAccess |= rdma.RemoteWrite
	}
	if a&mem.Atomic != 0 {
		l.deviceAccess |= rdma.RemoteAtomic
	}
	// No window can bind to memory that the device may not write.
	if c.device.hasWindows(a&mem.Atomic != 0) && l.token.Len <= maxWindowSize && !l.hold.ReadOnly() {
		// Without a parent, a registration may still do: one that only reads pins more kinds of memory.
		if l.parent, err = l.hold.MR(c.device.domain); err == nil {
			l.window = c.takeWindow()
		}
		if l.window != nil {
			l.window.binds++
			l.token.Key = l.window.NextKey()
			return nil
		}
	}
	access := l.deviceAccess
	if a != mem.Read {
		access |= rdma.LocalWrite
	}
	if l.own, err = c.device.domain.RegisterLease(l.hold.Bytes(), access); err == nil {
		l.token.Key = l.own.RemoteKey()
	}
	return err
}

// takeWindow returns nil if the device has run out of windows.
func (c *Conn) takeWindow() *window {
	c.mu.Lock()
	if n := len(c.spareWindows); n > 0 && c.state == open {
		w := c.spareWindows[n-1]
		c.spareWindows = c.spareWindows[:n-1]
		c.mu.Unlock()
		return w
	}
	c.mu.Unlock()
	w, err := c.device.pd.NewWindow()
	if err != nil {
		return nil
	}
	return &window{Window: w}
}

// retireKey destroys the key of a lease that the peer has finished with.
func (c *Conn) retireKey(l *Lease) {
	l.state = retiring
	switch {
	case c.state >= ending: // the teardown does it
	case l.window != nil:
		c.keyWork.Push(l)
	case l.own != nil:
		// Deregistering is too slow for a goroutine that is polling.
		c.helpers.Go(func() {
			l.destroyKey()
			c.mu.Lock()
			c.endLease(l)
			c.pump() // an AllocAsk may have waited for it
			c.unlock()
		})
	default:
		c.endLease(l)
	}
}

func (l *Lease) destroyKey() {
	if l.window != nil {
		_ = l.window.Close()
	}
	if l.own != nil {
		l.conn.destroy(l.own)
	}
}

func (c *Conn) postKeyWork() {
	for c.keyWork.Len() > 0 && c.sq.used < c.sq.depth-leftByMessages && c.state < ending {
		l := c.keyWork.Pop()
		ws := []rdma.SendRequest{{Op: rdma.OpInvalidate, Flags: rdma.Signaled, RemoteKey: l.token.Key}}
		if l.state == binding {
			ws[0].Op, ws[0].Bind = rdma.OpBind, &rdma.Binding{
				Window: l.window.Window, MR: l.parent, Addr: l.token.Addr, Len: uint64(l.token.Len), Access: l.deviceAccess,
			}
		}
		c.book(&c.sq.one[0], nil, true).lease = l
		// This goes through package rdma, which keeps track of where windows are bound.
		ws[0].ID, c.unflushed = c.sq.lastID, c.link != nil
		if _, err := c.main.PostSend(ws); err != nil {
			c.lose(err)
		}
	}
}

func (c *Conn) keyWorkDone(l *Lease) {
	switch {
	case c.state >= ending:
	case l.state == binding:
		c.publish(l)
	default:
		if l.window.binds < maxBinds && len(c.spareWindows) < maxSpareWindows {
			c.spareWindows = append(c.spareWindows, l.window)
		} else {
			c.discardWindow(l.window)
		}
		l.window = nil
		c.endLease(l)
	}
}

// discardWindow closes an unbound window, which is too slow for a goroutine that is polling.
func (c *Conn) discardWindow(w *window) {
	c.helpers.Go(func() {
		c.device.closingWindow.Lock()
		defer c.device.closingWindow.Unlock()
		_ = w.Close()
	})
}
