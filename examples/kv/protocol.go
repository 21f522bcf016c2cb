package main

import (
	"encoding/binary"
	"errors"
	"hash/crc32"
)

// The methods. The request of each but the last is a key.
const (
	methodPut    = "put"    // the value is lent for reading
	methodGet    = "get"    // replies with a location; the value follows it, or goes to a lent buffer that is large enough
	methodDelete = "delete" // succeeds whether or not the key is there
	methodArena  = "arena"  // replies with a token for reading the arena
)

// The codes of rpc.RemoteError.
const (
	codeNotFound = iota + 1
	codeInvalid
	codeBusy // nothing was stored; try again
)

const (
	maxKey    = 250
	maxInline = 1 << 10 // a larger value is not copied into a reply

	// A record in the arena is a stamp and then the value. The stamp is random,
	// and is wiped when the value is replaced, deleted or evicted.
	stampSize = 8
)

var le = binary.LittleEndian

// location says where a value's record is, and how to recognise it.
type location struct {
	Offset, Size    uint64 // of the record, and of the value
	Stamp, Checksum uint64
	Hot             bool // worth remembering
}

func (l *location) append(b []byte) ([]byte, error) { return binary.Append(b, le, l) }

func parseLocation(reply []byte) (l location, rest []byte, err error) {
	n, err := binary.Decode(reply, le, &l)
	if err != nil {
		return l, nil, errors.New("the server's reply is too short; is it a kv server?")
	}
	return l, reply[n:], nil
}

// matches reports whether a record that was read without the server's help is whole,
// and was current during the read. The stamp alone does not show that: a device reads
// in any order, so it may see the stamp before an eviction and the value after it.
func (l *location) matches(record []byte) bool {
	return le.Uint64(record) == l.Stamp && checksum(record[stampSize:]) == l.Checksum
}

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

// checksum joins the two CRCs that processors have instructions for.
func checksum(value []byte) uint64 {
	return uint64(crc32.Checksum(value, castagnoli))<<32 | uint64(crc32.ChecksumIEEE(value))
}
