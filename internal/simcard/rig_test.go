//go:build card && linux && (amd64 || arm64) && !noverbs

package simcard_test

import (
	"errors"
	"os"
	"reflect"
	"syscall"
	"testing"
	"time"

	"github.com/ebitengine/purego"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/ibv"
	"github.com/verbena-rdma/verbena/internal/simcard"
)

// These tests go through the bare binding, since package rdma would catch their mistakes
// before the card could. Each has a process of its own, so they close nothing.

const (
	patience  = time.Minute
	quietTime = 20 * time.Millisecond
	everyone  = driver.LocalWrite | driver.RemoteRead | driver.RemoteWrite | driver.RemoteAtomic

	toInit = driver.AttrState | driver.AttrPKeyIndex | driver.AttrPort | driver.AttrAccess
	toRTR  = driver.AttrState | driver.AttrPath | driver.AttrMTU | driver.AttrDestQPN | driver.AttrRecvPSN |
		driver.AttrMaxReadsServed | driver.AttrMinRNRTimer
	toRTS = driver.AttrState | driver.AttrSendPSN | driver.AttrTimeout | driver.AttrRetries | driver.AttrRNRRetries |
		driver.AttrMaxReadsIssued
)

type cards = []*simcard.Device

func machine(list ...simcard.Card) simcard.Machine { return simcard.Machine{Cards: list} }

func check(err error) {
	if err != nil {
		panic(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

func errorOf[T any](_ T, err error) error { return err }

func equal[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Fatalf("%s: got %v, want %v", what, got, want)
	}
}

func gives(t *testing.T, what string, err, want error) {
	t.Helper()
	if !errors.Is(err, want) {
		t.Fatalf("%s: got error %v, want %v", what, err, want)
	}
}

func eventually(t *testing.T, what string, happened func() bool) {
	t.Helper()
	for deadline := time.Now().Add(patience); !happened(); time.Sleep(100 * time.Microsecond) {
		if time.Now().After(deadline) {
			t.Fatalf("still waiting for %s", what)
		}
	}
}

// cFunction finds what a C program would call, for answers that the binding may alter.
func cFunction[F any](name string) (f F) {
	purego.RegisterLibFunc(&f, purego.RTLD_DEFAULT, name)
	return f
}

// openInC opens the machine's first card.
func openInC() (context uintptr) {
	list := cFunction[func(*int32) *uintptr]("ibv_get_device_list")(nil)
	return cFunction[func(uintptr) uintptr]("ibv_open_device")(*list)
}

type end struct {
	t    *testing.T
	dev  driver.Device
	pd   driver.PD
	cq   driver.CQ
	qp   driver.QP
	mr   driver.MR
	buf  []byte
	attr driver.QPAttr // that connect will use
}

func page(n int) []byte {
	return must(syscall.Mmap(-1, 0, n*os.Getpagesize(), syscall.PROT_READ|syscall.PROT_WRITE, syscall.MAP_PRIVATE|syscall.MAP_ANON))
}

func address(buf []byte) uint64 { return uint64(reflect.ValueOf(buf).Pointer()) }

func open(t *testing.T, card *simcard.Device) *end {
	e := &end{t: t, dev: must(ibv.Open(card.Name)), buf: page(2)}
	e.pd, e.cq = must(e.dev.NewPD()), must(e.dev.NewCQ(255, nil))
	e.mr = must(e.pd.Register(e.buf, everyone|driver.WindowBind))
	return e
}

func (e *end) newQP(kind driver.QPType, inline int) (driver.QP, error) {
	sges := min(must(e.dev.Attr()).MaxSGE, 2)
	room := driver.Capacity{SendDepth: 256, RecvDepth: 4, SendSGE: sges, RecvSGE: 1, Inline: inline}
	return e.pd.NewQP(driver.QPConfig{Type: kind, SendCQ: e.cq, RecvCQ: e.cq, Capacity: room})
}

// unconnected returns two ends with the attributes that would connect them. Those
// on InfiniBand have no global header, and lost packets are an error after a millisecond.
func unconnected(t *testing.T, near, far *simcard.Device) (a, b *end) {
	a, b = open(t, near), open(t, far)
	a.qp, b.qp = must(a.newQP(driver.RC, 64)), must(b.newQP(driver.RC, 64))
	a.aimAt(b)
	b.aimAt(a)
	return a, b
}

func (e *end) aimAt(peer *end) {
	port := must(peer.dev.Port(1))
	e.attr = driver.QPAttr{
		Port: 1, Access: everyone &^ driver.LocalWrite, MTU: 1024, DestQPN: peer.qp.Number(),
		Path:           driver.Path{Port: 1, LID: port.LID, Global: port.LID == 0, HopLimit: 64, GID: must(peer.dev.GID(1, 0)).GID},
		MaxReadsIssued: 4, MaxReadsServed: 4, MinRNRTimer: 1, Timeout: 8, RNRRetries: 7,
	}
}

func (e *end) move(to driver.QPState, mask driver.AttrMask) error {
	e.attr.State = to
	return e.qp.Modify(&e.attr, mask)
}

func connect(ends ...*end) {
	for _, e := range ends {
		check(errors.Join(e.move(driver.StateInit, toInit), e.move(driver.StateRTR, toRTR), e.move(driver.StateRTS, toRTS)))
	}
}

func pair(t *testing.T, near, far *simcard.Device) (a, b *end) {
	a, b = unconnected(t, near, far)
	connect(a, b)
	return a, b
}

func (e *end) sge(at, n int) driver.SGE {
	return driver.SGE{Addr: address(e.buf[at:]), Len: uint32(n), Key: e.mr.LocalKey()}
}

// on returns a signalled request between the first n bytes of two ends.
func (e *end) on(peer *end, op driver.Opcode, n int) driver.SendRequest {
	return driver.SendRequest{
		Op: op, Flags: driver.Signaled, SGEs: []driver.SGE{e.sge(0, n)}, RemoteAddr: address(peer.buf), RemoteKey: peer.mr.RemoteKey(),
	}
}

func (e *end) try(reqs ...driver.SendRequest) error { return errorOf(e.qp.PostSend(reqs)) }

func (e *end) poll() (driver.Completion, bool) {
	var got [1]driver.Completion
	n := must(e.cq.Poll(got[:]))
	return got[0], n == 1
}

func (e *end) next() (c driver.Completion) {
	e.t.Helper()
	eventually(e.t, "a completion", func() (ok bool) {
		c, ok = e.poll()
		return ok
	})
	return c
}

func (e *end) ends(what string, r driver.SendRequest, want driver.Status) {
	e.t.Helper()
	check(e.try(r))
	equal(e.t, what, e.next().Status, want)
}

func (e *end) quiet() {
	e.t.Helper()
	time.Sleep(quietTime)
	if c, ok := e.poll(); ok {
		e.t.Fatalf("unexpected completion: %+v", c)
	}
}

func (e *end) event() (event driver.EventType) {
	e.t.Helper()
	eventually(e.t, "an event", func() bool {
		got, err := e.dev.NextEvent()
		event = got.Type
		return err == nil
	})
	return event
}

// bind opens a window on the start of mr, which is e's buffer, and returns its key.
func (e *end) bind(w driver.Window, mr driver.MR, want driver.Status) uint32 {
	e.t.Helper()
	key := w.RemoteKey()&^0xff | (w.RemoteKey()+1)&0xff
	binding := &driver.Binding{Window: w, MR: mr, Addr: address(e.buf), Len: 8, Access: everyone &^ driver.LocalWrite}
	e.ends("a bind", driver.SendRequest{Op: driver.OpBind, Flags: driver.Signaled, RemoteKey: key, Bind: binding}, want)
	return key
}

func keyed(r driver.SendRequest, key uint32) driver.SendRequest {
	r.RemoteKey = key
	return r
}
