// Package rpcwire encodes the frames of package rpc. It does no I/O.
// docs/wire-services.md describes the format.
package rpcwire

import (
	"encoding/binary"
	"errors"
	"fmt"
	"time"
)

var le = binary.LittleEndian

// The constants that both ends rely on.
const (
	Version = 1

	MaxMethod = 255 // bytes of a method's name
	MaxToken  = 64
	// MaxPacked is the largest message that may hold more than one frame.
	MaxPacked = 16 << 10
	// MaxFrame keeps a frame's size within an int everywhere.
	MaxFrame = 1<<31 - 1
	// MinMessage is the smallest MaxMessageSize that calls work with.
	MinMessage = 64

	// A client numbers its unanswered calls from 0 to below the server's window,
	// which it takes for MinWindow until the server's Hello.
	MinWindow = 128
	MaxWindow = 1 << 16
	// A call with a Charge may be sent while those of the unanswered ones add up to less.
	WindowBytes = 8 << 20

	freeBytes  = 2 << 10
	headerSize = 8
	magic      = "VRPC"
)

// Charge is what a request of n bytes counts against WindowBytes. Small ones are
// free, so that they never wait for large ones.
func Charge(n int) int {
	if n <= freeBytes {
		return 0
	}
	return min(n, WindowBytes)
}

// Kind is what a frame is for.
type Kind uint8

// The kinds of frame. Each comment names the fields of Frame that it uses.
const (
	Hello    Kind = iota + 1 // Window: each side's first frame
	Call                     // ID, Timeout, Method, Token, Data
	Cancel                   // ID, Status: Cancelled or Expired
	Reply                    // ID, Status, Data, and Code if the status is Failed
	Draining                 // the server takes no more calls
	Drained                  // no call that is still unanswered reached a handler
	Fault                    // Data: how the client broke the protocol
)

// Status is how a call ended.
type Status uint8

// The statuses. With any but OK, a reply's Data is text.
const (
	OK Status = iota
	Failed
	Cancelled
	Expired
	UnknownMethod
	TooLarge // the reply did not fit in a message
	Refused  // the server is draining, and no handler ran
)

// Frame is any frame. After Decode, its slices point into the message.
type Frame struct {
	Kind    Kind
	Status  Status
	ID      uint16
	Code    uint32
	Window  uint32
	Timeout time.Duration // 0: none
	Method  []byte
	Token   []byte
	Data    []byte
}

// fixedSize is the length of the fields that follow the header.
func (f *Frame) fixedSize() int {
	switch {
	case f.Kind == Hello:
		return len(magic) + 4
	case f.Kind == Call:
		return 8 + 2
	case f.Kind == Reply && f.Status == Failed:
		return 4
	}
	return 0
}

// Size is the length of f's encoding.
func (f *Frame) Size() int {
	return headerSize + f.fixedSize() + len(f.Method) + len(f.Token) + len(f.Data)
}

// Append appends f's encoding to b. f must be within the limits.
func (f *Frame) Append(b []byte) []byte {
	detail := byte(f.Status)
	if f.Kind == Hello {
		detail = Version
	}
	b = le.AppendUint16(append(b, byte(f.Kind), detail), f.ID)
	b = le.AppendUint32(b, uint32(f.Size()-headerSize))
	switch {
	case f.Kind == Hello:
		b = le.AppendUint32(append(b, magic...), f.Window)
	case f.Kind == Call:
		b = append(le.AppendUint64(b, uint64(f.Timeout)), byte(len(f.Method)), byte(len(f.Token)))
		b = append(append(b, f.Method...), f.Token...)
	case f.Kind == Reply && f.Status == Failed:
		b = le.AppendUint32(b, f.Code)
	}
	return append(b, f.Data...)
}

// Decode reads the first frame of msg into f, and returns what follows it.
func (f *Frame) Decode(msg []byte) (rest []byte, err error) {
	if len(msg) < headerSize {
		return nil, fmt.Errorf("%d bytes are too few for a frame", len(msg))
	}
	*f = Frame{Kind: Kind(msg[0]), Status: Status(msg[1]), ID: le.Uint16(msg[2:])}
	size, body := le.Uint32(msg[4:]), msg[headerSize:]
	switch {
	case f.Kind < Hello || f.Kind > Fault:
		return nil, fmt.Errorf("a frame is of the unknown kind %d", f.Kind)
	case uint64(size) > uint64(len(body)) || int(size) < f.fixedSize():
		return nil, fmt.Errorf("a frame of kind %d claims %d bytes, with %d left in its message", f.Kind, size, len(body))
	case len(msg) > MaxPacked && int(size) < len(body):
		return nil, fmt.Errorf("a message of %d bytes holds several frames", len(msg))
	case f.Kind != Hello && f.Status > Refused:
		return nil, fmt.Errorf("a frame has the unknown status %d", f.Status)
	}
	fixed := body[:f.fixedSize()]
	f.Data, rest = body[len(fixed):size:size], body[size:]
	switch {
	case f.Kind == Hello:
		err = f.decodeHello(fixed)
	case f.Kind == Call:
		err = f.decodeCall(fixed)
	case f.Kind == Reply && f.Status == Failed:
		f.Code = le.Uint32(fixed)
	}
	return rest, err
}

// decodeHello leaves what a later version may add in Data.
func (f *Frame) decodeHello(fixed []byte) error {
	if string(fixed[:len(magic)]) != magic {
		return errors.New("its hello is not that of Verbena's rpc")
	}
	if f.Status != Version {
		return fmt.Errorf("it speaks version %d of the rpc protocol and this side speaks %d; upgrade the older one", f.Status, Version)
	}
	f.Status, f.Window = OK, le.Uint32(fixed[len(magic):])
	return nil
}

func (f *Frame) decodeCall(fixed []byte) error {
	f.Timeout = time.Duration(le.Uint64(fixed))
	method, token := int(fixed[8]), int(fixed[9])
	if f.Timeout < 0 || token > MaxToken || method+token > len(f.Data) {
		return fmt.Errorf("a call of %d bytes has a method of %d, a token of %d and a timeout of %v", len(f.Data), method, token, f.Timeout)
	}
	f.Method, f.Token, f.Data = f.Data[:method], f.Data[method:method+token], f.Data[method+token:]
	return nil
}
