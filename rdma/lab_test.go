//go:build lab && linux

package rdma_test

import (
	"errors"
	"net/netip"
	"os"
	"os/exec"
	"regexp"
	"syscall"
	"testing"

	"github.com/verbena-rdma/verbena/rdma"
)

// These tests change the lab's own network interfaces, and put them back.

func shell(t *testing.T, args ...string) string {
	t.Helper()
	out, err := exec.Command(args[0], args[1:]...).CombinedOutput()
	if err != nil {
		t.Fatalf("%v: %v\n%s", args, err, out)
	}
	return string(out)
}

// labEnd opens the first device, and makes sure that it is the lab's.
func labEnd(t *testing.T) *end {
	t.Helper()
	e := openEnd(t, deviceName)
	if name, _ := os.Hostname(); name != "rdmalab" || deviceName != "rxe0" && deviceName != "siw0" {
		t.Fatalf("this test runs in scripts/rdmalab on rxe0 or siw0, not on %v of %s", e.dev, name)
	}
	return e
}

func (e *end) portIs(want rdma.PortState) {
	e.t.Helper()
	eventually(e.t, "port 1 "+want.String(), func() bool {
		port, err := e.dev.Port(1)
		return err == nil && port.State == want
	})
}

func (e *end) indexOf(addr netip.Addr) (index int) {
	e.t.Helper()
	eventually(e.t, "a GID for "+addr.String(), func() bool {
		entry, err := e.dev.RecommendedGID(1, addr)
		index = entry.Index
		return err == nil && entry.GID.Addr() == addr
	})
	return index
}

func TestPortThatIsDownIsNamed(t *testing.T) {
	a, b := labEnd(t).withQP(rdma.QPConfig{}), openEnd(t, peerName).withQP(rdma.QPConfig{})
	func() {
		shell(t, "ip", "link", "set", "veth0", "down")
		defer shell(t, "ip", "link", "set", "veth0", "up")
		equal(t, "the event's port", a.event(rdma.EventPortError).Port, 1)
		a.portIs(rdma.PortDown)
		refused(t, errorOf(a.pd.NewQP(rdma.QPConfig{SendCQ: a.cq})), syscall.ENETDOWN, "port 1 is down")
		refused(t, errorOf(rdma.Find(rdma.Filter{Name: deviceName, Port: 1})), syscall.ENODEV, "port 1 is down")
		if !a.iWARP() {
			refused(t, a.qp.Connect(b.qp.Endpoint()), syscall.ENETDOWN, "port 1 is down")
		}
	}()
	equal(t, "the event's port", a.event(rdma.EventPortActive).Port, 1)
	a.portIs(rdma.PortActive)
	b.portIs(rdma.PortActive)
	if !a.iWARP() {
		a.indexOf(a.qp.Endpoint().GID.Addr())
		ok(t, errors.Join(a.qp.Reset(), b.qp.Reset())) // the kernel may have failed them
	}
	connect(a, b)
	a.settle(b)
}

func TestConnectFollowsAGIDThatMoved(t *testing.T) {
	a, b := labEnd(t).withQP(rdma.QPConfig{}), openEnd(t, peerName).withQP(rdma.QPConfig{})
	if a.iWARP() {
		equal(t, "the length of an iWARP GID table", len(must(a.dev.GIDs(1))), 1)
		return
	}
	mine, intruder := netip.MustParseAddr("192.0.2.1"), netip.MustParseAddr("2001:db8::1")
	equal(t, "the address", a.qp.Endpoint().GID.Addr(), mine)
	was := a.indexOf(mine)
	shell(t, "ip", "addr", "del", "192.0.2.1/24", "dev", "veth0")
	eventually(t, "the GID's removal", func() bool { return must(a.dev.RecommendedGID(1, mine)).GID.Addr() != mine })
	gone := a.qp.Connect(b.qp.Endpoint())
	shell(t, "ip", "addr", "add", "2001:db8::1/64", "dev", "veth0")
	defer shell(t, "ip", "addr", "del", "2001:db8::1/64", "dev", "veth0")
	a.indexOf(intruder)
	shell(t, "ip", "addr", "add", "192.0.2.1/24", "dev", "veth0")

	refused(t, gone, syscall.EADDRNOTAVAIL, "no longer has", "192.0.2.1")
	now := a.indexOf(mine)
	if now == was {
		t.Fatalf("the GID is still at index %d", was)
	}
	connect(a, b)
	equal(t, "the index in use", *a.query().Path.GIDIndex, now)
	a.settle(b)
}

func TestConnectionSurvivesLoss(t *testing.T) {
	a, b := labEnd(t).withQP(rdma.QPConfig{}), openEnd(t, peerName).withQP(rdma.QPConfig{})
	connect(a, b)
	if a.iWARP() { // whose TCP takes the loopback interface
		a.settle(b)
		return
	}
	shell(t, "tc", "qdisc", "add", "dev", "veth0", "root", "netem", "loss", "5%")
	defer shell(t, "tc", "qdisc", "del", "dev", "veth0", "root")
	for i := range byte(100) {
		fill(a.buf[:16<<10], i)
		a.do(b.access(rdma.OpWrite, 0, a.sges(0, 16<<10)))
		sameBytes(t, b.buf, a.buf)
	}
	if stats := shell(t, "tc", "-s", "qdisc", "show", "dev", "veth0"); !regexp.MustCompile(`dropped [1-9]`).MatchString(stats) {
		t.Fatalf("nothing was dropped:\n%s", stats)
	}
}

func TestLockedMemoryLimitIsNamed(t *testing.T) {
	e := labEnd(t)
	if !inChild(t, "prlimit", "--memlock=262144", "setpriv", "--bounding-set=-ipc_lock") {
		return
	}
	_, err := e.pd.Register(make([]byte, 1<<20), rdma.LocalWrite)
	refused(t, err, syscall.ENOMEM, "RLIMIT_MEMLOCK", "256 KiB", "ulimit -l", "1048576 bytes")
}
