//go:build linux && (amd64 || arm64) && !noverbs

package ibv

import (
	"errors"
	"strconv"
	"syscall"

	"github.com/verbena-rdma/verbena/internal/driver"
)

// recognise finds the device's provider. mana leaves its vendor ID 0 on older
// kernels, and then the PCI device's stands in.
func (d *device) recognise() error {
	if d.limits.vendorID == 0 {
		text, err := readSysfs(cString(d.c.device.ibdevPath[:]), "device", "vendor")
		if err != nil {
			return err
		}
		if id, malformed := strconv.ParseUint(text, 0, 16); malformed == nil {
			d.limits.vendorID = uint32(id)
		}
	}
	d.habits = driver.ProviderOf(d.limits.vendorID)
	return nil
}

// explainRefusal gives a full queue of reads the errno of any other full queue.
// mana has EINVAL for that, and for a read otherwise only outside RTS.
func (q *qp) explainRefusal(r *driver.SendRequest, err error) error {
	if q.dev.habits.MaxPostedReads > 0 && r.Op == driver.OpRead && errors.Is(err, syscall.EINVAL) &&
		driver.QPState(at[cQP](q.addr).state) == driver.StateRTS {
		return syscall.ENOMEM
	}
	return err
}
