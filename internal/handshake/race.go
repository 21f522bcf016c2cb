package handshake

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"github.com/verbena-rdma/verbena/internal/wire"
)

// MaxTries is the most pairs of ports that one handshake tries.
const MaxTries = 12

// A pair has a head start on the next. It is longer where the exchange of ports was slow,
// so that a busy or distant peer is not given more work.
const (
	minHeadStart, maxHeadStart = 250 * time.Millisecond, time.Second
	headStartPerExchange       = 4
)

// maxReasons bounds the failures of pairs that an error lists.
const maxReasons = 3

var (
	errOutrun    = errors.New("another pair of ports was quicker")
	errOutOfTurn = errors.New("the peer broke the order of the handshake")
	errNoPair    = errors.New("no pair of ports worked")
)

// Pairing is one side's ports, and the pairs that they make with the peer's. A pair's number
// is above 0, and the same at both ends.
type Pairing[P Path] interface {
	Ports() []wire.Port
	// Meet takes the peer's ports, and fails if they make no pair. The other methods follow it.
	Meet(peer []wire.Port) error
	// Open may run for several pairs at once. On a listener, the number is the peer's word.
	Open(pair int) (P, error)
	// Order gives a dialler at most MaxTries pairs to try.
	Order() []int
	// Learn tells a dialler that a pair was proved, or that it took this long and got nowhere.
	Learn(pair int, proved bool, took time.Duration)
}

// race is the attempt at verbs. After an exchange of ports the dialler begins one pair, and
// another whenever one fails or has had its head start. It keeps the first that is proved,
// and names it in a final record, which the listener answers with its own.
type race[P Path] struct {
	*attempt[P]
	pairing Pairing[P]

	records chan wire.Offer // closed after the peer's final one, or an error
	final   wire.Offer

	lanes   []*lane[P]
	running int
	ended   chan *lane[P]
}

// lane is the attempt at one pair.
type lane[P Path] struct {
	attempt[P]
	pair  int
	began time.Time
	offer chan wire.Offer // the peer's

	// The peer's refusal cuts short only a wait for the peer, so that this side's own reason is not lost.
	stop, cut context.CancelCauseFunc
	err       error
	took      time.Duration
}

// told is a reason that the peer gave.
type told struct{ error }

func (e told) Unwrap() error { return e.error }

func (a *attempt[P]) race(ctx context.Context) (path P, err error) {
	// The peer has an offer and a refusal for each pair, so the reader never waits.
	r := &race[P]{attempt: a, records: make(chan wire.Offer, 2*MaxTries), ended: make(chan *lane[P], MaxTries)}
	began := time.Now()
	if err := r.meet(ctx); err != nil {
		a.release(err)
		return path, err
	}
	go r.read()
	var winner *lane[P]
	if a.Dialer {
		winner = r.lead(ctx, min(max(headStartPerExchange*time.Since(began), minHeadStart), maxHeadStart))
	} else {
		winner = r.follow(ctx)
	}
	if err = r.conclude(winner); err == nil {
		path = winner.path
	}
	for _, l := range r.lanes {
		if l.err == nil && (l != winner || err != nil) {
			l.abandoned = err == nil
			l.release(err)
		}
	}
	return path, err
}

// meet exchanges the ports.
func (r *race[P]) meet(ctx context.Context) error {
	survey := func() error {
		return r.step(ctx, "opening it", func() (err error) {
			r.pairing, err = r.Survey(r.peer)
			return err
		})
	}
	ports := func() wire.Offer { return wire.Offer{Ports: r.pairing.Ports()} }
	unpaired, err := r.trade(survey, ports, func(theirs wire.Offer) error { return r.pairing.Meet(theirs.Ports) })
	if unpaired != nil { // the listener would have found the same, and refused
		return r.x.fail(errors.Join(errOutOfTurn, unpaired))
	}
	return err
}

// read ends with the handshake's context, which interrupts the socket.
func (r *race[P]) read() {
	defer close(r.records)
	for n := 0; ; n++ {
		o, err := read(r.x, wire.DecodeOffer)
		switch {
		case err != nil:
			return
		case o.Final:
			r.final = o
			return
		case n == cap(r.records):
			_ = r.x.fail(errOutOfTurn)
			return
		}
		r.records <- o
	}
}

func (r *race[P]) laneOf(pair int) *lane[P] {
	if i := slices.IndexFunc(r.lanes, func(l *lane[P]) bool { return l.pair == pair }); i >= 0 {
		return r.lanes[i]
	}
	return nil
}

// begin runs a lane. One that fails frees its own path.
func (r *race[P]) begin(ctx context.Context, pair int, run func(ctx, waiting context.Context, l *lane[P]) error) {
	l := &lane[P]{
		attempt: attempt[P]{Side: r.Side, transport: r.transport, share: r.share, ends: r.ends},
		pair:    pair, began: time.Now(), offer: make(chan wire.Offer, 1),
	}
	ctx, stop := context.WithCancelCause(ctx)
	waiting, cut := context.WithCancelCause(ctx)
	l.stop, l.cut = stop, cut
	r.lanes = append(r.lanes, l)
	r.running++
	go func() {
		defer stop(nil)
		l.err = run(ctx, waiting, l)
		if l.took = time.Since(l.began); errors.Is(l.err, context.Canceled) {
			l.err = cmp.Or(context.Cause(waiting), l.err)
		}
		if l.err != nil {
			if l.failedHere() {
				o := refusalOf(l.err)
				o.Pair = pair
				r.x.sendOffer(o)
			}
			l.abandoned = l.abandoned || errors.Is(l.err, errOutrun)
			l.release(l.err)
		}
		r.ended <- l
	}()
}

func (l *lane[P]) failedHere() bool {
	return l.err != nil && !errors.Is(l.err, errOutrun) && !errors.As(l.err, new(told))
}

func (l *lane[P]) take(o wire.Offer) {
	if err := reasonOf(o); err != nil {
		l.cut(told{err})
		return
	}
	select {
	case l.offer <- o:
	default:
	}
}

func (r *race[P]) openLane(ctx context.Context, l *lane[P]) error {
	return l.open(ctx, func() (P, error) { return r.pairing.Open(l.pair) })
}

// settle stops every lane but one, and waits for them all.
func (r *race[P]) settle(spared *lane[P], why error) {
	for _, l := range r.lanes {
		if l != spared {
			l.stop(why)
		}
	}
	for ; r.running > 0; r.running-- {
		<-r.ended
	}
}

// lead is the dialler's part. A probe is answered only by a listener that has received it,
// so the dialler's proof holds for both.
func (r *race[P]) lead(ctx context.Context, headStart time.Duration) (winner *lane[P]) {
	if r.share > 0 {
		headStart = min(headStart, r.share/4)
	}
	order, next := r.pairing.Order(), time.NewTimer(headStart)
	defer next.Stop()
	beginNext := func() {
		if n := len(r.lanes); n < len(order) && (n == 0 || r.share == 0 || time.Now().Before(r.ends)) {
			r.begin(ctx, order[n], r.dial)
			next.Reset(headStart)
		}
	}
	beginNext()
	for open := true; open && winner == nil && r.running > 0; {
		var o wire.Offer
		select {
		case <-next.C:
			beginNext()
		case l := <-r.ended:
			if r.running--; l.err == nil {
				winner = l
			} else {
				beginNext()
			}
		case o, open = <-r.records:
			if l := r.laneOf(o.Pair); l != nil {
				l.take(o)
			}
		}
	}
	if winner == nil {
		r.settle(nil, told{errPeerGaveUp})
	} else {
		r.settle(nil, errOutrun)
	}
	for _, l := range r.lanes {
		slower := errors.Is(l.err, errOutrun) && l.began.Before(winner.began)
		if ctx.Err() == nil && (l.err == nil || slower || isDead(l.err)) {
			r.pairing.Learn(l.pair, l.err == nil, l.took)
		}
	}
	return winner
}

func (r *race[P]) dial(ctx, waiting context.Context, l *lane[P]) error {
	if err := r.openLane(ctx, l); err != nil {
		return err
	}
	ours := l.timed(l.path.Offer())
	ours.Pair = l.pair
	r.x.sendOffer(ours)
	var late <-chan time.Time
	if ours.Patience > 0 {
		late = time.After(ours.Patience)
	}
	var theirs wire.Offer
	select {
	case theirs = <-l.offer:
	case <-late:
		return errTooSlow("the peer's answer", ours.Patience)
	case <-waiting.Done():
		if len(l.offer) == 0 {
			return context.Canceled
		}
		theirs = <-l.offer
	}
	if err := l.connect(ctx, theirs); err != nil {
		return err
	}
	return l.probe(waiting)
}

// follow is the listener's part. The dialler keeps the time of each probe.
func (r *race[P]) follow(ctx context.Context) *lane[P] {
	// An honest dialler is silent too while its packets vanish, but it answers refusals.
	roomy, crowd := context.WithCancelCause(ctx)
	defer crowd(nil)
	for theirs := range r.records {
		if l := r.laneOf(theirs.Pair); l != nil {
			l.take(theirs)
		} else if theirs.Refusal == "" && len(r.lanes) < MaxTries {
			r.begin(roomy, theirs.Pair, func(ctx, waiting context.Context, l *lane[P]) error {
				r.Seat.answered()
				l.allow(theirs.Patience)
				err := context.Cause(ctx)
				if err == nil {
					err = r.openLane(ctx, l)
				}
				if err == nil {
					err = l.connect(ctx, theirs)
				}
				if r.Seat.await(nil); err != nil {
					return err
				}
				ours := l.path.Offer()
				ours.Pair = l.pair
				r.x.sendOffer(ours)
				r.Seat.await(func() { crowd(errCrowded) })
				defer r.Seat.await(nil)
				return l.probe(waiting)
			})
		}
	}
	chosen := r.laneOf(r.final.Pair)
	if chosen == nil {
		r.settle(nil, told{cmp.Or(reasonOf(r.final), errPeerGaveUp)})
		return nil
	}
	if r.share > 0 {
		patience := r.patience()
		defer time.AfterFunc(patience, func() { chosen.stop(errTooSlow("proving it", patience)) }).Stop()
	}
	if r.settle(chosen, errOutrun); chosen.err != nil {
		return nil
	}
	return chosen
}

// conclude exchanges the final records. If both sides have reasons, both are kept, since either may be the other's cause.
func (r *race[P]) conclude(winner *lane[P]) error {
	var own []error
	for _, l := range r.lanes {
		if winner == nil && l.failedHere() && len(own) < maxReasons && !slices.ContainsFunc(own, func(e error) bool { return e.Error() == l.err.Error() }) {
			own = append(own, l.err)
		}
	}
	var ours wire.Offer
	if winner != nil {
		ours.Pair = winner.pair
	} else if own != nil {
		ours = refusalOf(errors.Join(own...))
	}
	ours.Final = true
	r.Seat.answered()
	r.Seat.await(nil)
	r.x.sendOffer(ours)
	for range r.records { // they are about lanes that have ended
	}
	if winner != nil && r.x.err() == nil && r.final.Pair == winner.pair {
		return nil
	}
	return cmp.Or(errors.Join(append(own, reasonOf(r.final), r.x.err())...), errNoPair)
}
