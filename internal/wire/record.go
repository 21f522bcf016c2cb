package wire

import (
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"time"
)

// Magic opens each direction of a connection's socket.
const Magic = "VERBENA\x00"

// Version is the protocol that this package speaks.
const Version = 2

// MaxRecord bounds a handshake record, not counting its two-byte length.
const MaxRecord = 2048

// MaxReason bounds the text of a refusal.
const MaxReason = 1024

// RecordLen decodes the two bytes that precede a record.
func RecordLen(prefix [2]byte) (int, error) {
	n := int(le.Uint16(prefix[:]))
	if n > MaxRecord {
		return 0, fmt.Errorf("a handshake record of %d bytes is over the limit of %d", n, MaxRecord)
	}
	return n, nil
}

// A record is its length and then fields: a tag byte, a two-byte length and a value. One that is
// zero is left out. Fields with unknown tags are ignored, so later versions can add some.
type field struct {
	tag   uint8
	size  int // that its value must have, or 0 for any
	value []byte
	set   func([]byte) // takes the value that was received
}

func encodeRecord(fields []field) []byte {
	b := make([]byte, 2, 128)
	for _, f := range fields {
		if len(f.value) > 0 {
			b = append(le.AppendUint16(append(b, f.tag), uint16(len(f.value))), f.value...)
		}
	}
	le.PutUint16(b, uint16(len(b)-2))
	return b
}

func decodeRecord(b []byte, fields []field) error {
	values := map[uint8][]byte{}
	for len(b) > 0 {
		if len(b) < 3 || len(b)-3 < int(le.Uint16(b[1:])) {
			return errors.New("a handshake record is cut short")
		}
		end := 3 + int(le.Uint16(b[1:]))
		values[b[0]], b = b[3:end], b[end:]
	}
	for _, f := range fields {
		switch v := values[f.tag]; {
		case len(v) == 0:
		case f.size != 0 && len(v) != f.size:
			return fmt.Errorf("handshake field %d has %d bytes, not %d", f.tag, len(v), f.size)
		default:
			f.set(v)
		}
	}
	return nil
}

func bytesField(tag uint8, p *[]byte) field {
	return field{tag: tag, value: *p, set: func(b []byte) { *p = b }}
}

// numberField takes a number that is over limit as limit.
func numberField[T int | uint32 | uint64 | time.Duration](tag uint8, p *T, limit T) field {
	f := field{tag: tag, size: 8, set: func(b []byte) { *p = T(min(le.Uint64(b), uint64(limit))) }}
	if *p != 0 {
		f.value = le.AppendUint64(nil, uint64(*p))
	}
	return f
}

func flagField(tag uint8, p *bool) field {
	f := field{tag: tag, size: 8, set: func(b []byte) { *p = le.Uint64(b) != 0 }}
	if *p {
		f.value = le.AppendUint64(nil, 1)
	}
	return f
}

// listField ignores what follows the first limit items.
func listField[T Transport | uint16](tag uint8, p *[]T, limit int) field {
	value, _ := binary.Append(nil, le, *p)
	return field{tag: tag, value: value, set: func(b []byte) {
		if n := min(len(b)/binary.Size(T(0)), limit); n > 0 {
			*p = make([]T, n)
			_, _ = binary.Decode(b, le, *p)
		}
	}}
}

// refusalField has the same tag in every record. It makes a peer's text safe for a terminal or a log.
func refusalField(p *string) field {
	return field{tag: 0, value: []byte((*p)[:min(len(*p), MaxReason)]), set: func(b []byte) {
		text := slices.Clone(b[:min(len(b), MaxReason)])
		for i, c := range text {
			if c < ' ' || c > '~' {
				text[i] = '?'
			}
		}
		*p = string(text)
	}}
}
