package stream_test

import (
	"errors"
	"io"
	"slices"
	"testing"
	"time"

	"github.com/verbena-rdma/verbena/internal/testenv"
	"github.com/verbena-rdma/verbena/rdmatest"
	"github.com/verbena-rdma/verbena/runtime"
	"github.com/verbena-rdma/verbena/stream"
)

// useUpMemory fills a runtime whose MaxMemory is a multiple of 64 KiB.
func useUpMemory(t *testing.T, rt *runtime.Runtime) {
	for r, err := rt.Alloc(64 << 10); err == nil; r, err = rt.Alloc(64 << 10) {
		t.Cleanup(func() { check(t, r.Free()) })
	}
}

func TestReaderWithNoMemoryHoldsBackTheWriter(t *testing.T) {
	testenv.Each(t, func(t *testing.T, cfg runtime.Config) {
		cfg.MaxMemory = 2 << 20
		for _, size := range []int{1000, 20_000, 1 << 20} {
			x, y := rdmatest.Pair(t, cfg)
			useUpMemory(t, y.Runtime)
			a, b := stream.New(x.Conn), stream.New(y.Conn)
			want := testenv.Pattern(4, min(300*size, 2<<20))
			sent := inBackground(func() (err error) {
				for p := range slices.Chunk(want, size) {
					err = errors.Join(err, write(a, p))
				}
				return errors.Join(err, x.Runtime.Close())
			})
			time.Sleep(50 * time.Millisecond)
			if taken := x.Runtime.Stats().BytesSent; taken > 128<<10 {
				t.Errorf("the reader took in %d bytes, which is more than its slots hold", taken)
			}
			wantAll(t, b, want)
			check(t, <-sent)
		}
	})
}

// A reader that had memory has offered room for long messages, which then arrive without any.
func TestShortReadsOfLongMessagesNeedNoMemory(t *testing.T) {
	testenv.Each(t, func(t *testing.T, cfg runtime.Config) {
		cfg.MaxMemory = 256 << 20
		x, y := rdmatest.Pair(t, cfg)
		a, b, want := stream.New(x.Conn), stream.New(y.Conn), testenv.Pattern(6, 700_000)
		check(t, write(a, want))
		_, err := io.ReadFull(b, make([]byte, len(want)))
		check(t, errors.Join(err, write(b, []byte{1})))
		_, err = a.Read(make([]byte, 1))
		check(t, err)

		useUpMemory(t, y.Runtime)
		sent := inBackground(func() error { return errors.Join(write(a, want), closeWrite(a)) })
		wantAll(t, b, want)
		check(t, <-sent)
	})
}

// The reader has no memory, so bytes move only when it reads.
func TestDeliveryGoesOnBehindAStalledClose(t *testing.T) {
	t.Parallel()
	testenv.Each(t, func(t *testing.T, cfg runtime.Config) {
		t.Parallel()
		cfg.MaxMemory, cfg.PeerTimeout = 1<<20, time.Second
		x, y := rdmatest.Pair(t, cfg)
		useUpMemory(t, y.Runtime)
		a, b, want := stream.New(x.Conn), stream.New(y.Conn), testenv.Pattern(5, 600_000)
		for p := range slices.Chunk(want, 10_000) {
			check(t, write(a, p))
		}
		check(t, errors.Join(a.Close(), a.Close()))
		closed := inBackground(x.Runtime.Close)
		select {
		case err := <-closed:
			t.Fatalf("the runtime's Close returned %v before the bytes were delivered", err)
		case <-time.After(3 * cfg.PeerTimeout / 2):
		}
		wantAll(t, b, want)
		check(t, <-closed)
	})
}

// The timeout is so long that a Close that waited for it would hang the test.
func TestRuntimeReportsWhatAStalledCloseCouldNotDeliver(t *testing.T) {
	testenv.Each(t, func(t *testing.T, cfg runtime.Config) {
		cfg.PeerTimeout = time.Hour
		x, y := rdmatest.Pair(t, cfg)
		a := stream.New(x.Conn)
		rdmatest.Hold(t, y.Conn)
		check(t, errors.Join(write(a, make([]byte, 100_000)), a.Close()))
		rdmatest.Cut(t, x.Conn)
		testenv.WantClosed(t, "the connection's Done", x.Conn.Done())
		wantError(t, x.Runtime.Close(), runtime.ErrPeerLost)
		rdmatest.Cut(t, y.Conn)
		_, err := io.ReadAll(stream.New(y.Conn))
		wantError(t, err, runtime.ErrPeerLost)
	})
}
