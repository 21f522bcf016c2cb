package rpcwire

import (
	"bytes"
	"encoding/hex"
	"strings"
	"testing"
	"time"
)

// These bytes are kept for good.
var golden = []struct {
	hex   string
	frame Frame
}{
	{"01 01 0000 08000000 56525043 00080000", Frame{Kind: Hello, Window: 2048}},
	{"02 00 0201 11000000 00ca9a3b00000000 03 02 676574 aabb 6b31", Frame{
		Kind: Call, ID: 0x102, Timeout: time.Second, Method: []byte("get"), Token: []byte{0xaa, 0xbb}, Data: []byte("k1"),
	}},
	{"03 02 0700 00000000", Frame{Kind: Cancel, ID: 7, Status: Cancelled}},
	{"03 03 0700 00000000", Frame{Kind: Cancel, ID: 7, Status: Expired}},
	{"04 00 0700 02000000 6f6b", Frame{Kind: Reply, ID: 7, Data: []byte("ok")}},
	{"04 01 0700 06000000 94010000 6e6f", Frame{Kind: Reply, ID: 7, Status: Failed, Code: 404, Data: []byte("no")}},
	{"04 04 0700 00000000", Frame{Kind: Reply, ID: 7, Status: UnknownMethod}},
	{"04 05 0700 00000000", Frame{Kind: Reply, ID: 7, Status: TooLarge}},
	{"04 06 0700 00000000", Frame{Kind: Reply, ID: 7, Status: Refused}},
	{"05 00 0000 00000000", Frame{Kind: Draining}},
	{"06 00 0000 00000000", Frame{Kind: Drained}},
	{"07 00 0000 03000000 626164", Frame{Kind: Fault, Data: []byte("bad")}},
}

var malformed = map[string]string{
	"02 00 0000 000000":                                                    "too few",
	"00 00 0000 00000000":                                                  "unknown kind",
	"08 00 0000 00000000":                                                  "unknown kind",
	"04 07 0000 00000000":                                                  "unknown status",
	"04 00 0000 ffffffff 00":                                               "claims 4294967295 bytes",
	"04 01 0000 03000000 000000":                                           "claims 3 bytes",
	"01 01 0000 08000000 47525043 00000000":                                "not that of",
	"01 02 0000 08000000 56525043 00000000":                                "version 2",
	"02 00 0000 0a000000 ffffffffffffffff 0000":                            "timeout of -1ns",
	"02 00 0000 0b000000 0000000000000000 0101 00":                         "method of 1, a token of 1",
	"02 00 0000 4b000000 0000000000000000 0041" + strings.Repeat("00", 65): "token of 65",
}

func fromHex(t testing.TB, s string) []byte {
	b, err := hex.DecodeString(strings.ReplaceAll(s, " ", ""))
	if err != nil {
		t.Fatal(err)
	}
	return b
}

func TestGoldenBytes(t *testing.T) {
	for _, g := range golden {
		want := fromHex(t, g.hex)
		if got := g.frame.Append(nil); !bytes.Equal(got, want) || g.frame.Size() != len(want) {
			t.Errorf("%+v is encoded as %x, want %x", g.frame, got, want)
		}
		var f Frame
		rest, err := f.Decode(append(want, "next"...))
		if err != nil || string(rest) != "next" || !bytes.Equal(f.Append(nil), want) {
			t.Errorf("%x is decoded as %+v, with %q left and error %v", want, f, rest, err)
		}
	}
}

func TestMalformedFrames(t *testing.T) {
	for msg, want := range malformed {
		if _, err := new(Frame).Decode(fromHex(t, msg)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want an error with %q", msg, err, want)
		}
	}
}

// Whatever decodes is within the limits, and encodes to the same bytes.
func FuzzDecode(f *testing.F) {
	for _, g := range golden {
		f.Add(fromHex(f, g.hex+g.hex))
	}
	for msg := range malformed {
		f.Add(fromHex(f, msg))
	}
	f.Fuzz(func(t *testing.T, msg []byte) {
		var frame Frame
		rest, err := frame.Decode(msg)
		if err != nil {
			return
		}
		if frame.Timeout < 0 || len(frame.Token) > MaxToken || !bytes.Equal(append(frame.Append(nil), rest...), msg) {
			t.Errorf("%x is decoded as %+v", msg, frame)
		}
	})
}
