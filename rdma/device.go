package rdma

import (
	"container/list"
	"errors"
	"sync"

	"github.com/verbena-rdma/verbena/internal/driver"
)

// DeviceAttr holds a device's identity and limits.
type DeviceAttr struct {
	Firmware           string
	VendorID, PartID   uint32
	Ports              int // numbered from 1
	MaxMRSize          uint64
	MaxQP, MaxQPDepth  int
	MaxSGE, MaxReadSGE int
	MaxCQ, MaxCQDepth  int
	MaxMR, MaxPD       int
	MaxSRQ             int
	MaxSRQDepth        int
	MaxSRQSGE          int
	MaxReadsServed     int // reads and atomics that one QP answers at once
	MaxReadsIssued     int // and that it may have in flight
	Atomics            bool
	Windows            bool // type 2
	SafeWindows        bool // and their bounds are enforced, which Soft-RoCE's are not
	DC                 bool
}

// Device is an open device.
type Device struct {
	life     life
	drv      driver.Device
	info     DeviceInfo
	attr     DeviceAttr
	events   waiter
	backlog  backlog
	subjects sync.Map   // from the objects that the driver's events name to their handles
	sites    []portSite // from port 1
}

func newDevice(info DeviceInfo, drv driver.Device) (*Device, error) {
	d := &Device{drv: drv, info: info, backlog: backlog{places: map[driver.QP][]*list.Element{}}}
	a, err := drv.Attr()
	if err != nil {
		return nil, d.fail("query device", errors.Join(err, drv.Close()))
	}
	d.attr, d.sites = DeviceAttr(a), make([]portSite, a.Ports)
	d.life.destroy = func() error { return d.fail("close device", drv.Close()) }
	return d, nil
}

func (d *Device) isZero() bool { return d == nil || d.drv == nil }

// fail makes err, unless it is nil, the failure of a verb on d.
func (d *Device) fail(op string, err error) error {
	if err == nil {
		return nil
	}
	return &OpError{Op: op, Device: d.info.Name, Err: d.explainRemoval(err)}
}

// enter holds the device for a call, which ends with d.life.done.
func (d *Device) enter(op string) error {
	if d.isZero() {
		return zeroError(op)
	}
	if !d.life.hold() {
		return d.fail(op, ErrClosed)
	}
	return nil
}

// create makes a child of parent by calling build, which sets child.destroy.
func (d *Device) create(op string, child, parent *life, build func() error) error {
	if parent.closed() {
		return d.fail(op, ErrClosed)
	}
	return d.supply(op, child, parent, build)
}

// supply is create for a child that parent's dependants may need after its Close.
func (d *Device) supply(op string, child, parent *life, build func() error) error {
	if !parent.holdToSupply() {
		return d.fail(op, ErrClosed)
	}
	child.parents = append(child.parents, parent)
	if err := build(); err != nil {
		if undoing := child.disown(); undoing != nil { // otherwise the cause stays bare, for errors.Unwrap
			err = errors.Join(err, undoing)
		}
		return d.fail(op, err)
	}
	return nil
}

// Info returns what [Devices] says of the device.
func (d *Device) Info() DeviceInfo {
	if d.isZero() {
		return DeviceInfo{}
	}
	return d.info
}

// Attr returns the device's limits, as they were read when it was opened.
func (d *Device) Attr() DeviceAttr {
	if d.isZero() {
		return DeviceAttr{}
	}
	return d.attr
}

// Close ends calls to NextEvent. Objects made from the device keep working, and
// it is released with the last of them. Port, NewChannel and NewCQ work for as long
// as one of its PDs is open, since a queue pair needs them.
func (d *Device) Close() error {
	if d.isZero() {
		return nil
	}
	return errors.Join(d.fail("close device", d.events.close()), d.life.close())
}

// PD is a protection domain: a queue pair can use only the regions, windows and
// address handles of its own.
type PD struct {
	life     life
	dev      *Device
	drv      driver.PD
	bindings bindings
}

// NewPD makes a protection domain.
func (d *Device) NewPD() (*PD, error) {
	const op = "create PD"
	if d.isZero() {
		return nil, zeroError(op)
	}
	pd := &PD{dev: d, bindings: bindings{byKey: map[uint32]*Window{}}}
	pd.life.destroy = func() error { return d.fail("destroy PD", pd.drv.Close()) }
	err := d.create(op, &pd.life, &d.life, func() (err error) {
		pd.drv, err = d.drv.NewPD()
		return err
	})
	if err != nil {
		return nil, err
	}
	pd.life.dependOn(&d.life)
	return pd, nil
}

func (pd *PD) isZero() bool { return pd == nil || pd.dev == nil }

// Device returns the device that the domain was made on.
func (pd *PD) Device() *Device {
	if pd.isZero() {
		return nil
	}
	return pd.dev
}

// Close releases the domain once everything made in it is closed. Register works
// for as long as one of its QPs or SRQs is open, since their requests need it.
func (pd *PD) Close() error {
	if pd.isZero() {
		return nil
	}
	return pd.life.close()
}
