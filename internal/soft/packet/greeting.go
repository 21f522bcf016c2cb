package packet

import (
	"encoding/binary"
	"fmt"
)

// Version is the format that this package writes and reads.
const Version = 2

// GreetingSize is the length of what opens each direction of a link.
const GreetingSize = 24

const magic = "VBNL"

// AppendGreeting encodes a greeting from the port gid at the end of b.
func AppendGreeting(b []byte, gid [16]byte) []byte {
	return append(binary.LittleEndian.AppendUint32(append(b, magic...), Version), gid[:]...)
}

// DecodeGreeting returns the GID in a greeting.
func DecodeGreeting(b [GreetingSize]byte) ([16]byte, error) {
	if string(b[:4]) != magic {
		return [16]byte{}, fmt.Errorf("%w: the peer is not a Verbena link", ErrMalformed)
	}
	if v := binary.LittleEndian.Uint32(b[4:]); v != Version {
		return [16]byte{}, fmt.Errorf("%w: the peer speaks link version %d and this side %d; upgrade the older one", ErrMalformed, v, Version)
	}
	return [16]byte(b[8:]), nil
}
