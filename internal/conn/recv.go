package conn

import (
	"context"
	"errors"
	"fmt"
	"io"

	"github.com/verbena-rdma/verbena/internal/guard"
	"github.com/verbena-rdma/verbena/internal/mem"
)

// RecvInto copies the next message to p. If that is too small, it returns the
// size and leaves the message.
func (c *Conn) RecvInto(ctx context.Context, p []byte) (int, error) {
	if err := ctx.Err(); err != nil {
		return 0, err
	}
	in := &c.in
	c.mu.Lock()
	size, err := in.await(ctx, p)
	for size < 0 && err == nil {
		switch m := in.first(); {
		case m.size > len(p):
			size = m.size
			in.leave()
			return size, io.ErrShortBuffer
		case m.size > smallMessage && !guard.Reaches(p[:m.size]):
			err = mem.ErrGone
		case in.firstIsHoused():
			region := in.takeRegion()
			c.counters.BytesCopied += uint64(region.Len())
			if in.leave(); !guard.Copy(p, region.Bytes()) {
				return 0, errors.Join(fmt.Errorf("verbena: a message was lost: %w", mem.ErrGone), region.Free())
			}
			return region.Len(), region.Free()
		case m.large == nil:
			size, err = in.takeStored(p)
		default:
			if size, err = in.fetch(ctx, p[:m.size], 0); size < 0 && err == nil {
				size, err = in.await(ctx, p)
			}
		}
	}
	in.leave()
	return max(size, 0), err
}

// Recv returns the next message in a region that the caller frees.
func (c *Conn) Recv(ctx context.Context) (region mem.Local, err error) {
	if err := ctx.Err(); err != nil {
		return region, err
	}
	in := &c.in
	c.mu.Lock()
	for {
		if _, err = in.await(ctx, nil); err != nil {
			break
		}
		if in.firstIsHoused() {
			region = in.takeRegion()
			break
		}
		if err = in.houseNext(); err != nil {
			break
		}
	}
	if in.leave(); err == nil {
		region.Adopt()
	}
	return region, err
}

// RecvPart fills p from offset in the next message, and takes the message if that
// is the end of it. It is for a lone receiver that knows the message to be larger
// than credit.MaxUnasked, and has no room for all of it.
func (c *Conn) RecvPart(ctx context.Context, p []byte, offset int) (err error) {
	in := &c.in
	c.mu.Lock()
	defer in.leave()
	for filled := -1; err == nil && filled < 0; {
		if _, err = in.await(ctx, nil); err != nil {
			break
		}
		switch m := in.first(); {
		case m.size < offset+len(p):
			err = errors.New("verbena: the peer withdrew a message that was partly received")
		case in.firstIsHoused():
			filled = copy(p, m.region.Bytes()[offset:])
			if c.counters.BytesCopied += uint64(filled); offset+filled == m.size {
				err = in.takeRegion().Free()
			}
		case m.large != nil:
			filled, err = in.fetch(ctx, p, offset)
		default:
			if filled = copy(p, in.store.peek(m.size)[offset:]); offset+filled == m.size {
				in.dropStored()
			}
		}
	}
	return err
}
