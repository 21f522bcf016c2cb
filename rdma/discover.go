package rdma

import (
	"errors"
	"fmt"
	"runtime"
	"slices"
	"strings"
	"syscall"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/ibv"
	"github.com/verbena-rdma/verbena/internal/soft"
)

// DeviceInfo describes a device that need not be open.
type DeviceInfo struct {
	Name     string
	GUID     uint64
	Software bool // soft0, which lives in this process; not the kernel's rxe or siw
	IWARP    bool // connects only through the connection manager
	NUMANode int  // -1: unknown
}

// KernelSupport returns nil if the kernel's devices can be used, and otherwise
// the reason and its cure. It does not say whether there are any. No failure is
// remembered, and a lack of descriptors or memory matches its errno, not ErrUnsupported.
func KernelSupport() error { return failure("load rdma-core", ibv.Load()) }

// goos is a variable so that a test on Linux can reach the refusal of other systems.
var goos = runtime.GOOS

// Devices lists the kernel's devices and then soft0. Without rdma-core the list
// is soft0 alone, and [KernelSupport] says why. While descriptors or memory are too
// short to tell, it fails.
func Devices() ([]DeviceInfo, error) {
	const op = "list devices"
	if goos != "linux" {
		return nil, &OpError{Op: op, Err: unsupported("RDMA needs Linux")}
	}
	var list []DeviceInfo
	kernel, err := ibv.Devices()
	if err != nil && !errors.Is(err, errors.ErrUnsupported) {
		return nil, &OpError{Op: op, Err: err}
	}
	for _, info := range kernel {
		list = append(list, DeviceInfo(info))
	}
	return append(list, DeviceInfo(soft.Info())), nil
}

// Filter chooses devices. Its zero value matches them all.
type Filter struct {
	Name     string
	Port     int  // a port that must be active; 0: no demand
	NUMANode *int // nil: any
}

// Find lists the devices that match f, in the order of [Devices].
// If none does, the error matches ENODEV and lists those that there are.
func Find(f Filter) ([]DeviceInfo, error) {
	all, err := Devices()
	if err != nil {
		return nil, err
	}
	return f.choose(all, open)
}

func (f Filter) choose(all []DeviceInfo, open func(DeviceInfo) (*Device, error)) ([]DeviceInfo, error) {
	var found []DeviceInfo
	var passedOver []string
	for _, info := range all {
		why, err := f.mismatch(info, open)
		if err != nil {
			return nil, err
		}
		if why != "" {
			passedOver = append(passedOver, info.Name+" "+why)
			continue
		}
		found = append(found, info)
	}
	if len(found) == 0 {
		return nil, &OpError{Op: "find device", Err: explain(syscall.ENODEV, "%s", strings.Join(passedOver, "; "))}
	}
	return found, nil
}

// mismatch says why a device does not match. It fails only in a shortage.
func (f Filter) mismatch(info DeviceInfo, open func(DeviceInfo) (*Device, error)) (string, error) {
	switch {
	case f.Name != "" && f.Name != info.Name:
		return fmt.Sprintf("is not named %q", f.Name), nil
	case f.NUMANode != nil && *f.NUMANode != info.NUMANode:
		return fmt.Sprintf("is not on NUMA node %d", *f.NUMANode), nil
	case f.Port == 0:
		return "", nil
	}
	d, err := open(info)
	if err == nil {
		_, _, err = d.activePort(f.Port)
		err = errors.Join(err, d.Close())
	}
	if err != nil && !ibv.IsShortage(err) {
		return fmt.Sprintf("cannot be used (%v)", err), nil
	}
	return "", err
}

// Open opens the named device, whatever the name's letter case. With no name it takes
// the best one that has an active port with RC: a card before the kernel's emulations,
// and soft0 if there is no other.
func Open(name string) (*Device, error) {
	name = strings.TrimSpace(name)
	if name == soft.Name && goos == "linux" {
		return open(DeviceInfo(soft.Info()))
	}
	all, err := Devices()
	if err != nil {
		return nil, err
	}
	if name == "" {
		return openBest(all, open)
	}
	i := slices.IndexFunc(all, func(d DeviceInfo) bool { return d.Name == name })
	if i < 0 {
		i = slices.IndexFunc(all, func(d DeviceInfo) bool { return strings.EqualFold(d.Name, name) })
	}
	if i >= 0 {
		return open(all[i])
	}
	names := make([]string, len(all))
	for i, info := range all {
		names[i] = info.Name
	}
	known := strings.Join(names, ", ")
	if err := ibv.Load(); err != nil {
		known += fmt.Sprintf(" (the kernel's are hidden: %v)", err)
	}
	return nil, &OpError{Op: "open", Device: name, Err: explain(syscall.ENODEV, "the known devices are %s", known)}
}

func open(info DeviceInfo) (*Device, error) {
	var drv driver.Device
	var err error
	if info.Software {
		drv, err = soft.Open()
	} else {
		drv, err = ibv.Open(info.Name)
	}
	if err != nil {
		return nil, &OpError{Op: "open", Device: info.Name, Err: err}
	}
	return newDevice(info, drv)
}

func openBest(all []DeviceInfo, open func(DeviceInfo) (*Device, error)) (*Device, error) {
	var best *Device
	var failures error
	for _, info := range all {
		if info.Software && best != nil {
			break
		}
		d, err := open(info)
		if ibv.IsShortage(err) { // the best may be this one
			return nil, errors.Join(err, best.Close())
		}
		if err != nil {
			failures = errors.Join(failures, err)
			continue
		}
		_, port, err := d.activePort(0)
		if err == nil && port.NoRC {
			err = unsupported("%s has no RC queue pairs", info.Name)
		}
		if err == nil && (best == nil || d.rank() < best.rank()) {
			best, d = d, best
		}
		failures = errors.Join(failures, err, d.Close())
	}
	if best == nil {
		return nil, failures
	}
	return best, nil
}

// rank is lower for a better device.
func (d *Device) rank() int {
	rank := 0
	if d.attr.VendorID == driver.VendorSoftRoCE || d.attr.VendorID == driver.VendorSoftIWARP {
		rank += 2
	}
	if d.info.IWARP {
		rank++
	}
	return rank
}
