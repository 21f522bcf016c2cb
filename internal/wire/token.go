package wire

import (
	"errors"
	"fmt"
	"hash/crc32"
	"math"
)

const (
	tokenVersion = 1
	// TokenSize is the length of an encoded Token.
	TokenSize = 42

	accessBits = 0b111
)

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

// Token is all that a borrower needs to use a lease.
type Token struct {
	Access uint8
	Lender uint64 // the ID in the lender's hello
	Lease  uint64 // numbered from 0 on each connection
	Addr   uint64
	Len    int
	Key    uint32
}

// Encode returns t in a new slice.
func (t Token) Encode() []byte {
	b := append(make([]byte, 0, TokenSize), tokenVersion, t.Access)
	for _, v := range [...]uint64{t.Lender, t.Lease, t.Addr, uint64(t.Len)} {
		b = le.AppendUint64(b, v)
	}
	b = le.AppendUint32(b, t.Key)
	return le.AppendUint32(b, crc32.Checksum(b, castagnoli))
}

// DecodeToken checks and decodes b, and does not keep it.
func DecodeToken(b []byte) (Token, error) {
	if len(b) != TokenSize {
		return Token{}, fmt.Errorf("it has %d bytes, not %d", len(b), TokenSize)
	}
	if crc32.Checksum(b[:TokenSize-4], castagnoli) != le.Uint32(b[TokenSize-4:]) {
		return Token{}, errors.New("its checksum is wrong")
	}
	if b[0] != tokenVersion {
		return Token{}, fmt.Errorf("its version is %d, not %d", b[0], tokenVersion)
	}
	size := le.Uint64(b[26:])
	t := Token{b[1], le.Uint64(b[2:]), le.Uint64(b[10:]), le.Uint64(b[18:]), int(size), le.Uint32(b[34:])}
	if t.Access&^accessBits != 0 || size > math.MaxInt || t.Addr+size < t.Addr || t.Lease == math.MaxUint64 {
		return Token{}, errors.New("its rights or bounds are impossible")
	}
	return t, nil
}
