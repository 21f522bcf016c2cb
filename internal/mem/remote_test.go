//go:build linux

package mem

import (
	"fmt"
	"math"
	"testing"
)

func TestRemoteCheck(t *testing.T) {
	r := NewRemote(nil, 0x1000, 64, 7, Read|Atomic)
	odd, err := r.Slice(4, 8)
	check(t, err)
	check(t, r.Check(64, Read))
	check(t, r.Check(8, Atomic))
	check(t, odd.Check(8, Read))
	wantErr(t, r.Check(65, Read), ErrOutOfRange, "65", "64")
	wantErr(t, r.Check(-1, Read), ErrOutOfRange)
	wantErr(t, r.Check(0, Write), ErrAccess, "needs Write", "allows Read|Atomic")
	wantErr(t, odd.Check(8, Atomic), ErrOutOfRange, "aligned", "0x1004")
	_, err = r.Slice(1, math.MaxInt)
	wantErr(t, err, ErrOutOfRange)
}

func TestInvalidRemotesRefuseEverything(t *testing.T) {
	for r, want := range map[Remote]error{
		{}:                             ErrBadToken,
		NewRemote(nil, 8, -1, 1, Read): ErrOutOfRange,
		NewRemote(nil, math.MaxUint64-3, 8, 1, Read): ErrOutOfRange,
	} {
		wantErr(t, r.Check(0, 0), want)
		wantErr(t, r.Release(), want)
		_, err := r.Slice(0, 0)
		wantErr(t, err, want)
		wantEqual(t, "token is nil", r.Token() == nil, true)
	}
}

type countingLease struct{ released int }

func (l *countingLease) Token(addr uint64, n int) []byte { return fmt.Append(nil, addr, n) }

func (l *countingLease) Release() error {
	l.released++
	return nil
}

func TestRemoteSliceKeepsItsLease(t *testing.T) {
	lease := new(countingLease)
	r, err := NewRemote(lease, 100, 50, 7, Write).Slice(10, 5)
	check(t, err)
	wantEqual(t, "slice", NewRemote(r.Lease(), r.Addr(), r.Len(), r.Key(), r.Access()), NewRemote(lease, 110, 5, 7, Write))
	wantEqual(t, "token", string(r.Token()), "110 5")
	check(t, r.Release())
	wantEqual(t, "releases", lease.released, 1)
}
