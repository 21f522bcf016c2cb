package wire

import (
	"fmt"
	"math"
	"time"
)

// Transport is the code of a way to carry a connection.
type Transport uint8

// The transports.
const (
	Verbs Transport = iota + 1
	SHM
	TCP
)

func (t Transport) String() string {
	switch t {
	case Verbs:
		return "verbs"
	case SHM:
		return "shm"
	case TCP:
		return "tcp"
	}
	return fmt.Sprintf("transport %d", uint8(t))
}

// Hello follows Magic. The dialler sends its own first.
type Hello struct {
	Refusal        string // from the listener: why it will not go on
	Oldest, Newest uint64 // the versions spoken
	Features       uint64 // optional extensions; none is defined
	ID             uint64 // random: names this end in its tokens
	MaxMessageSize int
	PeerTimeout    time.Duration
	Transports     []Transport // best first
	Host           []byte      // equal for processes that may be able to share memory
	Instance       uint64      // from the listener: random, and the same for all of a runtime's connections
}

func (h *Hello) fields() []field {
	lineEnds := []byte("\r\n\r\n") // come first, and make an HTTP server refuse a hello at once, not wait for more
	return []field{
		bytesField(10, &lineEnds),
		refusalField(&h.Refusal),
		numberField(1, &h.Oldest, math.MaxUint64),
		numberField(2, &h.Newest, math.MaxUint64),
		numberField(3, &h.Features, math.MaxUint64),
		numberField(4, &h.ID, math.MaxUint64),
		numberField(5, &h.MaxMessageSize, math.MaxInt),
		numberField(6, &h.PeerTimeout, math.MaxInt64),
		listField(7, &h.Transports, MaxRecord),
		bytesField(8, &h.Host),
		numberField(9, &h.Instance, math.MaxUint64),
	}
}

// Encode returns h as a record.
func (h Hello) Encode() []byte { return encodeRecord(h.fields()) }

// DecodeHello decodes a record without its length. The result points into b.
func DecodeHello(b []byte) (h Hello, err error) {
	err = decodeRecord(b, h.fields())
	return h, err
}
