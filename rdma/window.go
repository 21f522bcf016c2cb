package rdma

import (
	"errors"
	"sync"

	"github.com/verbena-rdma/verbena/internal/driver"
)

// Window is a type-2 memory window. An [OpBind] request opens part of a region
// through it, to the peer of that queue pair alone, and [OpInvalidate] shuts it
// again. Closing the queue pair or the region also shuts it.
//
// Rely on its bounds only where [DeviceAttr].SafeWindows is set. Its keys repeat
// after 256 binds, so close it before then if a peer may have kept an old one.
type Window struct {
	life life
	pd   *PD

	// These are guarded by pd.bindings.
	drv driver.Window // nil once closed
	qp  *QP           // of the last bind, which may have been invalidated since
	mr  *MR
}

// keyTag is the part of a window's key that a bind chooses.
const keyTag = 0xff

// NewWindow makes an unbound window.
func (pd *PD) NewWindow() (*Window, error) {
	const op = "create window"
	if pd.isZero() {
		return nil, zeroError(op)
	}
	w := &Window{pd: pd}
	w.life.destroy = func() error { return nil }
	err := pd.dev.create(op, &w.life, &pd.life, func() (err error) {
		if !pd.dev.attr.Windows {
			return unsupported("the device has no type-2 memory windows")
		}
		w.drv, err = pd.drv.NewWindow()
		return err
	})
	if err != nil {
		return nil, err
	}
	return w, nil
}

func (w *Window) isZero() bool { return w == nil || w.pd == nil }

// NextKey returns the key for the window's next bind, to go in that request's
// RemoteKey. Give it to the peer only after the bind, or in a later request.
func (w *Window) NextKey() uint32 {
	if w.isZero() {
		return 0
	}
	w.pd.bindings.mu.Lock()
	defer w.pd.bindings.mu.Unlock()
	if w.drv == nil {
		return 0
	}
	key := w.drv.RemoteKey()
	return key&^keyTag | (key+1)&keyTag
}

// Close revokes the window at once, without a request.
func (w *Window) Close() error {
	if w.isZero() {
		return nil
	}
	w.pd.bindings.mu.Lock()
	err := w.deallocate()
	w.pd.bindings.mu.Unlock()
	if err != nil {
		return w.pd.dev.fail("destroy window", err)
	}
	return w.life.close()
}

func (w *Window) deallocate() error {
	if w.drv == nil {
		return nil
	}
	if err := w.drv.Close(); err != nil {
		return err
	}
	w.drv = nil
	w.attach(nil, nil)
	return nil
}

// attach records the subjects of the window's last bind.
func (w *Window) attach(qp *QP, m *MR) {
	if w.qp != nil {
		delete(w.qp.bound, w)
		delete(w.mr.bound, w)
	}
	w.qp, w.mr = qp, m
	if qp != nil {
		qp.bound.add(w)
		m.bound.add(w)
	}
}

type windowSet map[*Window]struct{}

func (s *windowSet) add(w *Window) {
	if *s == nil {
		*s = make(windowSet)
	}
	(*s)[w] = struct{}{}
}

// bindings guards which of a domain's windows are bound where. A device refuses
// to destroy a region or a queue pair under a bound window.
//
// Locks are taken in the order: a QP's send queue, a region, this.
type bindings struct {
	mu sync.Mutex
}

// revoke unbinds windows by replacing each with a new one, the only way that
// works without a live queue pair. One that cannot be replaced stays closed.
func (b *bindings) revoke(windows *windowSet) error {
	b.mu.Lock()
	defer b.mu.Unlock()
	var failures error
	for w := range *windows {
		if err := w.deallocate(); err != nil {
			failures = errors.Join(failures, err)
		} else if fresh, err := w.pd.drv.NewWindow(); err == nil {
			w.drv = fresh
		}
	}
	return failures
}

// deregister leaves the region's windows alone unless the device objects, as
// they have usually been invalidated and may be about to be bound elsewhere.
func (b *bindings) deregister(m *MR) error {
	err := m.drv.Close()
	b.mu.Lock()
	hasWindows := len(m.bound) > 0
	b.mu.Unlock()
	if err == nil || !hasWindows {
		return err
	}
	if err := b.revoke(&m.bound); err != nil {
		return err
	}
	return m.drv.Close()
}

// postBind posts one bind while neither its window nor its region can be closed.
func (qp *QP) postBind(r *SendRequest) error {
	b := r.Bind
	switch {
	case b == nil || b.Window.isZero() || b.MR.isZero():
		return invalid("OpBind needs Bind, with its Window and MR")
	case b.Window.pd != qp.pd || b.MR.pd != qp.pd:
		return invalid("the window and the region must belong to the queue pair's PD")
	case b.Access&^remoteAccess != 0:
		return invalid("a window takes only remote rights, not %v", b.Access)
	}
	w, m := b.Window, b.MR
	m.mu.Lock()
	defer m.mu.Unlock()
	qp.pd.bindings.mu.Lock()
	defer qp.pd.bindings.mu.Unlock()
	switch {
	case w.drv == nil:
		return explain(ErrClosed, "the window")
	case m.drv == nil:
		return explain(ErrClosed, "the region")
	case (r.RemoteKey^w.drv.RemoteKey())&^keyTag != 0:
		return invalid("RemoteKey %#x is not a key of the window; use its NextKey", r.RemoteKey)
	}
	q := &qp.send
	q.binding = driver.Binding{Window: w.drv, MR: m.drv, Addr: b.Addr, Len: b.Len, Access: driver.Access(b.Access)}
	q.reqs = append(q.reqs[:0], driver.SendRequest{
		ID: r.ID, Op: driver.OpBind, Flags: driver.SendFlags(r.Flags), RemoteKey: r.RemoteKey, Bind: &q.binding,
	})
	if _, err := qp.drv.PostSend(q.reqs); err != nil {
		return err
	}
	w.attach(qp, m)
	return nil
}
