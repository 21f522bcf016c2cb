package soft

import (
	"bytes"
	"encoding/binary"
	"io"
	"net"
	"os"
	"slices"
	"testing"
	"time"

	"github.com/verbena-rdma/verbena/internal/driver"
)

const scriptedQPN = 5

// script is the test's own part as an end's peer.
type script struct {
	*end
	asked, asking *net.UnixConn // that the end dialled, and that it accepted
}

func scripted(tb testing.TB) script {
	tb.Helper()
	e, out, in := newEnd(tb), socketPair(), socketPair()
	for _, c := range []*net.UnixConn{out[1], in[1]} {
		tb.Cleanup(func() { _ = c.Close() })
		check(tb, c.SetDeadline(time.Now().Add(patience)))
	}
	e.meet(out[0], in[0])
	e.newQP().connect(scriptedQPN)
	return script{e, out[1], in[1]}
}

func encode(d direction, messages ...message) []byte {
	var b bytes.Buffer
	for _, m := range messages {
		m.data = slices.Repeat([]byte{1}, int(min(m.Length, 1<<20)))
		must(0, m.write(&b, d))
	}
	return b.Bytes()
}

// requests encodes them for the end's queue pair, with PSNs that count from its next.
func (s script) requests(headers ...header) (b []byte) {
	psn := must(s.qp.Query()).RecvPSN
	for _, h := range headers {
		h.Source, h.PSN = scriptedQPN, (psn+h.PSN)&max24
		if h.Dest == 0 {
			h.Dest = s.qp.Number()
		}
		b = append(b, encode(asking, message{header: h})...)
	}
	return b
}

// nextRequest takes one that has no data, and returns it as a success.
func (s script) nextRequest() (m message) {
	must(io.ReadFull(s.asked, bytesOf(&m.header)))
	return m
}

func (s script) nextVerdict() driver.Status {
	var m message
	must(io.ReadFull(s.asking, bytesOf(&m.header)))
	must(io.ReadFull(s.asking, bytesOf(&m.verdict)))
	return m.Status
}

var malformed = map[string]header{
	"unknown operation": {Op: driver.OpSendInvalidate + 1},
	"local operation":   {Op: driver.OpBind},
	"unknown type":      {Type: driver.DCTarget},
	"read on UC":        {Type: driver.UC, Op: driver.OpRead},
	"write on UD":       {Type: driver.UD},
	"overlong":          {Op: driver.OpRead, Length: maxMessage + 1},
	"short atomic":      {Op: driver.OpFetchAdd, Length: 4},
}

func TestBreachBreaksOnlyItsLink(t *testing.T) {
	for name, h := range malformed {
		t.Run(name, func(t *testing.T) {
			s := scripted(t)
			healthy, _ := socketEnds(t)
			must(s.asking.Write(s.requests(h)))
			_, err := s.asking.Read(make([]byte, 1))
			wantErr(t, err, io.EOF)

			s.receive()
			s.post(emptySend)
			s.nextRequest()
			must(s.asked.Write(bytesOf(&h)))
			s.next(driver.RetriesExceeded)
			s.next(driver.Flushed)
			healthy.post(driver.SendRequest{Flags: driver.Signaled})
			healthy.next(driver.Success)
		})
	}
}

func TestOnlyItsOwnAnswerEndsARequest(t *testing.T) {
	s, stranger := scripted(t), scripted(t)
	dst := s.memory(8)
	s.post(access(driver.OpRead, dst, dst))
	stale := s.nextRequest()
	check(t, s.qp.Modify(&driver.QPAttr{}, driver.AttrState))
	s.connect(scriptedQPN)
	s.post(access(driver.OpRead, dst, dst))
	right := s.nextRequest()
	longer := right
	longer.Length++
	must(stranger.asked.Write(encode(answering, right)))
	must(s.asked.Write(encode(answering, stale, longer)))
	if s.quiet(); !dst.untouched() {
		t.Fatalf("the memory holds %x", dst.bytes)
	}
	must(s.asked.Write(encode(answering, right, right)))
	s.next(driver.Success)
	s.quiet()
}

func TestLateAnswerLeavesRevokedMemoryAlone(t *testing.T) {
	for how, revoke := range revocations {
		t.Run(how, func(t *testing.T) {
			s := scripted(t)
			dst := s.memory(8)
			s.post(access(driver.OpRead, dst, dst))
			answer := s.nextRequest()
			revoke(s.end, dst)
			must(s.asked.Write(encode(answering, answer)))
			check(t, s.asked.CloseWrite())
			must(io.ReadAll(s.asked)) // until the end has read it all, and hung up
			if !dst.untouched() {
				t.Fatalf("the memory holds %x", dst.bytes)
			}
		})
	}
}

func TestRequestsReachOnlyTheirLinksQueuePairs(t *testing.T) {
	s := scripted(t)
	other := s.another()
	other.gid = portGID()
	other.newQP().connect(scriptedQPN)
	other.receive()
	s.receive()
	must(s.asking.Write(s.requests(header{Op: driver.OpSend, Dest: other.qp.Number()}, header{Op: driver.OpSend})))
	if c := s.next(driver.Success); c.QPN != s.qp.Number() {
		t.Fatalf("got %+v", c)
	}
	s.quiet()
}

func TestDiallerMustGreetAsAnother(t *testing.T) {
	scripted(t) // so that the process listens
	own := portGID()
	c := must(net.DialUnix("unix", nil, fabricAddr(own)))
	closeLater(t, c)
	check(t, c.SetDeadline(time.Now().Add(patience)))
	must(c.Write(own[:]))
	_, err := c.Read(make([]byte, 1))
	wantErr(t, err, io.EOF)
}

func TestWriteCutShortIsRefused(t *testing.T) {
	s := scripted(t)
	m := s.memory(8)
	write := s.requests(header{Op: driver.OpWrite, Length: 8, Addr: addressOf(m.bytes), Key: m.RemoteKey()})
	must(s.asking.Write(write[:len(write)-1]))
	s.quiet()
	s.closeQP()
	must(s.asking.Write(write[len(write)-1:]))
	if status := s.nextVerdict(); status != unheard || !m.untouched() {
		t.Fatalf("got status %d, with memory %x", status, m.bytes)
	}
}

func TestLastRequestsOfAPeerThatClosedArrive(t *testing.T) {
	s := scripted(t)
	s.receive()
	s.receive()
	both := s.requests(header{Op: driver.OpSend}, header{Op: driver.OpSend, PSN: 1})
	together(func() {
		must(s.asking.Write(both))
		must(0, s.asking.Close())
	})
	s.next(driver.Success)
	s.next(driver.Success)
}

func TestLastAnswerOfAPeerThatClosedArrives(t *testing.T) {
	s := scripted(t)
	s.post(emptySend, emptySend)
	answer := s.nextRequest()
	other := s.another().newQP()
	other.connect(scriptedQPN)
	other.post(emptySend)
	must(s.asked.Read(make([]byte, 1))) // a socket that is closed with input unread resets its peer
	together(func() {
		must(s.asked.Write(encode(answering, answer)))
		must(0, s.asked.Close())
	})
	s.next(driver.Success)
	s.next(driver.RetriesExceeded)
	s.next(driver.RetriesExceeded)
}

func TestPeerThatNeverReadsHoldsUpOnlyItself(t *testing.T) {
	s := scripted(t)
	check(t, s.asking.SetDeadline(time.Now().Add(100*time.Millisecond)))
	_, err := s.asking.Write(bytes.Repeat(s.requests(header{Op: driver.OpSend}), 1<<16))
	wantErr(t, err, os.ErrDeadlineExceeded)
	healthy, _ := socketEnds(t)
	healthy.post(driver.SendRequest{Flags: driver.Signaled})
	healthy.next(driver.Success)
}

func TestDatagramsNeedNoAnswer(t *testing.T) {
	s := scripted(t)
	e := s.another().typedQP(driver.UD, nil)
	r := emptySend
	r.To = &driver.Destination{AH: must(e.pd.NewAH(driver.Path{GID: s.gid})), QPN: scriptedQPN}
	e.post(r, r)
	e.next(driver.Success)
	e.next(driver.Success)
}

// TestGoldenMessage fixes version 4 of the format, as a little-endian host has it.
func TestGoldenMessage(t *testing.T) {
	got := encode(answering, message{verdict: verdict{RNRTimer: 12}, header: header{
		Serial: 1, Addr: 2, Operand: 3, Swap: 4, Route: 5, Dest: 6, Source: 7, PSN: 8, Length: 2, Key: 9, Imm: 10,
		Type: driver.DCInitiator, Op: driver.OpRead, Flags: driver.Signaled, Reads: 11,
	}})
	want := must(binary.Append(nil, binary.LittleEndian, []uint64{1, 2, 3, 4, 5}))
	want = must(binary.Append(want, binary.LittleEndian, []uint32{6, 7, 8, 2, 9, 10}))
	if want = append(want, 3, 4, 2, 11, 0, 0, 0, 0, 0, 12, 1, 1); !bytes.Equal(got, want) {
		t.Errorf("got %x, want %x", got, want)
	}
}

// FuzzLink feeds an end requests and answers. They must touch only what was
// opened to the peer, and every request must complete once.
func FuzzLink(f *testing.F) {
	const qpn, addr, key = 0xaaaaaa, 0xbbbbbbbbbbbbbbbb, 0xcccccccc // replaced by the real ones
	psn := testAttr(driver.GID{}, 0).RecvPSN
	read := message{header: header{
		Serial: 1, Op: driver.OpRead, Flags: driver.Signaled, Reads: 1, Dest: scriptedQPN, Source: qpn, PSN: psn, Length: 16, Addr: addr, Key: key,
	}}
	for i, headers := range [][]header{
		{{Op: driver.OpSend, Length: 16}, {Op: driver.OpSendInvalidate, PSN: 1}},
		{{Op: driver.OpWriteImm, Length: 16}},
		{{Op: driver.OpWrite, Length: 17}},
		{{Op: driver.OpFetchAdd, Length: 8, Operand: 1}, {Op: driver.OpRead, Length: 16, PSN: 1}},
	} {
		var b []byte
		for _, h := range headers {
			h.Dest, h.Source, h.PSN, h.Addr, h.Key = qpn, scriptedQPN, psn+h.PSN, addr, key
			b = append(b, encode(asking, message{header: h})...)
		}
		read.Status = []driver.Status{driver.Success, notReady}[i%2]
		f.Add(b, encode(answering, read))
	}
	f.Fuzz(func(t *testing.T, requests, answers []byte) {
		s := scripted(t)
		all := make([]byte, 48)
		open := &memory{MR: must(s.pd.Register(all[16:32], everyAccess)), bytes: all[16:32]}
		closeLater(t, open)
		s.receive(open.all()...)
		s.post(access(driver.OpRead, open, open), access(driver.OpWrite, open, open))
		for c, b := range map[*net.UnixConn][]byte{s.asking: requests, s.asked: answers} {
			b = substitute(b, 3, qpn, uint64(s.qp.Number()))
			b = substitute(substitute(b, 8, addr, addressOf(open.bytes)), 4, key, uint64(open.RemoteKey()))
			_, _ = c.Write(b[:min(len(b), 4096)]) // the end may hang up at any point
			_ = c.CloseWrite()
			_, _ = io.ReadAll(c)
		}
		check(t, s.qp.Modify(&driver.QPAttr{State: driver.StateError}, driver.AttrState))
		if s.poll(); len(s.polled) != 3 || !(&memory{bytes: slices.Concat(all[:16], all[32:])}).untouched() {
			t.Fatalf("completions %+v, memory %x", s.polled, all)
		}
	})
}

func substitute(b []byte, size int, old, replacement uint64) []byte {
	encode := func(v uint64) []byte { return binary.LittleEndian.AppendUint64(nil, v)[:size] }
	return bytes.ReplaceAll(b, encode(old), encode(replacement))
}
