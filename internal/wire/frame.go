// Package wire holds the encodings that peers exchange: the handshake's
// records, the frames of a connection, and tokens. It does no I/O.
// Integers are little-endian. docs/wire.md describes the protocol.
package wire

import (
	"encoding/binary"
	"fmt"
)

var le = binary.LittleEndian

// Kind is what a frame is for.
type Kind uint8

// The kinds of frame. Each comment names the fields of Frame that it uses.
const (
	Message    Kind = iota + 1 // Data: a whole message
	Begin                      // Size, Data: the start of a message
	More                       // Data: its continuation
	Drop                       // the message that was begun is withdrawn
	Ask                        // Size, Verdict, Data: room for a large message, and the rail's plan of it
	Grant                      // ID, Verdict: the answer to the ID'th Ask
	Abort                      // ID: that message is withdrawn
	Pull                       // ID, Size, End: send bytes Size to End of that Ask's message, and keep it
	Supply                     // the Pieces that follow answer the next Pull
	Piece                      // Data: bytes that were pulled
	Widen                      // the receiver of this frame has more room
	Narrow                     // it gives that back
	Ping                       // nothing but the head
	Busy                       // a Ping, from a side that has work under way
	Receiving                  // a Ping, from a side that has waited a while for the rest of a message
	Starved                    // Size: milliseconds to add to PeerTimeout, until the next Starved
	Revoke                     // ID: a lease
	Released                   // ID, Verdict: the borrower will not use that lease again
	AllocAsk                   // ID, Size
	AllocReply                 // ID, Verdict, Data: a token
	Close                      // no message or request follows
	CloseAck                   // every message before the peer's Close has arrived
	endOfKinds
)

// Verdict is the way that an Ask proposes, the answer in a Grant or an AllocReply, or the flags of a Released.
type Verdict uint8

// The ways of a large message. An Ask proposes one of the first two.
const (
	Direct  Verdict = iota // by the rail's Send and Receive
	Pulled                 // in Pieces; in a Grant, its last byte has come
	Dropped                // it was aborted first, or the receiver is closing
)

// The flags of a Released, which has at most one of the last two.
const (
	HandedOver Verdict = 1 << iota // memory from an AllocAsk waits for its owner's claim
	Finished                       // every request through the lease has succeeded, or is a write ahead of this frame
	Failed                         // the borrower meant to finish, but a request did not succeed
)

// The answers to an AllocAsk.
const (
	Allocated Verdict = iota
	NotAllowed
	OverLimit
	NoMemory
)

// Returns is the flow control that every frame carries: what has become free
// since the sender's last frame.
type Returns struct{ Messages, Bytes, Room int }

// A head has these fields, after its kind.
const (
	messagesShift, messagesMask = 8, 1<<11 - 1
	bytesShift, bytesMask       = 19, 1<<24 - 1
	roomShift                   = 43
)

// Head returns the word that a rail carries before a frame's body.
func Head(k Kind, r Returns) uint64 {
	return uint64(k) | uint64(r.Messages)<<messagesShift | uint64(r.Bytes)<<bytesShift | uint64(r.Room)<<roomShift
}

// KindOf returns a head's kind, which may be unknown.
func KindOf(head uint64) Kind { return Kind(head) }

// HasReturns reports whether a head has more than a kind.
func HasReturns(head uint64) bool { return head>>messagesShift != 0 }

// ReturnsOf returns the rest of a head.
func ReturnsOf(head uint64) Returns {
	return Returns{int(head >> messagesShift & messagesMask), int(head >> bytesShift & bytesMask), int(head >> roomShift)}
}

// StartsMessage reports whether a head is that of a message's first frame.
func StartsMessage(head uint64) bool {
	k := KindOf(head)
	return k == Message || k == Begin || k == Ask
}

// Frame is a frame without its returns.
type Frame struct {
	Kind          Kind
	Verdict       Verdict
	ID, Size, End uint64
	Data          []byte
}

// layout lists the fields of a body, in their order.
type layout struct {
	id, size, end bool
	verdicts      Verdict
	data          bool
}

var layouts = [endOfKinds]layout{
	Message:    {data: true},
	Begin:      {size: true, data: true},
	More:       {data: true},
	Ask:        {size: true, verdicts: Pulled + 1, data: true},
	Grant:      {id: true, verdicts: Dropped + 1},
	Abort:      {id: true},
	Pull:       {id: true, size: true, end: true},
	Piece:      {data: true},
	Starved:    {size: true},
	Revoke:     {id: true},
	Released:   {id: true, verdicts: Failed + HandedOver + 1},
	AllocAsk:   {id: true, size: true},
	AllocReply: {id: true, verdicts: NoMemory + 1, data: true},
}

// AppendBody appends f's body to b.
func (f *Frame) AppendBody(b []byte) []byte {
	l := &layouts[f.Kind]
	if l.id {
		b = le.AppendUint64(b, f.ID)
	}
	if l.size {
		b = le.AppendUint64(b, f.Size)
	}
	if l.end {
		b = le.AppendUint64(b, f.End)
	}
	if l.verdicts > 0 {
		b = append(b, byte(f.Verdict))
	}
	return append(b, f.Data...)
}

// Decode fills f, and reads each byte of body at most once. Data points into body.
func (f *Frame) Decode(k Kind, body []byte) error {
	if k == 0 || k >= endOfKinds {
		return fmt.Errorf("frame kind %d is unknown", k)
	}
	*f = Frame{Kind: k, Data: body}
	l := &layouts[k]
	whole := (!l.id || f.cut(&f.ID)) && (!l.size || f.cut(&f.Size)) && (!l.end || f.cut(&f.End)) && (l.verdicts == 0 || len(f.Data) > 0)
	if whole && l.verdicts > 0 {
		if f.Verdict, f.Data = Verdict(f.Data[0]), f.Data[1:]; f.Verdict >= l.verdicts {
			return fmt.Errorf("verdict %d is unknown", f.Verdict)
		}
	}
	if !whole || !l.data && len(f.Data) > 0 {
		return fmt.Errorf("a frame of kind %d cannot be %d bytes long", k, len(body))
	}
	return nil
}

func (f *Frame) cut(field *uint64) bool {
	if len(f.Data) < 8 {
		return false
	}
	*field, f.Data = le.Uint64(f.Data), f.Data[8:]
	return true
}
