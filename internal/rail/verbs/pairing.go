package verbs

import (
	"cmp"
	"errors"
	"net"
	"slices"
	"sync"
	"time"

	"github.com/verbena-rdma/verbena/internal/handshake"
	"github.com/verbena-rdma/verbena/internal/wire"
)

// triesPerKind is how many pairs of one link and speed are tried before those of the next, in case a whole fabric is out of reach.
const triesPerKind = 4

// Meeting is one end of a handshake.
type Meeting struct {
	Dialer bool
	Local  net.Addr      // the socket's
	Peer   string        // the same at each dial to one runtime
	Pace   time.Duration // the smaller PeerTimeout
}

// Pairing is an end's ports, and then the pairs that they make with the peer's. It does the work of handshake.Pairing.
type Pairing struct {
	cards   *Cards
	meeting Meeting
	end     int
	ids     []portID
	ports   []wire.Port
	all     []*candidate
}

// Survey opens the devices that may be used, and fails unless one has a port that is up.
func (c *Cards) Survey(m Meeting) (*Pairing, error) {
	seen, err := c.survey(ipOf(m.Local))
	if err != nil {
		return nil, err
	}
	p := &Pairing{cards: c, meeting: m, end: listening}
	if m.Dialer {
		p.end = dialling
	}
	for i := range seen {
		p.ids, p.ports = append(p.ids, seen[i].id()), append(p.ports, seen[i].shown)
	}
	p.ports, err = wire.FitPorts(p.ports)
	return p, err
}

// Ports returns what the peer is told.
func (p *Pairing) Ports() []wire.Port { return p.ports }

// Meet takes the peer's ports, of which there are at most wire.MaxPorts.
func (p *Pairing) Meet(peer []wire.Port) (err error) {
	if p.end == dialling {
		p.all, err = candidates(p.ports, peer)
	} else {
		p.all, err = candidates(peer, p.ports)
	}
	return err
}

func (p *Pairing) find(pair int) *candidate {
	if i := slices.IndexFunc(p.all, func(c *candidate) bool { return c.number() == pair }); i >= 0 {
		return p.all[i]
	}
	return nil
}

// Open begins a rail with a mutex of its own.
func (p *Pairing) Open(pair int) (*Path, error) {
	c := p.find(pair)
	if c == nil {
		return nil, errors.New("the peer named a pair of ports that cannot meet")
	}
	path, err := p.openPair(c, new(sync.Mutex))
	if err == nil {
		path.pairing, path.pair = p, c
	}
	return path, err
}

func (p *Pairing) routeOf(c *candidate) route {
	return route{p.meeting.Peer, c.ports[dialling].Name(), c.ports[listening].Name()}
}

// Learn keeps what a dial found, for the next to the same peer.
func (p *Pairing) Learn(pair int, proved bool, took time.Duration) {
	p.cards.history.note(p.routeOf(p.find(pair)), proved, took)
}

// Order returns the pairs that a dialler tries.
func (p *Pairing) Order() (pairs []int) {
	standings := make(map[*candidate]standing, len(p.all))
	for _, c := range p.all {
		standings[c] = p.cards.history.standingOf(p.routeOf(c))
	}
	for _, c := range order(p.all, standings, p.cards.turn.Add(1)) {
		pairs = append(pairs, c.number())
	}
	return pairs
}

// order begins with one of the best pairs. Each of the rest differs as much as it can from those before it, which by then have failed.
func order(all []*candidate, standings map[*candidate]standing, turn uint32) []*candidate {
	left := slices.DeleteFunc(slices.Clone(all), (*candidate).down)
	slices.SortStableFunc(left, func(a, b *candidate) int {
		x, y := standings[a], standings[b]
		return cmp.Or(falseFirst(x == dead, y == dead), byWorth(a, b), cmp.Compare(x, y))
	})
	first := leastBusy(slices.DeleteFunc(slices.Clone(left), func(c *candidate) bool {
		return byWorth(c, left[0]) != 0 || standings[c] == dead && standings[left[0]] != dead
	}), turn)
	left = slices.DeleteFunc(left, func(c *candidate) bool { return c == first })

	tries := []*candidate{first}
	var u uses
	u.add(first)
	kin := func(a, b *candidate) bool {
		return a.link() == b.link() && a.mbps == b.mbps && a.doubtful() == b.doubtful() && (standings[a] == dead) == (standings[b] == dead)
	}
	var later []*candidate
	for len(left) > 0 && len(tries) < handshake.MaxTries {
		head := left[0]
		kind := slices.DeleteFunc(slices.Clone(left), func(c *candidate) bool { return !kin(c, head) })
		left = slices.DeleteFunc(left, func(c *candidate) bool { return kin(c, head) })
		n := 0
		if kin(first, head) {
			n++
		}
		// What is known to carry traffic is the safest second.
		if i := slices.IndexFunc(kind, func(c *candidate) bool { return standings[c] == proved || c.onSocket() }); i >= 0 {
			u.add(kind[i])
			tries, n = append(tries, kind[i]), n+1
			kind = slices.Delete(kind, i, i+1)
		}
		for ; len(kind) > 0 && n < triesPerKind; n++ {
			c, _ := u.take(&kind)
			tries = append(tries, c)
		}
		later = append(later, kind...)
	}
	for len(later) > 0 && len(tries) < handshake.MaxTries {
		c, _ := u.take(&later)
		tries = append(tries, c)
	}
	return tries[:min(len(tries), handshake.MaxTries)]
}

// leastBusy picks among the nearest of pairs of equal worth. It looks at only as many as it takes
// to give each port a partner, since the others are less likely to be joined.
func leastBusy(equal []*candidate, turn uint32) *candidate {
	nearest := slices.MinFunc(equal, byWorthAndDistance).distance()
	equal = slices.DeleteFunc(equal, func(c *candidate) bool { return c.distance() != nearest })
	var u uses
	var cover []*candidate
	for len(equal) > 0 {
		c, shared := u.take(&equal)
		if shared == 2 {
			break
		}
		cover = append(cover, c)
	}
	load := func(c *candidate) uint64 { return uint64(c.ports[dialling].Rails) + uint64(c.ports[listening].Rails) }
	n := turn % uint32(len(cover))
	return slices.MinFunc(slices.Concat(cover[n:], cover[:n]), func(a, b *candidate) int { return cmp.Compare(load(a), load(b)) })
}
