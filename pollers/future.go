package pollers

import (
	"context"

	"github.com/verbena-rdma/verbena/internal/engine"
)

// ErrInFlight means that a wait ended while its request was still running. The
// request keeps its memory until it ends.
var ErrInFlight = engine.ErrInFlight

// Future is the outcome of one request. It may be waited on many times, by many
// goroutines, or dropped.
type Future engine.Future

// Result describes a request that succeeded.
type Result struct {
	Bytes int
}

// Wait returns the outcome. If ctx ends first, the error matches both ctx's and
// [ErrInFlight], and Wait may be called again.
func (f *Future) Wait(ctx context.Context) (Result, error) {
	n, err := (*engine.Future)(f).Wait(ctx)
	return Result{Bytes: n}, err
}

// Done is closed once Wait would not block. Wait itself is quicker, because it
// polls the device instead of being woken.
func (f *Future) Done() <-chan struct{} { return (*engine.Future)(f).Done() }
