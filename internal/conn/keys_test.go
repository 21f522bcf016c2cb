package conn

import (
	"bytes"
	"testing"
	"time"

	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/wire"
	"github.com/verbena-rdma/verbena/rdma"
)

const secret = 's'

func lendTo(t *testing.T, c *Conn, region mem.Local, a mem.Access) (*Lease, wire.Token) {
	l, err := c.Lend(patient(t), region, a, 0)
	check(t, err)
	token, err := wire.DecodeToken(l.Token())
	check(t, err)
	return l, token
}

func (m *mock) release(l *Lease, token wire.Token) {
	m.send(wire.Frame{Kind: wire.Released, ID: token.Lease})
	m.until("the lease's end", func() bool { return isClosed(l.Done()) })
}

// The peer ignores its token and the protocol, and uses keys as it likes. Each
// case lends the middle of a region, and returns the access that must be refused.
func TestKeysReachOnlyTheirLease(t *testing.T) {
	e := newEnv(t, time.Hour)
	ours, theirs := honestPair(t, e)
	shifted := func(by, grown int) func(*testing.T, *mock, mem.Local, rdma.Opcode) wire.Token {
		return func(t *testing.T, m *mock, middle mem.Local, _ rdma.Opcode) wire.Token {
			_, token := lendTo(t, m.conn, middle, mem.Read|mem.Write)
			check(t, m.access(rdma.OpRead, token))
			token.Addr, token.Len = token.Addr+uint64(by), token.Len+grown
			return token
		}
	}
	lentAgain := func(times int) func(*testing.T, *mock, mem.Local, rdma.Opcode) wire.Token {
		return func(t *testing.T, m *mock, middle mem.Local, _ rdma.Opcode) wire.Token {
			l, old := lendTo(t, m.conn, middle, mem.Read|mem.Write)
			check(t, m.access(rdma.OpRead, old))
			m.release(l, old)
			for i := range times {
				if l, token := lendTo(t, m.conn, middle, mem.Read|mem.Write); i < times-1 {
					m.release(l, token)
				}
			}
			return old
		}
	}
	for name, prepare := range map[string]func(*testing.T, *mock, mem.Local, rdma.Opcode) wire.Token{
		"a byte before":           shifted(-1, 0),
		"a byte after":            shifted(0, 1),
		"released":                lentAgain(0),
		"released and lent again": lentAgain(1),
		"a window's keys later":   lentAgain(256),
		"without the right": func(t *testing.T, m *mock, middle mem.Local, op rdma.Opcode) wire.Token {
			_, token := lendTo(t, m.conn, middle, map[rdma.Opcode]mem.Access{rdma.OpRead: mem.Write, rdma.OpWrite: mem.Read}[op]|mem.Atomic)
			return token
		},
		"another connection's": func(t *testing.T, _ *mock, middle mem.Local, _ rdma.Opcode) wire.Token {
			_, token := lendTo(t, ours, middle, mem.Read|mem.Write)
			return token
		},
		"the slab's own": func(t *testing.T, m *mock, middle mem.Local, _ rdma.Opcode) wire.Token {
			l, token := lendTo(t, m.conn, middle, mem.Read|mem.Write)
			token.Key = l.parent.RemoteKey()
			return token
		},
	} {
		for _, op := range []rdma.Opcode{rdma.OpRead, rdma.OpWrite} {
			t.Run(name+"/"+op.String(), func(t *testing.T) {
				m, region := newMock(t, e), alloc(t, e, 3*64, secret)
				middle, err := region.Slice(64, 64)
				check(t, err)
				token := prepare(t, m, middle, op)
				clear(m.data(token.Len))
				if m.access(op, token) == nil || bytes.Contains(m.data(token.Len), []byte{secret}) {
					t.Fatal("the access was allowed")
				}
				m.wantLost("")
				if bytes.Contains(region.Bytes(), []byte{0}) {
					t.Fatal("the write landed")
				}
				wantUsable(t, ours, theirs)
			})
		}
	}
}

func TestStarvedPeerGetsGraceUntilItIsCalm(t *testing.T) {
	const timeout = 300 * time.Millisecond
	t.Parallel()
	m := newMock(t, newEnv(t, timeout))
	m.send(wire.Frame{Kind: wire.Starved, Size: 1<<32 - 1})
	time.Sleep(3 * timeout)
	check(t, m.conn.Err())
	m.conn.mu.Lock()
	grace := m.conn.peerGrace
	m.conn.mu.Unlock()
	if grace != maxGrace {
		t.Fatalf("it has %v of grace", grace)
	}
	m.send(wire.Frame{Kind: wire.Starved})
	start := time.Now()
	if m.wantLost("PeerTimeout"); time.Since(start) > maxGrace/2 {
		t.Fatal("it kept its grace")
	}
}
