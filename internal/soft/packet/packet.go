// Package packet is the byte format of the software device's links.
// docs/wire-link.md describes it.
package packet

import (
	"encoding/binary"
	"errors"
	"fmt"
)

// The limits of the format.
const (
	BaseSize   = 16
	MaxSize    = BaseSize + extensionSize + operandsSize + routeSize + loanSize
	MaxPayload = 256 << 10
	MaxMessage = 1 << 31
	// NumberMask covers a queue pair's number or a sequence number.
	NumberMask = 1<<24 - 1
)

const (
	extensionSize = 20
	operandsSize  = 16
	routeSize     = 8
	loanSize      = 16
)

// ErrMalformed is matched by every error of the decoders.
var ErrMalformed = errors.New("malformed packet")

// Kind says what a packet is.
type Kind uint8

// Kinds up to FetchAdd open a request; those from Ack on answer one.
const (
	Send Kind = iota + 1
	SendImm
	SendInvalidate
	Write
	WriteImm
	Read
	CompareAndSwap
	FetchAdd
	More  // the next bytes of a request
	Probe // asks for an Ack
	Ack
	Nak
	Data // the next bytes of the answer to a read or an atomic
	Gone // ends that answer early: the memory is no longer there
)

// Atomic reports whether k carries operands.
func (k Kind) Atomic() bool { return k == CompareAndSwap || k == FetchAdd }

// Fetches reports whether k is answered by Data.
func (k Kind) Fetches() bool { return k == Read || k.Atomic() }

// Flags modify a packet.
type Flags uint8

// The flags.
const (
	AckWanted Flags = 1 << iota
	Solicited
	Extended // Addr, Total, Key and Imm are present
	Lent     // the payload stays in the sender's memory, at From
)

// Service is the type of the queue pairs at both ends.
type Service uint8

// The services.
const (
	RC Service = iota
	UC
	UD
	DC
)

// Reliable reports whether requests are answered.
func (s Service) Reliable() bool { return s == RC || s == DC }

// Connected reports whether a queue pair has one peer.
func (s Service) Connected() bool { return s == RC || s == UC }

// Code is the reason for a Nak.
type Code uint8

// The reasons. NotReady is added to the responder's 5-bit RNR timer.
const (
	Unreachable Code = iota + 1
	InvalidRequest
	AccessRefused
	OperationFailed
	MemoryGone
	NotReady Code = 32
)

// Header precedes Len bytes of payload, unless they are Lent.
type Header struct {
	Kind              Kind
	Flags             Flags
	Service           Service
	Attempt           uint8 // answers echo it, so that stale ones can be told
	Code              Code
	Dest, Source, PSN uint32
	Len               uint32

	Addr            uint64
	Total, Key, Imm uint32 // without Extended, Total is Len

	Operand, Swap uint64
	Route         uint64 // the queue key on UD, the access key on DC
	From, Loan    uint64
}

func (h *Header) routed() bool { return h.Kind <= FetchAdd && !h.Service.Connected() }

// Append encodes h at the end of b.
func (h *Header) Append(b []byte) []byte {
	le := binary.LittleEndian
	flags := uint32(h.Flags) | uint32(h.Service)<<4
	b = le.AppendUint64(b, uint64(uint32(h.Kind)|h.Dest<<8)|uint64(flags|h.Source<<8)<<32)
	b = le.AppendUint64(b, uint64(uint32(h.Attempt)|h.PSN<<8)|uint64(uint32(h.Code)|h.Len<<8)<<32)
	if h.Flags&Extended != 0 {
		b = le.AppendUint32(le.AppendUint32(le.AppendUint32(le.AppendUint64(b, h.Addr), h.Total), h.Key), h.Imm)
	}
	if h.Kind.Atomic() {
		b = le.AppendUint64(le.AppendUint64(b, h.Operand), h.Swap)
	}
	if h.routed() {
		b = le.AppendUint64(b, h.Route)
	}
	if h.Flags&Lent != 0 {
		b = le.AppendUint64(le.AppendUint64(b, h.From), h.Loan)
	}
	return b
}

// Decode reads a header from the start of b and returns its size. A size above
// len(b) asks for another call with at least that many bytes. Each byte is read
// once, so b may be memory that a peer can still write.
func (h *Header) Decode(b []byte) (int, error) {
	if len(b) < BaseSize {
		return BaseSize, nil
	}
	le := binary.LittleEndian
	w0, w1, w2, w3 := le.Uint32(b), le.Uint32(b[4:]), le.Uint32(b[8:]), le.Uint32(b[12:])
	*h = Header{}
	h.Kind, h.Dest = Kind(w0), w0>>8
	h.Flags, h.Service, h.Source = Flags(w1&15), Service(w1>>4&15), w1>>8
	h.Attempt, h.PSN = uint8(w2), w2>>8
	h.Code, h.Len, h.Total = Code(w3), w3>>8, w3>>8
	size := h.size()
	if size > len(b) {
		return size, nil
	}
	b = b[BaseSize:]
	if h.Flags&Extended != 0 {
		h.Addr, h.Total, h.Key, h.Imm = le.Uint64(b), le.Uint32(b[8:]), le.Uint32(b[12:]), le.Uint32(b[16:])
		b = b[extensionSize:]
	}
	if h.Kind.Atomic() {
		h.Operand, h.Swap, b = le.Uint64(b), le.Uint64(b[8:]), b[operandsSize:]
	}
	if h.routed() {
		h.Route, b = le.Uint64(b), b[routeSize:]
	}
	if h.Flags&Lent != 0 {
		h.From, h.Loan = le.Uint64(b), le.Uint64(b[8:])
	}
	if fault := h.fault(); fault != "" {
		return 0, fmt.Errorf("%w of kind %d: %s", ErrMalformed, h.Kind, fault)
	}
	return size, nil
}

func (h *Header) size() int {
	n := BaseSize
	if h.Flags&Extended != 0 {
		n += extensionSize
	}
	if h.Kind.Atomic() {
		n += operandsSize
	}
	if h.routed() {
		n += routeSize
	}
	if h.Flags&Lent != 0 {
		n += loanSize
	}
	return n
}

// Carries reports whether the service has packets of kind k.
func (s Service) Carries(k Kind) bool {
	switch s {
	case UD:
		return k == Send || k == SendImm || k == More
	case UC:
		return k == Send || k == SendImm || k == Write || k == WriteImm || k == More
	default:
		return s <= DC && k >= Send && k <= Gone
	}
}

func (h *Header) fault() string {
	extended := h.Flags&Extended != 0
	switch {
	case !h.Service.Carries(h.Kind):
		return "unknown kind or service"
	case h.Len > MaxPayload || h.Len > h.Total || h.Total > MaxMessage:
		return "length out of range"
	case h.Kind != Send && extended != (h.Kind <= FetchAdd):
		return "missing or stray extension"
	case h.Len != 0 && h.Kind > WriteImm && h.Kind != More && h.Kind != Data:
		return "stray payload"
	case h.Len == 0 && h.Flags&Lent != 0:
		return "empty loan"
	case h.Kind.Atomic() && h.Total != 8:
		return "an atomic is not 8 bytes long"
	case (h.Kind == Nak) != (h.Code != 0), h.Code > MemoryGone && h.Code&^31 != NotReady:
		return "missing, stray or unknown code"
	}
	return ""
}
