//go:build linux && (amd64 || arm64) && !noverbs

package ibv

import (
	"net/netip"
	"testing"
)

func TestSockaddr(t *testing.T) {
	for text, want := range map[string]string{
		"192.0.2.1:7174": "192.0.2.1:7174", "[::ffff:192.0.2.1]:1": "192.0.2.1:1", "[2001:db8::1]:256": "[2001:db8::1]:256",
		"[fe80::1%7]:0": "[fe80::1%7]:0", "[fe80::1%lo]:0": "[fe80::1%1]:0",
	} {
		s, err := newSockaddr(netip.MustParseAddrPort(text))
		if err != nil || s.addrPort().String() != want {
			t.Errorf("%s came back as %v, %v", text, s.addrPort(), err)
		}
	}
	if _, err := newSockaddr(netip.MustParseAddrPort("[fe80::1%nonesuch]:1")); err == nil {
		t.Error("an unknown zone was accepted")
	}
}
