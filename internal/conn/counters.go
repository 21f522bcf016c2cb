package conn

import "github.com/verbena-rdma/verbena/internal/rail"

// Counters are totals, kept by each connection under its own lock.
type Counters struct {
	Sends, Recvs, Reads, Writes, Atomics              uint64
	BytesSent, BytesReceived, BytesRead, BytesWritten uint64
	BytesCopied, Errors, Waits, Fallbacks, PeersLost  uint64
}

func (t *Counters) add(c *Counters) {
	t.Sends += c.Sends
	t.Recvs += c.Recvs
	t.Reads += c.Reads
	t.Writes += c.Writes
	t.Atomics += c.Atomics
	t.BytesSent += c.BytesSent
	t.BytesReceived += c.BytesReceived
	t.BytesRead += c.BytesRead
	t.BytesWritten += c.BytesWritten
	t.BytesCopied += c.BytesCopied
	t.Errors += c.Errors
	t.Waits += c.Waits
	t.Fallbacks += c.Fallbacks
	t.PeersLost += c.PeersLost
}

// Stats is a snapshot of some connections.
type Stats struct {
	Conns, Leases, InFlight  int
	RailsLost, RailsRestored uint64
	Counters
}

// addConn is called with c's lock held.
func (s *Stats) addConn(c *Conn) {
	if c.life.state < ended {
		s.Conns++
	}
	s.Leases += c.lender.Count()
	s.InFlight += c.requests.count()
	if s.add(&c.counters); c.bundle == nil {
		return
	}
	for _, r := range c.bundle.Status() {
		s.RailsLost += r.Losses
		s.RailsRestored += r.Returns
	}
}

// Rails returns a snapshot of the connection's rails.
func (c *Conn) Rails() []rail.Status {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.bundle != nil {
		return c.bundle.Status()
	}
	t, device := &c.counters, c.caps.Device
	return []rail.Status{{Device: device, PeerDevice: device, Up: c.life.running(), Bytes: t.BytesSent + t.BytesWritten + t.BytesRead}}
}

// count adds a finished request.
func (t *Counters) count(op *rail.Op) {
	switch {
	case op.Err != nil:
		t.Errors++
	case op.Kind == rail.Send:
		t.Sends++
		t.BytesSent += uint64(op.Size)
	case op.Kind == rail.Read:
		t.Reads++
		t.BytesRead += uint64(op.Size)
	case op.Kind == rail.Write:
		t.Writes++
		t.BytesWritten += uint64(op.Size)
	default:
		t.Atomics++
	}
	t.BytesCopied += uint64(op.Copied)
}
