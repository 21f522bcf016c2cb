package conn

import "github.com/verbena-rdma/verbena/internal/rail"

// Wrap puts what wrap returns in the place of the connection's rail. wrap is called with the
// mutex held, unless the connection has ended, and may return the rail that it was given.
func (c *Conn) Wrap(wrap func(rail.Rail) rail.Rail) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if l := &c.line; c.life.running() {
		l.rail = wrap(l.rail)
		l.caps = l.rail.Caps()
		l.rail.Start((*owner)(c))
	}
}

// LocalPeer returns the other end of c if that is in this process and has not ended, and otherwise nil.
func (c *Conn) LocalPeer() *Conn {
	for other := range watched {
		if other.terms.ID == c.terms.PeerID && other.terms.PeerID == c.terms.ID {
			return other
		}
	}
	return nil
}

// Bundle returns the connection's rail if that is made of others, and otherwise nil.
func (c *Conn) Bundle() rail.Bundle { return c.bundle }
