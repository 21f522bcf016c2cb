//go:build lab && linux

package rdma_test

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"github.com/verbena-rdma/verbena/rdma"
)

func shell(t *testing.T, args ...string) string {
	t.Helper()
	out, err := exec.Command(args[0], args[1:]...).CombinedOutput()
	if err != nil {
		t.Fatalf("%v: %v\n%s", args, err, out)
	}
	return string(out)
}

// onOwnLink runs test on two more devices, over the interfaces test0 and test1. A
// link that goes down fails all of an rxe device's queue pairs, the connection
// manager's too, so the lab's own devices are left alone. The test has a process
// of its own, because librdmacm keeps a device from being deleted until exit.
func onOwnLink(t *testing.T, test func(a, b *end)) {
	t.Helper()
	kind := strings.TrimRight(deviceName, "0123456789")
	if os.Getenv(childMarker) == "" {
		addLink(t, kind)
	}
	if inChild(t) {
		a, b := openEnd(t, kind+"test0"), openEnd(t, kind+"test1")
		a.portIs(rdma.PortActive)
		b.portIs(rdma.PortActive)
		test(a.withQP(rdma.QPConfig{}), b.withQP(rdma.QPConfig{}))
	}
}

func addLink(t *testing.T, kind string) {
	t.Helper()
	if host, _ := os.Hostname(); host != "rdmalab" || kind != "rxe" && kind != "siw" {
		t.Fatalf("this test runs in scripts/rdmalab on rxe or siw, not on %s of %s", deviceName, host)
	}
	shell(t, "ip", "link", "add", "test0", "type", "veth", "peer", "name", "test1")
	t.Cleanup(func() { shell(t, "ip", "link", "del", "test0") })
	links := []string{"test0", "test1"}
	for i, link := range links {
		for setting, value := range map[string]string{
			"ipv4/conf/%s/accept_local": "1", "ipv4/conf/%s/arp_ignore": "1", "ipv6/conf/%s/accept_dad": "0",
		} {
			ok(t, os.WriteFile("/proc/sys/net/"+fmt.Sprintf(setting, link), []byte(value), 0))
		}
		shell(t, "ip", "addr", "add", fmt.Sprintf("198.51.100.%d/24", i+1), "dev", link)
		shell(t, "ip", "link", "set", link, "up")
	}
	for _, link := range links {
		shell(t, "rdma", "link", "add", kind+link, "type", kind, "netdev", link)
		t.Cleanup(func() { shell(t, "rdma", "link", "delete", kind+link) })
	}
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
	onOwnLink(t, func(a, b *end) {
		shell(t, "ip", "link", "set", "test0", "down")
		equal(t, "the event's port", a.event(rdma.EventPortError).Port, 1)
		a.portIs(rdma.PortDown)
		refused(t, errorOf(a.pd.NewQP(rdma.QPConfig{SendCQ: a.cq})), syscall.ENETDOWN, "port 1 is down")
		refused(t, errorOf(rdma.Find(rdma.Filter{Name: a.dev.Info().Name, Port: 1})), syscall.ENODEV, "port 1 is down")
		if !a.iWARP() {
			refused(t, a.qp.Connect(b.qp.Endpoint()), syscall.ENETDOWN, "port 1 is down")
		}
		shell(t, "ip", "link", "set", "test0", "up")
		equal(t, "the event's port", a.event(rdma.EventPortActive).Port, 1)
		a.portIs(rdma.PortActive)
		b.portIs(rdma.PortActive)
		if !a.iWARP() {
			a.indexOf(a.qp.Endpoint().GID.Addr())
			ok(t, errors.Join(a.qp.Reset(), b.qp.Reset())) // the kernel may have failed them
		}
		connect(a, b)
		a.settle(b)
	})
}

func TestConnectFollowsAGIDThatMoved(t *testing.T) {
	onOwnLink(t, func(a, b *end) {
		if a.iWARP() {
			equal(t, "the length of an iWARP GID table", len(must(a.dev.GIDs(1))), 1)
			return
		}
		mine, intruder := netip.MustParseAddr("198.51.100.1"), netip.MustParseAddr("2001:db8::1")
		equal(t, "the address", a.qp.Endpoint().GID.Addr(), mine)
		was := a.indexOf(mine)
		shell(t, "ip", "addr", "del", "198.51.100.1/24", "dev", "test0")
		eventually(t, "the GID's removal", func() bool { return must(a.dev.RecommendedGID(1, mine)).GID.Addr() != mine })
		gone := a.qp.Connect(b.qp.Endpoint())
		shell(t, "ip", "addr", "add", "2001:db8::1/64", "dev", "test0")
		a.indexOf(intruder)
		shell(t, "ip", "addr", "add", "198.51.100.1/24", "dev", "test0")

		refused(t, gone, syscall.EADDRNOTAVAIL, "no longer has", "198.51.100.1")
		now := a.indexOf(mine)
		if now == was {
			t.Fatalf("the GID is still at index %d", was)
		}
		connect(a, b)
		equal(t, "the index in use", *a.query().Path.GIDIndex, now)
		a.settle(b)
	})
}

func TestConnectionSurvivesLoss(t *testing.T) {
	onOwnLink(t, func(a, b *end) {
		connect(a, b)
		if a.iWARP() { // whose TCP takes the loopback interface
			a.settle(b)
			return
		}
		shell(t, "tc", "qdisc", "add", "dev", "test0", "root", "netem", "loss", "5%")
		for i := range byte(100) {
			fill(a.buf[:16<<10], i)
			a.do(b.access(rdma.OpWrite, 0, a.sges(0, 16<<10)))
			sameBytes(t, b.buf, a.buf)
		}
		if stats := shell(t, "tc", "-s", "qdisc", "show", "dev", "test0"); !regexp.MustCompile(`dropped [1-9]`).MatchString(stats) {
			t.Fatalf("nothing was dropped:\n%s", stats)
		}
	})
}

func TestLockedMemoryLimitIsNamed(t *testing.T) {
	if !inChild(t, "prlimit", "--memlock=262144", "setpriv", "--bounding-set=-ipc_lock") {
		return
	}
	_, err := openEnd(t, deviceName).pd.Register(make([]byte, 1<<20), rdma.LocalWrite)
	refused(t, err, syscall.ENOMEM, "RLIMIT_MEMLOCK", "256 KiB", "ulimit -l", "1048576 bytes")
}
