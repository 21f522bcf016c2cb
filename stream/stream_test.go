package stream_test

import (
	"bytes"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"strings"
	"testing"
	"time"

	"golang.org/x/net/nettest"

	"github.com/verbena-rdma/verbena/internal/testenv"
	"github.com/verbena-rdma/verbena/rdmatest"
	"github.com/verbena-rdma/verbena/runtime"
	"github.com/verbena-rdma/verbena/stream"
)

func TestMain(m *testing.M) { testenv.Main(m) }

var (
	check     = testenv.Check
	wantError = testenv.WantError
)

func pair(t testing.TB, cfg runtime.Config) (a, b net.Conn) {
	x, y := rdmatest.Pair(t, cfg)
	return stream.New(x.Conn), stream.New(y.Conn)
}

func closeWrite(c net.Conn) error { return c.(interface{ CloseWrite() error }).CloseWrite() }

func inBackground(f func() error) <-chan error {
	done := make(chan error, 1)
	go func() { done <- f() }()
	return done
}

func write(c net.Conn, p []byte) error {
	_, err := c.Write(p)
	return err
}

func wantAll(t *testing.T, r io.Reader, want []byte) {
	t.Helper()
	if got, err := io.ReadAll(r); err != nil || !bytes.Equal(got, want) {
		t.Fatalf("read %d bytes with error %v, which are not the %d that were written", len(got), err, len(want))
	}
}

func TestConn(t *testing.T) {
	testenv.Each(t, func(t *testing.T, cfg runtime.Config) {
		nettest.TestConn(t, func() (a, b net.Conn, stop func(), err error) {
			a, b = pair(t, cfg)
			return a, b, func() { a.Close(); b.Close() }, nil
		})
	})
}

// Writes and reads of random sizes are cut short by random deadlines.
func TestBytesSurviveDeadlinesAndLimits(t *testing.T) {
	for name, c := range map[string]struct {
		maxMessage, total int
		maxMemory         int64
	}{
		"defaults": {total: 6 << 20}, "one-byte messages": {maxMessage: 1, total: 2000},
		"odd messages": {maxMessage: 40_001, total: 1 << 20}, "little memory": {maxMemory: 300 << 10, total: 2 << 20},
		"no memory": {maxMemory: 1, total: 1 << 20},
	} {
		t.Run(name, func(t *testing.T) {
			testenv.Each(t, func(t *testing.T, cfg runtime.Config) {
				cfg.MaxMessageSize, cfg.MaxMemory = c.maxMessage, c.maxMemory
				a, b := pair(t, cfg)
				want, got := testenv.Pattern(1, c.total), make([]byte, c.total)
				sent := inBackground(func() error { return errors.Join(jerkily(1, want, a.Write, a.SetWriteDeadline), a.Close()) })
				check(t, jerkily(2, got, b.Read, b.SetReadDeadline))
				check(t, <-sent)
				if !bytes.Equal(got, want) {
					t.Fatal("the bytes differ")
				}
				wantAll(t, b, nil)
			})
		})
	}
}

func jerkily(seed uint64, p []byte, move func([]byte) (int, error), setDeadline func(time.Time) error) error {
	rng := rand.New(rand.NewPCG(seed, 0))
	for len(p) > 0 {
		var deadline time.Time
		if rng.IntN(2) == 0 {
			deadline = time.Now().Add(time.Duration(rng.IntN(300)) * time.Microsecond)
		}
		if err := setDeadline(deadline); err != nil {
			return err
		}
		n, err := move(p[:min(len(p), rng.IntN(2<<rng.IntN(20)))])
		if err != nil && !errors.Is(err, os.ErrDeadlineExceeded) {
			return err
		}
		p = p[n:]
	}
	return setDeadline(time.Time{})
}

// fill writes until the window is full, and returns what was written.
func fill(t *testing.T, c net.Conn) []byte {
	p := testenv.Pattern(2, 6<<20)
	written := 0
	for written < 4<<20-len("VBS1") {
		check(t, c.SetWriteDeadline(time.Now().Add(100*time.Millisecond)))
		n, err := c.Write(p[written:])
		wantError(t, err, os.ErrDeadlineExceeded)
		written += n
	}
	return p[:written]
}

func TestEveryEndingDeliversWhatWasWritten(t *testing.T) {
	for name, end := range map[string]func(net.Conn, rdmatest.End) error{
		"Close":         func(c net.Conn, _ rdmatest.End) error { return c.Close() },
		"CloseWrite":    func(c net.Conn, _ rdmatest.End) error { return closeWrite(c) },
		"Runtime.Close": func(_ net.Conn, e rdmatest.End) error { return e.Runtime.Close() },
	} {
		t.Run(name, func(t *testing.T) {
			testenv.Each(t, func(t *testing.T, cfg runtime.Config) {
				for _, full := range []bool{false, true} {
					x, y := rdmatest.Pair(t, cfg)
					a, b := stream.New(x.Conn), stream.New(y.Conn)
					want := testenv.Pattern(3, 700_000)
					if full {
						want = fill(t, a)
					} else {
						check(t, write(a, want))
					}
					check(t, end(a, x))
					wantAll(t, b, want)
				}
			})
		})
	}
}

func TestLastBytesArriveWithNoFurtherCall(t *testing.T) {
	testenv.Each(t, func(t *testing.T, cfg runtime.Config) {
		a, b := pair(t, cfg)
		for _, size := range []int{1000, 20_000, 300_000} {
			for range 600_000 / size {
				check(t, write(a, make([]byte, size)))
			}
			_, err := io.ReadFull(b, make([]byte, 600_000))
			check(t, err)
		}
	})
}

func TestCloseWriteLeavesTheOtherDirectionOpen(t *testing.T) {
	testenv.Each(t, func(t *testing.T, cfg runtime.Config) {
		a, b := pair(t, cfg)
		check(t, errors.Join(closeWrite(a), closeWrite(a)))
		wantError(t, write(a, []byte("late")), net.ErrClosed)
		wantAll(t, b, nil)
		wantAll(t, b, nil)
		check(t, errors.Join(write(b, []byte("answer")), b.Close(), b.Close()))
		wantAll(t, a, []byte("answer"))
		wantError(t, closeWrite(b), net.ErrClosed)
	})
}

func TestCloseFreesAHalfReadMessage(t *testing.T) {
	x, y := rdmatest.Pair(t, testenv.Configs()[0])
	a, b := stream.New(x.Conn), stream.New(y.Conn)
	check(t, write(a, make([]byte, 200_000)))
	_, err := b.Read(make([]byte, 1))
	check(t, errors.Join(err, b.Close()))
	if n := y.Runtime.Stats().Regions; n != 0 {
		t.Errorf("%d regions are left", n)
	}
	_, err = b.Read(make([]byte, 1))
	wantError(t, err, net.ErrClosed)
	wantError(t, b.SetDeadline(time.Time{}), net.ErrClosed)
}

func TestLossIsNotEOF(t *testing.T) {
	testenv.Each(t, func(t *testing.T, cfg runtime.Config) {
		x, y := rdmatest.Pair(t, cfg)
		a, b := stream.New(x.Conn), stream.New(y.Conn)
		rdmatest.Cut(t, x.Conn)
		_, err := io.ReadAll(b)
		wantError(t, err, runtime.ErrPeerLost)
		<-x.Conn.Done()
		wantError(t, write(a, make([]byte, 1<<20)), runtime.ErrPeerLost)
		wantError(t, closeWrite(a), runtime.ErrPeerLost)
	})
}

func TestGoldenBytes(t *testing.T) {
	golden := []string{"VBS\x01", "hello", ""}
	x, raw := rdmatest.Pair(t, testenv.Configs()[0])
	s, ctx := stream.New(x.Conn), testenv.Context(t)
	check(t, errors.Join(write(s, nil), write(s, []byte("hello")), closeWrite(s)))
	for _, want := range golden {
		got := make([]byte, 16)
		n, err := raw.Conn.RecvInto(ctx, got)
		if err != nil || string(got[:n]) != want {
			t.Fatalf("got message %q and error %v, want %q", got[:n], err, want)
		}
		check(t, raw.Conn.SendBytes(ctx, []byte(want)))
	}
	wantAll(t, s, []byte("hello"))
}

func TestPeerThatBreaksTheFormat(t *testing.T) {
	for _, c := range []struct {
		want     string
		messages []string
	}{
		{"use package stream at both ends", []string{"GET / HTTP/1.1"}},
		{"use package stream at both ends", []string{"VX"}},
		{"use package stream at both ends", []string{""}},
		{"speaks version 2", []string{"VBS\x02"}},
		{"the format allows", []string{"VBS\x01", strings.Repeat("x", 256<<10+1)}},
	} {
		x, raw := rdmatest.Pair(t, testenv.Configs()[0])
		for _, m := range c.messages {
			check(t, raw.Conn.SendBytes(testenv.Context(t), []byte(m)))
		}
		s := stream.New(x.Conn)
		for range 2 {
			if _, err := s.Read(make([]byte, 64)); err == nil || !strings.Contains(err.Error(), c.want) {
				t.Errorf("got %v, want an error with %q", err, c.want)
			}
		}
	}
}

func TestNilArguments(t *testing.T) {
	c, l := stream.New(nil), stream.NewListener(nil)
	_, readErr := c.Read(make([]byte, 1))
	_, acceptErr := l.Accept()
	for _, err := range []error{readErr, acceptErr, write(c, []byte{1}), closeWrite(c), c.SetDeadline(time.Now())} {
		if err == nil || !strings.Contains(err.Error(), "not nil") {
			t.Errorf("got %v, want an error that names the nil argument", err)
		}
	}
	check(t, errors.Join(c.Close(), l.Close()))
}

func TestWriteDoesNotWaitBehindCloseWrite(t *testing.T) {
	testenv.Each(t, func(t *testing.T, cfg runtime.Config) {
		a, b := pair(t, cfg)
		want := fill(t, a)
		check(t, errors.Join(a.SetWriteDeadline(time.Time{}), closeWrite(a)))
		for range 20 { // the end of the stream begins to wait for room meanwhile
			time.Sleep(time.Millisecond)
			wantError(t, write(a, []byte("late")), net.ErrClosed)
		}
		wantAll(t, b, want)
	})
}
