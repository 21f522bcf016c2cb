//go:build linux && (amd64 || arm64) && !noverbs

package ibv

import (
	"fmt"
	"math/bits"
	"net"
	"net/netip"
	"strconv"
	"unsafe"

	"golang.org/x/sys/unix"
)

// sockaddr is a sockaddr_storage.
type sockaddr [16]uint64

func (s *sockaddr) v4() *unix.RawSockaddrInet4 { return (*unix.RawSockaddrInet4)(unsafe.Pointer(s)) }
func (s *sockaddr) v6() *unix.RawSockaddrInet6 { return (*unix.RawSockaddrInet6)(unsafe.Pointer(s)) }

func newSockaddr(ap netip.AddrPort) (*sockaddr, error) {
	s := new(sockaddr)
	addr, port := ap.Addr().Unmap(), bits.ReverseBytes16(ap.Port())
	if addr.Is4() {
		*s.v4() = unix.RawSockaddrInet4{Family: unix.AF_INET, Port: port, Addr: addr.As4()}
		return s, nil
	}
	scope, err := scopeOf(addr.Zone())
	*s.v6() = unix.RawSockaddrInet6{Family: unix.AF_INET6, Port: port, Addr: addr.As16(), Scope_id: scope}
	return s, err
}

func scopeOf(zone string) (uint32, error) {
	if zone == "" {
		return 0, nil
	}
	if index, err := strconv.ParseUint(zone, 10, 32); err == nil {
		return uint32(index), nil
	}
	link, err := net.InterfaceByName(zone)
	if err != nil {
		return 0, fmt.Errorf("zone %q: %w", zone, err)
	}
	return uint32(link.Index), nil
}

func (s *sockaddr) addrPort() netip.AddrPort {
	var addr netip.Addr
	switch s.v4().Family {
	case unix.AF_INET:
		addr = netip.AddrFrom4(s.v4().Addr)
	case unix.AF_INET6:
		addr = netip.AddrFrom16(s.v6().Addr)
		if scope := s.v6().Scope_id; scope != 0 && addr.IsLinkLocalUnicast() {
			addr = addr.WithZone(strconv.FormatUint(uint64(scope), 10))
		}
	default:
		return netip.AddrPort{}
	}
	return netip.AddrPortFrom(addr, bits.ReverseBytes16(s.v4().Port))
}
