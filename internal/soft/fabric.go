package soft

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"net"
	"sync"
	"time"

	"github.com/verbena-rdma/verbena/internal/driver"
)

// portGID identifies this process.
var portGID = sync.OnceValue(func() driver.GID {
	gid := driver.GID{0xfe, 0x80}
	_, _ = rand.Read(gid[8:]) // never fails
	return gid
})

// fabric is what all opens of the device share.
var fabric struct {
	mu         sync.Mutex
	queuePairs table[queuePair]
	grants     table[grant] // by the upper 24 bits of their keys
	network    *network     // while a device that needs it is open
}

// network joins this process to the same user's others, by their port GIDs.
type network struct {
	users    int
	listener *net.UnixListener
	links    map[driver.GID]*link
	ended    context.Context
	end      context.CancelFunc
	workers  sync.WaitGroup
}

// linkVersion is that of a link's format: the dialler's GID, and then messages.
const linkVersion = 4

// fabricAddr is in the abstract namespace, which leaves no file behind.
func fabricAddr(gid driver.GID) *net.UnixAddr {
	return &net.UnixAddr{Net: "unix", Name: fmt.Sprintf("@verbena/soft0/%d/%x", linkVersion, gid[:])}
}

// join makes the process reachable for as long as d is open.
func (d *device) join() error {
	if d.networked {
		return nil
	}
	if fabric.network == nil {
		listener, err := net.ListenUnix("unix", fabricAddr(portGID()))
		if err != nil {
			return fmt.Errorf("opening %s to other processes: %w", Name, err)
		}
		n := &network{listener: listener, links: map[driver.GID]*link{}}
		n.ended, n.end = context.WithCancel(context.Background())
		n.workers.Go(n.accept)
		fabric.network = n
	}
	fabric.network.users++
	d.networked = true
	return nil
}

// leave undoes join. The last one out closes every socket.
func (d *device) leave() {
	fabric.mu.Lock()
	n := fabric.network
	if d.networked {
		n.users--
	}
	if !d.networked || n.users > 0 {
		fabric.mu.Unlock()
		return
	}
	_ = n.listener.Close() // under the lock, so that the next join finds the name free
	fabric.network = nil
	fabric.mu.Unlock()
	n.end()
	n.workers.Wait()
}

// run calls use in a goroutine of its own, and then closes c. The network's end stops its reads, and soon its writes.
func (n *network) run(c *net.UnixConn, use func()) {
	const grace = 250 * time.Millisecond // for the answer to a request that has been carried out
	n.workers.Go(func() {
		defer c.Close()
		defer context.AfterFunc(n.ended, func() {
			_ = c.SetReadDeadline(time.Now()) // these fail only once it is closed
			_ = c.SetWriteDeadline(time.Now().Add(grace))
		})()
		use()
	})
}

func (n *network) accept() {
	const pause = 10 * time.Millisecond
	for {
		c, err := n.listener.AcceptUnix()
		if errors.Is(err, net.ErrClosed) {
			return
		}
		if err != nil {
			time.Sleep(pause) // out of descriptors, for now
			continue
		}
		n.run(c, func() {
			if !sameUser(c) {
				return
			}
			var from driver.GID
			if _, err := io.ReadFull(c, from[:]); err == nil && from != portGID() {
				answerRequests(c, from)
			}
		})
	}
}

// send takes over m, which is q's oldest request, unless the port cannot be reached.
func (n *network) send(q *queuePair, m *message, to driver.GID) bool {
	l := n.linkTo(to)
	if l != nil {
		q.via = l
		l.outbox.Push(m)
		l.wake.Signal()
	}
	return l != nil
}

// linkTo returns nil unless a process of this user's has that GID.
func (n *network) linkTo(gid driver.GID) *link {
	if l := n.links[gid]; l != nil {
		return l
	}
	c, err := net.DialUnix("unix", nil, fabricAddr(gid)) // succeeds or fails at once
	if err != nil {
		return nil
	}
	if !sameUser(c) {
		_ = c.Close() // nothing was sent
		return nil
	}
	own := portGID()
	_, _ = c.Write(own[:]) // there is room, and the reader sees any failure
	return n.addLink(gid, c)
}

func (n *network) addLink(gid driver.GID, c *net.UnixConn) *link {
	l := &link{conn: c, wake: sync.Cond{L: &fabric.mu}}
	n.links[gid] = l
	n.workers.Go(l.writeRequests)
	n.run(c, func() {
		l.readAnswers()
		fabric.mu.Lock()
		defer fabric.mu.Unlock()
		delete(n.links, gid)
		l.fail()
	})
	return l
}
