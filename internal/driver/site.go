package driver

import "net/netip"

// Site is a Device of the kernel's, whose ports an administrator has set up.
// Its methods fail only in a shortage.
type Site interface {
	// PKeys returns a port's partition table, which the caller must not change, or nil if it cannot be read.
	PKeys(port uint8) ([]uint16, error)
	// TrafficClass returns a RoCE port's default, or 0, and whether the driver imposes it.
	TrafficClass(port uint8) (class uint8, forced bool, err error)
	// OwnAddrs returns the addresses of this network namespace, or nil if they cannot be read.
	OwnAddrs() (map[netip.Addr]bool, error)
}
