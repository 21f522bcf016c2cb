//go:build card && linux && (amd64 || arm64) && !noverbs

package runtime_test

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/internal/simcard"
	"github.com/verbena-rdma/verbena/internal/testenv"
	"github.com/verbena-rdma/verbena/mr"
	"github.com/verbena-rdma/verbena/pollers"
	"github.com/verbena-rdma/verbena/rdma"
)

// mappingsOf counts the mappings that buf lies in, and those of them that a child would lack.
func mappingsOf(t *testing.T, buf []byte) (all, kept int) {
	text, err := os.ReadFile("/proc/self/smaps")
	testenv.Check(t, err)
	first, overlaps := uintptr(unsafe.Pointer(&buf[0])), false
	for line := range strings.Lines(string(text)) {
		var start, end uintptr
		if n, _ := fmt.Sscanf(line, "%x-%x", &start, &end); n == 2 {
			overlaps = start < first+uintptr(len(buf)) && first < end
		} else if overlaps && strings.HasPrefix(line, "VmFlags:") {
			if all++; strings.Contains(line, " dc") {
				kept++
			}
		}
	}
	return all, kept
}

func TestCardLeasesSplitNoMapping(t *testing.T) {
	const size, stride = 1 << 20, 32 << 10
	for name, old := range map[string]bool{"Linux 5.4": true, "Linux 5.13": false} {
		t.Run(name, func(t *testing.T) {
			// Without windows, each lease is a registration.
			simcard.Run(t, simcard.Machine{NoCopyOnFork: old, Cards: []simcard.Card{{BrokenBinds: true}}}, func(cards []*simcard.Device) {
				h := newHost(t, pollers.Adaptive)
				early := h.register(size)
				a, b := h.pair()
				h.under(a, cards)
				slab := testenv.Region(t, h.rt, make([]byte, size))
				for _, r := range []mr.LocalMemoryRegion{early, slab, h.register(size)} {
					buf := r.Bytes()
					before, _ := mappingsOf(t, buf)
					for off := 0; off < size; off += stride {
						h.lend(a, b, slice(t, r, off, 64))
					}
					all, kept := mappingsOf(t, buf)
					if all > before || old && kept != all || !old && kept != 0 {
						t.Errorf("%d mappings became %d, of which %d are kept from children", before, all, kept)
					}
					if r != slab {
						testenv.Check(t, errors.Join(r.Free(), r.Settle(testenv.Context(t))))
						if _, kept := mappingsOf(t, buf); kept != 0 {
							t.Error("a buffer that was given back is still kept from children")
						}
					}
				}
			})
		})
	}
}

// mayLockAnyAmount asks the kernel, by locking more than the limit without touching it.
func mayLockAnyAmount(t *testing.T) bool {
	const onFault = 1
	var limit unix.Rlimit
	if testenv.Check(t, unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit)); limit.Cur == unix.RLIM_INFINITY {
		return true
	}
	more, err := unix.Mmap(-1, 0, int(limit.Cur)+1<<20, unix.PROT_READ, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS|unix.MAP_NORESERVE)
	testenv.Check(t, err)
	_, _, errno := unix.Syscall(unix.SYS_MLOCK2, uintptr(unsafe.Pointer(&more[0])), uintptr(len(more)), onFault)
	testenv.Check(t, unix.Munmap(more))
	return errno == 0
}

func TestCardIsStrictOnlyWhereAPeerWrites(t *testing.T) {
	const size = 12345 // tells the buffer's registrations from the others
	plain := simcard.MLX5
	plain.Windows = 0
	for name, profile := range map[string]simcard.Profile{"windows": simcard.MLX5, "registrations": plain} {
		t.Run(name, func(t *testing.T) {
			simcard.Run(t, simcard.Machine{Cards: []simcard.Card{{Profile: profile}}}, func(cards []*simcard.Device) {
				// Under a limit, a window's parent is not pinned a second time.
				own, both := true, []bool{true, false}
				if profile.Windows != 0 && !mayLockAnyAmount(t) {
					own, both = false, []bool{false}
				}
				h, ctx := newHost(t, pollers.Adaptive), testenv.Context(t)
				a, b := h.pair()
				_, remote := h.lend(b, a, h.register(size+1))
				remote = slice(t, remote, 0, size)
				// relaxed tells of the registrations that use makes of a buffer.
				relaxed := func(use func(r mr.LocalMemoryRegion) error) (list []bool) {
					before := len(cards[0].Regions())
					testenv.Check(t, use(h.register(size)))
					for _, region := range cards[0].Regions()[before:] {
						if region.Len == size {
							list = append(list, rdma.Access(region.Access)&rdma.RelaxedOrdering != 0)
						}
					}
					return list
				}
				lend := func(r mr.LocalMemoryRegion, access mr.Access) error {
					_, err := a.Lend(ctx, r, access, 0)
					return err
				}
				want := func(what string, got []bool, want ...bool) {
					if !slices.Equal(got, want) {
						t.Errorf("%s made registrations that are relaxed: %v, want %v", what, got, want)
					}
				}
				want("a read", relaxed(func(r mr.LocalMemoryRegion) error { return a.Read(ctx, remote, r) }), own)
				want("a write", relaxed(func(r mr.LocalMemoryRegion) error { return a.Write(ctx, remote, r) }), own)
				want("a lease to read", relaxed(func(r mr.LocalMemoryRegion) error { return lend(r, mr.Read) }), own)
				want("a lease for atomics", relaxed(func(r mr.LocalMemoryRegion) error { return lend(r, mr.Atomic) }), false)
				want("a read and a lease to write", relaxed(func(r mr.LocalMemoryRegion) error {
					return errors.Join(a.Read(ctx, remote, r), lend(r, mr.Write))
				}), both...)
			})
		})
	}
}
