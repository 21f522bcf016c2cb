package rpc

import (
	"maps"
	"slices"
)

// CallsHeld returns how many calls s is running or has queued.
func CallsHeld(s *Server) (n int) {
	s.mu.Lock()
	conns := slices.Collect(maps.Values(s.conns))
	s.mu.Unlock()
	for _, sc := range conns {
		sc.mu.Lock()
		n += sc.active
		sc.mu.Unlock()
	}
	return n
}

// ConnsInLine returns how many connections wait for a worker.
func ConnsInLine(s *Server) (n int) {
	s.workers.mu.Lock()
	defer s.workers.mu.Unlock()
	for _, k := range []*link[serverConn]{s.workers.modest.first, s.workers.busy.first} {
		for ; k != nil; k = k.next {
			n++
		}
	}
	return n
}
