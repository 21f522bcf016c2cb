package wire

import (
	"encoding/binary"
	"math"
	"net/netip"
	"time"
)

// Endpoint is the address of one queue pair. Its fields are sent as they stand.
type Endpoint struct {
	QPN, PSN uint32
	GID      [16]byte
	LID, MTU uint16
	MaxReads uint8
}

const endpointSize = 29

// Offer is one side's half of an attempt to use a transport. An Offer with
// nothing but a refusal, or with nothing at all, is also the verdict on a probe.
type Offer struct {
	Refusal string
	Dead    bool   // with Refusal: the path hung or lost packets
	Ticket  []byte // from the listener: how to reach its shared memory, or the secret of iWARP's requests

	// An attempt at verbs begins with each side's Ports. Every later record is about a Pair of them,
	// and the Final one names the pair to keep, or none.
	Ports []Port
	Pair  int
	Final bool

	// The queue pairs. Out is connected to the peer's In, and the others to their namesakes. Twin may be absent.
	Bulk, List, Out, In, Twin Endpoint

	// On InfiniBand: the partitions that this side may use, and whether its port demands a global header.
	PKeys    []uint16
	NeedsGRH bool

	// Patience is how long the dialler can wait for the listener's part, or 0 if no other transport can follow.
	Patience time.Duration

	IWARP bool
	CM    netip.AddrPort // on iWARP: where the listener's connection manager waits

	// With a Twin: the word that the peer reads to prove that its writes have landed.
	ProofAddr uint64
	ProofKey  uint32
}

// MaxPKeys is the most partitions that an offer names.
const MaxPKeys = 512

// fields leaves the list of ports encoded, since decoding it can fail.
func (o *Offer) fields(ports *[]byte) []field {
	return []field{
		refusalField(&o.Refusal),
		endpointField(1, &o.List),
		endpointField(2, &o.Bulk),
		bytesField(3, &o.Ticket),
		addressField(4, &o.CM),
		numberField(5, &o.ProofAddr, math.MaxUint64),
		numberField(6, &o.ProofKey, math.MaxUint32),
		numberField(7, &o.Patience, math.MaxInt64),
		flagField(8, &o.Dead),
		listField(9, &o.PKeys, MaxPKeys),
		flagField(10, &o.NeedsGRH),
		endpointField(11, &o.Out),
		endpointField(12, &o.In),
		endpointField(13, &o.Twin),
		flagField(14, &o.IWARP),
		bytesField(15, ports),
		numberField(16, &o.Pair, math.MaxInt32),
		flagField(17, &o.Final),
	}
}

func endpointField(tag uint8, p *Endpoint) field {
	f := field{tag: tag, size: endpointSize, set: func(b []byte) { _, _ = binary.Decode(b, le, p) }}
	if *p != (Endpoint{}) {
		f.value, _ = binary.Append(nil, le, p)
	}
	return f
}

func addressField(tag uint8, p *netip.AddrPort) field {
	f := field{tag: tag, size: 18, set: func(b []byte) {
		*p = netip.AddrPortFrom(netip.AddrFrom16([16]byte(b)).Unmap(), le.Uint16(b[16:]))
	}}
	if addr := p.Addr().As16(); p.IsValid() {
		f.value = le.AppendUint16(addr[:], p.Port())
	}
	return f
}

// Encode returns o as a record.
func (o Offer) Encode() []byte { return encodeRecord(o.fields(new(encodePorts(o.Ports)))) }

// DecodeOffer decodes a record without its length. The result points into b.
func DecodeOffer(b []byte) (o Offer, err error) {
	var ports []byte
	if err = decodeRecord(b, o.fields(&ports)); err == nil {
		o.Ports, err = decodePorts(ports)
	}
	return o, err
}
