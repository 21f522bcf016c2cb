package engine

import (
	"errors"
	"fmt"
	"os"
	"syscall"
	"time"
)

// sleeper is the completion channel as Go's netpoller sees it. Only the
// goroutine named by waiters.sleeping uses the fields below raw.
type sleeper struct {
	file *os.File
	raw  syscall.RawConn

	step    func(uintptr) bool // g.beforeSleep, bound once so that a sleep allocates nothing
	current *Signal
	done    <-chan struct{}
	armed   bool

	beforeArm func() // lets a test complete a request at the worst moment
}

func (g *Group) openSleeper() error {
	// The device closes its own descriptor, so the file gets a copy.
	fd, err := duplicate(g.channel.FD())
	if err != nil {
		return fmt.Errorf("verbena: copying a completion channel's descriptor: %w; raise ulimit -n", err)
	}
	g.file = os.NewFile(uintptr(fd), "completion channel")
	if g.raw, err = g.file.SyscallConn(); err != nil {
		_ = g.file.Close()
		return err
	}
	g.step = g.beforeSleep
	return nil
}

// sleep waits for the channel's next event, or for an interrupt, and polls.
func (g *Group) sleep(s *Signal, done <-chan struct{}) {
	g.current, g.done, g.armed = s, done, false
	err := g.raw.Read(g.step)
	s.state.CompareAndSwap(asleep, awake)
	g.current, g.done = nil, nil
	switch {
	case errors.Is(err, os.ErrDeadlineExceeded):
		_ = g.file.SetReadDeadline(time.Time{})
	case err != nil:
		g.Break(err)
	case !s.Fired():
		g.poll()
	}
}

// beforeSleep returns false to sleep. It runs inside the file's Read, because
// the netpoller is edge-triggered and forgets earlier edges when a Read begins.
func (g *Group) beforeSleep(uintptr) bool {
	if g.armed {
		return true
	}
	s := g.current
	if g.pollUntilEmpty(s) {
		return true
	}
	if g.beforeArm != nil {
		g.beforeArm()
	}
	_, err := g.channel.Drain()
	if err == nil {
		err = g.cq.Arm()
	}
	if err != nil {
		g.Break(err)
		return true
	}
	g.armed = true
	// Arming ignores whatever arrived since the last poll.
	return g.pollUntilEmpty(s) || !s.state.CompareAndSwap(awake, asleep)
}

// pollUntilEmpty reports whether the sleeper has a reason to stay awake.
func (g *Group) pollUntilEmpty(s *Signal) bool {
	for {
		n := g.poll()
		if s.Fired() || ended(g.done) || g.stopped.Load() {
			return true
		}
		if n == 0 {
			return false
		}
	}
}

// interrupt wakes the sleeper, or cuts the next sleep short.
func (g *Group) interrupt() { _ = g.file.SetReadDeadline(epoch) }
