// Package credit counts what one end of a connection may send. It does no I/O.
//
// There are two levels. A slot is a posted receive: every frame takes one, and
// it comes back as soon as the peer's runtime has dealt with the frame. The
// window bounds the messages that wait for the peer's application, and comes
// back when that receives them.
package credit

import (
	"errors"

	"github.com/verbena-rdma/verbena/internal/wire"
)

// The limits that both ends start with.
const (
	Slots          = 48
	WindowMessages = 1024
	WindowBytes    = 4 << 20
)

// Class is the number of slots that a frame must leave unused.
type Class int

const (
	// Message frames may stay in their slots for as long as the peer has no
	// memory. What they leave keeps everything else moving.
	Message Class = 8
	// Chunk frames are copied out at once, but yield to control frames.
	Chunk Class = 4
	// Control frames leave the last slot to a frame that returns slots.
	Control Class = 1
)

const (
	// A frame whose only purpose is to return slots takes one itself, so it
	// returns several, or two idle ends would answer each other for ever.
	worthReturning = 3
	// Below this the peer may be unable to send its largest eager message.
	lowSlots = int(Message) + wire.MaxEagerFrames + worthReturning
)

// charge caps a size, since any message that fills the window alone is like any other.
func charge(size int) int { return min(size, WindowBytes) }

type window struct{ messages, bytes int }

func (w window) full() bool { return w.messages >= WindowMessages || w.bytes >= WindowBytes }

func (w *window) add(size int) {
	w.messages++
	w.bytes += charge(size)
}

// Account is one end's view of both directions. Its zero value is the start.
type Account struct {
	slotsUsed int    // of the peer's
	sent      window // admitted here and not known to be received there

	slotsSpent int    // of ours, as the peer sees it
	slotsOwed  int    // of those, posted again
	arrived    window // the peer's sent
	consumed   window // of that, not yet reported
}

// CanAdmit reports whether the window has room for another message.
func (a *Account) CanAdmit() bool { return !a.sent.full() }

// Admit charges a message to the window.
func (a *Account) Admit(size int) { a.sent.add(size) }

// Refund undoes Admit for a message of which the peer never heard.
func (a *Account) Refund(size int) {
	a.sent.messages--
	a.sent.bytes -= charge(size)
}

// Unconfirmed reports whether some admitted message is not known to have been received.
func (a *Account) Unconfirmed() bool { return a.sent.messages > 0 }

// CanSend reports whether n frames of a class may be sent now.
func (a *Account) CanSend(n int, c Class) bool {
	if c == Control && n == 1 && a.slotsOwed >= worthReturning {
		c = 0
	}
	return Slots-a.slotsUsed-n >= int(c)
}

// RunningLow reports whether the peer is far enough behind that frames are worth filling.
func (a *Account) RunningLow() bool { return a.slotsUsed >= Slots-2*int(Message) }

// Send spends a slot, and returns what the frame is to carry.
func (a *Account) Send() wire.Returns {
	r := wire.Returns{Slots: uint8(a.slotsOwed), Messages: uint16(a.consumed.messages), Bytes: uint32(a.consumed.bytes)}
	a.slotsUsed++
	a.slotsSpent -= a.slotsOwed
	a.arrived.messages -= a.consumed.messages
	a.arrived.bytes -= a.consumed.bytes
	a.slotsOwed, a.consumed = 0, window{}
	return r
}

var (
	errOverpaid = errors.New("it returned credit that was never spent")
	errNoSlot   = errors.New("it sent a frame without credit")
	errNoWindow = errors.New("it sent a message beyond the window")
)

// Receive books an inbound frame and what it carries.
func (a *Account) Receive(r wire.Returns) error {
	if int(r.Slots) > a.slotsUsed || int(r.Messages) > a.sent.messages || int(r.Bytes) > a.sent.bytes {
		return errOverpaid
	}
	if a.slotsSpent == Slots {
		return errNoSlot
	}
	a.slotsSpent++
	a.slotsUsed -= int(r.Slots)
	a.sent.messages -= int(r.Messages)
	a.sent.bytes -= int(r.Bytes)
	return nil
}

// Arrive books an inbound message. The peer may send messages in another order
// than it admitted them, so the one that crosses the byte limit need not come last.
func (a *Account) Arrive(size int) error {
	if a.arrived.messages >= WindowMessages || a.arrived.bytes+charge(size) >= 2*WindowBytes {
		return errNoWindow
	}
	a.arrived.add(size)
	return nil
}

// Consume notes that a message was received or withdrawn.
func (a *Account) Consume(size int) { a.consumed.add(size) }

// Reposted notes that n slots are ready for the peer again.
func (a *Account) Reposted(n int) { a.slotsOwed += n }

// PeerIsShort reports whether the peer may be waiting for slots.
func (a *Account) PeerIsShort() bool { return Slots-a.slotsSpent < lowSlots }

// UpdateDue reports whether the returns are worth a frame of their own.
func (a *Account) UpdateDue() bool {
	return a.slotsOwed >= worthReturning && a.PeerIsShort() ||
		a.consumed.messages >= WindowMessages/4 || a.consumed.bytes >= WindowBytes/4
}

// PeerIsBlocked reports whether the peer sees a full window although some of it is free.
func (a *Account) PeerIsBlocked() bool { return a.consumed.messages > 0 && a.arrived.full() }
