package multi

import (
	"errors"
	"slices"

	"github.com/verbena-rdma/verbena/internal/rail"
)

var errNoSuchKey = errors.New("it refused a key: the lease has ended, or is not of this connection")

// route is how a lane reaches one of the peer's leases.
type route struct {
	kind  noteKind // noteAskKey, until the answer
	key   uint32
	shift uint64
}

func (l *lane) isDirect(s *rail.Segment) bool { return l.first && s.Addr&indirect == 0 }

// arePlain reports whether the first lane needs no change to the segments.
func arePlain(segments []rail.Segment) bool {
	var bits uint64
	for i := range segments {
		bits |= segments[i].Addr
	}
	return bits&(indirect|scattered) == 0
}

// carries reports whether p could be posted on l, and asks for the keys that it would need.
func (l *lane) carries(p *piece) bool {
	if l.state != up || p.avoid&l.bit() != 0 {
		return false
	}
	if p.kind == rail.Send || p.shares && p.loaded == l {
		return true
	}
	all, sources := true, p.sources()
	for i := range sources {
		s := &sources[i]
		if l.isDirect(s) || i > 0 && s.Key == sources[i-1].Key {
			continue
		}
		switch l.routes[s.Key].kind {
		case noteKey:
			continue
		case noteBarred:
			p.avoid |= l.bit()
			return false
		case 0:
			l.ask(s.Key)
		}
		all = false
	}
	return all && l.state == up
}

func (l *lane) ask(name uint32) {
	if l.routes == nil || len(l.routes) == maxNames {
		l.routes = map[uint32]route{}
	}
	l.routes[name] = route{kind: noteAskKey}
	l.tell(note{kind: noteAskKey, n: name})
}

// translate follows carries.
func (l *lane) translate(p *piece) {
	for i := range p.copies {
		if s := &p.copies[i]; l.isDirect(s) {
			s.Addr &^= scattered
		} else {
			to := l.routes[s.Key]
			s.Addr, s.Key = s.Addr+to.shift, to.key
		}
	}
}

func (l *lane) keyArrived(n *note) {
	switch r := l.r; n.kind {
	case noteForget:
		delete(l.routes, n.n)
		l.tell(note{kind: noteForgot, n: n.n})
	case noteNoKey:
		delete(l.routes, n.n)
		if r.transfers.waiting.Len() == 0 {
			return
		}
		// The first answer of each lane may be about an earlier lease of that name.
		if p := *r.transfers.waiting.At(0); slices.ContainsFunc(p.sources(), func(s rail.Segment) bool { return s.Key == n.n }) {
			if p.denials++; int(p.denials) > len(r.lanes) {
				r.lose(errNoSuchKey)
			}
		}
	default:
		if l.routes[n.n].kind == noteAskKey {
			l.routes[n.n] = route{n.kind, uint32(n.id), n.at}
		}
	}
}
