package packet

import (
	"bytes"
	"encoding/hex"
	"errors"
	"strings"
	"testing"
)

// golden is version 2 of the format. These bytes never change.
var golden = []struct {
	header Header
	bytes  string
}{
	{Header{Kind: Send, Flags: Solicited, Attempt: 9, Dest: 0x010203, Source: 0x040506, PSN: 0x070809, Len: 64, Total: 64},
		"01030201 02060504 09090807 00400000"},
	{Header{Kind: SendImm, Flags: Extended, Service: UD, Len: 1, Total: 2, Imm: 0xaabbccdd, Route: 0x11},
		"02000000 24000000 00000000 00010000 0000000000000000 02000000 00000000 ddccbbaa 1100000000000000"},
	{Header{Kind: SendInvalidate, Flags: Extended, Key: 5},
		"03000000 04000000 00000000 00000000 0000000000000000 00000000 05000000 00000000"},
	{Header{Kind: Write, Flags: Extended | AckWanted | Lent, Len: MaxPayload, Addr: 0x0102030405060708, Total: 1 << 20, Key: 0x0a0b0c0d, From: 0x20, Loan: 3},
		"04000000 0d000000 00000000 00000004 0807060504030201 00001000 0d0c0b0a 00000000 2000000000000000 0300000000000000"},
	{Header{Kind: WriteImm, Flags: Extended, Service: UC, Imm: 1},
		"05000000 14000000 00000000 00000000 0000000000000000 00000000 00000000 01000000"},
	{Header{Kind: Read, Flags: Extended, Addr: 1, Total: MaxMessage, Key: 2},
		"06000000 04000000 00000000 00000000 0100000000000000 00000080 02000000 00000000"},
	{Header{Kind: CompareAndSwap, Flags: Extended, Service: DC, Addr: 8, Total: 8, Operand: 1, Swap: 2, Route: 3},
		"07000000 34000000 00000000 00000000 0800000000000000 08000000 00000000 00000000 0100000000000000 0200000000000000 0300000000000000"},
	{Header{Kind: FetchAdd, Flags: Extended, Total: 8, Operand: 1},
		"08000000 04000000 00000000 00000000 0000000000000000 08000000 00000000 00000000 0100000000000000 0000000000000000"},
	{Header{Kind: More, Service: DC, Len: 5, Total: 5}, "09000000 30000000 00000000 00050000"},
	{Header{Kind: Probe}, "0a000000 00000000 00000000 00000000"},
	{Header{Kind: Ack, PSN: NumberMask}, "0b000000 00000000 00ffffff 00000000"},
	{Header{Kind: Nak, Code: Unreachable}, "0c000000 00000000 00000000 01000000"},
	{Header{Kind: Nak, Code: InvalidRequest}, "0c000000 00000000 00000000 02000000"},
	{Header{Kind: Nak, Code: AccessRefused}, "0c000000 00000000 00000000 03000000"},
	{Header{Kind: Nak, Code: OperationFailed}, "0c000000 00000000 00000000 04000000"},
	{Header{Kind: Nak, Code: MemoryGone}, "0c000000 00000000 00000000 05000000"},
	{Header{Kind: Nak, Code: NotReady + 12}, "0c000000 00000000 00000000 2c000000"},
	{Header{Kind: Data, Len: 8, Total: 8}, "0d000000 00000000 00000000 00080000"},
	{Header{Kind: Gone}, "0e000000 00000000 00000000 00000000"},
}

func unhex(tb testing.TB, s string) []byte {
	tb.Helper()
	b, err := hex.DecodeString(strings.ReplaceAll(s, " ", ""))
	if err != nil {
		tb.Fatal(err)
	}
	return b
}

func TestGoldenHeaders(t *testing.T) {
	for _, g := range golden {
		want := unhex(t, g.bytes)
		if got := g.header.Append(nil); !bytes.Equal(got, want) {
			t.Errorf("%+v encodes as %x, want %x", g.header, got, want)
		}
		var h Header
		for cut := range want {
			if n, err := h.Decode(want[:cut]); n <= cut || err != nil {
				t.Errorf("%d bytes of %x: got %d, %v", cut, want, n, err)
			}
		}
		if n, err := h.Decode(want); n != len(want) || err != nil || h != g.header {
			t.Errorf("%x decodes as %+v, %d, %v", want, h, n, err)
		}
	}
}

func TestGoldenGreeting(t *testing.T) {
	gid := [16]byte{0xfe, 0x80, 15: 1}
	want := [GreetingSize]byte(unhex(t, "56424e4c 02000000 fe800000000000000000000000000001"))
	if got := AppendGreeting(nil, gid); !bytes.Equal(got, want[:]) {
		t.Errorf("got %x", got)
	}
	if got, err := DecodeGreeting(want); got != gid || err != nil {
		t.Errorf("got %x, %v", got, err)
	}
	for at, complaint := range map[int]string{0: "not a Verbena link", 4: "version 3"} {
		bad := want
		bad[at]++
		if _, err := DecodeGreeting(bad); !errors.Is(err, ErrMalformed) || !strings.Contains(err.Error(), complaint) {
			t.Errorf("got %v, want %q", err, complaint)
		}
	}
}

func TestMalformedHeaders(t *testing.T) {
	for _, bad := range []Header{
		{},
		{Kind: Gone + 1},
		{Kind: Gone, Len: 1},
		{Kind: Send, Service: DC + 1},
		{Kind: Read, Flags: Extended, Service: UC},
		{Kind: Write, Flags: Extended, Service: UD},
		{Kind: Send, Len: MaxPayload + 1},
		{Kind: Send, Flags: Extended, Len: 2, Total: 1},
		{Kind: Send, Flags: Extended, Total: MaxMessage + 1},
		{Kind: Write},
		{Kind: Ack, Flags: Extended},
		{Kind: Ack, Len: 1},
		{Kind: Send, Flags: Lent},
		{Kind: FetchAdd, Flags: Extended, Total: 4},
		{Kind: Nak},
		{Kind: Nak, Code: MemoryGone + 1},
		{Kind: Ack, Code: Unreachable},
	} {
		if _, err := new(Header).Decode(bad.Append(nil)); !errors.Is(err, ErrMalformed) {
			t.Errorf("%+v: got %v", bad, err)
		}
	}
}

func FuzzDecode(f *testing.F) {
	for _, g := range golden {
		f.Add(unhex(f, g.bytes))
	}
	f.Add(unhex(f, "01030201 00060504 09090807 00010000 ff"))
	f.Fuzz(func(t *testing.T, b []byte) {
		var h Header
		n, err := h.Decode(b)
		if n > MaxSize {
			t.Fatalf("a header of %d bytes", n)
		}
		whole := err == nil && n+int(h.Len) <= len(b)
		p, plain := DecodePlain(b)
		if plain != (whole && h.Kind == Send && h.Flags == 0 && h.Service == RC) {
			t.Fatalf("%+v is plain: %v", h, plain)
		}
		if again := make([]byte, BaseSize); plain {
			if PutPlain(again, p, h.Attempt); !bytes.Equal(again, b[:n]) || p != (Plain{h.Dest, h.Source, h.PSN, h.Len}) {
				t.Fatalf("%x decodes as %+v", b[:n], p)
			}
		}
		if err == nil && n <= len(b) && (h.Len > MaxPayload || !bytes.Equal(h.Append(nil), b[:n])) {
			t.Fatalf("%x decodes as %+v", b[:n], h)
		}
	})
}
