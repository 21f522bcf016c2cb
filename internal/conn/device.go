package conn

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/verbena-rdma/verbena/internal/ibv"
	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/rdma"
)

// Device is an open device and the protection domain that a runtime uses on it.
type Device struct {
	*rdma.Device
	info       rdma.DeviceInfo
	attr       rdma.DeviceAttr
	pd         *rdma.PD
	domain     *mem.Domain
	eventsDone chan struct{}
	stopEvents context.CancelFunc

	trial trial
	// closingWindow is held for a call that blocks its thread, so that many take only one.
	closingWindow sync.Mutex

	mu       sync.Mutex
	spareMRs []*rdma.MR // registering nothing; kept so that iWARP reads make no garbage
}

// device opens the named device on first use. That may be slow, so it holds no lock
// meanwhile, and callers share one attempt. A failure is not remembered.
func (e *Env) device(name string) (*Device, error) {
	e.mu.Lock()
	d, open, closed := e.devices[name], e.opening[name], e.closed
	if d == nil && open == nil && !closed {
		open = sync.OnceValues(func() (*Device, error) { return e.addDevice(name) })
		e.opening[name] = open
	}
	e.mu.Unlock()
	switch {
	case closed:
		return nil, ErrClosed
	case d != nil:
		return d, nil
	}
	return open()
}

func (e *Env) addDevice(name string) (*Device, error) {
	d, err := openDevice(name)
	e.mu.Lock()
	delete(e.opening, name)
	closed := e.closed
	if err == nil {
		var ctx context.Context
		ctx, d.stopEvents = context.WithCancel(context.Background())
		go e.watchEvents(ctx, d)
		if !closed {
			e.devices[name] = d
		}
	}
	e.mu.Unlock()
	if err == nil && closed {
		return nil, errors.Join(ErrClosed, d.close())
	}
	return d, err
}

func openDevice(name string) (*Device, error) {
	dev, err := rdma.Open(name)
	if err != nil {
		return nil, err
	}
	pd, err := dev.NewPD()
	if err != nil {
		_ = dev.Close()
		return nil, err
	}
	d := &Device{
		Device: dev, info: dev.Info(), attr: dev.Attr(), pd: pd, domain: mem.NewDomain(pd),
		eventsDone: make(chan struct{}),
	}
	return d, nil
}

func (d *Device) close() error {
	d.stopEvents()
	<-d.eventsDone
	return d.release()
}

func (d *Device) release() error {
	d.mu.Lock()
	for _, m := range d.spareMRs {
		_ = m.Close()
	}
	d.spareMRs = nil
	d.mu.Unlock()
	return errors.Join(d.domain.Close(), d.pd.Close(), d.Close())
}

// watchEvents ends the connections that the device says have failed. A port
// that goes down ends none: it may be back before their retries run out.
func (e *Env) watchEvents(ctx context.Context, d *Device) {
	const shortagePause = 50 * time.Millisecond
	defer close(d.eventsDone)
	for {
		ev, err := d.NextEvent(ctx)
		if ctx.Err() != nil {
			return
		}
		if ibv.IsShortage(err) { // which says nothing about the device
			time.Sleep(shortagePause)
			continue
		}
		if err != nil {
			e.cfg.Log.Error("device events cannot be read", zap.String("device", d.info.Name), zap.Error(err))
			e.retire(d)
		} else {
			e.deviceEvent(d, ev)
		}
		if err != nil || ev.Type == rdma.EventDeviceFatal {
			e.dispose(ctx, d)
			return
		}
	}
}

func (e *Env) deviceEvent(d *Device, ev rdma.Event) {
	switch ev.Type {
	case rdma.EventDeviceFatal:
		e.retire(d)
	case rdma.EventQPFatal, rdma.EventQPRequestError, rdma.EventQPAccessError, rdma.EventCQError:
	case rdma.EventPortActive, rdma.EventPortError, rdma.EventGIDChange:
		e.cfg.Log.Info("port event", zap.String("device", d.info.Name), zap.Int("port", ev.Port), zap.Stringer("event", ev.Type))
		return
	default:
		return
	}
	cause := fmt.Errorf("%s reported %v", d.info.Name, ev.Type)
	conns, _ := e.snapshot()
	for _, c := range conns {
		switch {
		case c.device != d:
		case ev.Type == rdma.EventDeviceFatal || ev.QP == c.main.QP || ev.QP == c.bulk.QP:
			c.Lose(cause)
		case ev.CQ == c.member.CQ():
			c.member.Break(cause)
		}
	}
}

// retire makes the next connection open the device afresh.
func (e *Env) retire(d *Device) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.devices[d.info.Name] == d && !e.closed {
		delete(e.devices, d.info.Name)
		e.retired = append(e.retired, d)
	}
}

// registerLanding opens exactly buf to the answer of one iWARP read, which
// arrives as a write by the peer.
func (d *Device) registerLanding(buf []byte) (*rdma.MR, error) {
	const access = rdma.LocalWrite | rdma.RemoteWrite | rdma.RelaxedOrdering // the read has a completion
	var m *rdma.MR
	d.mu.Lock()
	if n := len(d.spareMRs); n > 0 {
		m, d.spareMRs = d.spareMRs[n-1], d.spareMRs[:n-1]
	}
	d.mu.Unlock()
	if m != nil {
		if m.Reregister(buf, access) == nil {
			return m, nil
		}
		_ = m.Close()
	}
	return d.domain.Register(buf, access)
}

func (d *Device) releaseLanding(m *rdma.MR) {
	const maxSpare = 1024
	err := m.Reregister(nil, 0)
	d.mu.Lock()
	defer d.mu.Unlock()
	if err != nil || len(d.spareMRs) == maxSpare {
		_ = m.Close()
		return
	}
	d.spareMRs = append(d.spareMRs, m)
}
