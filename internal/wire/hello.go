package wire

import (
	"fmt"
	"math"
	"net/netip"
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

// Every record can carry a refusal, under the same tag.
const tagRefusal = 0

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

const (
	tagOldest = iota + 1
	tagNewest
	tagFeatures
	tagID
	tagMaxMessageSize
	tagPeerTimeout
	tagTransports
	tagHost
	tagInstance
)

// Encode returns h as a record.
func (h Hello) Encode() []byte {
	codes := make([]byte, len(h.Transports))
	for i, t := range h.Transports {
		codes[i] = byte(t)
	}
	return newRecord().reason(tagRefusal, h.Refusal).
		number(tagOldest, h.Oldest).number(tagNewest, h.Newest).number(tagFeatures, h.Features).
		number(tagID, h.ID).number(tagMaxMessageSize, uint64(h.MaxMessageSize)).
		number(tagPeerTimeout, uint64(h.PeerTimeout)).bytes(tagTransports, codes).bytes(tagHost, h.Host).
		number(tagInstance, h.Instance).end()
}

// DecodeHello decodes a record without its length. The result points into b.
func DecodeHello(b []byte) (Hello, error) {
	f := parseFields(b)
	h := Hello{
		Refusal:        f.reason(tagRefusal),
		Oldest:         f.number(tagOldest),
		Newest:         f.number(tagNewest),
		Features:       f.number(tagFeatures),
		ID:             f.number(tagID),
		MaxMessageSize: int(min(f.number(tagMaxMessageSize), math.MaxInt)),
		PeerTimeout:    time.Duration(min(f.number(tagPeerTimeout), math.MaxInt64)),
		Host:           f.bytes(tagHost),
		Instance:       f.number(tagInstance),
	}
	for _, code := range f.bytes(tagTransports) {
		h.Transports = append(h.Transports, Transport(code))
	}
	return h, f.err
}

// Endpoint is the address of one queue pair.
type Endpoint struct {
	QPN, PSN uint32
	GID      [16]byte
	LID, MTU uint16
	MaxReads uint8
}

const endpointSize = 29

func (e Endpoint) encode() []byte {
	if e == (Endpoint{}) {
		return nil
	}
	b := append(le.AppendUint32(le.AppendUint32(nil, e.QPN), e.PSN), e.GID[:]...)
	return append(le.AppendUint16(le.AppendUint16(b, e.LID), e.MTU), e.MaxReads)
}

func decodeEndpoint(b []byte) Endpoint {
	return Endpoint{le.Uint32(b), le.Uint32(b[4:]), [16]byte(b[8:]), le.Uint16(b[24:]), le.Uint16(b[26:]), b[28]}
}

// Offer is one side's half of an attempt to use a transport. An Offer with
// nothing but a refusal, or with nothing at all, is also the verdict on a probe.
type Offer struct {
	Refusal    string
	Dead       bool // with Refusal: the path hung or lost packets
	Main, Bulk Endpoint
	Ticket     []byte // shm, from the listener: how to reach its memory

	// On InfiniBand: the partitions that this side may use, and whether its port demands a global header.
	PKeys    []uint16
	NeedsGRH bool

	// Patience is how long the dialler can wait for the listener's part, or 0 if no other transport can follow.
	Patience time.Duration

	// On iWARP: where the listener's connection manager waits, and the word that
	// the peer reads to prove that its writes have landed.
	CM        netip.AddrPort
	ProofAddr uint64
	ProofKey  uint32
}

const (
	tagMain = iota + 1
	tagBulk
	tagTicket
	tagCM
	tagProofAddr
	tagProofKey
	tagPatience
	tagDead
	tagPKeys
	tagNeedsGRH
)

// MaxPKeys is the most partitions that an offer names.
const MaxPKeys = 512

func flag(set bool) uint64 {
	if set {
		return 1
	}
	return 0
}

// Encode returns o as a record.
func (o Offer) Encode() []byte {
	var cm []byte
	if o.CM.IsValid() {
		addr := o.CM.Addr().As16()
		cm = le.AppendUint16(addr[:], o.CM.Port())
	}
	var keys []byte
	for _, key := range o.PKeys {
		keys = le.AppendUint16(keys, key)
	}
	return newRecord().reason(tagRefusal, o.Refusal).
		bytes(tagMain, o.Main.encode()).bytes(tagBulk, o.Bulk.encode()).bytes(tagTicket, o.Ticket).
		bytes(tagCM, cm).number(tagProofAddr, o.ProofAddr).number(tagProofKey, uint64(o.ProofKey)).
		number(tagPatience, uint64(o.Patience)).number(tagDead, flag(o.Dead)).
		bytes(tagPKeys, keys).number(tagNeedsGRH, flag(o.NeedsGRH)).end()
}

// DecodeOffer decodes a record without its length. The result points into b.
func DecodeOffer(b []byte) (Offer, error) {
	f := parseFields(b)
	o := Offer{
		Refusal:   f.reason(tagRefusal),
		Main:      decodeEndpoint(f.fixed(tagMain, endpointSize)),
		Bulk:      decodeEndpoint(f.fixed(tagBulk, endpointSize)),
		Ticket:    f.bytes(tagTicket),
		ProofAddr: f.number(tagProofAddr),
		ProofKey:  uint32(f.number(tagProofKey)),
		Patience:  time.Duration(min(f.number(tagPatience), math.MaxInt64)),
		Dead:      f.number(tagDead) != 0,
		NeedsGRH:  f.number(tagNeedsGRH) != 0,
	}
	for keys := f.bytes(tagPKeys); len(keys) >= 2 && len(o.PKeys) < MaxPKeys; keys = keys[2:] {
		o.PKeys = append(o.PKeys, le.Uint16(keys))
	}
	if f.bytes(tagCM) != nil {
		cm := f.fixed(tagCM, 18)
		o.CM = netip.AddrPortFrom(netip.AddrFrom16([16]byte(cm)).Unmap(), le.Uint16(cm[16:]))
	}
	return o, f.err
}
