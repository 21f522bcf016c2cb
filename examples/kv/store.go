package main

import (
	"math/rand/v2"
	"sync"

	"github.com/verbena-rdma/verbena/mr"
)

const (
	// Records are multiples of this, which also bounds the number of keys.
	recordUnit = 256
	// A value is hot from this get on.
	hotGets = 2
)

// Stats describes the cache. Gets that clients serve by one-sided reads are not seen.
type Stats struct {
	Keys, Bytes, Pinned           int // Pinned: records that a transfer is using
	Puts, Hits, Misses, Evictions uint64
}

// store lays records out in the arena. A hand goes round it, and evicts what is in
// the way of the next record. It steps over pinned ones, so a slow client stalls nobody.
type store struct {
	arena mr.LocalMemoryRegion

	mu     sync.Mutex
	index  map[string]*record
	first  record  // empty, at offset 0; the others follow it in the order of their offsets
	behind *record // the last one before the hand
	stats  Stats
}

type record struct {
	location
	key        string
	end        int
	pins, gets int
	next       *record
}

func newStore(arena mr.LocalMemoryRegion) *store {
	s := &store{arena: arena, index: map[string]*record{}}
	s.behind = &s.first
	return s
}

// value returns the part of the arena that holds a pinned record's value.
func (s *store) value(r *record) (mr.LocalMemoryRegion, error) {
	return s.arena.Slice(int(r.Offset)+stampSize, int(r.Size))
}

// reserve returns a pinned record that no key names yet, or nil if pinned ones leave no room.
func (s *store) reserve(size int) *record {
	span := (stampSize + size + recordUnit - 1) / recordUnit * recordUnit
	s.mu.Lock()
	defer s.mu.Unlock()
	for laps := 0; laps < 2; {
		hand, ahead := s.behind.end, s.behind.next
		switch {
		case hand+span > s.arena.Len():
			s.behind = &s.first
			laps++
		case ahead == nil || int(ahead.Offset) >= hand+span:
			r := &record{location: location{Offset: uint64(hand), Size: uint64(size)}, end: hand + span, next: ahead}
			s.behind.next, s.behind = r, r
			s.pin(r)
			return r
		case ahead.pins > 0:
			s.behind = ahead
		default:
			if s.index[ahead.key] == ahead {
				s.remove(ahead.key)
				s.stats.Evictions++
			}
			s.behind.next = ahead.next
		}
	}
	return nil
}

// publish makes a reserved record, whose value is in place, that of key.
func (s *store) publish(key string, r *record, checksum uint64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.remove(key)
	r.key, r.Checksum, r.Stamp = key, checksum, rand.Uint64()|1
	le.PutUint64(s.arena.Bytes()[r.Offset:], r.Stamp)
	s.index[key] = r
	s.stats.Puts++
	s.stats.Bytes += int(r.Size)
}

// remove wipes the stamp, so that no read that begins from now on accepts the record.
func (s *store) remove(key string) {
	if r := s.index[key]; r != nil {
		le.PutUint64(s.arena.Bytes()[r.Offset:], 0)
		delete(s.index, key)
		s.stats.Bytes -= int(r.Size)
	}
}

func (s *store) delete(key string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.remove(key)
}

// find returns key's record, pinned, or nil.
func (s *store) find(key string) (*record, location) {
	s.mu.Lock()
	defer s.mu.Unlock()
	r := s.index[key]
	if r == nil {
		s.stats.Misses++
		return nil, location{}
	}
	s.stats.Hits++
	s.pin(r)
	r.gets++
	at := r.location
	at.Hot = r.gets >= hotGets
	return r, at
}

func (s *store) pin(r *record) {
	if r.pins++; r.pins == 1 {
		s.stats.Pinned++
	}
}

func (s *store) unpin(r *record) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if r.pins--; r.pins == 0 {
		s.stats.Pinned--
	}
}

func (s *store) snapshot() Stats {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.stats.Keys = len(s.index)
	return s.stats
}
