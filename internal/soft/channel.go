package soft

import (
	"errors"
	"maps"
	"slices"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/cpu"

	"github.com/verbena-rdma/verbena/internal/driver"
)

// A Poll runs up a debt for its work, and looks at the cold links when it
// reaches scanDebt. So they wait for a bounded amount of work, and an empty
// Poll of shared memory rarely makes a system call.
const (
	scanDebt      = 1024
	systemCallFee = 64
	bytesPerFee   = 128
	progressFee   = 8
)

const (
	maxHot = 16
	// maxHotFee bounds what it costs to look at the hot links: four sockets.
	maxHotFee = 4*systemCallFee + maxHot
	// idleDebt is how long a silent link stays hot beside others.
	idleDebt = 8 * scanDebt
)

// channel is a completion channel, and drives the links of its queues.
//
// A link is either cold, and then makes the channel's descriptor readable when
// it needs attention, or hot, and then every Poll looks at it directly. No link
// is hot while a queue is armed.
type channel struct {
	device     *device
	events     *mailbox[driver.CQ] // busy while links are listed
	epoll      *epoll
	armed      atomic.Int32 // queues
	attached   atomic.Int32 // links
	activity   atomic.Uint64
	scanWanted atomic.Bool

	driving sync.Mutex
	hot     []*Link
	taken   []*Link // the storage of the previous list
	debt    int
	polling *completionQueue
	into    []driver.Completion // what is left of its argument
	input   []byte              // what sockets are read into

	mu     sync.Mutex
	links  map[int32]*Link
	listed []*Link // cold links with work that no descriptor will announce
	lastID int32

	_ cpu.CacheLinePad
}

// channels maps descriptors to channels.
var channels sync.Map

// Activity returns a counter that grows whenever a Poll moves bytes on a link
// of the channel with that descriptor. It returns nil for other descriptors.
func Activity(channelFD int) *atomic.Uint64 {
	v, _ := channels.Load(channelFD)
	if c, ok := v.(*channel); ok {
		return &c.activity
	}
	return nil
}

func (d *device) NewChannel() (driver.Channel, error) {
	events, err := newMailbox[driver.CQ]()
	if err != nil {
		return nil, err
	}
	ep, err := newEpoll(events.signal)
	if err != nil {
		return nil, errors.Join(err, events.signal.close())
	}
	c := &channel{device: d, events: events, epoll: ep, links: map[int32]*Link{}}
	channels.Store(ep.fd, c)
	return c, nil
}

func (c *channel) FD() int { return c.epoll.fd }

func (c *channel) NextEvent() (driver.CQ, error) { return c.events.take() }

var errChannelClosed = errors.New("the link's completion channel was closed")

func (c *channel) Close() error {
	channels.Delete(c.epoll.fd)
	c.mu.Lock()
	links := slices.Collect(maps.Values(c.links))
	c.mu.Unlock()
	for _, l := range links {
		l.mu.Lock()
		l.fail(errChannelClosed)
		l.mu.Unlock()
	}
	return errors.Join(c.epoll.close(), c.events.signal.close())
}

// adopt is called under l's lock.
func (c *channel) adopt(l *Link) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for c.lastID++; c.lastID == signalID || c.links[c.lastID] != nil; {
		c.lastID++
	}
	l.id = c.lastID
	c.links[l.id] = l
	if n := len(c.links); min(cap(c.listed), cap(c.taken)) < n { // so that list never allocates
		c.listed, c.taken = append(make([]*Link, 0, 2*n), c.listed...), make([]*Link, 0, 2*n)
	}
	c.attached.Add(1)
	l.channel.Store(c)
}

// disown forgets a broken link. Once it returns, no Poll is reading it.
func (c *channel) disown(l *Link) {
	c.driving.Lock()
	defer c.driving.Unlock()
	isLink := func(other *Link) bool { return other == l }
	c.hot = slices.DeleteFunc(c.hot, isLink)
	c.mu.Lock()
	defer c.mu.Unlock()
	c.listed = slices.DeleteFunc(c.listed, isLink)
	c.events.busy.Store(len(c.listed) > 0)
	delete(c.links, l.id)
	c.attached.Add(-1)
}

// list has the next Poll or Arm visit l.
func (c *channel) list(l *Link) {
	if l.listed.Load() || l.listed.Swap(true) {
		return
	}
	c.mu.Lock()
	c.listed = append(c.listed, l)
	c.events.busy.Store(true)
	c.mu.Unlock()
}

// drive does a bounded amount of the links' work for a Poll of cq, and returns
// how many completions it put straight into into.
func (c *channel) drive(cq *completionQueue, into []driver.Completion) int {
	if c.attached.Load() == 0 {
		return 0
	}
	c.driving.Lock()
	c.polling, c.into = cq, into
	for i := 0; i < len(c.hot); {
		l := c.hot[i]
		c.debt += l.fee
		l.idle += l.fee
		c.serve(l)
		if l.halted.Load() || l.idle > idleDebt && len(c.hot) > 1 {
			c.cool(i)
		} else {
			i++
		}
	}
	if c.events.busy.Load() {
		c.visitListed()
	}
	if len(c.hot) == 0 || c.debt >= scanDebt || c.scanWanted.Load() {
		c.scan()
	}
	n := len(into) - len(c.into)
	c.polling, c.into = nil, nil
	c.driving.Unlock()
	return n
}

// serve reads what l has received, and writes what it has to send.
func (c *channel) serve(l *Link) {
	if l.halted.Load() {
		return
	}
	n := l.polled.receive(c)
	if n > 0 && c.polling != nil && c.armed.Load() > 0 {
		// A peer's reads and writes complete nothing here, and would leave the link cold for good.
		c.polling.fireEarly()
	}
	if l.pending.Load() {
		n += l.flush()
	}
	if n > 0 {
		l.idle = 0
		c.debt += progressFee + n/bytesPerFee
		c.activity.Add(1)
	}
}

func (c *channel) visitListed() {
	c.mu.Lock()
	links := c.listed
	c.listed, c.taken = c.taken[:0], links
	c.events.busy.Store(false)
	c.mu.Unlock()
	for _, l := range links {
		l.listed.Store(false)
		if l.eager != nil {
			c.serve(l)
			c.place(l)
		} else if l.pending.Load() && l.flush() > 0 {
			c.activity.Add(1)
		}
	}
	clear(links)
}

// scan serves the cold links whose descriptors have fired.
func (c *channel) scan() {
	if c.debt = 0; c.scanWanted.Load() {
		c.scanWanted.Store(false)
	}
	if len(c.hot) == 1 && c.attached.Load() == 1 && c.hot[0].eager == nil {
		return // reading the only socket tells all that epoll could
	}
	fired, more := c.epoll.ready()
	for _, f := range fired {
		if f.id == signalID {
			continue
		}
		c.mu.Lock()
		l := c.links[f.id]
		c.mu.Unlock()
		if l != nil {
			l.polled.fired(f.hungUp)
			c.serve(l)
			c.place(l)
		}
	}
	if more {
		c.debt = scanDebt
		c.events.wake()
	}
}

// place makes a link that was just served hot if it can, and else watches it.
func (c *channel) place(l *Link) {
	if slices.Contains(c.hot, l) {
		return
	}
	hot := c.armed.Load() == 0 && !l.halted.Load() && c.makeRoom(l.fee)
	if hot {
		l.idle = 0
		c.hot = append(c.hot, l)
	} else {
		c.debt = scanDebt // there is more going on than the hot links show
	}
	l.setHot(hot)
}

// makeRoom cools the most idle link if that is needed to admit another.
func (c *channel) makeRoom(fee int) bool {
	idlest := 0
	for i, l := range c.hot {
		fee += l.fee
		if l.idle > c.hot[idlest].idle {
			idlest = i
		}
	}
	if len(c.hot) < maxHot && fee <= maxHotFee {
		return true
	}
	if l := c.hot[idlest]; l.idle < scanDebt || fee-l.fee > maxHotFee {
		return false
	}
	c.cool(idlest)
	return true
}

func (c *channel) cool(i int) {
	l := c.hot[i]
	c.hot = slices.Delete(c.hot, i, i+1)
	l.setHot(false)
}

// coolAll prepares for a sleeper.
func (c *channel) coolAll() {
	if c.attached.Load() == 0 {
		return
	}
	c.driving.Lock()
	defer c.driving.Unlock()
	if c.events.busy.Load() {
		c.visitListed()
	}
	for i := len(c.hot) - 1; i >= 0; i-- {
		c.hot[i].Flush()
		c.cool(i)
	}
}

// firing is a report from epoll about the link with that id.
type firing struct {
	id     int32
	hungUp bool
}

// signalID stands for the channel's own eventfd.
const signalID = 0
