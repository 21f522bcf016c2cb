package engine

import (
	"slices"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/rdma"
)

const pollBatch = 64

// A request ID is a member's index, its generation and the member's own number.
const (
	indexShift      = 48
	generationShift = 32
)

// queue is the Source of a completion queue that several members share.
type queue struct {
	group    *Group
	cq       *rdma.CQ
	direct   driver.CQ
	channel  *rdma.Channel
	reserved int // guarded by the poller's lock

	// These belong to whoever polls.
	batch      [pollBatch]driver.Completion
	members    []*Member // nil where one has left
	generation uint16
}

func newQueue(dev *rdma.Device, depth int, mode Mode) (*queue, error) {
	channel, err := dev.NewChannel()
	if err != nil {
		return nil, err
	}
	q := &queue{channel: channel}
	if q.cq, err = dev.NewCQ(rdma.CQConfig{Depth: depth, Channel: channel}); err == nil {
		q.direct = driver.Beneath[driver.CQ](q.cq)
		q.group, err = NewGroup(q, mode, false)
	}
	if err != nil {
		_, _ = q.cq.Close(), channel.Close()
		return nil, err
	}
	return q, nil
}

func (q *queue) close() {
	q.group.Close()
	_, _ = q.cq.Close(), q.channel.Close()
}

func (q *queue) add(m *Member) {
	q.group.Exclusively(func() {
		index := slices.Index(q.members, nil)
		if index < 0 {
			index, q.members = len(q.members), append(q.members, nil)
		}
		q.generation++
		m.tag = uint64(index)<<indexShift | uint64(q.generation)<<generationShift
		q.members[index] = m
	})
}

func (q *queue) remove(m *Member) {
	q.group.Exclusively(func() { q.members[m.tag>>indexShift] = nil })
}

// Poll gives each member its run of completions.
func (q *queue) Poll() (int, error) {
	n, err := q.direct.Poll(q.batch[:])
	for cs := q.batch[:n]; len(cs) > 0; {
		owner, run := cs[0].ID>>generationShift, 1
		for run < len(cs) && cs[run].ID>>generationShift == owner {
			run++
		}
		if index := int(cs[0].ID >> indexShift); index < len(q.members) {
			if m := q.members[index]; m != nil && m.tag>>generationShift == owner {
				m.handler.Complete(cs[:run])
			}
		}
		cs = cs[run:]
	}
	return n, err
}

func (q *queue) Arm() error {
	if err := q.Check(); err != nil {
		return err
	}
	return q.cq.Arm()
}

// Check reads the channel, where the loss of the device shows.
func (q *queue) Check() error {
	_, err := q.channel.Drain()
	return err
}

func (q *queue) FD() int { return q.channel.FD() }

func (q *queue) Recheck() int { return q.cq.Depth() }

func (q *queue) Fail(err error) {
	for _, m := range q.members {
		if m != nil {
			m.handler.Broken(err)
		}
	}
}

// Failure is the error of a completion whose status is not Success.
func Failure(c *driver.Completion) error {
	return &rdma.CompletionError{Status: rdma.Status(c.Status), QPN: c.QPN, VendorError: c.VendorError}
}
