package conn

import (
	"context"
	"errors"
	"net"
	"slices"
	"testing"
	"time"

	"github.com/verbena-rdma/verbena/internal/credit"
	"github.com/verbena-rdma/verbena/internal/handshake"
	"github.com/verbena-rdma/verbena/internal/soft"
	"github.com/verbena-rdma/verbena/internal/wire"
	"github.com/verbena-rdma/verbena/rdma"
)

const (
	mockID       = 7
	mockDepth    = 256
	mockOutCell  = credit.Slots
	mockDataCell = mockOutCell + 1
	mockDataSize = 128 << 10
)

// mock is a peer made of bare verbs on soft0, which sends whatever a test
// says. It shares no code with Conn, and does nothing between a test's calls.
type mock struct {
	t    testing.TB
	conn *Conn // the real one, at the other end

	sock       net.Conn
	link       *soft.Link
	cq         *rdma.CQ
	main, bulk *rdma.QP
	memory     []byte
	region     *rdma.MR
	peer       wire.Offer

	credit, owed int  // of slots
	spared       int  // credit that it leaves unused
	stingy       bool // it returns a slot only when it needs some itself
	frames       []wire.Frame
	transfers    []error // outcomes of reads and writes
}

const (
	mockSend = 1000 + iota
	mockTransfer
)

func newMock(t testing.TB, e *Env) *mock {
	m := &mock{t: t, credit: credit.Slots, memory: make([]byte, mockDataCell*wire.FrameSize+mockDataSize)}
	dev, err := rdma.Open(soft.Name)
	check(t, err)
	channel, err := dev.NewChannel()
	check(t, err)
	pd, err := dev.NewPD()
	check(t, err)
	m.cq, err = dev.NewCQ(rdma.CQConfig{Depth: 4 * mockDepth, Channel: channel})
	check(t, err)
	m.region, err = pd.Register(m.memory, rdma.LocalWrite)
	check(t, err)
	for _, qp := range []**rdma.QP{&m.main, &m.bulk} {
		*qp, err = pd.NewQP(rdma.QPConfig{SendCQ: m.cq, RecvCQ: m.cq, SendDepth: mockDepth, RecvDepth: mockDepth, Inline: wire.FrameSize})
		check(t, err)
	}
	t.Cleanup(func() {
		check(t, errors.Join(m.main.Close(), m.bulk.Close()))
		m.Discard()
		check(t, errors.Join(m.region.Close(), m.cq.Close(), channel.Close(), pd.Close(), dev.Close()))
	})
	m.conn = accept(t, e, func(ctx context.Context, sock net.Conn) error {
		m.sock = sock
		side := handshake.Side[*mock]{
			Socket: sock, Dialer: true, HelloTimeout: patience, Timeout: patience,
			Hello: wire.Hello{ID: mockID, MaxMessageSize: 1 << 40, PeerTimeout: time.Hour, Transports: []wire.Transport{wire.TCP}},
			Open:  func(wire.Transport, wire.Hello) (*mock, error) { return m, nil },
		}
		_, err := side.Run(ctx)
		return err
	})
	for slot := range credit.Slots {
		m.postSlot(slot)
	}
	m.link.Start()
	return m
}

func (m *mock) Offer() wire.Offer {
	return wire.Offer{Main: endpointToWire(m.main.Endpoint()), Bulk: endpointToWire(m.bulk.Endpoint())}
}

func (m *mock) Connect(peer wire.Offer) error {
	m.peer = peer
	return nil
}

func (m *mock) Prove(context.Context) (err error) {
	if m.link, err = soft.Attach(m.sock, true); err != nil {
		return err
	}
	connect := func(qp *rdma.QP, e wire.Endpoint) error {
		return qp.Connect(rdma.Endpoint{QPN: e.QPN, PSN: e.PSN, GID: rdma.GID(m.link.GID()), MTU: int(e.MTU)})
	}
	return errors.Join(connect(m.main, m.peer.Main), connect(m.bulk, m.peer.Bulk))
}

func (m *mock) Discard() {
	if m.link != nil {
		_ = m.link.Close()
	}
}

func (m *mock) cell(i, n int) []byte { return m.memory[i*wire.FrameSize:][:n] }

func (m *mock) sges(cell, n int) []rdma.SGE {
	return []rdma.SGE{{Addr: m.region.Addr() + uint64(cell*wire.FrameSize), Len: uint32(n), Key: m.region.LocalKey()}}
}

// Posts fail once the other end has hung up, which is what most tests are after.
func (m *mock) postSlot(slot int) {
	_, _ = m.main.PostRecv([]rdma.RecvRequest{{ID: uint64(slot), SGEs: m.sges(slot, wire.FrameSize)}})
}

func (m *mock) post(qp *rdma.QP, w rdma.SendRequest) {
	w.Flags |= rdma.Signaled
	_, _ = qp.PostSend([]rdma.SendRequest{w})
}

func (m *mock) poll() {
	m.link.Flush()
	var batch [64]rdma.Completion
	for {
		n, err := m.cq.Poll(batch[:])
		if check(m.t, err); n == 0 {
			return
		}
		for _, c := range batch[:n] {
			switch {
			case c.ID == mockTransfer:
				m.transfers = append(m.transfers, c.Err())
			case c.ID < credit.Slots && c.Err() == nil:
				var f wire.Frame
				check(m.t, f.Decode(slices.Clone(m.cell(int(c.ID), int(c.Bytes)))))
				m.frames, m.credit, m.owed = append(m.frames, f), m.credit+int(f.Returns.Slots), m.owed+1
				m.postSlot(int(c.ID))
			}
		}
	}
}

// until polls until cond is true or the connection has ended.
func (m *mock) until(what string, cond func() bool) {
	m.t.Helper()
	for polls, deadline := 0, time.Now().Add(patience); ; polls++ {
		if m.poll(); cond() || m.conn.Err() != nil {
			return
		}
		if time.Now().After(deadline) {
			m.t.Fatalf("timed out waiting for %s", what)
		}
		if polls > 100 {
			time.Sleep(50 * time.Microsecond)
		}
	}
}

func encode(f wire.Frame) []byte {
	b := make([]byte, f.Kind.DataOffset())
	f.PutHead(b)
	return slices.Concat(b, f.Data)
}

// raw queues any bytes as a frame, with or without credit.
func (m *mock) raw(b []byte) {
	m.credit--
	n := copy(m.cell(mockOutCell, wire.FrameSize), b)
	m.post(m.main, rdma.SendRequest{ID: mockSend, Op: rdma.OpSend, Flags: rdma.Inline, SGEs: m.sges(mockOutCell, n)})
}

// send sends frames in as few writes as its credit allows, and returns slots with them.
func (m *mock) send(frames ...wire.Frame) {
	for _, f := range frames {
		if m.credit <= m.spared {
			m.until("credit", func() bool { return m.credit > m.spared })
		}
		if m.credit <= m.spared {
			return
		}
		slots := m.owed
		if m.stingy {
			slots = max(min(slots, 2-m.credit), 0)
		}
		f.Returns.Slots, m.owed = f.Returns.Slots+uint8(slots), m.owed-slots
		m.raw(encode(f))
	}
	m.poll()
}

// sendMany sends n frames made by frame.
func (m *mock) sendMany(n int, frame func(i uint64) wire.Frame) {
	frames := make([]wire.Frame, n)
	for i := range frames {
		frames[i] = frame(uint64(i))
	}
	m.send(frames...)
}

// expect returns the next frame of a kind, and drops those before it.
func (m *mock) expect(kind wire.Kind) wire.Frame {
	m.t.Helper()
	find := func() int { return slices.IndexFunc(m.frames, func(f wire.Frame) bool { return f.Kind == kind }) }
	m.until("a frame", func() bool { return find() >= 0 })
	i := find()
	if i < 0 {
		m.t.Fatalf("the connection ended before a frame of kind %d: %v", kind, m.conn.Err())
	}
	f := m.frames[i]
	m.frames = m.frames[i+1:]
	return f
}

func (m *mock) data(n int) []byte { return m.cell(mockDataCell, n) }

// part sends the first n bytes of data on the bulk queue pair.
func (m *mock) part(n int) {
	m.post(m.bulk, rdma.SendRequest{ID: mockSend, Op: rdma.OpSend, SGEs: m.sges(mockDataCell, n)})
	m.poll()
}

// access reads or writes data, for all of the range that t claims.
func (m *mock) access(op rdma.Opcode, t wire.Token) error {
	m.transfers = nil
	m.post(m.main, rdma.SendRequest{ID: mockTransfer, Op: op, SGEs: m.sges(mockDataCell, t.Len), RemoteAddr: t.Addr, RemoteKey: t.Key})
	eventually(m.t, "the access ends", func() bool { m.poll(); return len(m.transfers) > 0 })
	return m.transfers[0]
}

func (m *mock) wantLost(why string) {
	m.t.Helper()
	m.until("the connection's end", func() bool { return false })
	wantLost(m.t, m.conn, why)
}
