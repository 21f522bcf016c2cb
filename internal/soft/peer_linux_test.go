package soft

import (
	"bytes"
	"encoding/binary"
	"io"
	"net"
	"slices"
	"testing"
	"time"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/soft/packet"
)

const scriptedQPN = 5

// scripted returns an end whose peer is the test itself.
func scripted(tb testing.TB, conns func() (a, b net.Conn)) (*end, net.Conn) {
	tb.Helper()
	c, peer := conns()
	closeLater(tb, peer)
	e := newEnd(tb)
	e.use(must(Attach(c, true)))
	e.newQP().connect(scriptedQPN)
	e.link.Start()
	return e, peer
}

func (e *end) packets(headers ...packet.Header) []byte {
	b, psn := packet.AppendGreeting(nil, driver.GID{}), must(e.qp.Query()).RecvPSN
	for _, h := range headers {
		h.Source, h.PSN = scriptedQPN, (psn+h.PSN)&packet.NumberMask
		if h.Dest == 0 {
			h.Dest = e.qp.Number()
		}
		b = append(h.Append(b), slices.Repeat([]byte{1}, int(h.Len))...)
	}
	return b
}

func TestBreachBreaksOnlyItsLink(t *testing.T) {
	for name, headers := range map[string][]packet.Header{
		"unknown kind":     {{Kind: 99}},
		"overlong message": {{Kind: packet.Send, Flags: packet.Extended, Len: 4, Total: 8}, {Kind: packet.More, Len: 5}},
		"loan on a socket": {{Kind: packet.Send, Flags: packet.Lent, Len: 8}},
		"unasked end":      {{Kind: packet.Gone}},
		"unasked data":     {{Kind: packet.Data, Len: 8}},
	} {
		t.Run(name, func(t *testing.T) {
			e, peer := scripted(t, tcpPair)
			healthy, _ := overSocket.between(e.another(), newEnd(t))
			e.post(driver.SendRequest{Op: driver.OpSend})
			e.receive(e.memory(64).all()...)
			must(peer.Write(e.packets(headers...)))
			e.next(driver.Flushed)
			wantErr(t, e.link.Err(), packet.ErrMalformed)
			healthy.post(driver.SendRequest{Flags: driver.Signaled})
			healthy.next(driver.Success)
		})
	}
}

func TestPacketsReachOnlyTheirLinksQueuePairs(t *testing.T) {
	e, peer := scripted(t, tcpPair)
	other := e.another()
	other.link = nil
	other.newQP().connect(scriptedQPN)
	other.receive()
	e.receive()
	must(peer.Write(e.packets(packet.Header{Kind: packet.Send, Dest: other.qp.Number()}, packet.Header{Kind: packet.Send})))
	if c := e.next(driver.Success); c.QPN != e.qp.Number() {
		t.Fatalf("got %+v", c)
	}
	e.quiet()
}

func TestWriteCutShortIsRefused(t *testing.T) {
	e, peer := scripted(t, tcpPair)
	m := e.memory(8)
	b := e.packets(packet.Header{
		Kind: packet.Write, Flags: packet.Extended | packet.AckWanted, Len: 8, Total: 8, Addr: addressOf(m.bytes), Key: m.RemoteKey(),
	})
	most := len(b) - 1
	must(peer.Write(b[:most]))
	e.until("the write", func() bool { return e.link.Received() == uint64(most) })
	e.closeQP()
	must(peer.Write(b[most:]))
	e.until("the last byte", func() bool { return e.link.Received() > uint64(most) })

	var answer [packet.GreetingSize + packet.BaseSize]byte
	var h packet.Header
	check(t, peer.SetDeadline(time.Now().Add(patience)))
	must(io.ReadFull(peer, answer[:]))
	if must(h.Decode(answer[packet.GreetingSize:])); h.Code != packet.Unreachable || m.bytes[7] != 0 {
		t.Fatalf("got %+v, with memory %x", h, m.bytes)
	}
}

func TestPeerThatNeverReadsIsDropped(t *testing.T) {
	e, peer := scripted(t, net.Pipe)
	b := e.packets()
	for i := range uint32(2 * maxResponses) {
		b = (&packet.Header{Kind: packet.Send, Source: i}).Append(b)
	}
	check(t, peer.SetDeadline(time.Now().Add(patience)))
	_, _ = peer.Write(b) // the link may hang up first
	e.until("the link to break", func() bool { return e.link.Err() != nil })
	wantErr(t, e.link.Err(), packet.ErrMalformed)
}

// FuzzLink feeds a link bytes, cut at any size. They must touch only what was
// opened to the peer, and every request must complete once.
func FuzzLink(f *testing.F) {
	const qpn, addr, key = 0xaaaaaa, 0xbbbbbbbbbbbbbbbb, 0xcccccccc // replaced by the real ones
	psn := testAttr(driver.GID{}, 0).RecvPSN
	for _, headers := range [][]packet.Header{
		{{Kind: packet.Send, Len: 16}, {Kind: packet.SendInvalidate, Flags: packet.Extended, PSN: 1}},
		{{Kind: packet.WriteImm, Flags: packet.Extended | packet.AckWanted, Len: 4, Total: 16}, {Kind: packet.More, Len: 12}},
		{{Kind: packet.Write, Flags: packet.Extended, Len: 17, Total: 17}},
		{{Kind: packet.FetchAdd, Flags: packet.Extended, Total: 8, Operand: 1}, {Kind: packet.Read, Flags: packet.Extended, Total: 16, PSN: 1}},
		{{Kind: packet.Data, Len: 6}, {Kind: packet.Data, Len: 10}, {Kind: packet.Ack, PSN: 1}, {Kind: packet.Probe}},
		{{Kind: packet.Data, Len: 6}, {Kind: packet.Gone}, {Kind: packet.Gone, PSN: 1}},
		{{Kind: packet.Data, Len: 6}, {Kind: packet.Nak, Code: packet.NotReady}},
	} {
		var b []byte
		for _, h := range headers {
			h.Dest, h.Source, h.PSN, h.Addr, h.Key = qpn, scriptedQPN, psn+h.PSN, addr, key
			b = append(h.Append(b), slices.Repeat([]byte{1}, int(h.Len))...)
		}
		f.Add(b, uint8(0))
		f.Add(b, uint8(200))
	}
	f.Fuzz(func(t *testing.T, b []byte, cut uint8) {
		e := newEnd(t)
		e.use(newAttached(func(*Link) carrier { return discard{} }))
		e.newQP().connect(scriptedQPN)
		e.link.Start()
		all := make([]byte, 48)
		open := &memory{MR: must(e.pd.Register(all[16:32], everyAccess)), bytes: all[16:32]}
		closeLater(t, open)
		e.receive(open.all()...)
		e.post(access(driver.OpRead, open, open), access(driver.OpWrite, open, open))

		b = substitute(b, 3, qpn, uint64(e.qp.Number()))
		b = substitute(substitute(b, 8, addr, addressOf(open.bytes)), 4, key, uint64(open.RemoteKey()))
		for piece := range slices.Chunk(append(e.packets(), b...), 1+int(cut)) {
			e.link.change(func() {
				e.link.parse(piece)
				e.link.gather(make([]byte, 1024))
				e.link.gathered()
			})
		}
		e.link.Cut()
		if e.poll(); len(e.polled) != 3 || !(&memory{bytes: slices.Concat(all[:16], all[32:])}).untouched() {
			t.Fatalf("completions %+v, memory %x", e.polled, all)
		}
	})
}

func substitute(b []byte, size int, old, replacement uint64) []byte {
	encode := func(v uint64) []byte { return binary.LittleEndian.AppendUint64(nil, v)[:size] }
	return bytes.ReplaceAll(b, encode(old), encode(replacement))
}

// discard is a carrier that goes nowhere.
type discard struct{ loopback }

func (discard) flush() int { return 0 }
