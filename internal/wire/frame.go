// Package wire holds the encodings that peers exchange: the handshake's
// records, the frames on a connection's queue pair, and tokens. It does no I/O.
// Integers are little-endian. docs/wire.md describes the protocol.
package wire

import (
	"encoding/binary"
	"errors"
	"fmt"
)

var le = binary.LittleEndian

// The sizes that both ends of a connection rely on.
const (
	FrameSize  = 2048 // one posted receive
	HeaderSize = 8
	MaxPayload = FrameSize - HeaderSize

	// A message of up to MaxEager bytes may be sent unasked, in this many frames.
	MaxEagerFrames = 17
	MaxEager       = MaxEagerFrames*MaxPayload - 4

	// A larger one crosses the bulk queue pair in parts, a posted receive for each.
	MaxParts    = 31
	MaxPartSize = 1 << 30

	// ProbeSize spans more than one packet of the largest MTU.
	ProbeSize = 4096 + 512
)

// Kind is what a frame is for.
type Kind uint8

// The kinds of frame. Each comment names the fields of Frame that it uses.
const (
	Message    Kind = iota + 1 // Data: a whole message
	Begin                      // Size, Data: the start of a message
	More                       // Data: its continuation
	Ask                        // Size, Data: room for a message, and its part lengths
	Grant                      // ID, Verdict: the answer to the ID'th Ask
	Abort                      // ID: that message is withdrawn
	Chunk                      // ID, Data: bytes of a message granted as Copy
	Ping                       // nothing but the header
	Busy                       // a Ping, from a side that has work under way
	Revoke                     // ID: a lease
	Released                   // ID, Verdict: the borrower will not use that lease again
	AllocAsk                   // ID, Size
	AllocReply                 // ID, Verdict, Data: a token
	Close                      // no message or request follows
	CloseAck                   // every message before the peer's Close has arrived
	Probe                      // proves the path
	Pack                       // Data: several whole messages, as Packed describes
	Starved                    // Size: milliseconds to add to PeerTimeout, until the next Starved
	Pull                       // ID, Size, End: send bytes Size to End of that Ask's message, and keep it
	Piece                      // ID, Data: bytes that the ID'th Pull asked for
	Receiving                  // a Ping, from a side that has waited a while for the rest of a message
	endOfKinds
)

// Verdict is the answer in a Grant or an AllocReply, or the reason for a Released.
type Verdict uint8

// The answers to an Ask.
const (
	Direct  Verdict = iota // a receive is posted for each part
	Copy                   // send it in Chunk frames
	Dropped                // it was aborted first, or the receiver is closing
	Taken                  // its last byte was pulled
)

// The reasons for a Released.
const (
	Unwanted   Verdict = iota
	HandedOver         // memory from an AllocAsk waits for its owner's claim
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
type Returns struct {
	Slots    uint8
	Messages uint16
	Bytes    uint32
}

// Frame is one send on a connection's main queue pair.
type Frame struct {
	Kind    Kind
	Verdict Verdict
	Returns Returns
	ID      uint64
	Size    uint64
	End     uint64
	Data    []byte
}

// layout lists the fields that follow the header, in this order.
type layout struct {
	id, size, end uint8 // widths in bytes
	verdicts      Verdict
	data          bool
}

var layouts = [endOfKinds]layout{
	Message:    {data: true},
	Begin:      {size: 4, data: true},
	More:       {data: true},
	Pack:       {data: true},
	Ask:        {size: 8, data: true},
	Grant:      {id: 8, verdicts: Taken + 1},
	Abort:      {id: 8},
	Chunk:      {id: 8, data: true},
	Revoke:     {id: 8},
	Released:   {id: 8, verdicts: HandedOver + 1},
	AllocAsk:   {id: 8, size: 8},
	AllocReply: {id: 8, verdicts: NoMemory + 1, data: true},
	Starved:    {size: 4},
	Pull:       {id: 8, size: 8, end: 8},
	Piece:      {id: 8, data: true},
}

// IsMessage reports whether frames of this kind belong to the order of messages.
func (k Kind) IsMessage() bool { return k <= Ask || k == Pack }

// DataOffset returns where Data starts in a frame of this kind.
func (k Kind) DataOffset() int {
	l := &layouts[k]
	return HeaderSize + int(l.id+l.size+l.end) + int(min(l.verdicts, 1))
}

// PutHeader writes what every frame starts with, which is all that a Message has before its Data.
func PutHeader(b []byte, k Kind, r Returns) {
	le.PutUint64(b, uint64(k)|uint64(r.Slots)<<8|uint64(r.Messages)<<16|uint64(r.Bytes)<<32)
}

// Header reads the start of a frame that has at least HeaderSize bytes.
func Header(b []byte) (Kind, Returns) {
	word := le.Uint64(b)
	return Kind(word), Returns{uint8(word >> 8), uint16(word >> 16), uint32(word >> 32)}
}

// PutHead writes all of f but its Data at the start of b.
func (f *Frame) PutHead(b []byte) {
	PutHeader(b, f.Kind, f.Returns)
	l := &layouts[f.Kind]
	b = b[HeaderSize:]
	if l.id > 0 {
		le.PutUint64(b, f.ID)
		b = b[8:]
	}
	switch l.size {
	case 4:
		le.PutUint32(b, uint32(f.Size))
	case 8:
		le.PutUint64(b, f.Size)
	}
	if l.end > 0 {
		le.PutUint64(b[l.size:], f.End)
	}
	if l.verdicts > 0 {
		b[l.size] = byte(f.Verdict)
	}
}

// Decode fills f from b. Data points into b.
func (f *Frame) Decode(b []byte) error {
	if len(b) < HeaderSize {
		return fmt.Errorf("a frame of %d bytes has no header", len(b))
	}
	*f = Frame{}
	f.Kind, f.Returns = Header(b)
	if f.Kind == 0 || f.Kind >= endOfKinds {
		return fmt.Errorf("frame kind %d is unknown", f.Kind)
	}
	l, offset := &layouts[f.Kind], f.Kind.DataOffset()
	if len(b) < offset || !l.data && len(b) > offset {
		return fmt.Errorf("a frame of kind %d cannot be %d bytes long", f.Kind, len(b))
	}
	f.Data, b = b[offset:], b[HeaderSize:]
	if l.id > 0 {
		f.ID, b = le.Uint64(b), b[8:]
	}
	switch l.size {
	case 4:
		f.Size = uint64(le.Uint32(b))
	case 8:
		f.Size = le.Uint64(b)
	}
	if l.end > 0 {
		f.End = le.Uint64(b[l.size:])
	}
	if l.verdicts > 0 {
		if f.Verdict = Verdict(b[l.size]); f.Verdict >= l.verdicts {
			return fmt.Errorf("verdict %d is unknown", f.Verdict)
		}
	}
	return nil
}

// Parts is the Data of an Ask: the length of each part. With none, the sender
// cannot use the bulk queue pair and asks for Copy.
type Parts []byte

// Append adds a part of n bytes.
func (p Parts) Append(n int) Parts { return le.AppendUint32(p, uint32(n)) }

// Len returns the number of parts.
func (p Parts) Len() int { return len(p) / 4 }

// At returns the length of part i.
func (p Parts) At(i int) int { return int(le.Uint32(p[4*i:])) }

// Check verifies that the parts make up a message of size bytes.
func (p Parts) Check(size uint64) error {
	if size == 0 || len(p)%4 != 0 || p.Len() > MaxParts {
		return errors.New("an Ask is empty or has too many parts")
	}
	var sum uint64
	for i := range p.Len() {
		if p.At(i) == 0 || p.At(i) > MaxPartSize {
			return fmt.Errorf("a part cannot be %d bytes long", p.At(i))
		}
		sum += uint64(p.At(i))
	}
	if len(p) > 0 && sum != size {
		return fmt.Errorf("parts of %d bytes do not make a message of %d", sum, size)
	}
	return nil
}

// Packed is the Data of a Pack: messages, each after its two-byte length.
type Packed []byte

// PackOverhead is what a Pack spends on each message.
const PackOverhead = 2

// Grow adds a message of n bytes, for which p must have the capacity, and returns its place.
func (p Packed) Grow(n int) (grown Packed, message []byte) {
	grown = le.AppendUint16(p, uint16(n))[:len(p)+PackOverhead+n]
	return grown, grown[len(p)+PackOverhead:]
}

// Next splits off the first message, and reports whether there is a whole one.
func (p Packed) Next() (message []byte, rest Packed, ok bool) {
	if len(p) < PackOverhead {
		return nil, nil, false
	}
	end := PackOverhead + int(le.Uint16(p))
	if end > len(p) {
		return nil, nil, false
	}
	return p[PackOverhead:end], p[end:], true
}
