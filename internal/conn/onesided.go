package conn

import (
	"context"
	"errors"
	"fmt"

	"github.com/verbena-rdma/verbena/internal/engine"
	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/mr"
	"github.com/verbena-rdma/verbena/rdma"
)

// Transfer reads or writes, as op says, and waits. The local regions are the
// caller's again when it returns, unless the error matches engine.ErrInFlight.
func (c *Conn) Transfer(ctx context.Context, op rdma.Opcode, remote mem.Remote, local []mr.LocalMemoryRegion) error {
	r := c.newRequest(op)
	if err := c.gather(ctx, r, remote, local); err != nil {
		return c.refuse(r, err)
	}
	if _, err := c.submitTransfer(ctx, r, false); err != nil {
		return err
	}
	_, err := c.await(ctx, r)
	return err
}

// TransferAsync is Transfer that returns once the request is queued.
func (c *Conn) TransferAsync(ctx context.Context, op rdma.Opcode, remote mem.Remote, local []mr.LocalMemoryRegion) *engine.Future {
	r := c.newRequest(op)
	return c.submitAsync(ctx, r, c.gather(ctx, r, remote, local))
}

// pair is runtime.Transfer.
type pair = struct {
	Local  mr.LocalMemoryRegion
	Remote mr.RemoteMemoryRegion
}

// Batch makes one request of many transfers, and does not keep ts.
func Batch[T ~pair](ctx context.Context, c *Conn, op rdma.Opcode, ts []T) *engine.Future {
	r := c.newRequest(op)
	r.batch = true
	err := ctx.Err()
	for i := 0; i < len(ts) && err == nil; i++ {
		err = c.addPair(ctx, r, pair(ts[i]))
		if err != nil && ctx.Err() == nil {
			err = fmt.Errorf("transfer %d of the batch: %w", i, err)
		}
	}
	return c.submitAsync(ctx, r, err)
}

func (c *Conn) addPair(ctx context.Context, r *request, t pair) error {
	local, remote := mem.Local(t.Local), mem.Remote(t.Remote)
	if err := c.addRemote(r, remote, local.Len()); err != nil {
		return err
	}
	// Neighbours in one allocation share a hold and a key.
	if n := len(r.segments); n > 0 && n == r.extensible && local.Len() > 0 && r.holds[len(r.holds)-1].Extend(local) {
		r.addSegment(local, r.segments[n-1].key, remote.Addr(), remote.Key())
		r.extensible++
		return nil
	}
	return c.addLocal(ctx, r, local, remote.Addr(), remote.Key())
}

// Atomic runs op on a remote word, and returns what it held before.
func (c *Conn) Atomic(ctx context.Context, op rdma.Opcode, word mem.Remote, compareAdd, swap uint64) (uint64, error) {
	r := c.newRequest(op)
	err := ctx.Err()
	if err == nil && !c.device.attr.Atomics {
		err = c.errNoAtomics()
	}
	if err == nil {
		err = c.addRemote(r, word, 8)
	}
	if err != nil {
		return 0, c.refuse(r, err)
	}
	r.operands, r.size = [2]uint64{compareAdd, swap}, 8
	r.segments = append(r.segments, segment{len: 8, remoteAddr: word.Addr(), remoteKey: word.Key()})
	if _, err := c.submitTransfer(ctx, r, false); err != nil {
		return 0, err
	}
	return c.await(ctx, r)
}

func (c *Conn) errNoAtomics() error {
	return fmt.Errorf("verbena: %s has no atomics; use messages, or another transport: %w", c.device.info.Name, errors.ErrUnsupported)
}

func (c *Conn) gather(ctx context.Context, r *request, remote mem.Remote, local []mr.LocalMemoryRegion) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	total := 0
	for _, region := range local {
		total += region.Len()
	}
	if err := c.addRemote(r, remote, total); err != nil {
		return err
	}
	for _, region := range local {
		if err := c.addLocal(ctx, r, mem.Local(region), remote.Addr()+uint64(r.size), remote.Key()); err != nil {
			return err
		}
	}
	return nil
}

var errOtherConn = fmt.Errorf("%w: this remote region was not borrowed on this connection; use the connection whose Borrow returned it", mem.ErrBadToken)

// addRemote checks that r may do its work on the first n bytes of remote.
func (c *Conn) addRemote(r *request, remote mem.Remote, n int) error {
	need := mem.Atomic
	switch r.op {
	case rdma.OpRead:
		need = mem.Read
	case rdma.OpWrite:
		need = mem.Write
	default:
	}
	if err := remote.Check(n, need); err != nil {
		return err
	}
	b, ok := remote.Lease().(*borrowed)
	if !ok || b.conn != c {
		return errOtherConn
	}
	if n := len(r.leases); n == 0 || r.leases[n-1] != b {
		r.leases = append(r.leases, b)
	}
	return nil
}

// addLocal holds and registers a region.
func (c *Conn) addLocal(ctx context.Context, r *request, local mem.Local, remoteAddr uint64, remoteKey uint32) error {
	r.extensible = 0
	u, err := c.hold(ctx, r, local, r.op == rdma.OpRead)
	if err != nil || local.Len() == 0 {
		return err
	}
	if r.op == rdma.OpRead && c.iwarp != nil {
		landing, err := c.device.registerLanding(u.Bytes())
		if err == nil {
			r.landings = append(r.landings, landing)
			r.addSegment(local, landing.LocalKey(), remoteAddr, remoteKey)
		}
		return err
	}
	key, err := u.Key(c.device.domain)
	if err == nil {
		r.addSegment(local, key, remoteAddr, remoteKey)
		r.extensible = len(r.segments)
	}
	return err
}

func (r *request) addSegment(local mem.Local, key uint32, remoteAddr uint64, remoteKey uint32) {
	r.segments = append(r.segments, segment{local.Addr(), remoteAddr, local.Len(), key, remoteKey})
	r.size += local.Len()
}

func (c *Conn) submitAsync(ctx context.Context, r *request, err error) *engine.Future {
	if err != nil {
		return engine.Resolved(0, c.refuse(r, err))
	}
	f, err := c.submitTransfer(ctx, r, true)
	if err != nil {
		return engine.Resolved(0, err)
	}
	return f
}

// submitTransfer queues r if its leases still stand. After an error, r is gone.
func (c *Conn) submitTransfer(ctx context.Context, r *request, async bool) (f *engine.Future, err error) {
	c.mu.Lock()
	if async {
		err = c.admitTransfer(ctx, r)
	}
	if err == nil {
		err = c.refusal
	}
	if err == nil {
		err = c.use(r.leases)
	}
	if err != nil {
		c.pump() // its place in the queue may be another's now
		c.unlock()
		return nil, c.refuse(r, err)
	}
	r.proofDue = r.op == rdma.OpWrite && c.iwarp != nil && r.size > 0
	f = c.enqueue(r, &c.transfers, async)
	c.unlock()
	return f, nil
}

// maxInlineWrite is the size up to which copying beats the device's own fetch.
const maxInlineWrite = 256

// chain is a list of work requests that are posted with one call.
type chain struct {
	requests [maxQuietEntries]rdma.SendRequest
	sges     [maxQuietEntries + maxSGE]rdma.SGE
}

// postTransfers posts queued reads, writes and atomics, a piece at a time.
func (c *Conn) postTransfers() {
	q := &c.sq
	if q.chain == nil {
		q.chain = new(chain)
	}
	n, sges := 0, q.chain.sges[:]
	for r := c.transfers.first; r != nil && c.state < ending; r = c.transfers.first {
		if r.size == 0 {
			c.finish(r, nil)
			continue
		}
		if q.len() >= transferDepth || q.bytes >= maxBytesInFlight {
			break
		}
		w := &q.chain.requests[n]
		n++
		bytes := c.nextPiece(r, w, sges)
		sges = sges[len(w.SGEs):]
		r.stage = committed
		r.posted++
		last := r.cursor.segment == len(r.segments) && !r.proofDue
		if last {
			c.transfers.remove(r)
		}
		// Large pieces are signalled so that the bytes in flight come down again,
		// and reads on iWARP because later completions may overtake them.
		signaled := last || bytes >= pieceSize/maxQuietEntries || c.iwarp != nil && w.Op == rdma.OpRead
		c.push(w, sendEntry{request: r, bytes: int32(bytes), signaled: signaled})
		if n == len(q.chain.requests) || len(sges) < maxSGE {
			c.post(c.main, q.chain.requests[:n])
			n, sges = 0, q.chain.sges[:]
		}
	}
	if n > 0 {
		c.post(c.main, q.chain.requests[:n])
	}
}

// nextPiece fills in r's next work request, and returns its size.
func (c *Conn) nextPiece(r *request, w *rdma.SendRequest, sges []rdma.SGE) int {
	if r.cursor.segment == len(r.segments) {
		// On iWARP a write completes when TCP has it. A read after it proves that it landed.
		r.proofDue = false
		sges[0] = c.iwarp.proofSGE()
		*w = rdma.SendRequest{Op: rdma.OpRead, SGEs: sges[:1], RemoteAddr: c.iwarp.peerAddr, RemoteKey: c.iwarp.peerKey}
		return 0
	}
	s := &r.segments[r.cursor.segment]
	*w = rdma.SendRequest{Op: r.op, RemoteAddr: s.remoteAddr + uint64(r.cursor.offset), RemoteKey: s.remoteKey}
	width := c.sq.maxSGE
	switch {
	case r.batch:
		width = 1
	case r.op == rdma.OpRead:
		width = min(width, c.maxReadSGE())
	case r.op != rdma.OpWrite:
		s.addr, s.key = c.ring.addr+uint64(wordOffset(c.sq.tail%sendEntries)), c.ring.key
		w.CompareAdd, w.Swap = r.operands[0], r.operands[1]
	}
	count, bytes := r.piece(&r.cursor, sges[:width], pieceSize)
	w.SGEs = sges[:count]
	if r.op == rdma.OpWrite && bytes <= min(c.sq.inline, maxInlineWrite) {
		w.Flags = rdma.Inline
	}
	return bytes
}

func (c *Conn) maxReadSGE() int {
	if c.iwarp != nil {
		return 1
	}
	return max(c.device.attr.MaxReadSGE, 1)
}
