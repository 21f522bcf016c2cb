package handshake

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/verbena-rdma/verbena/internal/wire"
)

// maxStep bounds each step of an attempt that another can follow. It is well within
// the silence that the peer allows.
const maxStep = 5 * time.Second

var (
	errPeerGaveUp = errors.New("the peer gave up")
	errCrowded    = errors.New("the probe was slow while the listener was out of handshake places or descriptors")
)

// attempt is one side's part in trying a transport. It keeps the two sides in
// step: either both have a path at its end, or neither.
type attempt[P Path] struct {
	*Side[P]
	x         *exchange
	transport wire.Transport
	peer      wire.Hello

	// If another transport can follow, this one has a share of the time, which ends then.
	share time.Duration
	ends  time.Time

	steps     sync.WaitGroup // path and opened belong to a step that is running
	abandoned bool
	path      P
	opened    bool
}

// hurry leaves half of the dialler's time for the transports that follow.
func (a *attempt[P]) hurry(ctx context.Context) {
	share := 8 * maxStep // so that every step has maxStep
	if deadline, ok := ctx.Deadline(); ok {
		share = min(share, max(time.Until(deadline)/2, 1))
	}
	a.allow(share)
}

func (a *attempt[P]) allow(share time.Duration) { a.share, a.ends = share, time.Now().Add(share) }

// patience is the time for the next step. Some is left even if a slow socket took the whole share.
func (a *attempt[P]) patience() time.Duration {
	return min(max(time.Until(a.ends), a.share/8, 1), maxStep)
}

// step runs work that cannot be interrupted, as a call to a device, and leaves it
// behind if ctx ends, or if it takes too long while another transport can follow.
func (a *attempt[P]) step(ctx context.Context, what string, work func() error) error {
	if a.share == 0 && a.transport != wire.Verbs { // it calls no card
		return work()
	}
	patience, result := a.patience(), make(chan error, 1)
	var late <-chan time.Time
	if a.share > 0 {
		late = time.After(patience)
	}
	a.steps.Go(func() { result <- work() })
	var err error
	select {
	case err = <-result:
		return err
	case <-ctx.Done():
		err = ctx.Err()
	case <-late:
		err = errTooSlow(what, patience)
	}
	a.abandoned = true
	return err
}

func errTooSlow(what string, patience time.Duration) error {
	return Dead(fmt.Errorf("%s took over %v, and the remaining time went to the next transport", what, patience.Round(time.Millisecond)))
}

func (a *attempt[P]) open(ctx context.Context, open func() (P, error)) error {
	return a.step(ctx, "opening it", func() (err error) {
		a.path, err = open()
		a.opened = err == nil
		return err
	})
}

// timed tells the listener how long the dialler can wait.
func (a *attempt[P]) timed(o wire.Offer) wire.Offer {
	if a.share > 0 {
		o.Patience = a.patience()
	}
	return o
}

func (a *attempt[P]) connect(ctx context.Context, theirs wire.Offer) error {
	return a.step(ctx, "finding the peer's address", func() error { return a.path.Connect(theirs) })
}

func (a *attempt[P]) run(ctx context.Context) (path P, err error) {
	if a.transport == wire.Verbs {
		return a.race(ctx)
	}
	open := func() error { return a.open(ctx, func() (P, error) { return a.Open(a.transport) }) }
	connect := func(theirs wire.Offer) error { return a.connect(ctx, theirs) }
	failure, err := a.trade(open, func() wire.Offer { return a.path.Offer() }, connect)
	if err == nil {
		err = a.prove(ctx, failure)
	}
	if err != nil {
		a.release(err)
		return path, err
	}
	return a.path, nil
}

// release frees what an attempt had made before it failed.
func (a *attempt[P]) release(err error) {
	discard := func() {
		if a.steps.Wait(); a.opened {
			a.path.Discard()
		}
	}
	// What hung may also be slow to free. Anything else may hold what the next attempt needs.
	if a.abandoned || a.share > 0 && isDead(err) {
		a.Behind.Go(discard)
	} else {
		discard()
	}
}

// trade is the first exchange: each side opens its half, offers it, and takes the other's. The listener takes
// before it offers. Both sides know of err. Only the dialler knows of untold, its failure to take the answer.
func (a *attempt[P]) trade(open func() error, offer func() wire.Offer, take func(wire.Offer) error) (untold, err error) {
	if a.Dialer {
		if err := open(); err != nil {
			a.x.sendRefusal(err)
			return nil, err
		}
		a.x.sendOffer(a.timed(offer()))
		theirs, err := a.x.readOffer()
		if err != nil {
			return nil, err
		}
		return take(theirs), nil
	}
	theirs, err := a.x.readOffer()
	if a.Seat.answered(); err != nil {
		a.Seat.await(nil)
		return nil, err
	}
	a.allow(theirs.Patience)
	if err = open(); err == nil {
		err = take(theirs)
	}
	if a.Seat.await(nil); err != nil {
		a.x.sendRefusal(err)
		return nil, err
	}
	a.x.sendOffer(offer())
	return nil, a.x.err()
}

// prove runs the probe and exchanges verdicts. A refusal cuts the probe short.
// If both sides fail, both reasons are kept, since either may be the other's cause.
func (a *attempt[P]) prove(ctx context.Context, failure error) error {
	x := a.x
	if a.transport == wire.TCP { // the socket has proved itself
		return failure
	}
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	verdict := make(chan error, 1)
	go func() {
		_, err := x.readOffer()
		switch {
		case err != nil:
			cancel(errPeerGaveUp)
		case !a.Dialer && a.share > 0:
			// Until now the dialler kept the time, since only it knew when the offer had arrived.
			patience := a.patience()
			select {
			case <-time.After(patience):
				cancel(errTooSlow("proving it", patience))
			case <-ctx.Done():
			}
		}
		verdict <- err
	}()
	if failure == nil {
		if failure = a.probe(ctx); errors.Is(failure, errPeerGaveUp) {
			failure = nil // the peer's reason decides
		}
	}
	cancel(nil)
	if failure != nil {
		x.sendRefusal(failure)
	} else {
		x.sendOffer(wire.Offer{})
	}
	theirs := <-verdict
	a.Seat.answered()
	a.Seat.await(nil)
	return errors.Join(failure, cmp.Or(theirs, x.err()))
}

// probe is kept to the dialler's time. If ctx is cancelled, it returns the cause.
func (a *attempt[P]) probe(ctx context.Context) error {
	limited := ctx
	if a.Dialer && a.share > 0 {
		var cancel context.CancelFunc
		limited, cancel = context.WithTimeout(ctx, a.patience())
		defer cancel()
	}
	switch err := a.path.Prove(limited); {
	case errors.Is(err, context.DeadlineExceeded):
		return Dead(err)
	case errors.Is(err, context.Canceled):
		return cmp.Or(context.Cause(ctx), err)
	default:
		return err
	}
}
