package rdma

import (
	"context"
	"errors"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/soft"
)

// slowDevice is soft0 with a card's delays, which last for as long as a test likes.
type slowDevice struct {
	driver.Device
	withholding atomic.Bool // its events
}

func (s *slowDevice) NextEvent() (driver.Event, error) {
	if s.withholding.Load() {
		return driver.Event{}, syscall.EAGAIN
	}
	return s.Device.NextEvent()
}

type slowWindow struct {
	driver.Window
	entered, proceed chan struct{}
}

func (w slowWindow) Close() error {
	close(w.entered)
	<-w.proceed
	return w.Window.Close()
}

type slowRig struct {
	*testing.T
	slow *slowDevice
	dev  *Device
	pd   *PD
	cq   *CQ
}

func closing[T interface{ Close() error }](t *testing.T, object T) T {
	t.Cleanup(func() {
		if err := object.Close(); err != nil {
			t.Error(err)
		}
	})
	return object
}

func newSlowRig(t *testing.T) *slowRig {
	r := &slowRig{T: t, slow: &slowDevice{Device: succeed(soft.Open())}}
	r.dev = closing(t, succeed(newDevice(DeviceInfo{Name: soft.Name, Software: true}, r.slow)))
	r.pd, r.cq = closing(t, succeed(r.dev.NewPD())), closing(t, succeed(r.dev.NewCQ(CQConfig{})))
	return r
}

func (r *slowRig) check(err error) {
	if r.Helper(); err != nil {
		r.Fatal(err)
	}
}

func (r *slowRig) loopback(srq *SRQ) *QP {
	qp := closing(r.T, succeed(r.pd.NewQP(QPConfig{SendCQ: r.cq, SRQ: srq})))
	r.check(qp.Connect(qp.Endpoint()))
	return qp
}

// wantBlocked starts call, which must not return yet, and gives its result later.
func (r *slowRig) wantBlocked(call func() error) <-chan error {
	r.Helper()
	result := make(chan error, 1)
	go func() { result <- call() }()
	if time.Sleep(20 * time.Millisecond); len(result) > 0 {
		r.Error("the call did not wait")
	}
	return result
}

func TestFailWaitsForTheLastRequestAndKeepsEvents(t *testing.T) {
	r := newSlowRig(t)
	srq := closing(t, succeed(r.pd.NewSRQ(SRQConfig{})))
	closed, other, qp := r.loopback(srq), r.loopback(srq), r.loopback(srq)
	r.check(errors.Join(closed.Fail(), closed.Close(), other.drv.Modify(&driver.QPAttr{State: driver.StateError}, driver.AttrState)))
	for range 2 {
		r.slow.withholding.Store(true)
		failed := r.wantBlocked(qp.Fail)
		r.slow.withholding.Store(false)
		if r.check(<-failed); !qp.offSRQ.Load() {
			t.Fatal("Fail did not see the event")
		}
		r.check(errors.Join(qp.Reset(), qp.Connect(qp.Endpoint())))
	}
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	for _, want := range []*QP{other, qp, qp} {
		if e, err := r.dev.NextEvent(ctx); err != nil || e != (Event{Type: EventLastRequestReached, QP: want}) {
			t.Fatalf("got %+v, %v", e, err)
		}
	}

	heard := r.wantBlocked(func() error {
		_, err := r.dev.NextEvent(ctx)
		return err
	})
	if r.check(errors.Join(qp.Fail(), <-heard)); !qp.offSRQ.Load() {
		t.Fatal("Fail did not learn of the event that NextEvent read")
	}
}

func TestFailGivesUpOnTheLastRequest(t *testing.T) {
	r := newSlowRig(t)
	qp := r.loopback(closing(t, succeed(r.pd.NewSRQ(SRQConfig{}))))
	r.slow.withholding.Store(true)
	r.check(<-r.wantBlocked(qp.Fail))
}

func TestClosingAWindowHoldsUpOnlyWhatItIsBoundTo(t *testing.T) {
	r := newSlowRig(t)
	region := closing(t, succeed(r.pd.Register(make([]byte, 8), WindowBind)))
	bind := func(qp *QP) *Window {
		w := closing(t, succeed(r.pd.NewWindow()))
		succeed(qp.PostSend([]SendRequest{{
			Op: OpBind, RemoteKey: w.NextKey(), Bind: &Binding{Window: w, MR: region, Addr: region.Addr(), Len: 8, Access: RemoteRead},
		}}))
		return w
	}
	qp := r.loopback(nil)
	w := bind(qp)
	slow := slowWindow{w.drv, make(chan struct{}), make(chan struct{})}
	w.drv = slow
	first := r.wantBlocked(w.Close)
	<-slow.entered

	stuck := time.AfterFunc(5*time.Second, func() { close(slow.proceed) })
	bind(r.loopback(nil))
	if !stuck.Stop() {
		t.Fatal("a bind waited for another window's Close")
	}
	second, owner := r.wantBlocked(w.Close), r.wantBlocked(qp.Close)
	close(slow.proceed)
	if r.check(errors.Join(<-first, <-second, <-owner)); w.NextKey() != 0 {
		t.Fatal("closing its queue pair brought the window back")
	}
}
