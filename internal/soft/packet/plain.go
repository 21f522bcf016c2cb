package packet

import "encoding/binary"

// Plain is the header of the commonest packet, a whole RC Send with no flag.
// It is quicker to handle than a Header with the same bytes.
type Plain struct{ Dest, Source, PSN, Len uint32 }

// PutPlain encodes p in the first BaseSize bytes of b.
func PutPlain(b []byte, p Plain, attempt uint8) {
	binary.LittleEndian.PutUint64(b, uint64(Send)|uint64(p.Dest)<<8|uint64(p.Source)<<40)
	binary.LittleEndian.PutUint64(b[8:], uint64(attempt)|uint64(p.PSN)<<8|uint64(p.Len)<<40)
}

// DecodePlain reports whether b starts with such a header and all its payload.
func DecodePlain(b []byte) (Plain, bool) {
	if len(b) < BaseSize {
		return Plain{}, false
	}
	w0, w1 := binary.LittleEndian.Uint64(b), binary.LittleEndian.Uint64(b[8:])
	p := Plain{uint32(w0) >> 8, uint32(w0 >> 40), uint32(w1) >> 8, uint32(w1 >> 40)}
	return p, w0&0xff_000000ff == uint64(Send) && w1&0xff_00000000 == 0 && int(p.Len) <= min(len(b)-BaseSize, MaxPayload)
}
