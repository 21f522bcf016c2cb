//go:build lab && linux

package rdma_test

import (
	"net/netip"
	"os"
	"testing"
)

// The kernel shows a container the host's GIDs.
func TestHostsGIDIsForeignInAContainer(t *testing.T) {
	e, contained := openEnd(t, deviceName), os.Getenv(childMarker) != ""
	best := must(e.dev.RecommendedGID(1, netip.Addr{}))
	equal(t, "whether "+best.String()+" is foreign", best.Foreign, contained && !e.iWARP())
	inChild(t, "unshare", "--net")
}
