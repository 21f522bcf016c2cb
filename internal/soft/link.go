package soft

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/fifo"
	"github.com/verbena-rdma/verbena/internal/soft/packet"
	"github.com/verbena-rdma/verbena/internal/soft/ring"
)

// carrier moves a link's bytes. Except for close, its methods are called under the link's lock.
type carrier interface {
	// flush sends what it can without blocking, and returns how many bytes
	// that was. It may let go of the lock meanwhile.
	flush() int
	// backlog reports whether flush has work beyond the link's queues.
	backlog() bool
	// watch is called when the link needs someone to notice its input, or room for its output.
	watch()
	// settle ends the carrier's use of q's memory.
	settle(q *queuePair)
	// shut makes the peer see that the link is broken.
	shut()
	// close frees everything, after shut.
	close() error
}

// polledCarrier is a carrier that is read by Poll. Its own methods are called
// under the channel's driving lock alone.
type polledCarrier interface {
	carrier
	// receive acts on a bounded amount of input, and returns how many bytes that was.
	receive(c *channel) int
	// fired is called when epoll has reported the carrier's descriptor.
	fired(hungUp bool)
}

// eagerCarrier is shared memory, which is written without a system call. Its
// methods are called under the link's lock.
type eagerCarrier interface {
	// fill is flush without waking the peer.
	fill() int
	// borrow places the payload that h lends, or pauses the parser until it can.
	borrow(h *packet.Header)
	// unwatch spares the peer the doorbell.
	unwatch()
}

// Link is a path to one peer. Queue pairs use it by connecting to its GID, and
// all their completion queues must be on one channel. Its methods are safe for
// concurrent use.
type Link struct {
	mu       *sync.Mutex // the fabric's, or own
	own      sync.Mutex
	attached bool       // false for the fabric's links
	gid      driver.GID // by which queue pairs name the peer
	carrier  carrier
	polled   polledCarrier // the same, if it is one
	eager    eagerCarrier  // likewise
	ring     *ring.End     // of an eager carrier
	fee      int           // for looking at its input
	closing  sync.Once

	channel  atomic.Pointer[channel]
	id       int32       // in the channel
	idle     int         // fees paid since it last moved a byte; under the driving lock
	listed   atomic.Bool // by the channel, or by the fabric
	halted   atomic.Bool // not started, held or broken
	pending  atomic.Bool // Flush has work
	received atomic.Uint64
	beats    atomic.Uint64
	freed    atomic.Uint64 // see request.until

	queuePairs []*queuePair
	started    bool
	hot        bool
	holds      int
	failNext   bool
	err        error
	fault      Fault

	greeted    bool
	ready      []*queuePair // that have something to send
	touched    []*queuePair // that had a turn in the current batch
	responses  fifo.Queue[response]
	responding bool // they are in ready
	out        batch
	header     packet.Header // being sent
	tiny       [tinyBatch]byte

	rx    parser
	stray *inbound // the UD or DC request that is arriving
}

// linkPrefix starts the GIDs of attached links, which mean nothing outside this process.
const linkPrefix = "\xfd\x76\x62\x6e\x6c\x00\x00\x00"

var (
	attachedLinks sync.Map // by GID
	linkCount     atomic.Uint64

	errCut = errors.New("the link was cut")
)

func isLinkGID(gid driver.GID) bool { return string(gid[:len(linkPrefix)]) == linkPrefix }

// newAttached returns a link that is not yet started, with the carrier that build gives it.
func newAttached(build func(*Link) carrier) *Link {
	l := &Link{attached: true}
	l.mu = &l.own
	binary.BigEndian.PutUint64(l.gid[copy(l.gid[:], linkPrefix):], linkCount.Add(1))
	l.halted.Store(true)
	l.carrier = build(l)
	l.polled, _ = l.carrier.(polledCarrier)
	l.eager, _ = l.carrier.(eagerCarrier)
	attachedLinks.Store(l.gid, l)
	return l
}

// Attach makes a link of c, which it owns from now on, even if it fails.
// Exclusive says that nobody else has c, so that its descriptor may be taken over.
func Attach(c net.Conn, exclusive bool) (*Link, error) {
	if c == nil {
		return nil, invalid("a link needs a connection")
	}
	if tcp, ok := c.(*net.TCPConn); ok && exclusive {
		return attachSocket(tcp)
	}
	return newAttached(func(l *Link) carrier { return newStream(l, c) }), nil
}

// join connects q, whose lock is the fabric's, through the link that attr names.
func (q *queuePair) join(attr *driver.QPAttr) error {
	v, _ := attachedLinks.Load(attr.Path.GID)
	l, ok := v.(*Link)
	if !ok {
		return fmt.Errorf("no open link has that GID: %w", syscall.ENETUNREACH)
	}
	l.mu.Lock()
	defer l.unlock()
	c, current := q.sendCQ.channel, l.channel.Load()
	switch {
	case l.err != nil:
		return fmt.Errorf("%w: %w", l.err, syscall.ENETUNREACH)
	case c == nil || c != q.recvCQ.channel || current != nil && current != c:
		return invalid("the completion queues of a link's queue pairs must all be on one channel")
	case current == nil:
		c.adopt(l)
		l.update()
	}
	q.attr = *attr
	l.queuePairs = append(l.queuePairs, q)
	// Even the first heartbeat must allocate nothing.
	q.sq.Prepare()
	q.sges.Prepare()
	l.ready, l.touched = slices.Grow(l.ready, len(l.queuePairs)), slices.Grow(l.touched, len(l.queuePairs))
	q.link.Store(l)
	return nil
}

// GID is the address by which queue pairs of this process name the peer.
func (l *Link) GID() driver.GID { return l.gid }

// Start lets traffic flow. It is called once the queue pairs are connected.
func (l *Link) Start() { l.change(func() { l.started = true }) }

// change applies something that may let traffic flow.
func (l *Link) change(apply func()) {
	l.mu.Lock()
	apply()
	l.update()
	l.unlock()
	l.Flush()
}

// update works out whether the link is halted, and has it watched if not.
func (l *Link) update() {
	l.halted.Store(!l.started || l.holds > 0 || l.err != nil || l.attached && l.channel.Load() == nil)
	l.watchIfCold()
}

func (l *Link) watchIfCold() {
	if !l.hot && !l.halted.Load() {
		l.carrier.watch()
	}
}

func (l *Link) setHot(hot bool) {
	l.mu.Lock()
	if l.hot = hot; hot && l.eager != nil {
		l.eager.unwatch()
	}
	l.watchIfCold()
	l.mu.Unlock()
}

// hasPackets reports whether gather has work.
func (l *Link) hasPackets() bool { return (len(l.ready) > 0 || !l.greeted) && !l.halted.Load() }

// publish tells Flush, which looks without the lock, whether it has work.
func (l *Link) publish() bool {
	pending := l.hasPackets() || l.carrier.backlog() && !l.halted.Load()
	if l.pending.Load() != pending {
		l.pending.Store(pending)
	}
	return pending
}

// unlock lets go of an attached link, and leaves its output for Flush or Poll.
// A shared-memory link is listed in any case: an answer is likely, and is
// cheaper to take hot.
func (l *Link) unlock() {
	if (l.publish() || l.eager != nil) && !l.hot && !l.halted.Load() {
		l.channel.Load().list(l)
	}
	l.mu.Unlock()
}

// Flush writes what PostSend has queued. It never blocks: what does not fit is
// left to Poll, and if a write is in progress, to that writer.
func (l *Link) Flush() {
	if l.pending.Load() {
		l.flush()
	}
}

func (l *Link) flush() (n int) {
	l.mu.Lock()
	if !l.halted.Load() {
		n = l.carrier.flush()
	}
	l.publish()
	l.mu.Unlock()
	return n
}

// Beat queues a packet that needs no room at the peer: an acknowledgement for no
// queue pair. It does nothing if answers are waiting to go out.
func (l *Link) Beat() {
	l.mu.Lock()
	if l.responses.Len() == 0 {
		l.respond(&packet.Header{}, packet.Ack)
	}
	l.unlock()
}

// Beats counts the peer's calls of Beat.
func (l *Link) Beats() uint64 { return l.beats.Load() }

// Received grows with every byte that arrives. Whoever asks is judging whether
// the peer lives, so the next Poll looks at every link, however quiet.
func (l *Link) Received() uint64 {
	if c := l.channel.Load(); c != nil {
		c.scanWanted.Store(true)
	}
	return l.received.Load()
}

// Err says why the link broke, or is nil. It matches io.EOF if the peer closed
// it, and net.ErrClosed after Close.
func (l *Link) Err() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.err
}

// fail breaks the link, unless it is broken already.
func (l *Link) fail(err error) {
	if l.err != nil {
		return
	}
	l.err = err
	l.update()
	if !l.attached {
		fabric.lost(l)
	}
	for _, q := range l.queuePairs {
		q.fail(driver.Flushed)
	}
	l.carrier.shut()
}

// excludeReader keeps Poll away from the link until the result is called.
func (l *Link) excludeReader() (c *channel, done func()) {
	if c = l.channel.Load(); c == nil {
		return nil, func() {}
	}
	c.driving.Lock()
	return c, c.driving.Unlock
}

// Hold stops traffic both ways until release is called. Holds nest.
func (l *Link) Hold() (release func()) {
	_, done := l.excludeReader()
	defer done()
	l.change(func() { l.holds++ })
	return sync.OnceFunc(func() { l.change(func() { l.holds-- }) })
}

// Cut breaks the link, for both ends. What has arrived is delivered first, unless it is held.
func (l *Link) Cut() {
	c, done := l.excludeReader()
	defer done()
	if l.polled != nil && c != nil && !l.halted.Load() {
		l.polled.receive(c)
	}
	l.change(func() { l.fail(errCut) })
}

// FailNext makes the next send request that is posted on the link complete in
// error without being carried out, which fails its queue pair.
func (l *Link) FailNext() { l.change(func() { l.failNext = true }) }

// Close sends what it can without waiting for the peer, breaks the link and frees it.
func (l *Link) Close() (err error) {
	l.closing.Do(func() {
		attachedLinks.Delete(l.gid)
		l.Flush()
		if s, ok := l.carrier.(*stream); ok {
			s.drain()
		}
		l.change(func() { l.fail(net.ErrClosed) })
		if c := l.channel.Load(); c != nil {
			c.disown(l)
		}
		err = l.carrier.close()
	})
	return err
}
