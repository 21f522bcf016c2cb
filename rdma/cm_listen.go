package rdma

import (
	"context"
	"errors"
	"net/netip"
	"sync"
	"syscall"

	"github.com/verbena-rdma/verbena/internal/ibv"
)

// CMListener takes connection requests through the kernel's connection manager,
// rdma_cm. It serves the kernel's devices, not soft0.
type CMListener struct {
	id      ibv.CMID
	addr    netip.AddrPort
	events  waiter
	closing sync.Once
}

// ListenCM listens on an address of an RDMA device's network interface. With no
// address, or an unspecified one, it listens on them all; with port 0, on any port.
func ListenCM(addr netip.AddrPort) (*CMListener, error) {
	if !addr.Addr().IsValid() {
		addr = netip.AddrPortFrom(netip.IPv4Unspecified(), addr.Port())
	}
	op := "listen on " + addr.String()
	id, err := ibv.NewCMID()
	if err != nil {
		return nil, &OpError{Op: op, Err: err}
	}
	l := &CMListener{id: id}
	if err = id.Listen(addr); err == nil {
		err = l.events.open(id.FD())
	}
	if err != nil {
		return nil, &OpError{Op: op, Err: errors.Join(explainAddress(err), id.Close())}
	}
	l.addr = id.Where().Local
	return l, nil
}

func explainAddress(err error) error {
	if errors.Is(err, syscall.ENODEV) {
		return explain(err, "no RDMA device has that address, or a route to it")
	}
	return err
}

func (l *CMListener) isZero() bool { return l == nil || !l.addr.IsValid() }

// Addr returns the address that is listened on, with its port.
func (l *CMListener) Addr() netip.AddrPort {
	if l.isZero() {
		return netip.AddrPort{}
	}
	return l.addr
}

// Next waits for a request. The caller answers it with Accept or Reject, and
// closes it; it may outlive the listener.
func (l *CMListener) Next(ctx context.Context) (*CMConn, error) {
	const op = "wait for connection"
	if l.isZero() {
		return nil, zeroError(op)
	}
	var request ibv.CMEvent
	err := l.events.until(ctx, func() (err error) {
		for err == nil && request.Type != ibv.CMRequest {
			if request, err = l.id.NextEvent(); request.Type == ibv.CMDeviceRemoved {
				err = eventError(request)
			}
		}
		return err
	})
	if err != nil {
		return nil, &OpError{Op: op, Err: err}
	}
	c, err := newCMConn(request.Request, cmRequested)
	if err != nil {
		return nil, &OpError{Op: op, Err: err}
	}
	c.place, c.peer = request.Request.Where(), request
	return c, nil
}

// Close ends calls to Next, and refuses the requests that it has not returned.
func (l *CMListener) Close() (err error) {
	if !l.isZero() {
		l.closing.Do(func() { err = errors.Join(l.events.close(), l.id.Close()) })
	}
	return failure("close listener", err)
}
