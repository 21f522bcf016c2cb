package conn

import (
	"bytes"
	"errors"
	"sync/atomic"
	"time"
)

const (
	// A peer may send keep-alives this much faster than the pace, and this many more.
	keepAliveSlack, spareKeepAlives = 4, 64
	// blockedWrite is how long one socket may hold up the keep-alives of the others.
	blockedWrite = 10 * time.Millisecond
)

var keepAliveByte = []byte{0}

// keepAlive keeps bytes on the socket of a connection whose traffic goes elsewhere,
// because proxies and NATs drop idle flows. They say nothing of the path, so they
// do not count as a sign of life.
type keepAlive struct {
	idle   time.Duration // under the connection's lock
	queued atomic.Bool   // until its write has returned
}

// keepAlives are written for the whole process by one goroutine, which lives only
// while some are due. A tick cannot write them itself, since a write may block.
var keepAlives = keepAliveWriter{due: make(chan *Conn, 4096)}

type keepAliveWriter struct {
	due     chan *Conn
	running atomic.Bool
	relief  atomic.Pointer[time.Timer] // starts another goroutine when a write blocks
}

// keepSocketAlive is called at each tick, and neither waits nor allocates.
func (c *Conn) keepSocketAlive(period time.Duration) {
	k := &c.keepAlive
	if k.idle += period; c.sock == nil || k.idle+period <= c.pace/beatsPerTimeout || k.queued.Swap(true) {
		return
	}
	select {
	case keepAlives.due <- c:
		if k.idle = 0; !keepAlives.running.Swap(true) {
			go writeKeepAlives()
		}
	default:
		k.queued.Store(false) // the next tick tries again
	}
}

func writeKeepAlives() {
	w := &keepAlives
	if w.relief.Load() == nil {
		w.relief.Store(time.AfterFunc(time.Hour, writeKeepAlives))
	}
	for relief := w.relief.Load(); ; {
		select {
		case c := <-w.due:
			relief.Reset(blockedWrite)
			// A failure is for the reader to report, once it has taken in what the peer sent first.
			_, _ = c.sock.Write(keepAliveByte)
			c.keepAlive.queued.Store(false)
		default:
			relief.Stop()
			if w.running.Store(false); len(w.due) == 0 || w.running.Swap(true) {
				return
			}
		}
	}
}

// watchSocket learns at once of a peer that died, which an idle queue pair never would.
// The peer sent no keep-alive before the given time.
func (c *Conn) watchSocket(since time.Time) {
	why := c.readKeepAlives(since)
	if c.link != nil {
		c.link.Received() // has the next poll look at the link, however quiet
	}
	c.member.Drain() // what it sent first still counts
	c.Lose(why)
}

// readKeepAlives treats every end alike. A peer that hangs up with a keep-alive
// unread resets the socket, and only the frames say whether the end was orderly.
func (c *Conn) readKeepAlives(since time.Time) error {
	buf, interval := make([]byte, spareKeepAlives), c.pace/beatsPerTimeout
	for total := int64(0); ; {
		n, err := c.sock.Read(buf)
		total += int64(max(n, 1))
		switch {
		case err != nil:
			// Not wrapped: it may be io.EOF, which here is no orderly end.
			return errors.New("its socket ended: " + err.Error())
		case bytes.Count(buf[:n], keepAliveByte) != n:
			return errors.New("it broke the protocol: it wrote to the socket after the handshake, and not a keep-alive")
		case total > spareKeepAlives+keepAliveSlack*int64(time.Since(since)/interval):
			return errors.New("it broke the protocol: it flooded the socket with keep-alives")
		}
	}
}
