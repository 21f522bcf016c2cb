//go:build linux

package rdma_test

import (
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"reflect"
	"runtime"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/verbena-rdma/verbena/rdma"
)

// held counts what the process holds: descriptors, and mappings of a device's queues.
func held(t *testing.T) [2]int {
	t.Helper()
	fds, err := os.ReadDir("/proc/self/fd")
	ok(t, err)
	maps, err := os.ReadFile("/proc/self/maps")
	ok(t, err)
	return [2]int{len(fds), strings.Count(string(maps), "/dev/infiniband")}
}

// everything makes one of each object that the device has, all in use.
func everything(t *testing.T) []io.Closer {
	t.Helper()
	a, b := openEnd(t, deviceName), openEnd(t, peerName)
	srq := b.srq(rdma.SRQConfig{})
	a, b = a.withQP(rdma.QPConfig{}), b.withQP(rdma.QPConfig{SRQ: srq})
	connect(a, b)
	all := []io.Closer{srq}
	for _, e := range []*end{a, b} {
		all = append(all, e.dev, e.pd, e.ch, e.cq, e.qp, e.mr, e.conn)
		ok(t, e.cq.Arm())
	}
	a.expect(1, a.sges(0, 8))
	a.settle(b)
	a.woken()
	if a.dev.Attr().Windows {
		a.mr = a.register(a.buf, rdma.WindowBind)
		l := &lender{end: a, window: own(a.pd.NewWindow())(t)}
		l.bind(rdma.RemoteRead)
		all = append(all, l.window, l.mr)
	}
	if a.offers(rdma.UD) {
		ud := a.withQP(rdma.QPConfig{Type: rdma.UD})
		ok(t, ud.qp.Connect(rdma.Endpoint{}))
		to := ud.towards(ud.qp.Endpoint())
		ud.post(addressed(message(nil), to))
		all = append(all, ud.qp, to.AH)
	}
	if a.dev.Attr().DC {
		all = append(all, own(a.pd.NewDCT(rdma.DCTConfig{CQ: a.cq}))(t))
	}
	return all
}

func TestCloseInAnyOrderLeavesNothing(t *testing.T) {
	t.Run("warm up", func(t *testing.T) { everything(t) }) // the libraries keep a few descriptors for good
	before := held(t)
	for seed := range uint64(12) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			all := everything(t)
			rand.New(rand.NewPCG(seed, 0)).Shuffle(len(all), func(i, j int) { all[i], all[j] = all[j], all[i] })
			var wg sync.WaitGroup
			for _, object := range all {
				closeIt := func() {
					if err := object.Close(); err != nil {
						t.Errorf("closing %v: %v", object, err)
					}
				}
				if seed%3 == 0 {
					wg.Go(closeIt)
					wg.Go(closeIt)
				} else {
					closeIt()
				}
			}
			wg.Wait()
		})
		eventually(t, fmt.Sprint("descriptors and mappings back at ", before), func() bool {
			now := held(t)
			return now[0] <= before[0] && now[1] <= before[1]
		})
	}
}

func TestChildrenWorkAfterTheirParentsClose(t *testing.T) {
	a, b := pair(t, rdma.QPConfig{})
	for _, e := range []*end{a, b} {
		ok(t, errors.Join(e.dev.Close(), e.pd.Close(), e.ch.Close()))
	}
	fill(b.buf, 1)
	a.do(b.access(rdma.OpRead, 0, a.sges(0, bufSize)))
	sameBytes(t, a.buf, b.buf)
}

func TestClosedParentsSupplyOnlyTheirOpenChildren(t *testing.T) {
	e := openEnd(t, deviceName).withQP(rdma.QPConfig{})
	ok(t, e.dev.Close())
	ok(t, errorOf(e.dev.Port(1)))
	own(e.dev.NewCQ(rdma.CQConfig{Channel: own(e.dev.NewChannel())(t)}))(t)
	refused(t, errorOf(e.dev.NewPD()), rdma.ErrClosed)

	ok(t, errors.Join(e.pd.Close(), e.pd.Close()))
	refused(t, errorOf(e.dev.NewCQ(rdma.CQConfig{})), rdma.ErrClosed)
	refused(t, errorOf(e.pd.NewQP(rdma.QPConfig{SendCQ: e.cq})), rdma.ErrClosed)
	own(e.pd.Register(e.buf, 0))(t)

	ok(t, e.qp.Close())
	refused(t, errorOf(e.pd.Register(e.buf, 0)), rdma.ErrClosed)
}

func errorOf[T any](_ T, err error) error { return err }

func TestClosedObjectsRefuseUse(t *testing.T) {
	e := openEnd(t, deviceName).withQP(rdma.QPConfig{})
	srq, openCQ := e.srq(rdma.SRQConfig{}), own(e.dev.NewCQ(rdma.CQConfig{}))(t)
	ok(t, errors.Join(e.cq.Close(), e.ch.Close(), srq.Close()))
	uses := []error{
		errorOf(e.pd.NewQP(rdma.QPConfig{SendCQ: e.cq})), errorOf(e.pd.NewQP(rdma.QPConfig{SendCQ: openCQ, RecvCQ: e.cq})),
		errorOf(e.dev.NewCQ(rdma.CQConfig{Channel: e.ch})),
	}
	if srq != nil {
		uses = append(uses, errorOf(e.pd.NewQP(rdma.QPConfig{SendCQ: openCQ, SRQ: srq})), srq.SetLimit(1), errorOf(srq.PostRecv([]rdma.RecvRequest{{}})))
	}
	ok(t, errors.Join(e.dev.Close(), e.pd.Close(), e.qp.Close(), e.mr.Close()))
	uses = append(uses,
		errorOf(e.dev.NewPD()), errorOf(e.dev.NewChannel()), errorOf(e.dev.Port(1)), errorOf(e.dev.GIDs(1)),
		errorOf(e.pd.Register(e.buf, 0)), errorOf(e.pd.NewWindow()), errorOf(e.pd.NewAH(rdma.Path{})), errorOf(e.mr.SGE(0, 1)),
		errorOf(e.cq.Poll(nil)), e.cq.Arm(), errorOf(e.ch.Drain()),
		e.try(message(nil)), errorOf(e.qp.PostRecv([]rdma.RecvRequest{{}})), e.qp.Fail(), errorOf(e.qp.Query()),
	)
	for _, err := range uses {
		refused(t, err, rdma.ErrClosed)
		refused(t, err, net.ErrClosed)
	}
	equal(t, "a closed channel's descriptor", e.ch.FD(), -1)
}

func TestCloseRacesWithPostAndPoll(t *testing.T) {
	for range 5 {
		a, b := pair(t, rdma.QPConfig{})
		write := b.access(rdma.OpWrite, 0, a.sges(0, 64))
		write.Flags = rdma.Signaled
		var started, wg sync.WaitGroup
		for _, use := range []func() error{
			func() error { return a.try(write) },
			func() error { return errorOf(a.qp.PostRecv([]rdma.RecvRequest{{}})) },
			func() error { return errorOf(a.cq.Poll(make([]rdma.Completion, 64))) },
			func() error { return errorOf(a.ch.Drain()) },
			a.cq.Arm,
		} {
			started.Add(1)
			wg.Go(func() {
				err := use()
				for started.Done(); !errors.Is(err, rdma.ErrClosed); err = use() {
					runtime.Gosched()
				}
			})
		}
		started.Wait()
		ok(t, errors.Join(a.dev.Close(), a.pd.Close(), a.qp.Close(), a.mr.Close(), a.cq.Close(), a.ch.Close()))
		wg.Wait()
	}
}

// Every method of every handle is called on a nil and a zero receiver.
func TestZeroValuesGiveErrors(t *testing.T) {
	for _, zero := range []io.Closer{
		new(rdma.Device), new(rdma.PD), new(rdma.Channel), new(rdma.CQ), new(rdma.QP), new(rdma.SRQ), new(rdma.MR),
		new(rdma.Window), new(rdma.AH), new(rdma.DCT), new(rdma.CMListener), new(rdma.CMConn),
	} {
		for _, handle := range []reflect.Value{reflect.ValueOf(zero), reflect.Zero(reflect.TypeOf(zero))} {
			for method, call := range handle.Methods() {
				var args []reflect.Value
				for in := range call.Type().Ins() {
					args = append(args, reflect.Zero(in))
				}
				results := call.Call(args)
				last := results[len(results)-1]
				err, _ := reflect.TypeAssert[error](last)
				if method.Name == "Close" {
					ok(t, err)
				} else if last.Type() == reflect.TypeFor[error]() {
					refused(t, err, syscall.EINVAL, "zero value")
				}
			}
		}
	}
}
