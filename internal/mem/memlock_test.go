//go:build linux && lab

package mem

import (
	"os"
	"os/exec"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/rdma"
)

// asNobody reports whether the test is running unprivileged, under a limit on
// locked memory. If not, it runs it again that way: root is exempt from the limit.
func asNobody(t *testing.T, limit string) bool {
	const marker = "VERBENA_TEST_AS_NOBODY"
	if os.Getenv(marker) != "" {
		return true
	}
	self, err := os.Executable()
	check(t, err)
	cmd := exec.CommandContext(t.Context(), "prlimit", "--memlock="+limit,
		"setpriv", "--reuid=65534", "--regid=65534", "--clear-groups", self, "-test.run=^"+t.Name()+"$")
	cmd.Env = append(os.Environ(), marker+"=1")
	if out, err := cmd.CombinedOutput(); err != nil {
		t.Errorf("%v\n%s", err, out)
	}
	return false
}

func TestPinWithinTheUsualLimit(t *testing.T) {
	if !asNobody(t, "8388608") {
		return
	}
	var regions []Local
	for range 2 {
		d, application, reserve := newDomain(t), newAllocator(t, 0), newAllocator(t, 0)
		first := len(regions)
		for _, n := range []int{mib, 64, mib, 4096, 100, mib, 20 * kib} {
			regions = append(regions, alloc(t, application, n))
		}
		for range 4 {
			regions = append(regions, alloc(t, reserve, 128*kib))
		}
		for _, r := range regions[first:] {
			mustPin(t, r, d)
		}
	}
	freeAll(t, regions)
}

func TestPinBeyondTheLimit(t *testing.T) {
	if !asNobody(t, "1048576") {
		return
	}
	const most = 768 * kib
	d := newDomain(t)
	first, second := alloc(t, newAllocator(t, 0), most), alloc(t, newAllocator(t, 0), most)
	u := holdKey(t, first, d)
	_, err := tryPin(second, d)
	wantErr(t, err, ErrNoMemory, "RLIMIT_MEMLOCK")
	_, err = d.Register(second.Bytes(), rdma.RemoteRead)
	wantErr(t, err, ErrNoMemory, "RLIMIT_MEMLOCK")

	// What is idle gives way, even another allocator's, and so does a buffer just freed.
	defer first.Free()
	u.End()
	mustPin(t, second, d)
	check(t, second.Free())
	a := newAllocator(t, 0)
	for range 10 {
		r := register(t, a, make([]byte, most))
		mustPin(t, r, d)
		check(t, r.Free())
	}
}

func TestPinLeavesRoomForCopyingAndRefusesConnections(t *testing.T) {
	if !asNobody(t, "1048576") {
		return
	}
	a, d := newAllocator(t, 0), newDomain(t)
	pool := alloc(t, a, 4*mib)
	defer pool.Free()
	var holds []*Use
	var err error
	for err == nil {
		u := begin(t, slice(t, pool, len(holds)*2*pageSize, pageSize), true)
		defer u.End()
		holds = append(holds, u)
		_, err = u.Key(d)
	}
	wantErr(t, err, ErrNoMemory, "ulimit -l")
	wantEqual(t, "pinned", pinnedByProcess(), mib-mib/lastShare)
	_, err = d.RegisterLease(pool.Bytes()[:1], rdma.RemoteRead)
	wantErr(t, err, ErrNoMemory, "ulimit -l")
	_, err = d.Admit(pageSize)
	wantErr(t, err, ErrNoMemory, "another connection")

	reserve := NewAllocator(Config{Sparse: true})
	defer reserve.Close()
	buffer := alloc(t, reserve, mib/lastShare)
	defer buffer.Free()
	mustPin(t, buffer, d)

	for _, u := range holds {
		u.End()
	}
	admission, err := d.Admit(mib / connectionShare)
	check(t, err)
	admission.End()
}

func TestPinLimitSparesOnlyThePrivileged(t *testing.T) {
	want := unlimited
	if asNobody(t, "1048576") {
		want = mib
	}
	wantEqual(t, "limit", lockLimit(), want)
}

func TestPinRemembersMemoryThatTheKernelRefuses(t *testing.T) {
	buf := mmap(t, mib, unix.PROT_READ|unix.PROT_WRITE)
	r, d := register(t, newAllocator(t, 0), buf), newDomain(t)
	defer r.Free()
	// The kernel refuses this as it does a file's writable mapping, on any file system.
	check(t, unix.Mprotect(buf, unix.PROT_READ))
	_, err := tryPin(r, d)
	wantErr(t, err, unix.EFAULT)
	check(t, unix.Mprotect(buf, unix.PROT_READ|unix.PROT_WRITE))
	_, err = tryPin(slice(t, r, 0, 1), d)
	wantErr(t, err, unix.EFAULT)
}

func TestPinWithALimitOfZero(t *testing.T) {
	if !asNobody(t, "0") {
		return
	}
	r := alloc(t, newAllocator(t, 0), 1)
	defer r.Free()
	_, err := tryPin(r, newDomain(t))
	wantErr(t, err, ErrNoMemory, "RLIMIT_MEMLOCK")
}
