package soft

import (
	"crypto/rand"
	"errors"
	"fmt"
	"maps"
	"net"
	"slices"
	"sync"
	"time"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/fifo"
)

// portGID identifies this process.
var portGID = sync.OnceValue(func() driver.GID {
	gid := driver.GID{0xfe, 0x80}
	_, _ = rand.Read(gid[8:]) // never fails
	return gid
})

// network routes by port GID: to this process, and over Unix sockets to the
// same user's others. Requests take a link that this side dialled, and answers
// go back the way they came.
type network struct {
	queuePairs table[queuePair]

	mu        sync.Mutex
	loop      *Link
	scheduled fifo.Queue[*Link]
	sockets   *sockets // while a device that needs them is open
}

type sockets struct {
	users    int
	listener *net.UnixListener
	links    map[*Link]*stream
	dialled  map[driver.GID]*Link
	workers  sync.WaitGroup
}

var fabric network

// fabricAddr is in the abstract namespace, which leaves no file behind.
func fabricAddr(gid driver.GID) *net.UnixAddr {
	return &net.UnixAddr{Net: "unix", Name: fmt.Sprintf("@verbena/soft0/%x", gid[:])}
}

func (n *network) schedule(l *Link) {
	if !l.listed.Swap(true) {
		*n.scheduled.Add() = l
	}
}

// unlock sends what was queued under the lock, and lets go of it.
func (n *network) unlock() {
	for n.scheduled.Len() > 0 {
		l := *n.scheduled.At(0)
		n.scheduled.Drop()
		l.listed.Store(false)
		l.carrier.flush()
	}
	n.mu.Unlock()
}

func (n *network) newLink(peer driver.GID) *Link {
	return &Link{mu: &n.mu, gid: peer, started: true, stray: new(inbound)}
}

// linkTo returns nil if nobody has that GID.
func (n *network) linkTo(gid driver.GID) *Link {
	if gid == portGID() {
		if n.loop == nil {
			n.loop = n.newLink(gid)
			n.loop.carrier = loopback{n.loop}
		}
		return n.loop
	}
	if n.sockets == nil {
		return nil
	}
	if l := n.sockets.dialled[gid]; l != nil {
		return l
	}
	c, err := net.DialUnix("unix", nil, fabricAddr(gid)) // succeeds or fails at once
	if err != nil {
		return nil
	}
	l := n.adopt(c, gid)
	if l != nil {
		n.sockets.dialled[gid] = l
	}
	return l
}

// adopt makes a link of c if the other end is this user's, and else closes it.
// A zero peer is learnt from the greeting.
func (n *network) adopt(c *net.UnixConn, peer driver.GID) *Link {
	if _, err := sameUser(c); err != nil {
		_ = c.Close() // nothing was sent
		return nil
	}
	l := n.newLink(peer)
	s := newStream(l, c)
	l.carrier, n.sockets.links[l] = s, s
	l.update()
	return l
}

// enter makes the process reachable for as long as d is open.
func (n *network) enter(d *device) error {
	if d.networked.Load() {
		return nil
	}
	if n.sockets == nil {
		listener, err := net.ListenUnix("unix", fabricAddr(portGID()))
		if err != nil {
			return fmt.Errorf("opening %s to other processes: %w", Name, err)
		}
		s := &sockets{listener: listener, links: map[*Link]*stream{}, dialled: map[driver.GID]*Link{}}
		n.sockets = s
		s.workers.Go(func() { n.accept(s) })
	}
	n.sockets.users++
	d.networked.Store(true)
	return nil
}

func (n *network) accept(s *sockets) {
	const pause = 10 * time.Millisecond
	for {
		c, err := s.listener.AcceptUnix()
		if errors.Is(err, net.ErrClosed) {
			return
		}
		if err != nil {
			time.Sleep(pause) // out of descriptors, for now
			continue
		}
		n.mu.Lock()
		if n.sockets == s {
			n.adopt(c, driver.GID{})
		} else {
			_ = c.Close() // nothing was sent
		}
		n.unlock()
	}
}

// leave undoes enter. The last one out closes every socket.
func (n *network) leave() {
	n.mu.Lock()
	s := n.sockets
	streams := slices.Collect(maps.Values(s.links))
	last := s.users == 1
	if !last {
		s.users--
	}
	n.mu.Unlock()
	if !last {
		return
	}
	for _, st := range streams {
		st.drain()
	}
	n.mu.Lock()
	if s.users--; s.users > 0 {
		n.mu.Unlock()
		return
	}
	_ = s.listener.Close() // it is open, and has nothing to flush
	for l := range s.links {
		l.fail(net.ErrClosed)
	}
	n.sockets = nil
	n.unlock()
	s.workers.Wait()
}

// lost forgets a broken link, and fails the requests that were under way on it.
func (n *network) lost(l *Link) {
	l.stray.abandon(driver.RemoteAborted)
	if l == n.loop {
		n.loop = nil
	} else {
		s := n.sockets
		delete(s.links, l)
		maps.DeleteFunc(s.dialled, func(_ driver.GID, other *Link) bool { return other == l })
		s.workers.Go(func() {
			_ = l.Err() // waits for the lock, and so for shut
			_ = l.carrier.close()
		})
	}
	l.ready = nil
	slots := n.queuePairs.slots.Load()
	for i := 0; slots != nil && i < len(*slots); i++ {
		if q := (*slots)[i].object.Load(); q != nil && q.link.Load() == nil {
			q.linkLost(l)
		}
	}
}

func (q *queuePair) linkLost(l *Link) {
	if q.queuedOn == l {
		q.queuedOn = nil
	} else if q.via != l {
		return
	}
	if q.via == l && q.service.Reliable() && (q.unanswered < q.next || q.sent > 0) {
		q.fail(driver.RetriesExceeded)
	}
	q.progress()
}

// dropStrays abandons the UD or DC requests that are arriving for q.
func (n *network) dropStrays(q *queuePair) {
	drop := func(l *Link) {
		if l.stray.q == q {
			l.stray.abandon(driver.Flushed)
		}
	}
	if n.loop != nil {
		drop(n.loop)
	}
	if n.sockets != nil {
		for l := range n.sockets.links {
			drop(l)
		}
	}
}

// loopback carries the link from this process to itself, in the caller's goroutine.
type loopback struct{ link *Link }

func (c loopback) flush() (n int) {
	l, buf := c.link, takeFrom[buffer](&buffers)
	for l.hasPackets() {
		l.gather(buf[:])
		l.gathered()
		l.parse(l.out.bytes)
		n += len(l.out.bytes)
	}
	l.out.bytes = nil
	buffers.Put(buf)
	return n
}

func (loopback) backlog() bool     { return false }
func (loopback) watch()            {}
func (loopback) settle(*queuePair) {}
func (loopback) shut()             {}
func (loopback) close() error      { return nil }
