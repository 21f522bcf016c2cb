package verbs

import (
	"errors"
	"slices"
	"sync"

	"github.com/verbena-rdma/verbena/internal/rail/multi"
	"github.com/verbena-rdma/verbena/internal/wire"
)

// Source returns where the connection's further rails come from, and which of its pairs p joins.
// It follows Prove, on a path that a Pairing opened.
func (p *Path) Source() (src multi.Source, pair int) {
	picked, stripes := rails(p.pairing.all, p.pair)
	s := &source{Pairing: *p.pairing}
	s.all = picked
	for i, c := range picked {
		const bitsPerMegabit = 1e6
		s.pairs = append(s.pairs, multi.Pair{
			Device: c.ports[s.end].Name(), PeerDevice: c.ports[1-s.end].Name(), Speed: uint64(c.mbps) * bitsPerMegabit, Spare: i >= stripes,
			Standby: i >= stripes && !c.poorBeside(p.pair),
		})
	}
	return s, slices.Index(picked, p.pair)
}

// source is a Pairing that has kept only the pairs that were picked, in their order.
type source struct {
	Pairing
	pairs []multi.Pair
}

func (s *source) Pairs() []multi.Pair { return s.pairs }

func (s *source) Open(pair int, mu *sync.Mutex) (multi.Path, error) {
	path, err := s.openPair(s.all[pair], mu)
	if err != nil {
		return nil, err
	}
	return path, nil
}

// openPair looks at this end's port afresh, and gives its card the trial if that is due.
func (p *Pairing) openPair(pair *candidate, mu *sync.Mutex) (*Path, error) {
	id := p.ids[pair.index[p.end]]
	d, err := p.cards.device(id.device)
	if err != nil {
		return nil, err
	}
	s, err := p.cards.examine(d, id.number, ipOf(p.meeting.Local))
	switch {
	case err != nil:
	case s.shown.Down:
		err = s.whyDown
	case s.shown.Link != pair.link():
		err = errors.New("its link layer has changed")
	}
	if err != nil {
		return nil, &PortError{id, err}
	}
	at := s.using(addrFor(&s.shown, pair.addrs[p.end], pair.addrs[1-p.end]))
	if at.try(); d.lacks(transfers) {
		return nil, &PortError{id, d.trial.found.Load().refusal()}
	}
	return at.open(mu, p.meeting.Dialer, p.meeting.Pace)
}

// addrFor finds the address that the ends agreed on. If the port has lost it, or had none, it takes the best for the peer's.
func addrFor(p *wire.Port, agreed, peer wire.PortAddr) int {
	if i := slices.IndexFunc(p.Addrs, func(a wire.PortAddr) bool { return a.Prefix.Addr() == agreed.Prefix.Addr() }); i >= 0 {
		return i
	}
	best, nearest := 0, routed+1
	for i, a := range p.Addrs {
		if r, possible := reachBetween(p.Link, a, peer); possible && peer.Prefix.IsValid() && r < nearest {
			best, nearest = i, r
		}
	}
	return best
}
