//go:build linux

package rdma_test

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/verbena-rdma/verbena/rdma"
)

func TestDevicesAreDescribed(t *testing.T) {
	all, err := rdma.Devices()
	ok(t, err)
	for i, info := range all {
		equal(t, "whether "+info.Name+" is the software device", info.Software, i == len(all)-1)
	}
	d := own(rdma.Open(deviceName))(t)
	found, err := rdma.Find(rdma.Filter{Name: deviceName, Port: 1, NUMANode: new(d.Info().NUMANode)})
	ok(t, err)
	if !slices.Equal(found, []rdma.DeviceInfo{d.Info()}) || d.Info().GUID == 0 || d.Info().NUMANode < -1 {
		t.Fatalf("found %+v for %+v", found, d.Info())
	}
	port, err := d.Port(1)
	ok(t, err)
	if port.State != rdma.PortActive || port.ActiveMTU < 256 || port.ActiveMTU > port.MaxMTU {
		t.Fatalf("port 1 is %+v", port)
	}
	table, err := d.GIDs(1)
	ok(t, err)
	best, err := d.RecommendedGID(1, netip.Addr{})
	ok(t, err)
	equal(t, "whether the table has the recommended GID", slices.Contains(table, best), true)
	for _, n := range []int{0, -1, d.Attr().Ports + 1, 257} {
		refused(t, errorOf(d.Port(n)), syscall.EINVAL, "no port")
	}
	refused(t, errorOf(rdma.Open("nonesuch")), syscall.ENODEV, "nonesuch", "soft0", deviceName)
	if chosen := own(rdma.Open(""))(t); chosen.Info().Software && !d.Info().Software {
		t.Fatalf("soft0 was preferred to %v", d)
	}
}

const childMarker = "VERBENA_TEST_CHILD"

// inChild runs the calling test again in a new process, and reports whether this is that process.
func inChild(t *testing.T, prefix ...string) bool {
	t.Helper()
	if os.Getenv(childMarker) != "" {
		return true
	}
	self, err := os.Executable()
	ok(t, err)
	args := slices.Concat(prefix, []string{self, "-test.v", "-test.run=^" + t.Name() + "$"})
	child := exec.CommandContext(t.Context(), args[0], args[1:]...)
	child.Env = append(os.Environ(), childMarker+"=1")
	if out, err := child.CombinedOutput(); err != nil || !strings.Contains(string(out), "--- PASS: "+t.Name()) {
		t.Fatalf("%v\n%s", err, out)
	}
	return false
}

func TestWithoutTheLibrarySoft0Remains(t *testing.T) {
	if !inChild(t, "env", "VERBENA_LIBIBVERBS="+t.TempDir()+"/missing.so") {
		return
	}
	refused(t, rdma.KernelSupport(), errors.ErrUnsupported, "rdma-core")
	refused(t, errorOf(rdma.Open("mlx5_0")), syscall.ENODEV, "soft0", "rdma-core")
	refused(t, errorOf(rdma.ListenCM(netip.AddrPort{})), errors.ErrUnsupported, "rdma-core")
	equal(t, "the best device", own(rdma.Open(""))(t).Info().Name, "soft0")
}

func TestObjectsPrintReadably(t *testing.T) {
	e := openEnd(t, deviceName).withQP(rdma.QPConfig{})
	for want, object := range map[string]fmt.Stringer{
		"": e.dev, "PD on ": e.pd, "completion channel on ": e.ch, "region of 65536 bytes on ": e.mr,
		fmt.Sprintf("CQ of %d entries on ", e.cq.Depth()):           e.cq,
		fmt.Sprintf("RC QP %d on ", e.qp.Number()):                  e.qp,
		fmt.Sprintf("QP access error: RC QP %d on ", e.qp.Number()): rdma.Event{Type: rdma.EventQPAccessError, QP: e.qp},
	} {
		equal(t, "the text", object.String(), want+deviceName)
	}
}
