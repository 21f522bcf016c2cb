package pollers

import (
	"context"

	"github.com/verbena-rdma/verbena/internal/engine"
	"github.com/verbena-rdma/verbena/rdma"
)

// ErrInFlight means that a wait ended while its request was still running. The
// request keeps its memory until it ends.
var ErrInFlight = engine.ErrInFlight

// Future is the outcome of one request. It may be waited on many times, by many
// goroutines, or dropped.
type Future engine.Future

// Result describes a request that succeeded. A plain send, receive, read or
// write sets only Bytes.
type Result struct {
	Bytes int

	Imm     uint32        // the immediate that came with a receive, if HasImm
	HasImm  bool          // the peer used OpSendImm or OpWriteImm
	Written bool          // it was OpWriteImm: Bytes went to exposed memory, and none to the receive
	Prev    uint64        // what an atomic's word held before
	QPN     uint32        // for a receive on an SRQ, the number of the queue pair that took it
	From    rdma.Endpoint // for a UD receive, the sender's QPN and LID, and its GID if a global header came
}

// Wait returns the outcome. If ctx ends first, the error matches both ctx's and
// [ErrInFlight], and Wait may be called again.
func (f *Future) Wait(ctx context.Context) (Result, error) {
	n, err := (*engine.Future)(f).Wait(ctx)
	if err == nil {
		if d := (*engine.Future)(f).Detail(); d != nil {
			return Result(*d), nil
		}
	}
	return Result{Bytes: n}, err
}

// Done is closed once Wait would not block. Wait itself is quicker, because it
// polls the device instead of being woken.
func (f *Future) Done() <-chan struct{} { return (*engine.Future)(f).Done() }
