package verbs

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

// device is an open device and its shared domain.
type device struct {
	*rdma.Device
	cards  *Cards
	info   rdma.DeviceInfo
	attr   rdma.DeviceAttr
	pd     *rdma.PD
	domain *mem.Domain

	trial trial
	// closingWindow is held for a call that blocks its thread, so that many take only one.
	closingWindow sync.Mutex
}

// device opens the named device on first use. That may be slow, so it holds no lock
// meanwhile, and callers share one attempt. A failure is not remembered.
func (c *Cards) device(name string) (*device, error) {
	c.mu.Lock()
	if c.closed {
		c.mu.Unlock()
		return nil, errClosed
	}
	open := c.named[name]
	if open == nil {
		open = sync.OnceValues(func() (*device, error) { return c.addDevice(name) })
		c.named[name] = open
	}
	c.mu.Unlock()
	return open()
}

func (c *Cards) addDevice(name string) (*device, error) {
	d, err := c.openDevice(name)
	c.mu.Lock()
	defer c.mu.Unlock()
	if err == nil && c.closed {
		err = errors.Join(errClosed, d.release())
	}
	if err != nil {
		delete(c.named, name)
		return nil, err
	}
	ctx, stop := context.WithCancel(context.Background())
	c.devices[d] = stop
	c.watchers.Go(func() { d.watchEvents(ctx) })
	return d, nil
}

func (c *Cards) openDevice(name string) (*device, error) {
	if c.broken != nil {
		return nil, c.broken
	}
	dev, err := rdma.Open(name)
	if err != nil {
		return nil, err
	}
	pd, err := dev.NewPD()
	if err != nil {
		_ = dev.Close()
		return nil, err
	}
	return &device{Device: dev, cards: c, info: dev.Info(), attr: dev.Attr(), pd: pd, domain: mem.NewDomain(pd)}, nil
}

func (d *device) release() error { return errors.Join(d.domain.Close(), d.pd.Close(), d.Close()) }

// watchEvents loses the rails that the device says have failed. A port that
// goes down loses none: it may be back before their retries run out.
func (d *device) watchEvents(ctx context.Context) {
	const shortagePause = 50 * time.Millisecond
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
			d.log().Error("device events cannot be read", zap.Error(err))
			d.retire()
		} else {
			d.handle(ev)
		}
		if err != nil || ev.Type == rdma.EventDeviceFatal {
			d.dispose(ctx)
			return
		}
	}
}

func (d *device) log() *zap.Logger { return d.cards.cfg.Log.With(zap.String("device", d.info.Name)) }

func (d *device) handle(ev rdma.Event) {
	switch ev.Type {
	case rdma.EventDeviceFatal:
		d.retire()
	case rdma.EventQPFatal, rdma.EventQPRequestError, rdma.EventQPAccessError, rdma.EventCQError:
	case rdma.EventPortActive, rdma.EventPortError, rdma.EventGIDChange:
		d.log().Info("port event", zap.Int("port", ev.Port), zap.Stringer("event", ev.Type))
		return
	default:
		return
	}
	cause := fmt.Errorf("%s reported %v", d.info.Name, ev.Type)
	for _, r := range d.cards.railsOn(d) {
		r.mu.Lock()
		named := ev.Type == rdma.EventDeviceFatal
		for i := range r.pairs {
			named = named || ev.QP != nil && ev.QP == r.pairs[i].qp
		}
		if named {
			r.lose(cause)
		}
		overrun := r.pairs[bulk].qp != nil && ev.CQ == r.member.CQ()
		if r.mu.Unlock(); overrun {
			r.member.Break(cause)
		}
	}
}

// retire makes the next rail open the device afresh.
func (d *device) retire() {
	c := d.cards
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(c.named, d.info.Name)
}

// dispose releases a retired device once its rails are closed, so that a runtime
// can outlive any number of cards. If ctx ends first, Cards.Close does it.
func (d *device) dispose(ctx context.Context) {
	c := d.cards
	for _, r := range c.railsOn(d) {
		select {
		case <-r.closing.done:
		case <-ctx.Done():
			return
		}
	}
	if err := d.release(); err != nil {
		d.log().Error("a failed device cannot be released", zap.Error(err))
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(c.devices, d)
}
