package soft

import (
	"slices"
	"syscall"
	"testing"

	"github.com/verbena-rdma/verbena/internal/driver"
)

func TestRefusedAccessBreaksBothEnds(t *testing.T) {
	type forge func(r *driver.SendRequest, b *end, target *memory)
	throughWindow := func(rights driver.Access, then forge) forge {
		return func(r *driver.SendRequest, b *end, target *memory) {
			w, bind := b.bind(target, 8, 8, rights)
			closeLater(b.tb, w)
			b.post(bind)
			b.next(driver.Success)
			r.RemoteAddr, r.RemoteKey = bind.Bind.Addr, bind.RemoteKey
			then(r, b, target)
		}
	}
	early := func(r *driver.SendRequest, _ *end, _ *memory) { r.RemoteAddr-- }
	for name, forge := range map[string]forge{
		"wrong tag":     func(r *driver.SendRequest, _ *end, _ *memory) { r.RemoteKey ^= 1 },
		"before":        early,
		"beyond":        func(r *driver.SendRequest, _ *end, _ *memory) { r.RemoteAddr += 57 },
		"wrapping":      func(r *driver.SendRequest, _ *end, _ *memory) { r.RemoteAddr = 1<<64 - 4 },
		"closed region": func(_ *driver.SendRequest, b *end, m *memory) { check(b.tb, m.close()) },
		"no right": func(r *driver.SendRequest, b *end, m *memory) {
			mr := must(b.pd.Register(m.bytes, driver.LocalWrite|driver.RemoteRead))
			closeLater(b.tb, mr)
			r.RemoteKey = mr.RemoteKey()
		},
		"other domain": func(r *driver.SendRequest, b *end, m *memory) {
			mr := must(must(b.dev.NewPD()).Register(m.bytes, everyAccess))
			closeLater(b.tb, mr)
			r.RemoteKey = mr.RemoteKey()
		},
		"before window":    throughWindow(driver.RemoteWrite, early),
		"beyond window":    throughWindow(driver.RemoteWrite, func(r *driver.SendRequest, _ *end, _ *memory) { r.RemoteAddr++ }),
		"read-only window": throughWindow(driver.RemoteRead, func(*driver.SendRequest, *end, *memory) {}),
		"invalidated window": throughWindow(driver.RemoteWrite, func(r *driver.SendRequest, b *end, _ *memory) {
			b.post(driver.SendRequest{Op: driver.OpInvalidate, Flags: driver.Signaled, RemoteKey: r.RemoteKey})
			b.next(driver.Success)
		}),
		"window of another queue pair": func(r *driver.SendRequest, b *end, m *memory) {
			other, _ := connectEnds(b.another(), b.peer.another())
			throughWindow(driver.RemoteWrite, func(*driver.SendRequest, *end, *memory) {})(r, other, m)
		},
	} {
		t.Run(name, func(t *testing.T) {
			eachPath(t, func(t *testing.T, a, b *end) {
				target := b.memory(64)
				r := access(driver.OpWrite, a.memory(8).fill(1), target)
				forge(&r, b, target)
				b.receive()
				a.post(r, driver.SendRequest{Op: driver.OpWrite})
				a.next(driver.RemoteAccessError)
				a.next(driver.Flushed)
				b.next(driver.Flushed)
				if e := must(b.dev.NextEvent()); e.Type != driver.EventQPAccessError || e.QP != b.qp {
					t.Errorf("got event %+v", e)
				}
				if !target.untouched() || a.state() != driver.StateError || b.state() != driver.StateError {
					t.Errorf("states %d and %d, memory %x", a.state(), b.state(), target.bytes)
				}
			})
		})
	}
}

func TestWindowLife(t *testing.T) {
	eachPath(t, func(t *testing.T, a, b *end) {
		target := b.memory(64)
		w, bind := b.bind(target, 8, 8, driver.RemoteWrite)
		closeLater(t, w)
		b.post(bind)
		b.next(driver.Success)
		wantErr(t, target.Close(), syscall.EBUSY)
		write := access(driver.OpWrite, a.memory(8).fill(1), target)
		write.RemoteAddr, write.RemoteKey = bind.Bind.Addr, w.RemoteKey()
		b.receive()
		a.post(write, driver.SendRequest{Op: driver.OpSendInvalidate, RemoteKey: w.RemoteKey()})
		if c := b.next(driver.Success); c.Flags != driver.WithInvalidate || c.Imm != bind.RemoteKey || target.untouched() {
			t.Fatalf("got %+v", c)
		}
		b.post(bind, bind)
		b.next(driver.Success)
		b.next(driver.BindError)
	})
}

func TestOnlyItsQueuePairInvalidatesAWindow(t *testing.T) {
	eachPath(t, func(t *testing.T, a, b *end) {
		target := b.memory(64)
		w, bind := b.bind(target, 8, 8, driver.RemoteWrite)
		closeLater(t, w)
		b.post(bind)
		b.next(driver.Success)
		other, _ := connectEnds(b.another(), a.another())
		other.post(driver.SendRequest{Op: driver.OpInvalidate, Flags: driver.Signaled, RemoteKey: bind.RemoteKey})
		other.next(driver.BindError)
		wantErr(t, target.Close(), syscall.EBUSY)
	})
}

func TestLocalMistakes(t *testing.T) {
	t.Run("source", func(t *testing.T) {
		eachPath(t, func(_ *testing.T, a, _ *end) {
			r := send(a.memory(8))
			r.SGEs[0].Len++
			a.post(r)
			a.next(driver.LocalProtectionError)
		})
	})
	t.Run("read into read-only memory", func(t *testing.T) {
		eachPath(t, func(_ *testing.T, a, b *end) {
			a.post(access(driver.OpRead, a.register(8, localRead), b.memory(8)))
			a.next(driver.LocalProtectionError)
		})
	})
	t.Run("short receive", func(t *testing.T) {
		eachPath(t, func(_ *testing.T, a, b *end) {
			b.receive(b.memory(7).all()...)
			r := send(a.memory(8))
			r.Flags = 0
			a.post(r, driver.SendRequest{Op: driver.OpWrite})
			b.next(driver.LocalLengthError)
			a.next(driver.RemoteInvalidRequest)
		})
	})
	t.Run("misaligned atomic", func(t *testing.T) {
		eachPath(t, func(_ *testing.T, a, b *end) {
			r := access(driver.OpFetchAdd, a.memory(8), b.memory(16))
			r.RemoteAddr += 4
			a.post(r)
			a.next(driver.RemoteInvalidRequest)
		})
	})
}

func TestMoreReadsThanThePeerServes(t *testing.T) {
	for flags, second := range map[driver.SendFlags]driver.Status{0: driver.RemoteInvalidRequest, driver.Fence: driver.Success} {
		a, b := newEnd(t).newQP(), newEnd(t).newQP()
		attr := testAttr(portGID(), a.qp.Number())
		attr.MaxReadsServed = 1
		check(t, bringUp(b.qp, driver.RC, attr))
		a.connect(b.qp.Number())
		read := driver.SendRequest{Op: driver.OpRead, Flags: driver.Signaled | flags}
		a.post(read, read)
		a.next(driver.Success)
		a.next(second)
	}
}

func TestSlotsAreFreedByPolling(t *testing.T) {
	a, _ := pair(t)
	reqs := make([]driver.SendRequest, testCapacity.SendDepth+1)
	reqs[9].Flags = driver.Signaled
	for _, want := range []int{testCapacity.SendDepth, 10} {
		n, err := a.qp.PostSend(reqs)
		if wantErr(t, err, syscall.ENOMEM); n != want {
			t.Fatalf("posted %d, want %d", n, want)
		}
		a.next(driver.Success)
	}
}

func TestCompletionQueueOverrun(t *testing.T) {
	a := newEnd(t)
	a.cq = must(a.dev.NewCQ(2, nil))
	closeLater(t, a.cq)
	connectEnds(a, newEnd(t))
	a.post(slices.Repeat([]driver.SendRequest{{Flags: driver.Signaled}}, 3)...)
	if e := must(a.dev.NextEvent()); e.Type != driver.EventCQError || e.CQ != a.cq || a.state() != driver.StateError {
		t.Fatalf("got %+v in state %d", e, a.state())
	}
	a.poll()
	_, err := a.cq.Poll(make([]driver.Completion, 1))
	wantErr(t, err, syscall.EOVERFLOW)
}

func TestArmingIsOneShot(t *testing.T) {
	a, _ := pair(t)
	r := driver.SendRequest{Flags: driver.Signaled}
	a.post(r)
	check(t, a.cq.Arm(false))
	if readable(a.channel.FD()) {
		t.Fatal("an earlier completion fired the event")
	}
	a.post(r, r)
	if !readable(a.channel.FD()) || a.drainEvents() != 1 || readable(a.channel.FD()) {
		t.Fatal("want exactly one event")
	}
}

func TestStatesAndMasks(t *testing.T) {
	e := newEnd(t).newQP()
	attr := testAttr(portGID(), 5)
	for i, needed := range []driver.AttrMask{toInit[driver.RC], toRTR[driver.RC], toRTS[driver.RC]} {
		_, err := e.qp.PostSend(make([]driver.SendRequest, 1))
		wantErr(t, err, syscall.EINVAL)
		attr.State = driver.StateInit + driver.QPState(i)
		needed |= driver.AttrState
		for bit := driver.AttrAccess; bit <= needed; bit <<= 1 {
			if needed&bit != 0 {
				wantErr(t, e.qp.Modify(&attr, needed&^bit), syscall.EINVAL)
			}
		}
		wantErr(t, e.qp.Modify(&attr, needed|driver.AttrQKey), syscall.EINVAL)
		check(t, e.qp.Modify(&attr, needed))
	}
}

func TestKeysAreNotReused(t *testing.T) {
	e, buf, seen := newEnd(t), make([]byte, 1), map[uint32]bool{}
	for range 20000 {
		mr := must(e.pd.Register(buf, 0))
		if seen[mr.RemoteKey()>>8] {
			t.Fatalf("key %#x came back", mr.RemoteKey())
		}
		seen[mr.RemoteKey()>>8] = true
		check(t, mr.Close())
	}
}
