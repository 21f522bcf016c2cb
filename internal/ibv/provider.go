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
		text, err := readSysfs(d.sysfs(), "device", "vendor")
		if err != nil {
			return err
		}
		if id, malformed := strconv.ParseUint(text, 0, 16); malformed == nil {
			d.limits.vendorID = uint32(id)
		}
	}
	d.habits = driver.ProviderOf(d.limits.vendorID)
	return d.detectMLX5()
}

// explainRefusal finds what lies behind the bare errno of a refused post.
func (q *qp) explainRefusal(err error, isRead bool) error {
	state := driver.QPState(at[cQP](q.addr).state)
	switch {
	case errors.Is(err, syscall.ENOMEM):
	case state == driver.StateError: // as on mana, erdma and cxgb4
		return driver.QPFailed(q.Number())
	case state == driver.StateRTS && isRead && q.dev.habits.MaxPostedReads > 0: // mana has no other reason
		return syscall.ENOMEM
	}
	return err
}
