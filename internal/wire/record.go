package wire

import (
	"errors"
	"fmt"
)

// Magic opens each direction of a connection's socket.
const Magic = "VERBENA\x00"

// Version is the protocol that this package speaks.
const Version = 2

// MaxRecord bounds a handshake record, not counting its two-byte length.
const MaxRecord = 2048

// MaxReason bounds the text of a refusal.
const MaxReason = 1024

// A record is its length and then fields: a tag byte, a two-byte length and a
// value. Fields with unknown tags are ignored, so later versions can add some.
type record []byte

func newRecord() record { return make(record, 2, 128) }

func (r record) bytes(tag uint8, v []byte) record {
	if len(v) == 0 {
		return r
	}
	return append(le.AppendUint16(append(r, tag), uint16(len(v))), v...)
}

func (r record) number(tag uint8, v uint64) record {
	if v == 0 {
		return r
	}
	return r.bytes(tag, le.AppendUint64(nil, v))
}

func (r record) reason(tag uint8, text string) record {
	return r.bytes(tag, []byte(text[:min(len(text), MaxReason)]))
}

func (r record) end() []byte {
	le.PutUint16(r, uint16(len(r)-2))
	return r
}

// RecordLen decodes the two bytes that precede a record.
func RecordLen(prefix [2]byte) (int, error) {
	n := int(le.Uint16(prefix[:]))
	if n > MaxRecord {
		return 0, fmt.Errorf("a handshake record of %d bytes is over the limit of %d", n, MaxRecord)
	}
	return n, nil
}

// fields holds a decoded record, and the first fault found in it.
type fields struct {
	values map[uint8][]byte
	err    error
}

func parseFields(b []byte) *fields {
	f := &fields{values: map[uint8][]byte{}}
	for len(b) > 0 {
		if len(b) < 3 || len(b)-3 < int(le.Uint16(b[1:])) {
			f.err = errors.New("a handshake record is cut short")
			break
		}
		end := 3 + int(le.Uint16(b[1:]))
		f.values[b[0]], b = b[3:end], b[end:]
	}
	return f
}

func (f *fields) bytes(tag uint8) []byte {
	if len(f.values[tag]) == 0 {
		return nil
	}
	return f.values[tag]
}

// fixed returns a field of n bytes, or zeros if it is absent or faulty.
func (f *fields) fixed(tag uint8, n int) []byte {
	v := f.values[tag]
	if len(v) == n {
		return v
	}
	if len(v) != 0 && f.err == nil {
		f.err = fmt.Errorf("handshake field %d has %d bytes, not %d", tag, len(v), n)
	}
	return make([]byte, n)
}

func (f *fields) number(tag uint8) uint64 { return le.Uint64(f.fixed(tag, 8)) }

// reason returns a peer's text, made safe for a terminal or a log.
func (f *fields) reason(tag uint8) string {
	v := f.values[tag]
	text := make([]byte, min(len(v), MaxReason))
	for i := range text {
		if text[i] = v[i]; v[i] < ' ' || v[i] > '~' {
			text[i] = '?'
		}
	}
	return string(text)
}
