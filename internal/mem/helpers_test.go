//go:build linux

package mem

import (
	"context"
	"errors"
	"strings"
	"testing"
	"time"

	"go.uber.org/goleak"
	"golang.org/x/sys/unix"
)

const (
	kib = 1 << 10
	mib = 1 << 20
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// failer is what *testing.T and *rapid.T share.
type failer interface {
	Helper()
	Fatalf(format string, args ...any)
}

func check(t failer, err error) {
	t.Helper()
	if err != nil {
		t.Fatalf("unexpected error: %v", err)
	}
}

// wantErr checks that err matches want, which may be nil, and mentions the words.
func wantErr(t failer, err, want error, words ...string) {
	t.Helper()
	if !errors.Is(err, want) {
		t.Fatalf("error is %v, want %v", err, want)
	}
	for _, word := range words {
		if !strings.Contains(err.Error(), word) {
			t.Fatalf("error %q does not mention %q", err, word)
		}
	}
}

func wantEqual[T comparable](t failer, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Fatalf("%s is %+v, want %+v", what, got, want)
	}
}

// newAllocator fails the test at its end unless everything has been returned.
func newAllocator(t testing.TB, limit int64) *Allocator {
	a := NewAllocator(Config{MaxMemory: limit})
	t.Cleanup(func() {
		check(t, a.Close())
		eventually(t, "all is returned", func() bool { return a.Stats() == Stats{} })
	})
	return a
}

func alloc(t failer, a *Allocator, n int) Local {
	t.Helper()
	r, err := a.Alloc(n)
	check(t, err)
	return r
}

func register(t failer, a *Allocator, buf []byte) Local {
	t.Helper()
	r, err := a.Register(buf)
	check(t, err)
	return r
}

func slice(t failer, r Local, off, n int) Local {
	t.Helper()
	s, err := r.Slice(off, n)
	check(t, err)
	return s
}

func begin(t failer, r Local, writes bool) *Use {
	t.Helper()
	u := new(Use)
	check(t, u.Begin(r, writes))
	return u
}

func freeAll(t failer, regions []Local) {
	t.Helper()
	for _, r := range regions {
		check(t, r.Free())
	}
}

func mmap(t testing.TB, n, protection int) []byte {
	buf, err := unix.Mmap(-1, 0, n, protection, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	check(t, err)
	t.Cleanup(func() { check(t, unix.Munmap(buf)) })
	return buf
}

func eventually(t failer, what string, done func() bool) {
	t.Helper()
	for deadline := time.Now().Add(30 * time.Second); !done(); time.Sleep(2 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("timed out waiting until %s", what)
		}
	}
}

// cancelled makes a wait report whether it would have blocked.
func cancelled() context.Context {
	ctx, cancel := context.WithCancel(context.Background())
	cancel()
	return ctx
}

type revokerFunc func()

func (f revokerFunc) Freed() { f() }

// setCaching lets a test have caches under a limit that is quick to reach.
func setCaching(a *Allocator, on bool) {
	a.once.Do(a.setUp)
	a.caching = on
}
