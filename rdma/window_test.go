//go:build linux

package rdma_test

import (
	"errors"
	"syscall"
	"testing"

	"github.com/verbena-rdma/verbena/rdma"
)

const windowStart, windowLen = 4096, 1024

// lender has opened a window on part of its buffer to the borrower.
type lender struct {
	*end
	borrower *end
	window   *rdma.Window
	key      uint32
}

// withWindow runs test if the device has windows, and otherwise checks the refusal.
func withWindow(t *testing.T, test func(l *lender)) {
	t.Helper()
	a, b := pair(t, rdma.QPConfig{})
	if !b.dev.Attr().Windows {
		_, err := b.pd.NewWindow()
		refused(t, err, errors.ErrUnsupported, "windows")
		return
	}
	b.mr = b.register(b.buf, rdma.LocalWrite|rdma.WindowBind)
	l := &lender{end: b, borrower: a, window: own(b.pd.NewWindow())(t)}
	fill(a.buf, 1)
	l.bind(rdma.RemoteRead | rdma.RemoteWrite)
	test(l)
}

func (l *lender) binding(a rdma.Access) rdma.SendRequest {
	return rdma.SendRequest{Op: rdma.OpBind, RemoteKey: l.window.NextKey(), Bind: &rdma.Binding{
		Window: l.window, MR: l.mr, Addr: l.mr.Addr() + windowStart, Len: windowLen, Access: a,
	}}
}

func (l *lender) bind(a rdma.Access) {
	l.t.Helper()
	r := l.binding(a)
	equal(l.t, "the operation", l.do(r).Op, rdma.DidBind)
	l.key = r.RemoteKey
}

func (l *lender) invalidate() {
	l.t.Helper()
	equal(l.t, "the operation", l.do(rdma.SendRequest{Op: rdma.OpInvalidate, RemoteKey: l.key}).Op, rdma.DidInvalidate)
}

// through is the borrower's request on n bytes at an offset into the window.
func (l *lender) through(op rdma.Opcode, off, n int) rdma.SendRequest {
	r := l.access(op, windowStart+off, l.borrower.sges(0, n))
	r.RemoteKey = l.key
	return r
}

func TestWindowCanBeBoundAgainAndAgain(t *testing.T) {
	withWindow(t, func(l *lender) {
		for i := range byte(5) {
			want := fill(l.borrower.buf[:windowLen], i)
			l.borrower.do(l.through(rdma.OpWrite, 0, windowLen))
			sameBytes(t, l.buf[windowStart:][:windowLen], want)
			old := l.key
			l.invalidate()
			l.bind(rdma.RemoteWrite)
			equal(t, "the change of key", (l.key^old)&^0xff == 0 && l.key != old, true)
		}
	})
}

func TestWindowIsShut(t *testing.T) {
	for name, shut := range map[string]func(l *lender){
		"by an invalidation": (*lender).invalidate,
		"by closing it":      func(l *lender) { ok(l.t, l.window.Close()) },
		"by closing its region": func(l *lender) {
			closing := l.mr
			l.mr = l.register(l.buf, 0) // for its address
			ok(l.t, closing.Close())
		},
		"to its old key": func(l *lender) {
			old := l.key
			l.invalidate()
			l.bind(rdma.RemoteWrite)
			l.key = old
		},
		"to writes without the right": func(l *lender) {
			l.invalidate()
			l.bind(rdma.RemoteRead)
		},
		"to another queue pair": func(l *lender) {
			l.borrower = l.borrower.withQP(rdma.QPConfig{})
			connect(l.borrower, l.withQP(rdma.QPConfig{}))
		},
		"by the peer's send": func(l *lender) {
			l.expect(1, nil)
			l.borrower.do(rdma.SendRequest{Op: rdma.OpSendInvalidate, RemoteKey: l.key})
			c := l.received(1, 0)
			equal(l.t, "the flags", c.Flags&^rdma.WithGRH, rdma.WithInvalidate)
			equal(l.t, "the invalidated key", c.Imm, l.key)
		},
	} {
		t.Run(name, func(t *testing.T) {
			withWindow(t, func(l *lender) {
				shut(l)
				l.borrower.denied(l.through(rdma.OpWrite, 0, 8), rdma.RemoteAccessError)
				untouched(t, l.buf)
			})
		})
	}
}

func TestWindowBounds(t *testing.T) {
	for _, off := range []int{-1, windowLen - 7} {
		withWindow(t, func(l *lender) {
			if !l.strict() {
				equal(t, "SafeWindows", l.dev.Attr().SafeWindows, false)
			}
			if l.dev.Attr().SafeWindows {
				l.borrower.denied(l.through(rdma.OpWrite, off, 8), rdma.RemoteAccessError)
				untouched(t, l.buf)
			}
		})
	}
}

func TestWindowOutlivesItsQP(t *testing.T) {
	withWindow(t, func(l *lender) {
		ok(t, l.qp.Close())
		l.end, l.borrower = l.withQP(rdma.QPConfig{}), l.borrower.withQP(rdma.QPConfig{})
		connect(l.borrower, l.end)
		l.bind(rdma.RemoteWrite)
		l.borrower.do(l.through(rdma.OpWrite, 0, 8))
		sameBytes(t, l.buf[windowStart:][:8], l.borrower.buf[:8])
	})
}

func TestBindInAList(t *testing.T) {
	withWindow(t, func(l *lender) {
		l.borrower.expect(1, nil)
		bind := l.binding(rdma.RemoteWrite)
		l.post(rdma.SendRequest{Op: rdma.OpInvalidate, RemoteKey: l.key}, bind, message(nil))
		l.borrower.received(1, 0)
		l.key = bind.RemoteKey
		l.borrower.do(l.through(rdma.OpWrite, 0, 8))
	})
}

// The refused bind leaves the window on its first region and queue pair, which must still close.
func TestBoundWindowCannotBeBound(t *testing.T) {
	for _, first := range []func(e *end) error{
		func(e *end) error { return e.mr.Close() },
		func(e *end) error { return e.qp.Close() },
	} {
		withWindow(t, func(l *lender) {
			was := l.end
			l.end = l.withQP(rdma.QPConfig{})
			l.mr = l.register(l.buf, rdma.WindowBind)
			connect(l.borrower.withQP(rdma.QPConfig{}), l.end)
			l.failed(l.run(l.binding(rdma.RemoteRead)), rdma.BindError)
			ok(t, first(was))
		})
	}
}

func TestWindowThatMovedOnIsLeftAlone(t *testing.T) {
	withWindow(t, func(l *lender) {
		l.invalidate()
		was := l.end
		l.end, l.borrower = l.withQP(rdma.QPConfig{}), l.borrower.withQP(rdma.QPConfig{})
		l.mr = l.register(l.buf, rdma.LocalWrite|rdma.WindowBind)
		connect(l.borrower, l.end)
		l.bind(rdma.RemoteWrite)
		ok(t, errors.Join(was.qp.Close(), was.mr.Close()))
		l.borrower.do(l.through(rdma.OpWrite, 0, 8))
	})
}

func TestBindMistakesAreNotPosted(t *testing.T) {
	withWindow(t, func(l *lender) {
		l.invalidate()
		closed := l.register(l.buf, rdma.WindowBind)
		ok(t, closed.Close())
		for word, spoil := range map[string]func(r *rdma.SendRequest){
			"needs Bind":    func(r *rdma.SendRequest) { r.Bind = nil },
			"Window and MR": func(r *rdma.SendRequest) { r.Bind.MR = nil },
			"PD":            func(r *rdma.SendRequest) { r.Bind.MR = l.borrower.mr },
			"remote rights": func(r *rdma.SendRequest) { r.Bind.Access = rdma.WindowBind },
			"no SGEs":       func(r *rdma.SendRequest) { r.SGEs = l.sges(0, 1) },
			"WindowBind":    func(r *rdma.SendRequest) { r.Bind.MR = l.register(l.buf, everyone) },
			"LocalWrite": func(r *rdma.SendRequest) {
				r.Bind.MR, r.Bind.Access = l.register(l.buf, rdma.WindowBind), rdma.RemoteWrite
			},
			"0 bytes":   func(r *rdma.SendRequest) { r.Bind.Len = 0 },
			"offset -1": func(r *rdma.SendRequest) { r.Bind.Addr = l.mr.Addr() - 1 },
			"outside":   func(r *rdma.SendRequest) { r.Bind.Len = bufSize - windowStart + 1 },
			"NextKey":   func(r *rdma.SendRequest) { r.RemoteKey += 0x100 },
		} {
			r := l.binding(rdma.RemoteRead)
			spoil(&r)
			refused(t, l.try(r), syscall.EINVAL, word)
		}
		r := l.binding(rdma.RemoteRead)
		r.Bind.MR = closed
		refused(t, l.try(r), rdma.ErrClosed, "region")
		l.bind(rdma.RemoteRead)
		ok(t, l.window.Close())
		refused(t, l.try(l.binding(rdma.RemoteRead)), rdma.ErrClosed, "window")
	})
}

// moveOn gives the lender a new region and a new connection.
func (l *lender) moveOn() {
	l.end, l.borrower = l.withQP(rdma.QPConfig{}), l.borrower.withQP(rdma.QPConfig{})
	l.mr = l.register(l.buf, rdma.LocalWrite|rdma.WindowBind)
	connect(l.borrower, l.end)
}

func TestWindowIsFreedWithWhatItIsBoundTo(t *testing.T) {
	withWindow(t, func(*lender) { freeWindowInEveryWay(t) })
}

func freeWindowInEveryWay(t *testing.T) {
	for state, prepare := range map[string]func(l *lender){
		"bound": func(*lender) {},
		"after a flushed invalidation": func(l *lender) {
			ok(l.t, l.qp.Fail())
			l.post(rdma.SendRequest{Op: rdma.OpInvalidate, RemoteKey: l.key})
			if l.strict() { // rxe may never flush it
				l.failed(l.next(), rdma.Flushed)
			}
		},
		"after a refused bind": func(l *lender) {
			l.moveOn()
			l.failed(l.run(l.binding(rdma.RemoteRead)), rdma.BindError)
		},
	} {
		for name, release := range map[string]func(e *end) error{
			"region closed":       func(e *end) error { return e.mr.Close() },
			"region reregistered": func(e *end) error { return e.mr.Reregister(e.buf, rdma.WindowBind) },
			"queue pair closed":   func(e *end) error { return e.qp.Close() },
			"queue pair reset":    func(e *end) error { return e.qp.Reset() },
		} {
			t.Run(state+", "+name, func(t *testing.T) {
				withWindow(t, func(l *lender) {
					was := l.end
					prepare(l)
					ok(t, release(was))
					l.cq = own(l.dev.NewCQ(rdma.CQConfig{}))(t)
					l.moveOn()
					l.bind(rdma.RemoteWrite)
					l.borrower.do(l.through(rdma.OpWrite, 0, 8))
				})
			})
		}
	}
}

func TestIdleWindowKeepsItsNextKeyWhenItsOldRegionCloses(t *testing.T) {
	withWindow(t, func(l *lender) {
		l.invalidate()
		old := l.mr
		l.mr = l.register(l.buf, rdma.LocalWrite|rdma.WindowBind)
		bind := l.binding(rdma.RemoteWrite)
		ok(t, old.Close())
		equal(t, "the next key", l.window.NextKey(), bind.RemoteKey)
		l.do(bind)
	})
}
