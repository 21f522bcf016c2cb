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

func describe(info driver.Info) DeviceInfo {
	return DeviceInfo{
		Name: info.Name, GUID: info.GUID, IWARP: info.IWARP, NUMANode: info.NUMANode,
		Software: info.Name == soft.Name,
	}
}

// KernelSupport returns nil if the kernel's devices can be used, and otherwise
// the reason and its cure. It does not say whether there are any.
func KernelSupport() error {
	if err := ibv.Load(); err != nil {
		return &OpError{Op: "load rdma-core", Err: err}
	}
	return nil
}

// goos is a variable so that a test on Linux can reach the refusal of other systems.
var goos = runtime.GOOS

// Devices lists the kernel's devices and then soft0. Without rdma-core the list
// is soft0 alone, and [KernelSupport] says why.
func Devices() ([]DeviceInfo, error) {
	const op = "list devices"
	if goos != "linux" {
		return nil, &OpError{Op: op, Err: unsupported("RDMA needs Linux")}
	}
	var list []DeviceInfo
	if ibv.Load() == nil {
		kernel, err := ibv.Devices()
		if err != nil {
			return nil, &OpError{Op: op, Err: err}
		}
		for _, info := range kernel {
			list = append(list, describe(info))
		}
	}
	return append(list, describe(soft.Info())), nil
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
		if why := f.mismatch(info, open); why != "" {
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

func (f Filter) mismatch(info DeviceInfo, open func(DeviceInfo) (*Device, error)) string {
	switch {
	case f.Name != "" && f.Name != info.Name:
		return fmt.Sprintf("is not named %q", f.Name)
	case f.NUMANode != nil && *f.NUMANode != info.NUMANode:
		return fmt.Sprintf("is not on NUMA node %d", *f.NUMANode)
	case f.Port == 0:
		return ""
	}
	d, err := open(info)
	if err == nil {
		_, _, err = d.activePort(f.Port)
		err = errors.Join(err, d.Close())
	}
	if err != nil {
		return fmt.Sprintf("cannot be used (%v)", err)
	}
	return ""
}

// Open opens the named device. With no name it takes the best one that has an
// active port: a card before the kernel's emulations, and soft0 if there is no other.
func Open(name string) (*Device, error) {
	if name == soft.Name && goos == "linux" {
		return open(describe(soft.Info()))
	}
	all, err := Devices()
	if err != nil {
		return nil, err
	}
	if name == "" {
		return openBest(all, open)
	}
	if i := slices.IndexFunc(all, func(d DeviceInfo) bool { return d.Name == name }); i >= 0 {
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
		if err != nil {
			failures = errors.Join(failures, err)
			continue
		}
		if _, _, err = d.activePort(0); err == nil && (best == nil || d.rank() < best.rank()) {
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
