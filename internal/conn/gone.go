package conn

import (
	"errors"
	"fmt"
	"syscall"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/soft"
)

var errGoneAtPeer = fmt.Errorf("%w: the memory that the peer lent is no longer all there: its file was truncated, or it was unmapped; "+
	"the lender must keep it whole until the lease is done", mem.ErrAccess)

// trust tells the software device that key is a slab's, which cannot fault.
func (c *Conn) trust(key uint32) {
	if c.link != nil {
		soft.Trust(key)
	}
}

// explainLend names the cause, if a lease failed because the kernel will not pin such memory.
func explainLend(err error) error {
	if !errors.Is(err, syscall.EFAULT) {
		return err
	}
	return fmt.Errorf("%w: the kernel will not open this memory to a device, as it will not a shared mapping of a file for writing; "+
		"lend it with mr.Read alone, keep the file on tmpfs, or have the peer lend its memory and Read from that: %w", mem.ErrAccess, err)
}

// skipped handles w if it is a read or an atomic that the software device failed alone.
func (c *Conn) skipped(w *driver.Completion) bool {
	if c.link == nil || w.Status != soft.Skipped && w.Status != soft.SkippedUnsignaled {
		return false
	}
	index := uint32(w.ID) & idIndex
	c.sq.runs[index].request.err = errGoneAtPeer
	if w.Status == soft.Skipped {
		c.retire(index)
	}
	return true
}

// linkFault returns an error if the software device met memory that had gone.
func (c *Conn) linkFault() error {
	if c.link == nil {
		return nil
	}
	switch c.link.Fault() {
	case soft.LocalFault:
		return mem.ErrGone
	case soft.PeerFault:
		return errGoneAtPeer
	default:
		return nil
	}
}
