//go:build card && linux && (amd64 || arm64) && !noverbs

package rdma_test

import (
	"errors"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/internal/simcard"
	"github.com/verbena-rdma/verbena/rdma"
)

func TestCardIsAskedForRelaxedOrderingIfItHasIt(t *testing.T) {
	onCards(t, simcard.Machine{Cards: []simcard.Card{{}, {RefusesRelaxed: true}}}, func(cards []*simcard.Device) {
		for i, want := range []rdma.Access{rdma.LocalWrite | rdma.RelaxedOrdering, rdma.LocalWrite} {
			e := openEnd(t, cards[i].Name)
			m := e.register(e.buf, rdma.LocalWrite|rdma.RelaxedOrdering)
			equal(t, "the region", cards[i].Regions()[1], simcard.Region{Key: m.RemoteKey(), Len: bufSize, Access: uint32(want)})
		}
	})
}

func TestCardOnAnOldKernelIsGivenPartOfAHugePage(t *testing.T) {
	onCards(t, simcard.Machine{NoCopyOnFork: true}, func([]*simcard.Device) {
		const flags = unix.MAP_PRIVATE | unix.MAP_ANONYMOUS | unix.MAP_HUGETLB | unix.MAP_NORESERVE
		huge, err := unix.Mmap(-1, 0, 4<<20, unix.PROT_READ|unix.PROT_WRITE, flags)
		ok(t, err)
		m, err := openEnd(t, deviceName).pd.Register(huge[8192:][:100], rdma.LocalWrite)
		// The library's refusal is EINVAL. EFAULT is the kernel's, on a machine with no huge page to give.
		if !errors.Is(err, syscall.EFAULT) {
			ok(t, err)
		}
		ok(t, errors.Join(m.Close(), unix.Munmap(huge)))
	})
}
