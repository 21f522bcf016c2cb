package multi

import (
	"bufio"
	"errors"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/verbena-rdma/verbena/internal/fifo"
	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/rail"
)

// Config is what a Rail starts from. Its rails must not be Buffered.
type Config struct {
	First  rail.Rail // proved, and not started
	Pair   int       // the one that First joins
	Source Source
	Dialer bool
	Socket net.Conn
	Log    *zap.Logger
}

// Rail implements rail.Bundle.
type Rail struct {
	caps   rail.Caps
	mu     *sync.Mutex
	source Source
	dialer bool
	log    *zap.Logger
	owner  rail.Owner
	ended  bool // nothing more is sent or begun
	tasks  sync.WaitGroup

	slots  []*slot // by pair
	used   []*slot // in the order that they first came up
	lanes  []*lane // until they are retired
	lead   *lane
	heir   *lane // a better lead, which takes over once the peer has every frame that was sent
	paused bool  // for a fence, or for want of a lane
	view   atomic.Pointer[view]

	leadDomain atomic.Pointer[mem.Domain]

	posting  *rail.Op // the op of the call of Post that is running, until it has ended
	finished fifo.Queue[*rail.Op]
	kicker   *time.Timer

	out       outbox
	in        inbox
	transfers transfers
	messages  messages
	grants    grants
	side      side
	opener    opener
	watch     watch
}

// view is the lanes that are up. It never changes, so Prepare can use it.
type view struct {
	lead *lane
	bulk []*lane
}

// New takes over cfg.First. The socket stays the caller's, who from now on uses it through Socket.
func New(cfg Config) *Rail {
	c := cfg.First.Caps()
	r := &Rail{mu: c.Mutex, dialer: cfg.Dialer, log: cfg.Log, caps: rail.Caps{
		Mutex: c.Mutex, Group: c.Group, Device: c.Device, MaxFrame: min(c.MaxFrame, mostKept/4), Eager: c.Eager,
		Atomics: c.Atomics, OneSided: c.OneSided, Domain: c.Domain,
	}}
	r.side = side{Conn: cfg.Socket, r: r, in: bufio.NewReaderSize(cfg.Socket, recordSize)}
	r.setSource(cfg.Source)
	s := r.slots[cfg.Pair]
	s.mine, s.theirs = standing{epoch: 1, stage: working}, standing{epoch: 1, stage: working}
	l := r.newLane(s, cfg.First)
	l.first, l.directDone = true, l.endDirect
	r.raise(l)
	return r
}

func (r *Rail) setSource(src Source) {
	r.source, r.slots = src, nil
	for i, p := range src.Pairs() {
		if i < MaxPairs {
			r.slots = append(r.slots, &slot{index: i, Pair: p, mine: standing{stage: fenced}, theirs: standing{stage: fenced}})
		}
	}
}

// Rewire is for tests, on a Rail that has only its first lane. That becomes pair 0 of another source, and is
// wrapped. Status then has every pair in its order. It is called with the mutexes of both ends.
func (r *Rail) Rewire(source func(old Source, pair int) Source, wrap func(rail.Rail) rail.Rail) {
	l := r.lanes[0]
	r.setSource(source(r.source, l.slot.index))
	r.slots[0], l.slot.index = l.slot, 0
	r.used = slices.Clone(r.slots)
	if l.rail = wrap(l.rail); r.owner != nil {
		l.rail.Start(l)
	}
}

// Caps are those of the first lane.
func (r *Rail) Caps() *rail.Caps { return &r.caps }

// LeadDomain is that of the card that leads, or last did. It needs no mutex, and works after Close.
func (r *Rail) LeadDomain() *mem.Domain { return r.leadDomain.Load() }

// Start is that of rail.Bundle, as are the methods that follow.
func (r *Rail) Start(o rail.Owner) {
	first := r.owner == nil
	if r.owner = o; first {
		r.lead.rail.Start(r.lead)
	}
}

// Flush has nothing to do.
func (r *Rail) Flush() {}

// Heard does not count what the two Rails tell each other.
func (r *Rail) Heard() (bytes uint64, midway bool) {
	return r.in.received + r.messages.heard, r.messages.incoming.Len() > 0
}

// finish ends an op, whose Done has to wait until no method is running.
func (r *Rail) finish(op *rail.Op) {
	for _, l := range r.lanes {
		l.disown(op)
	}
	if op == r.posting {
		r.posting = nil
	} else {
		r.finished.Push(op)
	}
}

func (r *Rail) hasWork() bool {
	for _, l := range r.lanes {
		if l.needsPump() {
			return true
		}
	}
	return r.heir != nil || r.transfers.waiting.Len()|r.messages.unplaced.Len()|r.finished.Len() != 0 || r.out.sent < r.out.end()
}

// advance does all that has become possible.
func (r *Rail) advance() {
	if !r.hasWork() {
		return
	}
	if !r.ended {
		for _, l := range r.lanes {
			l.pump()
		}
		if r.heir != nil {
			r.handOver()
		}
		if r.transfers.waiting.Len() > 0 {
			r.placeWaiting()
		}
		if r.messages.unplaced.Len() > 0 {
			r.offerMessages()
		}
		if r.out.sent < r.out.end() {
			r.sendKept()
		}
	}
	for r.finished.Len() > 0 {
		op := r.finished.Pop()
		op.Done(op)
	}
}

// progress follows news that did not come by a lane.
func (r *Rail) progress() {
	if r.owner != nil {
		r.advance()
		r.owner.Progress()
		r.beWatchful()
	}
}

// kick has progress called soon.
func (r *Rail) kick() { setTimer(&r.kicker, 0, r.catchUp) }

func setTimer(t **time.Timer, d time.Duration, f func()) {
	if *t == nil {
		*t = time.AfterFunc(d, f)
	} else {
		(*t).Reset(d)
	}
}

func (r *Rail) catchUp() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.echo()
	r.review()
	r.progress()
}

// refresh follows each change in a lane's state.
func (r *Rail) refresh() {
	v, healthy := new(view), false
	r.paused, r.heir = false, nil
	for _, l := range r.lanes {
		switch {
		case l.state == up:
			v.bulk, healthy = append(v.bulk, l), healthy || !l.stalled
		case l.state > up && (l == r.lead || !l.pieces.Empty() || min(l.unmarked, l.marking) != never):
			r.paused = true
		}
	}
	slices.SortFunc(v.bulk, func(a, b *lane) int { return a.slot.index - b.slot.index })
	if r.lead == nil && len(v.bulk) > 0 {
		r.lead = v.bulk[0]
	}
	if len(v.bulk) > 0 && !v.bulk[0].slot.Spare {
		all := v.bulk
		v.bulk = nil
		for _, l := range all {
			shares := func(other *lane) bool { return l.slot.sharesPort(&other.slot.Pair) }
			if !l.slot.Spare || l.slot.Standby && !slices.ContainsFunc(v.bulk, shares) {
				v.bulk = append(v.bulk, l)
			}
		}
	}
	if r.lead != nil && r.lead.state == up {
		v.lead = r.lead
		r.leadDomain.Store(r.lead.caps.Domain)
		if best := v.bulk[0]; !r.lead.first && !best.stalled && best.slot.outranks(&r.lead.slot.Pair) {
			r.heir = best
		}
	} else {
		r.paused = true
	}
	r.view.Store(v)
	r.setNeedy(!healthy)
}

// lose ends the connection, for a cause that another lane would not cure.
func (r *Rail) lose(err error) {
	if r.ended = true; r.owner != nil {
		r.owner.Lose(err)
	}
}

func (r *Rail) breach(what string) { r.lose(rail.Breach(errors.New(what))) }

// Status has the pairs in the order that they first came up.
func (r *Rail) Status() []rail.Status {
	all := make([]rail.Status, len(r.used))
	for i, s := range r.used {
		all[i] = rail.Status{
			Device: s.Device, PeerDevice: s.PeerDevice, Up: s.lane != nil && s.lane.state == up && !r.ended,
			Bytes: s.bytes, Speed: s.Speed, Losses: s.losses, Returns: s.returns, Err: s.err,
		}
	}
	return all
}

// Idle also tries the lanes that nothing else does.
func (r *Rail) Idle() {
	r.out.shrink()
	for _, l := range r.lanes {
		l.slot.slack -= l.slot.slack / 16
		l.probeDue = l.probeDue || l != r.lead && l.state == up
		if l.ackDue = l.ackDue || l == r.lead && r.in.received-r.in.acked > leastKept/4; !r.ended {
			l.sendNotes()
		}
	}
	r.beWatchful()
}

// Close closes the lead first, so that the peer has its frames before it hears of the end by another lane.
func (r *Rail) Close() {
	r.mu.Lock()
	r.ended = true
	for _, s := range r.slots {
		if s.cancel != nil {
			s.cancel()
		}
	}
	if lead := r.lead; lead != nil {
		lead.leave()
		r.mu.Unlock()
		<-lead.gone
		r.mu.Lock()
	}
	for _, l := range r.lanes {
		l.leave()
	}
	r.mu.Unlock()
	r.tasks.Wait()

	r.mu.Lock()
	defer r.mu.Unlock()
	r.watch.stop()
	for _, t := range [...]*time.Timer{r.kicker, r.opener.timer} {
		if t != nil {
			t.Stop()
		}
	}
	for _, l := range r.lanes {
		for !l.pieces.Empty() {
			l.remove(l.pieces.Front()).Release()
		}
		l.slot.lane = nil
	}
	for _, q := range [...]*fifo.Queue[*piece]{&r.transfers.waiting, &r.messages.unplaced, &r.messages.incoming} {
		for q.Len() > 0 {
			q.Pop().Release()
		}
	}
	r.owner, r.lanes, r.lead, r.out, r.grants = nil, nil, nil, outbox{}, grants{}
}
