// Package credit counts the messages that one end of a connection may send. It does no I/O.
//
// There are two levels. The window bounds the messages that wait for the peer's
// application, and comes back when that receives them. The room bounds the bytes
// that are sent unasked, which the peer must keep even if its allocator is full;
// it comes back as soon as they have memory of their own.
package credit

import (
	"errors"

	"github.com/verbena-rdma/verbena/internal/wire"
)

// The limits that both ends rely on.
const (
	WindowMessages = 1024
	WindowBytes    = 4 << 20

	// MaxUnasked is the largest message that waits for room, and not for the answer to an Ask.
	MaxUnasked = 64 << 10
	Room       = 2 * MaxUnasked
	WideRoom   = 1 << 20
)

// charge caps a size, since any message that fills the window alone is like any other.
func charge(size int) int { return min(size, WindowBytes) }

// level is what is in use in one direction.
type level struct {
	messages, bytes int
	room, extraRoom int
}

func (l *level) full() bool { return l.messages >= WindowMessages || l.bytes >= WindowBytes }

// HasRoom reports whether a message may be sent unasked now.
func (l *level) HasRoom(size int) bool { return l.room+size <= Room+l.extraRoom }

// Widen makes the room WideRoom, at the receiver's offer.
func (l *level) Widen() { l.extraRoom = WideRoom - Room }

// Narrow undoes that, at the sender's word. It reports false if the room is not wide, or is still needed.
func (l *level) Narrow() bool {
	if l.extraRoom == 0 || l.room > Room {
		return false
	}
	l.extraRoom = 0
	return true
}

func (l *level) add(size int) {
	l.messages++
	l.bytes += charge(size)
}

func (l *level) free(r wire.Returns) {
	l.messages -= r.Messages
	l.bytes -= r.Bytes
	l.room -= r.Room
}

var (
	errOverpaid = errors.New("it returned credit that was never spent")
	errNoWindow = errors.New("it sent a message beyond the window")
	errNoRoom   = errors.New("it sent more bytes unasked than it has room for")
)

// Outbound is what this end has sent, and does not know to be free. Its zero value is the start.
type Outbound struct{ level }

// CanAdmit reports whether the window has a place for another message.
func (o *Outbound) CanAdmit() bool { return !o.full() }

// Admit charges a message to the window.
func (o *Outbound) Admit(size int) { o.add(size) }

// Refund undoes Admit for a message of which the peer never heard.
func (o *Outbound) Refund(size int) { o.free(wire.Returns{Messages: 1, Bytes: charge(size)}) }

// Vacant is the largest message that may be sent unasked now.
func (o *Outbound) Vacant() int { return Room + o.extraRoom - o.room }

// IsWide reports whether the peer offers WideRoom.
func (o *Outbound) IsWide() bool { return o.extraRoom > 0 }

// Occupy charges such a message to the room.
func (o *Outbound) Occupy(size int) { o.room += size }

// Unconfirmed reports whether some admitted message is not known to have been received.
func (o *Outbound) Unconfirmed() bool { return o.messages > 0 }

// Return books what an inbound frame carries.
func (o *Outbound) Return(r wire.Returns) error {
	if r.Messages > o.messages || r.Bytes > o.bytes || r.Room > o.room {
		return errOverpaid
	}
	o.free(r)
	return nil
}

// Inbound is the peer's Outbound, as far as its frames have arrived. Its zero value is the start.
type Inbound struct {
	level
	owed wire.Returns
}

// Check says why a message may not arrive, of which unasked bytes take room. The peer may send messages
// in another order than it admitted them, so the one that crosses the byte limit need not come last.
func (in *Inbound) Check(size, unasked int) error {
	switch {
	case in.messages >= WindowMessages || in.bytes+charge(size) >= 2*WindowBytes:
		return errNoWindow
	case !in.HasRoom(unasked):
		return errNoRoom
	}
	return nil
}

// Arrive books one that may.
func (in *Inbound) Arrive(size, unasked int) {
	in.add(size)
	in.room += unasked
}

// Vacate notes that unasked bytes need their room no longer.
func (in *Inbound) Vacate(size int) { in.owed.Room += size }

// Consume notes that a message was received or withdrawn.
func (in *Inbound) Consume(size int) {
	in.owed.Messages++
	in.owed.Bytes += charge(size)
}

// Owed is what the next frame is to carry.
func (in *Inbound) Owed() wire.Returns { return in.owed }

// Paid notes that it was sent.
func (in *Inbound) Paid() {
	in.free(in.owed)
	in.owed = wire.Returns{}
}

// UpdateDue reports whether the returns are worth a frame of their own.
func (in *Inbound) UpdateDue() bool {
	return in.owed.Messages >= WindowMessages/4 || in.owed.Bytes >= WindowBytes/4 || 4*in.owed.Room >= Room+in.extraRoom
}

// PeerIsBlocked reports whether the peer may be waiting for returns that are owed.
func (in *Inbound) PeerIsBlocked() bool {
	return in.full() && in.owed.Messages > 0 || !in.HasRoom(MaxUnasked) && in.owed.Room > 0
}

// Cramped reports whether the peer would be quicker with WideRoom.
func (in *Inbound) Cramped() bool { return in.extraRoom == 0 && in.room >= Room/2 }
