// Package soft is soft0, a verbs device made of software, which refuses what a card would.
// It leaves to package rdma the checks which it makes for every device.
//
// It is simple, not fast. A queue pair runs one request at a time: requester.go copies it
// whole into a message, and the peer's responder.go turns that into the answer. Within a
// process this happens during the post. The same user's other processes are reached over
// links, which are made on demand.
//
// The fabric's lock guards everything but completion queues and events, whose locks come
// after it. Registered memory is touched only under it, and nobody waits while holding it.
package soft

import (
	"fmt"
	"syscall"

	"github.com/verbena-rdma/verbena/internal/driver"
)

// Name is the device's name.
const Name = "soft0"

const (
	guid       = 0x0276_6572_6265_6e61 // locally administered
	portMTU    = 4096
	maxObjects = 1 << 20
	maxDepth   = 16384
	maxCQDepth = 32767
	maxSGE     = 32
	maxInline  = 512
	maxReads   = 128
	maxMessage = 1 << 31
	max24      = 1<<24 - 1 // the largest number of a queue pair or a packet
)

// Info describes the device.
func Info() driver.Info { return driver.Info{Name: Name, GUID: guid, Software: true, NUMANode: -1} }

type device struct {
	events    *mailbox[driver.Event]
	networked bool // it counts among the users of the fabric's network
}

// Open opens the device. All opens in a process share one port.
func Open() (driver.Device, error) {
	events, err := newMailbox[driver.Event]()
	if err != nil {
		return nil, err
	}
	return &device{events: events}, nil
}

func invalid(format string, args ...any) error {
	return fmt.Errorf("%s: %w", fmt.Sprintf(format, args...), syscall.EINVAL)
}

func (*device) Attr() (driver.DeviceAttr, error) {
	return driver.DeviceAttr{
		Firmware: fmt.Sprintf("%d.0", linkVersion), Ports: 1, MaxMRSize: 1 << 47,
		MaxQP: maxObjects, MaxQPDepth: maxDepth, MaxSGE: maxSGE, MaxReadSGE: maxSGE,
		MaxCQ: maxObjects, MaxCQDepth: maxCQDepth, MaxMR: maxObjects, MaxPD: maxObjects,
		MaxSRQ: maxObjects, MaxSRQDepth: maxDepth, MaxSRQSGE: maxSGE,
		MaxReadsServed: maxReads, MaxReadsIssued: maxReads,
		Atomics: true, Windows: true, SafeWindows: true, DC: true,
	}, nil
}

func (*device) Port(uint8) (driver.PortAttr, error) {
	return driver.PortAttr{
		State: driver.PortActive, LinkLayer: driver.LinkEthernet,
		MaxMTU: portMTU, ActiveMTU: portMTU, GIDTableLen: 1, MaxMessageSize: maxMessage,
	}, nil
}

func (*device) GID(_ uint8, index int) (driver.GIDEntry, error) {
	if index != 0 {
		return driver.GIDEntry{}, invalid("the only GID index is 0")
	}
	return driver.GIDEntry{GID: portGID(), Type: driver.GIDRoCEv2}, nil
}

func (d *device) NewPD() (driver.PD, error) { return &domain{device: d}, nil }

func (*device) NewChannel() (driver.Channel, error) { return newMailbox[driver.CQ]() }

func (d *device) EventFD() int { return d.events.FD() }

func (d *device) NextEvent() (driver.Event, error) { return d.events.NextEvent() }

func (d *device) Close() error {
	d.leave()
	return d.events.Close()
}

// domain is a protection domain.
type domain struct{ device *device }

func (*domain) Close() error { return nil }

type addressHandle struct{ gid driver.GID }

func (*domain) NewAH(path driver.Path) (driver.AH, error) {
	return &addressHandle{gid: path.GID}, nil
}

func (*addressHandle) Close() error { return nil }
