package soft

import (
	"testing"

	"github.com/verbena-rdma/verbena/internal/driver"
)

// TestGoldenSocketNames fixes version 2 of how two processes find each other.
func TestGoldenSocketNames(t *testing.T) {
	const golden = "\x02" + "name of 16 bytes" + "secret, 16 bytes"
	offer := must(OfferShared())
	defer offer.Close()
	if fresh := offer.Ticket(); len(fresh) != len(golden) || fresh[0] != golden[0] {
		t.Fatalf("a ticket is %x", fresh)
	}
	var fixed ticket
	copy(fixed[:], golden)
	for _, c := range []struct{ got, want string }{
		{fixed.addr().Name, "@verbena/shm/6e616d65206f66203136206279746573"},
		{string(fixed.secret()), "secret, 16 bytes"},
		{fabricAddr(driver.GID{0: 0xfe, 1: 0x80, 15: 1}).Name, "@verbena/soft0/fe800000000000000000000000000001"},
	} {
		if c.got != c.want {
			t.Errorf("got %q, want %q", c.got, c.want)
		}
	}
}
