package rdma

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"net/netip"
	"sync"
	"syscall"

	"github.com/verbena-rdma/verbena/internal/ibv"
)

type cmState uint8

const (
	cmResolved  cmState = iota // waits for Connect
	cmRequested                // waits for Accept or Reject
	cmConnecting
	cmConnected
	cmEnded
	cmClosed
)

// CMConn is one end of a connection that is made through rdma_cm. It connects an
// ordinary RC queue pair, which stays the caller's to close.
type CMConn struct {
	id      ibv.CMID
	place   ibv.CMPlace
	events  waiter
	done    chan struct{}
	watcher sync.WaitGroup
	closing sync.Once

	mu    sync.Mutex // also guards calls on id
	state cmState
	peer  ibv.CMEvent // the last that carried the peer's parameters
	qp    *QP
}

// newCMConn owns id, even if it fails.
func newCMConn(id ibv.CMID, state cmState) (*CMConn, error) {
	c := &CMConn{id: id, state: state, done: make(chan struct{})}
	if err := c.events.open(id.FD()); err != nil {
		return nil, errors.Join(err, id.Close())
	}
	return c, nil
}

// ResolveCM finds the device that reaches remote, from the address local unless
// that is zero. The caller makes a queue pair on that device, and calls Connect.
func ResolveCM(ctx context.Context, local netip.Addr, remote netip.AddrPort) (*CMConn, error) {
	c, err := resolveCM(ctx, local, remote)
	return c, failure("resolve "+remote.String(), err)
}

func resolveCM(ctx context.Context, local netip.Addr, remote netip.AddrPort) (*CMConn, error) {
	if !remote.IsValid() || remote.Port() == 0 {
		return nil, invalid("the peer needs an address and a port")
	}
	id, err := ibv.NewCMID()
	if err != nil {
		return nil, err
	}
	c, err := newCMConn(id, cmResolved)
	if err != nil {
		return nil, err
	}
	const tries = 20
	for range tries {
		if err = id.ResolveAddr(local, remote); err == nil {
			_, err = c.await(ctx, ibv.CMAddrResolved)
		}
		if !errors.Is(err, syscall.ETIMEDOUT) {
			break
		}
	}
	if err != nil {
		return nil, errors.Join(explainAddress(err), c.Close())
	}
	c.place = id.Where()
	return c, nil
}

func (c *CMConn) isZero() bool { return c == nil || c.id == nil }

func (c *CMConn) where() ibv.CMPlace {
	if c.isZero() {
		return ibv.CMPlace{}
	}
	return c.place
}

// DeviceName names the device on which the connection's queue pair must be made.
func (c *CMConn) DeviceName() string { return c.where().Device }

// LocalAddr returns this end's address.
func (c *CMConn) LocalAddr() netip.AddrPort { return c.where().Local }

// RemoteAddr returns the peer's address.
func (c *CMConn) RemoteAddr() netip.AddrPort { return c.where().Remote }

// PrivateData returns a copy of what the peer gave to Connect, or after Connect,
// what it gave to Accept or Reject. InfiniBand and RoCE pad it with zeros, so it
// should encode its own length.
func (c *CMConn) PrivateData() []byte {
	if c.isZero() {
		return nil
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	return bytes.Clone(c.peer.Private)
}

// Done is closed once the connection has ended or failed, on either side's
// account. Its queue pair is then in [StateError], and its requests flush.
func (c *CMConn) Done() <-chan struct{} {
	if c.isZero() {
		return nil
	}
	return c.done
}

func (c *CMConn) fail(op string, err error) error {
	if err == nil {
		return nil
	}
	return &OpError{Op: op + " " + c.place.Remote.String(), Device: c.place.Device, Err: err}
}

// use calls the identifier, unless the connection has ended.
func (c *CMConn) use(verb func() error) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	switch c.state {
	case cmClosed:
		return ErrClosed
	case cmEnded:
		return explain(syscall.ENOTCONN, "the connection has ended")
	default:
		return verb()
	}
}

// await returns the next event that is want, or the error of one that rules it out.
func (c *CMConn) await(ctx context.Context, want ibv.CMEventType) (e ibv.CMEvent, err error) {
	next := func() (err error) {
		e, err = c.id.NextEvent()
		return err
	}
	err = c.events.until(ctx, func() error {
		for {
			if err := c.use(next); err != nil || e.Type == want {
				return err
			}
			if err := eventError(e); err != nil {
				return err
			}
		}
	})
	return e, err
}

// InfiniBand's reason for rejecting a request to a port on which nobody listens.
const rejectedNoListener = 8

// eventError returns nil for an event that is not a failure.
func eventError(e ibv.CMEvent) error {
	errno := syscall.ECONNABORTED
	if e.Status < 0 {
		errno = syscall.Errno(-e.Status)
	}
	switch e.Type {
	case ibv.CMAddrError:
		return explain(errno, "the address cannot be resolved")
	case ibv.CMRouteError:
		return explain(errno, "there is no route")
	case ibv.CMConnectError:
		return explain(errno, "the connection could not be made")
	case ibv.CMUnreachable:
		return explain(errno, "the peer does not answer")
	case ibv.CMRejected:
		if e.Status == rejectedNoListener {
			return explain(syscall.ECONNREFUSED, "nobody listens there")
		}
		return explain(syscall.ECONNREFUSED, "the peer rejected the connection (reason %d)", e.Status)
	case ibv.CMDisconnected:
		return explain(syscall.ECONNRESET, "the peer disconnected")
	case ibv.CMDeviceRemoved:
		return explain(syscall.ENODEV, "the device was removed")
	default:
		return nil
	}
}

// Reject refuses a request, with up to 148 bytes of private data for the peer.
func (c *CMConn) Reject(private []byte) error {
	const op = "reject"
	if c.isZero() {
		return zeroError(op)
	}
	return c.fail(op, c.use(func() error {
		if err := cmp.Or(c.expect(cmRequested), checkPrivate(private, maxRejectData)); err != nil {
			return err
		}
		return errors.Join(c.id.Reject(private), c.end())
	}))
}

// Disconnect ends the connection on both sides, and fails their queue pairs:
// wait first for the completions of requests that matter. It does not wait for
// the peer, and does nothing if the connection has already ended.
func (c *CMConn) Disconnect() error {
	const op = "disconnect from"
	if c.isZero() {
		return zeroError(op)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.state < cmConnected {
		return c.fail(op, explain(syscall.ENOTCONN, "it is not connected yet"))
	}
	return c.fail(op, c.end())
}

// end is called with c.mu held.
func (c *CMConn) end() (err error) {
	if c.state >= cmEnded {
		return nil
	}
	if c.state == cmConnected {
		// EINVAL: the kernel has already finished with the connection.
		if err = c.id.Disconnect(); errors.Is(err, syscall.EINVAL) {
			err = nil
		}
	}
	if c.qp != nil {
		if failed := c.qp.Fail(); !errors.Is(failed, ErrClosed) {
			err = errors.Join(err, failed)
		}
	}
	c.state = cmEnded
	close(c.done)
	return err
}

// watch ends the connection when the peer or the device does.
func (c *CMConn) watch() {
	_, _ = c.await(context.Background(), ibv.CMDisconnected) // any outcome is the end
	c.mu.Lock()
	defer c.mu.Unlock()
	_ = c.end() // nobody is left to tell
}

// Close disconnects, or refuses a request that was not answered, and ends a
// Connect or Accept. On iWARP the kernel makes it wait for the answer to a
// Connect that was abandoned, or for that to time out.
func (c *CMConn) Close() (err error) {
	if c.isZero() {
		return nil
	}
	c.closing.Do(func() {
		c.mu.Lock()
		err = c.end()
		c.state = cmClosed
		c.mu.Unlock()
		err = errors.Join(err, c.events.close())
		c.watcher.Wait()
		err = errors.Join(err, c.id.Close())
	})
	return c.fail("close connection to", err)
}
