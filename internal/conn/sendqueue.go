package conn

import (
	"encoding/binary"
	"errors"
	"fmt"
	"syscall"

	"github.com/verbena-rdma/verbena/internal/credit"
	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/lease"
	"github.com/verbena-rdma/verbena/internal/wire"
	"github.com/verbena-rdma/verbena/rdma"
)

const (
	sendEntries = 128
	// One less, because some devices double their memory to keep a spare entry.
	maxSendDepth = sendEntries - 1
	// Soft-RoCE maps 512 bytes for each entry, and gains nothing from a deep queue.
	softRoCESendDepth = sendEntries/2 - 1
	bulkSendDepth     = 15

	// Each kind of work leaves this many entries to the more urgent kinds.
	leftByTransfers = 16
	leftByMessages  = 8

	// A control frame waits behind at most this many bytes of reads and writes.
	pieceSize        = 1 << 20
	maxBytesInFlight = 4 * pieceSize

	// Only a completion frees entries, so one is asked for before any of these
	// is exceeded. What may then stay in use is too little to block anything.
	maxQuietEntries = sendEntries / 4 // a quarter of the queue
	maxQuietStaged  = 3

	// Staging cells that messages leave to control frames.
	controlCells = 2

	// maxControlBacklog is more than a peer that keeps to the limits can cause.
	maxControlBacklog = 2*lease.MaxLive + 4*credit.WindowMessages
)

// run is neighbouring work requests of the main send queue that belong to one
// request, or to none. Only its last can be signalled.
type run struct {
	request  *request
	lease    *Lease // whose window the last one binds or invalidates
	length   int
	bytes    int
	staged   int
	signaled bool
	bounced  bool // it is one piece, which was copied
	done     bool
}

// sendQueue counts the main send queue, which is never overrun.
type sendQueue struct {
	head, tail  uint32 // in runs
	last        *run   // nil if it is signalled
	lastID      uint64
	used, depth int // entries
	bytes       int
	inline      int // the largest request that the device copies while it is posted

	maxSGE, maxReadSGE int
	maxPart            int // bytes

	staged, nextStaging int

	quietEntries, quietStaged int // since the last signalled request

	one   [1]driver.SendRequest // a frame, a part or a lone transfer
	sges  [maxSGE]driver.SGE    // its own
	chain *chain
	runs  [sendEntries]run
}

// book takes an entry for w on behalf of r, and gives w its ID and Signaled flag.
func (c *Conn) book(w *driver.SendRequest, r *request, signaled bool) *run {
	q := &c.sq
	e := q.last
	if e == nil || e.request != r {
		index := q.tail % sendEntries
		q.tail++
		e = &q.runs[index]
		e.request, q.last, q.lastID = r, e, c.member.ID(idMainSend|index)
		if r != nil {
			r.posted++
		}
	}
	w.ID = q.lastID
	e.length++
	q.used++
	if q.quietEntries++; signaled || q.quietEntries > q.depth/4 {
		e.signaled, q.last, q.quietEntries, q.quietStaged = true, nil, 0, 0
		w.Flags |= driver.Signaled
	}
	return e
}

// post takes no empty SGE. ws must lie in the connection, or it would be allocated.
func (c *Conn) post(qp driver.QP, ws []driver.SendRequest) {
	if c.state >= ending {
		return
	}
	if _, err := qp.PostSend(ws); err != nil {
		c.postFailed("post send", err)
	}
	c.unflushed = c.link != nil
}

func (c *Conn) postFailed(op string, err error) {
	if errors.Is(err, syscall.EACCES) {
		err = fmt.Errorf("%w; the kernel refuses this device's posts once a process has changed its user, so start it as that user", err)
	}
	c.lose(&rdma.OpError{Op: op, Device: c.device.info.Name, Err: err})
}

// retire handles the completion of a run, which stands for the unsignalled ones
// before it. On iWARP it may overtake an earlier read, so the signalled ones
// wait for their own.
func (c *Conn) retire(index uint32) {
	q := &c.sq
	q.runs[index%sendEntries].done = true
	for i := q.head % sendEntries; i != index; i = (i + 1) % sendEntries {
		if e := &q.runs[i]; !e.signaled {
			e.done = true
		}
	}
	for q.runs[q.head%sendEntries].done {
		i := q.head % sendEntries
		e := &q.runs[i]
		r, l := e.request, e.lease
		if e.bounced {
			c.bouncedDone(r)
		}
		q.head++
		q.used -= e.length
		q.bytes -= e.bytes
		q.staged -= e.staged
		*e = run{}
		if l != nil {
			c.keyWorkDone(l)
		} else if r != nil {
			if r.posted--; r.posted == 0 && r.list == nil {
				if r.op == driver.OpCompareAndSwap || r.op == driver.OpFetchAdd {
					r.result = binary.NativeEndian.Uint64(c.ring.bytes[wordOffset(i):])
				}
				c.finish(r, r.err)
			}
		}
	}
}

// canSend reports whether n frames, none larger than size, can be posted now.
func (c *Conn) canSend(n, size int, class credit.Class) bool {
	depth, cells := c.sq.depth-leftByMessages, stagingCells-controlCells
	if class == credit.Control {
		depth, cells = c.sq.depth, stagingCells
	}
	return c.state < ending && c.account.CanSend(n, class) && c.sq.used+n <= depth &&
		(size <= c.sq.inline || c.sq.staged+n <= cells)
}

func (c *Conn) cellFor(size int) int {
	if size <= c.sq.inline {
		return inlineCell
	}
	return firstStagingCell + c.sq.nextStaging
}

// frameData returns the place for the n bytes of data in the next frame.
func (c *Conn) frameData(kind wire.Kind, n int) []byte {
	offset := kind.DataOffset()
	return c.ring.cell(c.cellFor(offset+n), offset+n)[offset:]
}

// sendFrame posts f, whose n bytes of data are already in frameData's place.
func (c *Conn) sendFrame(f *wire.Frame, n int) {
	size := f.Kind.DataOffset() + n
	cell := c.cellFor(size)
	f.Returns = c.account.Send()
	f.PutHead(c.ring.cell(cell, size))
	c.postCell(cell, size)
}

func (c *Conn) postCell(cell, size int) {
	q := &c.sq
	c.pingDue, c.spoke = false, true

	sge, w := &q.sges[0], &q.one[0]
	sge.Addr, sge.Len, sge.Key = c.ring.addr+uint64(cell*wire.FrameSize), uint32(size), c.ring.key
	w.Op, w.SGEs = driver.OpSend, q.sges[:1]
	if cell == inlineCell {
		w.Flags = driver.Inline
		c.book(w, nil, false)
	} else {
		w.Flags, q.nextStaging = 0, (q.nextStaging+1)%stagingCells
		q.staged++
		q.quietStaged++
		c.book(w, nil, q.quietStaged == maxQuietStaged).staged++
	}
	c.post(c.main.direct, q.one[:])
}

// tell queues a control frame, which passes messages and transfers that wait.
func (c *Conn) tell(f wire.Frame) {
	if c.control.Len() == maxControlBacklog {
		c.breach(fmt.Errorf("it leaves %d answers unread", maxControlBacklog))
		return
	}
	c.control.Push(f)
}

func (c *Conn) postControl() {
	for c.control.Len() > 0 {
		next := c.control.At(0)
		if !c.canSend(1, next.Kind.DataOffset()+len(next.Data), credit.Control) {
			return
		}
		f := c.control.Pop()
		c.sendFrame(&f, copy(c.frameData(f.Kind, len(f.Data)), f.Data))
	}
}

// postUpdate returns credit that no other frame has carried.
func (c *Conn) postUpdate() {
	if c.canSend(1, wire.HeaderSize, credit.Control) {
		c.sendFrame(&wire.Frame{Kind: wire.Ping}, 0)
	}
}
