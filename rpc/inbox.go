package rpc

import (
	"context"
	"errors"
	"fmt"
	"io"

	"github.com/verbena-rdma/verbena/internal/conn"
	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/rpcwire"
	"github.com/verbena-rdma/verbena/runtime"
)

// inbox is the receiving half of a connection. It is for one goroutine at a time.
type inbox struct {
	conn      *runtime.Conn
	packed    []byte // grows to at most MaxPacked
	large     store  // holds a larger message until discard
	rest      []byte // what is left of the message
	oversized int    // the size of a message that was not received
	greeted   bool
}

// receive waits for the next message, whose frames next then returns. Discard follows.
func (in *inbox) receive(ctx context.Context) error {
	for into := in.packed; ; {
		n, err := in.conn.RecvInto(ctx, into)
		switch {
		case err == nil:
			in.rest = into[:n]
			return nil
		case !errors.Is(err, io.ErrShortBuffer):
			in.discard()
			return err
		case n > rpcwire.MaxMessage:
			in.oversized = n
			return nil
		case n > rpcwire.MaxPacked:
			in.discard()
			region, err := (*conn.Conn)(in.conn).Recv(ctx)
			if !errors.Is(err, mem.ErrNoMemory) {
				in.large = inRegion(region)
				in.rest = in.large.bytes
				return err
			}
			in.large = inBuffer(n)
			into = in.large.bytes
		default:
			in.packed = make([]byte, min(2*n, rpcwire.MaxPacked))
			into = in.packed
		}
	}
}

// discard lets go of the last message.
func (in *inbox) discard() {
	if in.large.bytes != nil {
		in.large.free()
	}
	in.rest = nil
}

// next decodes a frame, which is good until discard, and reports whether more follow.
func (in *inbox) next(f *rpcwire.Frame) (more bool, err error) {
	if in.oversized > 0 {
		return false, fmt.Errorf("a message has %s", describeSize(in.oversized, rpcwire.MaxMessage))
	}
	if in.rest, err = f.Decode(in.rest); err != nil {
		return false, err
	}
	if in.greeted == (f.Kind == rpcwire.Hello) {
		return false, errors.New("a hello must come first, and only once")
	}
	in.greeted = true
	return len(in.rest) > 0, nil
}

// frameLimit returns the size of the largest request or reply, with its header, that c carries.
func frameLimit(c *runtime.Conn) (int, error) {
	limit := c.Info().MaxMessageSize
	if limit < rpcwire.MinMessage {
		return 0, fmt.Errorf("rpc: %w: calls need a MaxMessageSize of at least %d at both ends, not %d", runtime.ErrMessageTooLarge, rpcwire.MinMessage, limit)
	}
	return min(limit, rpcwire.MaxFrame), nil
}
