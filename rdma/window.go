package rdma

import (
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
	drv     driver.Window // nil once closed
	busy    chan struct{} // set during inDriver, and closed after
	anchors map[*anchor]struct{}

	// These are of its last bind, and guarded likewise.
	last        [2]*anchor // the queue pair and the region
	through     *QP
	invalidated bool // a request for that has been posted
}

// keyTag is the part of a window's key that a bind chooses.
const keyTag = 0xff

// NewWindow makes an unbound window.
func (pd *PD) NewWindow() (*Window, error) {
	const op = "create window"
	if pd.isZero() {
		return nil, zeroError(op)
	}
	w := &Window{pd: pd, anchors: make(map[*anchor]struct{})}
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
	if w.awaitDriver(); w.drv == nil {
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

// awaitDriver gives up the bindings' lock until inDriver has returned.
func (w *Window) awaitDriver() {
	for w.busy != nil {
		done := w.busy
		w.pd.bindings.mu.Unlock()
		<-done
		w.pd.bindings.mu.Lock()
	}
}

// inDriver gives up the bindings' lock for a call, and keeps the window as it is.
// On a card the call is a firmware command, which must not hold up the domain's binds.
func (w *Window) inDriver(call func() error) error {
	w.busy = make(chan struct{})
	w.pd.bindings.mu.Unlock()
	err := call()
	w.pd.bindings.mu.Lock()
	close(w.busy)
	w.busy = nil
	return err
}

func (w *Window) deallocate() error {
	if w.awaitDriver(); w.drv == nil {
		return nil
	}
	delete(w.pd.bindings.byKey, w.drv.RemoteKey()&^keyTag) // first, as another window may get the key
	if err := w.inDriver(w.drv.Close); err != nil {
		return err
	}
	w.drv = nil
	for a := range w.anchors {
		a.detach(w)
	}
	return nil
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
	w.awaitDriver()
	switch {
	case w.drv == nil:
		return explain(ErrClosed, "the window")
	case m.drv == nil:
		return explain(ErrClosed, "the region")
	case (r.RemoteKey^w.drv.RemoteKey())&^keyTag != 0:
		return invalid("RemoteKey %#x is not a key of the window; use its NextKey", r.RemoteKey)
	}
	if err := m.checkBinding(b); err != nil {
		return err
	}
	q := &qp.send
	q.binding = driver.Binding{Window: w.drv, MR: m.drv, Addr: b.Addr, Len: b.Len, Access: driver.Access(b.Access)}
	q.reqs = append(q.reqs[:0], driver.SendRequest{
		ID: r.ID, Op: driver.OpBind, Flags: driver.SendFlags(r.Flags), RemoteKey: r.RemoteKey, Bind: &q.binding,
	})
	if _, err := qp.drv.PostSend(q.reqs); err != nil {
		return err
	}
	qp.pd.bindings.noteBind(w, qp, m)
	return nil
}

// checkBinding refuses what mlx5 would bind without a check. It takes a length
// of 0 as an invalidation.
func (m *MR) checkBinding(b *Binding) error {
	off, size := b.Addr-m.Addr(), uint64(m.len)
	switch {
	case m.access&WindowBind == 0:
		return invalid("the region was not registered with WindowBind")
	case b.Access&(RemoteWrite|RemoteAtomic) != 0 && m.access&LocalWrite == 0:
		return invalid("a window with %v needs a region with LocalWrite", b.Access)
	case b.Len == 0 || off > size || b.Len > size-off:
		return invalid("a window of %d bytes at offset %d is empty, or outside the region's %d", b.Len, int64(off), size)
	}
	return nil
}
