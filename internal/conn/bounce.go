package conn

import (
	"sync"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/fifo"
	"github.com/verbena-rdma/verbena/internal/guard"
	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/rdma"
)

// The kernel will not pin a writable mapping of a file, nor anything beyond the
// locked-memory limit. Reads and writes of such memory are copied, a piece at a
// time, through a small buffer that all of a connection's requests share.

const (
	// A buffer has the first of these sizes that can be pinned.
	largeBounce, smallBounce = 256 << 10, 16 << 10
	// Several pieces are in flight, so that copying one overlaps with moving the others.
	bouncePieces   = 4
	minBouncePiece = 4 << 10

	// The last resort is the end of the ring, which is pinned already.
	spareOffset = proofOffset + proofSize
)

// bounces is a connection's buffers, and the pieces in them.
type bounces struct {
	plain   sharedBounce
	landing sharedBounce // for reads on iWARP, whose answers need a remote key
	spare   bounce
	pieces  fifo.Queue[bouncedPiece] // oldest first
}

// bounce is pinned memory that is used as a circle, under the connection's lock.
type bounce struct {
	bytes      []byte
	addr       uint64
	key        uint32
	next, used int
	owner      *sharedBounce // nil for the spare
}

// sharedBounce is a bounce that has memory only while some request needs it. The
// memory is the reserve's, so a full heap does not stop a transfer.
type sharedBounce struct {
	bounce
	mu      sync.Mutex // held while it is registered, which is too slow for the connection's lock
	users   int
	hold    mem.Use
	landing *rdma.MR
}

type bouncedPiece struct {
	in    *bounce
	bytes []byte
	dst   []byte // of a read
}

// addBounced adds a segment that is copied. So are all of r's later ones.
func (c *Conn) addBounced(r *request, local mem.Local, bytes []byte, remoteAddr uint64, remoteKey uint32) (err error) {
	if r.bounce == nil {
		if r.bounce, err = c.takeBounce(r.op); err != nil {
			return err
		}
		r.firstBounced = len(r.segments)
	}
	r.sources = append(r.sources, bytes)
	r.addSegment(local, 0, remoteAddr, remoteKey)
	return nil
}

func (c *Conn) takeBounce(op driver.Opcode) (*bounce, error) {
	all := &c.bounces
	if op == driver.OpRead && c.iwarp != nil {
		return all.landing.take(c, true)
	}
	if b, err := all.plain.take(c, false); err == nil {
		return b, nil
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.refusal != nil { // the ring may be gone
		return nil, c.refusal
	}
	all.spare.bytes, all.spare.addr, all.spare.key = c.ring.bytes[spareOffset:], c.ring.addr+spareOffset, c.ring.key
	return &all.spare, nil
}

func (s *sharedBounce) take(c *Conn, landing bool) (*bounce, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.users == 0 && s.open(c, largeBounce, landing) != nil && s.open(c, smallBounce, landing) != nil {
		if err := s.open(c, minBouncePiece, landing); err != nil {
			return nil, err
		}
	}
	s.users++
	return &s.bounce, nil
}

func (s *sharedBounce) open(c *Conn, size int, landing bool) error {
	region, err := c.env.reserve.AllocInternal(size)
	if err != nil {
		return err
	}
	err = s.hold.Begin(region, true)
	_ = region.Free() // the hold keeps it
	if err != nil {
		return err
	}
	s.bounce = bounce{bytes: s.hold.Bytes(), addr: region.Addr(), owner: s}
	if !landing {
		s.key, err = s.hold.Key(c.device.domain)
	} else if s.landing, err = c.device.registerLanding(s.bytes); err == nil {
		s.key = s.landing.LocalKey()
	}
	if err != nil {
		s.hold.End()
	}
	return err
}

// leaveBounce is called once the device is done with a request's pieces.
func (c *Conn) leaveBounce(b *bounce) {
	s := b.owner
	if s == nil {
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.users--; s.users > 0 {
		return
	}
	if s.landing != nil {
		c.device.releaseLanding(s.landing)
		s.landing = nil
	}
	s.hold.End()
}

// bouncesNext reports whether r's next piece is copied.
func (r *request) bouncesNext() bool {
	return r.bounce != nil && r.cursor.segment >= r.firstBounced && r.cursor.segment < len(r.segments)
}

// placeBounced gives r's next piece a place, with its bytes if it is written.
// It returns the size, or 0 if r must wait for room or has failed.
func (c *Conn) placeBounced(r *request) int {
	b, at := r.bounce, r.cursor
	local := r.sources[at.segment-r.firstBounced][at.offset:]
	n := min(len(local), max(len(b.bytes)/bouncePieces, minBouncePiece), len(b.bytes)-b.next)
	if b.used+n > len(b.bytes) {
		return 0
	}
	p := bouncedPiece{in: b, bytes: b.bytes[b.next:][:n]}
	if r.op == driver.OpRead {
		p.dst = local[:n]
	} else if !guard.Copy(p.bytes, local) {
		c.writeFaulted(r)
		return 0
	}
	c.bounces.pieces.Push(p)
	c.counters.BytesCopied += uint64(n)
	return n
}

// nextBounced fills in the work request for the n bytes that placeBounced has placed.
func (c *Conn) nextBounced(r *request, w *driver.SendRequest, sges []driver.SGE, n int) {
	b, at := r.bounce, &r.cursor
	s := &r.segments[at.segment]
	sges[0] = driver.SGE{Addr: b.addr + uint64(b.next), Len: uint32(n), Key: b.key}
	*w = driver.SendRequest{
		Op: r.op, Flags: c.sq.flagsFor(r.op, n), SGEs: sges[:1], RemoteAddr: s.remoteAddr + uint64(at.offset), RemoteKey: s.remoteKey,
	}
	b.next, b.used = (b.next+n)%len(b.bytes), b.used+n
	if at.offset += n; at.offset == s.len {
		*at = cursor{segment: at.segment + 1}
	}
}

// bouncedDone ends the oldest piece, which is r's.
func (c *Conn) bouncedDone(r *request) {
	p := c.bounces.pieces.Pop()
	if p.dst != nil && !guard.Copy(p.dst, p.bytes) {
		r.err = mem.ErrGone
	}
	if p.in.used -= len(p.bytes); p.in.used == 0 {
		p.in.next = 0
	}
}

// writeFaulted stops a write whose source has gone.
func (c *Conn) writeFaulted(r *request) {
	if r.orphan {
		// Nobody waits for it, so a later message may be about to announce its bytes.
		c.lose(mem.ErrGone)
		return
	}
	c.transfers.remove(r)
	if r.err = mem.ErrGone; r.posted == 0 {
		c.finish(r, r.err)
	}
}
