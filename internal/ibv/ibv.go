// Package ibv is the only home of rdma-core's C ABI: libibverbs, librdmacm and
// libmlx5, loaded at run time without cgo. It implements package driver.
//
// The data path hands C only memory that came from calloc. Other calls pass Go
// pointers in an argument list, which keeps them alive and in place for the call.
package ibv

import (
	"net/netip"

	"github.com/verbena-rdma/verbena/internal/driver"
)

// CMID is an rdma_cm identifier with an event channel of its own. It owns no
// queue pair. Its methods are called by one goroutine at a time.
type CMID interface {
	// FD is a non-blocking descriptor that is readable when NextEvent may succeed.
	FD() int
	// NextEvent takes and acknowledges one event, or gives EAGAIN.
	NextEvent() (CMEvent, error)
	Listen(addr netip.AddrPort) error
	// ResolveAddr binds the identifier to a device. local may be zero.
	ResolveAddr(local netip.Addr, remote netip.AddrPort) error
	// ResolveRoute finds a path, whose packets will carry trafficClass.
	ResolveRoute(trafficClass uint8) error
	// Where says what the identifier is bound to so far.
	Where() CMPlace
	// PKeyIndex is the index of the connection's partition on its port.
	PKeyIndex() (uint16, error)
	// Advance takes qp from INIT to RTS, along the path that was agreed.
	Advance(qp driver.QP, p CMParams) error
	Connect(p CMParams) error
	// Establish confirms a CMResponse.
	Establish() error
	Accept(p CMParams) error
	Reject(private []byte) error
	Disconnect() error
	Close() error
}

// CMPlace is where an identifier is bound.
type CMPlace struct {
	Device        string
	Port          int
	Local, Remote netip.AddrPort
}

// CMParams is one side's part of a connection. The timers are verbs' codes.
type CMParams struct {
	Private                    []byte
	QPN                        uint32
	SRQ                        bool
	ReadsServed, ReadsIssued   uint8
	Retries, RNRRetries        uint8
	Timeout, MinRNRTimer       uint8
	TrafficClass, ServiceLevel uint8 // 0: the path's own
}

// CMEventType is rdma_cm_event_type.
type CMEventType int32

// The events of the connection manager, up to the last that ends a connection.
const (
	CMAddrResolved CMEventType = iota
	CMAddrError
	CMRouteResolved
	CMRouteError
	CMRequest
	CMResponse
	CMConnectError
	CMUnreachable
	CMRejected
	CMEstablished
	CMDisconnected
	CMDeviceRemoved
)

// CMEvent is a copy of an rdma_cm_event.
type CMEvent struct {
	Type    CMEventType
	Status  int // a negative errno, or the transport's reason for a rejection
	Private []byte
	// What the peer's own limits leave for this side.
	ReadsServed, ReadsIssued uint8
	Request                  CMID // of a CMRequest; the receiver closes it
}
