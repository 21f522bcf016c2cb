// Package software is what the shm and tcp rails share. A Link turns ops into packets, and
// checks and serves the peer's. A Carrier moves those packets, and the frames. A hub polls many links.
package software

import (
	"errors"
	"fmt"
	"io"
	"net"
	"sync"
	"sync/atomic"

	"github.com/verbena-rdma/verbena/internal/fifo"
	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/rail"
)

// Carrier moves a link's packets. Its methods are called with the mutex, except for Poll.
type Carrier interface {
	// Room returns how much payload the next Batch may have. After 0, a Link.Turn follows when there is more.
	Room(bulk bool) int
	// Put sends a batch that fits. It reports false if some of its memory has gone.
	Put(b *Batch) bool
	// Mark stands for all that Put has lent so far, and Holds reports whether any of that may yet be read.
	Mark() uint64
	Holds(mark uint64) bool
	// Shut ends the output, gives up what is lent, and tells the peer why if it can.
	Shut(why Reason)

	// Poll does a bounded amount of work, and returns about how many bytes that moved. The
	// events are those that epoll has reported since the last call.
	Poll(events uint32) int
	// Watch has the descriptor announce the next work, and reports whether there is some already.
	Watch() (due bool)
	// Unwatch says that polls will come unasked.
	Unwatch()
}

// Link is the part of a rail that does not depend on its carrier, which embeds it.
// Its methods need the mutex, unless they say otherwise.
type Link struct {
	Mu *sync.Mutex
	// Err is why the rail has failed.
	Err error
	// Deaf says that no more input counts: a frame might announce a write that was refused.
	Deaf bool
	// Arrived counts the bytes of input.
	Arrived uint64

	watched bool // no poll is coming, unless the descriptor fires
	paused  bool
	halted  atomic.Bool // not started, paused or failed
	owner   rail.Owner
	carrier Carrier
	caps    rail.Caps
	seat

	batch    Batch
	unacked  fifo.Queue[unacked]
	fetches  fifo.Queue[fetch]
	fetching int // bytes
	receives fifo.Queue[span]
	pacer    pacer

	keys         keys
	landing      landing
	operands     [2]uint64
	owed         uint64 // acknowledgements
	probed       uint32
	answers      fifo.Queue[answer]
	answering    int // bytes
	answersFirst bool
}

// Open makes l the link of c, in one of the hubs. A poll of c that finds nothing costs fee.
func (l *Link) Open(hubs *Hubs, c Carrier, caps rail.Caps, fee int) error {
	l.Mu, l.carrier, l.caps, l.fee = caps.Mutex, c, caps, fee
	l.halted.Store(true)
	if err := hubs.join(l); err != nil {
		return err
	}
	l.caps.Group, l.caps.Device, l.caps.Atomics, l.caps.Pause = l.hub.group, "soft0", true, l.pause
	return nil
}

// Caps implements rail.Rail.
func (l *Link) Caps() *rail.Caps { return &l.caps }

// Start implements rail.Rail.
func (l *Link) Start(o rail.Owner) {
	first := l.owner == nil
	if l.owner = o; first && l.Err != nil {
		o.Lose(l.Err)
	} else if first {
		l.resume()
	}
}

func (l *Link) resume() {
	l.halted.Store(l.owner == nil || l.paused || l.Err != nil)
	l.watched = true
	l.Wake()
}

func (l *Link) pause(paused bool) {
	l.hub.group.Exclusively(func() {
		l.Mu.Lock()
		defer l.Mu.Unlock()
		l.paused = paused
		l.resume()
	})
}

// Paused reports whether input has to wait.
func (l *Link) Paused() bool { return l.paused || l.owner == nil }

// Heard implements rail.Rail, for a carrier whose frames arrive whole.
func (l *Link) Heard() (bytes uint64, midway bool) {
	if l.receives.Len() > 0 {
		midway = l.receives.At(0).at != rail.Cursor{}
	}
	return l.Arrived, midway || l.landing.message
}

// Turn follows input, or new room for output. The peer's reads and the owner take turns at going first.
func (l *Link) Turn() {
	if l.Paused() {
		return
	}
	l.acknowledge()
	if l.answersFirst = !l.answersFirst; l.answersFirst {
		l.answer()
	}
	l.owner.Progress()
	l.answer()
}

var (
	errPeerClosed = fmt.Errorf("the peer closed the link: %w", io.EOF)
	errRefused    = fmt.Errorf("%w: the peer refused a key, or its bounds or rights", mem.ErrAccess)
)

func (r Reason) err() error {
	switch r {
	case Gone:
		return rail.ErrGoneAtPeer
	case Refused:
		return errRefused
	case Misaligned:
		return rail.ErrMisaligned
	default:
		return errPeerClosed
	}
}

// Ended fails the rail because the peer has ended it.
func (l *Link) Ended(why Reason) { l.Fail(why.err()) }

// Breach fails the rail because the peer broke the protocol.
func (l *Link) Breach(err error) { l.Fail(rail.Breach(err)) }

// Fail ends the rail both ways.
func (l *Link) Fail(err error) {
	l.Deaf = true
	l.FailOutput(err)
}

// FailOutput is Fail, but leaves the input for Close to hand out.
func (l *Link) FailOutput(err error) {
	if l.Err == nil {
		if l.shut(err); l.owner != nil {
			l.owner.Lose(err)
		}
	}
}

func (l *Link) shut(err error) {
	l.Err = err
	l.halted.Store(true)
	switch {
	case errors.Is(err, mem.ErrGone):
		l.carrier.Shut(Gone)
	case errors.Is(err, errNoAccess), errors.Is(err, errWithdrawn):
		l.carrier.Shut(Refused)
	default:
		l.carrier.Shut(Closed)
	}
}

// Finish ends the rail for Close, and lets go of the owner and its ops.
func (l *Link) Finish() {
	if l.Deaf = true; l.Err == nil {
		l.shut(net.ErrClosed)
	}
	l.owner, l.keys, l.landing = nil, keys{}, landing{}
	l.unacked, l.fetches, l.receives, l.answers = fifo.Queue[unacked]{}, fifo.Queue[fetch]{}, fifo.Queue[span]{}, fifo.Queue[answer]{}
}
