//go:build linux

package mr_test

import (
	"errors"
	"fmt"
	"net"
	"testing"

	"go.uber.org/goleak"

	"github.com/verbena-rdma/verbena/mr"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func TestZeroAllocatorWorks(t *testing.T) {
	var a mr.Allocator
	r, err := a.Alloc(10)
	if err := errors.Join(err, r.Free(), a.Close(), a.Close()); err != nil || r.Len() != 10 {
		t.Fatalf("%d bytes, %v", r.Len(), err)
	}
	if _, err := a.Alloc(10); !errors.Is(err, net.ErrClosed) {
		t.Errorf("Alloc after Close: %v", err)
	}
}

func TestRemoteRegionsWithNoLease(t *testing.T) {
	if err := (mr.RemoteMemoryRegion{}).Release(); !errors.Is(err, mr.ErrBadToken) {
		t.Errorf("Release of the zero region: %v", err)
	}
	foreign := mr.NewRemote(4096, 8, 1, mr.Atomic)
	if err := foreign.Release(); err != nil || foreign.Token() != nil {
		t.Errorf("foreign region: Release gives %v, Token %v", err, foreign.Token())
	}
}

func TestAccessString(t *testing.T) {
	got := fmt.Sprint(mr.Access(0), mr.Read, mr.Write, mr.Atomic, mr.Read|mr.Atomic|16)
	if want := "none Read Write Atomic Read|Atomic|0x10"; got != want {
		t.Errorf("got %q, want %q", got, want)
	}
}

func allocAndFree(b *testing.B, a *mr.Allocator, n int) {
	r, err := a.Alloc(n)
	if err != nil || r.Free() != nil {
		b.Error("Alloc or Free failed: ", err)
	}
}

var escaped []byte

// BenchmarkAlloc sets Alloc and Free beside make on the heap.
func BenchmarkAlloc(b *testing.B) {
	a := mr.NewAllocator(mr.AllocatorConfig{})
	defer a.Close()
	for _, n := range []int{64, 4 << 10, 64 << 10, 1 << 20} {
		b.Run(fmt.Sprintf("size=%d/from=mr", n), func(b *testing.B) {
			for b.Loop() {
				allocAndFree(b, a, n)
			}
		})
		b.Run(fmt.Sprintf("size=%d/from=heap", n), func(b *testing.B) {
			for b.Loop() {
				escaped = make([]byte, n)
			}
		})
	}
}

func BenchmarkAllocParallel(b *testing.B) {
	a := mr.NewAllocator(mr.AllocatorConfig{})
	defer a.Close()
	b.RunParallel(func(pb *testing.PB) {
		for pb.Next() {
			allocAndFree(b, a, 4<<10)
		}
	})
}
