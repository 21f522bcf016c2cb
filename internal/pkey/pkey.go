// Package pkey chooses among InfiniBand's partition keys. A key's low 15 bits name
// a partition, and its top bit marks a full member. Two ports can talk in a
// partition that both are in, if at least one of them is a full member.
package pkey

import (
	"errors"
	"fmt"
	"slices"
	"strings"
)

const fullBit = 0x8000

// ErrNoneShared starts the error of Agree.
var ErrNoneShared = errors.New("no InfiniBand partition joins the two ports")

// Partition returns key without its membership bit. It is 0 for an empty entry.
func Partition(key uint16) uint16 { return key &^ fullBit }

// Full reports whether key is that of a full member.
func Full(key uint16) bool { return key&fullBit != 0 && Partition(key) != 0 }

// Usable returns a table's keys in order: those of want's partition, or for 0 those of any.
func Usable(table []uint16, want uint16) []uint16 {
	var keys []uint16
	for _, key := range table {
		if p := Partition(key); p != 0 && (want == 0 || p == Partition(want)) {
			keys = append(keys, key)
		}
	}
	return keys
}

// Require is Usable for a port that must have a key.
func Require(table []uint16, want uint16) ([]uint16, error) {
	switch keys := Usable(table, want); {
	case len(keys) > 0:
		return keys, nil
	case want == 0:
		return nil, errors.New("it is in no InfiniBand partition; have the subnet manager add it to one")
	}
	return nil, fmt.Errorf("it is not in partition %#04x, and has %s; name one of its own, or have the subnet manager add it",
		want, Format(Usable(table, 0)))
}

// Best returns the key to use while the peer's are unknown: the first, unless that is
// limited and another is full. It is then the lowest of those, whatever their order. keys must not be empty.
func Best(keys []uint16) uint16 {
	best := keys[0]
	if Full(best) {
		return best
	}
	for _, key := range keys {
		if Full(key) && (!Full(best) || key < best) {
			best = key
		}
	}
	return best
}

// Agree returns the one of ours to use. The peer, with the lists swapped, comes to the
// same partition: one with two full members if there is any, and then the earliest in both lists.
func Agree(ours, theirs []uint16) (uint16, error) {
	var best uint16
	var least [3]int
	for i, a := range ours {
		for j, b := range theirs {
			if Partition(a) != Partition(b) || !Full(a|b) {
				continue
			}
			cost := [3]int{1, i + j, int(Partition(a))}
			if Full(a & b) {
				cost[0] = 0
			}
			if best == 0 || slices.Compare(cost[:], least[:]) < 0 {
				best, least = a, cost
			}
		}
	}
	if best == 0 {
		return 0, fmt.Errorf("%w: one offers %s and the other %s; have the subnet manager put both in one, with either as a full member",
			ErrNoneShared, Format(ours), Format(theirs))
	}
	return best, nil
}

// Format lists keys for a message.
func Format(keys []uint16) string {
	const most = 6
	if len(keys) == 0 {
		return "none"
	}
	var words []string
	for _, key := range keys[:min(len(keys), most)] {
		word := fmt.Sprintf("%#04x", key)
		if !Full(key) {
			word += " (limited)"
		}
		words = append(words, word)
	}
	if len(keys) > most {
		words = append(words, fmt.Sprintf("%d more", len(keys)-most))
	}
	return strings.Join(words, ", ")
}
