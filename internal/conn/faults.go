package conn

import "errors"

var errNoFaults = errors.New("faults can be injected only on the tcp and shm transports; on verbs, use netem or stop a process")

// Hold makes traffic stand still, both ways, until release is called.
func (c *Conn) Hold() (release func(), err error) {
	if c.link == nil {
		return nil, errNoFaults
	}
	return c.link.Hold(), nil
}

// Cut breaks the link.
func (c *Conn) Cut() error {
	if c.link == nil {
		return errNoFaults
	}
	c.link.Cut()
	c.member.Attend()
	return nil
}

// FailNext makes the application's next request complete in error.
func (c *Conn) FailNext() error {
	if c.link == nil {
		return errNoFaults
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.failNext = true
	return nil
}
