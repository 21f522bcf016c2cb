//go:build lab && linux

package rdma_test

import (
	"net/netip"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/verbena-rdma/verbena/rdma"
)

// A pod's macvlan interface adds its address to the table of the host's device.
func TestPodTakesItsOwnGID(t *testing.T) {
	if strings.HasPrefix(deviceName, "siw") {
		equal(t, "whether iWARP's GID is foreign", must(openEnd(t, deviceName).dev.GIDs(1))[0].Foreign, false)
		return
	}
	if os.Getenv(childMarker) == "" {
		addLink(t, "rxe")
		shell(t, "ip", "netns", "add", "pod")
		t.Cleanup(func() { shell(t, "ip", "netns", "del", "pod") })
		shell(t, "ip", "link", "add", "net1", "link", "test0", "netns", "pod", "type", "macvlan")
		shell(t, "ip", "-n", "pod", "link", "set", "net1", "up")
		shell(t, "ip", "-n", "pod", "addr", "add", "198.51.100.77/24", "dev", "net1")
	}
	if !inChild(t, "nsenter", "--net=/run/netns/pod") {
		return
	}
	e := openEnd(t, "rxetest0")
	host, pod := netip.MustParseAddr("198.51.100.1"), netip.MustParseAddr("198.51.100.77")
	e.indexOf(pod)
	table := must(e.dev.GIDs(1))
	if !slices.ContainsFunc(table, func(g rdma.GIDEntry) bool { return g.GID.Addr() == host && g.Foreign }) {
		t.Errorf("the host's address is not a foreign entry of %v", table)
	}
	equal(t, "the address", e.withQP(rdma.QPConfig{}).qp.Endpoint().GID.Addr(), pod)
}
