//go:build linux

package mem

import (
	"cmp"
	"net"
	"os"
	"runtime"
	"sync"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/rdma"
)

// newDomain fails the test at its end if a registration outlives the Domain.
func newDomain(t testing.TB) *Domain {
	device, err := rdma.Open(cmp.Or(os.Getenv("VERBENA_TEST_DEVICE"), "soft0"))
	check(t, err)
	pd, err := device.NewPD()
	check(t, err)
	d := NewDomain(pd)
	t.Cleanup(func() {
		check(t, d.Close())
		wantEqual(t, "registrations", registrationsIn(d), 0)
		check(t, pd.Close())
		check(t, device.Close())
	})
	return d
}

func registrationsIn(d *Domain) int { return len(d.pins.snapshot()) }

// tryPin registers r in d, as a request would.
func tryPin(r Local, d *Domain) (*rdma.MR, error) {
	var u Use
	if err := u.Begin(r, false); err != nil {
		return nil, err
	}
	defer u.End()
	return u.MR(d)
}

func mustPin(t *testing.T, r Local, d *Domain) *rdma.MR {
	t.Helper()
	m, err := tryPin(r, d)
	check(t, err)
	_, err = m.SGE(int(r.Addr()-m.Addr()), r.Len())
	check(t, err)
	return m
}

func TestDomainRegistersASlabOnce(t *testing.T) {
	a, d, other := newAllocator(t, 0), newDomain(t), newDomain(t)
	r, neighbour := alloc(t, a, 100), alloc(t, a, 5000)
	defer freeAll(t, []Local{r, neighbour})
	wantEqual(t, "registrations", registrationsIn(d), 0)
	m := mustPin(t, r, d)
	wantEqual(t, "the neighbour's MR", mustPin(t, neighbour, d), m)
	elsewhere := mustPin(t, r, other)
	wantEqual(t, "shared between domains", elsewhere == m, false)

	u := begin(t, r, true)
	defer u.End()
	key, err := u.Key(d)
	check(t, err)
	wantEqual(t, "key", key, m.LocalKey())

	check(t, d.Close())
	_, err = u.Key(d)
	wantErr(t, err, net.ErrClosed)
	_, err = d.Register(r.Bytes(), rdma.RemoteRead)
	wantErr(t, err, net.ErrClosed)
	wantEqual(t, "the other domain's MR", mustPin(t, r, other), elsewhere)
}

func TestDomainLetsGoOfIdleSlabs(t *testing.T) {
	a, d := newAllocator(t, 0), newDomain(t)
	small, large := alloc(t, a, 100), alloc(t, a, mib)
	mustPin(t, small, d)
	mustPin(t, large, d)
	check(t, large.Free())
	a.sweep()
	a.sweep()
	wantEqual(t, "registrations", registrationsIn(d), 1)
	check(t, a.Close())
	check(t, small.Free())
	eventually(t, "the last slab is deregistered", func() bool { return registrationsIn(d) == 0 })
}

func TestDomainHasLetGoOfASettledBuffer(t *testing.T) {
	a, d := newAllocator(t, 0), newDomain(t)
	for _, buf := range [][]byte{make([]byte, 100)[1:], mmap(t, mib, unix.PROT_READ|unix.PROT_WRITE), mmap(t, mib, unix.PROT_READ)} {
		r := register(t, a, buf)
		mustPin(t, r, d)
		s := r.b.segment
		s.mu.Lock() // a slow device must delay Settle, and not Free
		check(t, r.Free())
		wantErr(t, r.Settle(cancelled()), cancelled().Err())
		s.mu.Unlock()
		check(t, r.Settle(t.Context()))
		wantEqual(t, "registrations and regions", registrationsIn(d)+a.Stats().Regions, 0)
	}
}

func TestDomainNeedsNothingForAnEmptyRegion(t *testing.T) {
	r := alloc(t, newAllocator(t, 0), 0)
	defer r.Free()
	m, err := tryPin(r, newDomain(t))
	check(t, err)
	wantEqual(t, "MR", m, nil)
}

func TestPinFailureUnpinsOnlyWhatIsIdle(t *testing.T) {
	a, other, d := newAllocator(t, 0), newAllocator(t, 0), newLockingDomain(t, unlimited)
	held, idle, freed := alloc(t, a, 2*mib), alloc(t, a, 2*mib), alloc(t, other, 64)
	defer freeAll(t, []Local{held, idle})
	m := mustPin(t, held, d)
	holdKey(t, held, d)
	mustPin(t, idle, d)
	mustPin(t, freed, d)
	check(t, freed.Free())
	left, err := withRoomToPin(123, 0, unlimited, func() (int, error) { return registrationsIn(d), unix.ENOMEM })
	wantErr(t, err, ErrNoMemory, "123 bytes")
	wantErr(t, err, unix.ENOMEM)
	wantEqual(t, "registrations at the last try", left, 1)
	wantEqual(t, "the held MR", mustPin(t, held, d), m)
}

// Unpinning races with requests, and must never take a key from one.
func TestPinFailureLeavesKeysInUseAlone(t *testing.T) {
	a, d := newAllocator(t, 0), newLockingDomain(t, unlimited)
	a.once.Do(a.setUp)
	stop := make(chan struct{})
	var wg sync.WaitGroup
	defer wg.Wait()
	defer close(stop)
	wg.Go(func() {
		for {
			select {
			case <-stop:
				return
			default:
				evictable.evict(unlimited)
				runtime.Gosched()
				a.heap.makeRoom(unlimited)
			}
		}
	})
	for range 2000 {
		r := alloc(t, a, 68*kib)
		u := new(Use)
		check(t, u.BeginIn(&r, true, d))
		m, err := u.MR(d)
		check(t, err)
		r.Bytes()[0] = 1
		runtime.Gosched()
		_, err = m.SGE(int(r.Addr()-m.Addr()), r.Len())
		check(t, err)
		wantEqual(t, "first byte", r.Bytes()[0], 1)
		u.End()
		check(t, r.Free())
	}
}

func TestDomainUnpinsWhatIsIdleForAQueue(t *testing.T) {
	a, d := newAllocator(t, 0), newLockingDomain(t, unlimited)
	r := alloc(t, a, 100)
	defer r.Free()
	u := holdKey(t, r, d)
	createQueue := func() (int, error) {
		if registrationsIn(d) > 0 {
			return 0, unix.ENOMEM
		}
		return 1, nil
	}
	_, err := MakingRoom(createQueue)
	wantErr(t, err, unix.ENOMEM)
	u.End()
	_, err = MakingRoom(createQueue)
	check(t, err)
}
