package rdmatest

import (
	"testing"

	"github.com/verbena-rdma/verbena/runtime"
)

// Hold makes c's traffic stand still, both ways, until release is called or the
// test ends. A hold that lasts for PeerTimeout loses the peer, as a frozen one would.
//
// Like the other faults it needs the software device, and fails the test on
// [runtime.Verbs]: there, use netem or stop a process.
func Hold(t testing.TB, c *runtime.Conn) (release func()) {
	t.Helper()
	release, err := impl(c).Hold()
	if err != nil {
		t.Fatalf("rdmatest.Hold: %v", err)
		return func() {}
	}
	t.Cleanup(release)
	return release
}

// Cut breaks c's link. Both ends lose their peer.
func Cut(t testing.TB, c *runtime.Conn) {
	t.Helper()
	if err := impl(c).Cut(); err != nil {
		t.Fatalf("rdmatest.Cut: %v", err)
	}
}

// FailNext makes c's next send, read, write or atomic complete in error. As on a
// card, that ends the connection.
func FailNext(t testing.TB, c *runtime.Conn) {
	t.Helper()
	if err := impl(c).FailNext(); err != nil {
		t.Fatalf("rdmatest.FailNext: %v", err)
	}
}
