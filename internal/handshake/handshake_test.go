package handshake

import (
	"context"
	"errors"
	"io"
	"net"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/verbena-rdma/verbena/internal/wire"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m, goleak.IgnoreCurrent()) }

const patience = time.Minute

var (
	everyTransport = []wire.Transport{wire.Verbs, wire.SHM, wire.TCP}
	errPlanned     = errors.New("a planned failure")
)

// fakePath fails at one named step.
type fakePath struct {
	failAt          string
	pair, discarded int
}

func (p *fakePath) step(name string) error {
	switch p.failAt {
	case name:
		return errPlanned
	case "hang in " + name:
		time.Sleep(time.Hour)
	case "slow " + name:
		time.Sleep(3 * time.Second)
	}
	return nil
}

func (*fakePath) Offer() wire.Offer          { return wire.Offer{Ticket: []byte("ticket")} }
func (p *fakePath) Connect(wire.Offer) error { return p.step("connect") }
func (p *fakePath) Discard()                 { p.discarded++ }

func (p *fakePath) Prove(ctx context.Context) error {
	if p.failAt == "wait" { // for a probe that the peer never sends
		<-ctx.Done()
		return ctx.Err()
	}
	return p.step("prove")
}

type fakeSide struct {
	Side[*fakePath]
	failAt map[wire.Transport]string
	pairs  []string // where each pair of ports fails, in place of failAt
	learnt map[int]bool
	opened []*fakePath
	result Result[*fakePath]
	err    error
	took   time.Duration
	mu     sync.Mutex // for opened
}

func newSide(id uint64, dialer bool) *fakeSide {
	s := &fakeSide{learnt: map[int]bool{}}
	s.Side = Side[*fakePath]{
		Socket: Socket{Dialer: dialer, DeadPaths: new(DeadPaths)}, HelloTimeout: patience, Timeout: patience,
		Hello: wire.Hello{ID: id, MaxMessageSize: 1, PeerTimeout: time.Second, Transports: everyTransport, Host: Host()},
		Open:  func(t wire.Transport) (*fakePath, error) { return s.open(s.failAt[t], 0) },
	}
	s.Survey = func(wire.Hello) (Pairing[*fakePath], error) { return s, nil }
	return s
}

func (*fakeSide) Ports() []wire.Port     { return nil }
func (*fakeSide) Meet([]wire.Port) error { return nil }

func (s *fakeSide) Order() (pairs []int) {
	for i := range max(len(s.pairs), 1) {
		pairs = append(pairs, i+1)
	}
	return pairs
}

func (s *fakeSide) Open(pair int) (*fakePath, error) {
	if pair < 1 || pair > len(s.pairs) {
		return s.open(s.failAt[wire.Verbs], pair)
	}
	return s.open(s.pairs[pair-1], pair)
}

func (s *fakeSide) Learn(pair int, proved bool, _ time.Duration) { s.learnt[pair] = proved }

func (s *fakeSide) open(failAt string, pair int) (*fakePath, error) {
	p := &fakePath{failAt: failAt, pair: pair}
	if err := p.step("open"); err != nil {
		return nil, err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.opened = append(s.opened, p)
	return p, nil
}

// run checks that every path but the result was discarded, once.
func (s *fakeSide) run(ctx context.Context, t testing.TB, sock net.Conn) {
	s.Conn, s.Behind = sock, new(sync.WaitGroup)
	start := time.Now()
	if s.result, s.err = s.Run(ctx); s.err != nil {
		_ = sock.Close()
	}
	s.took = time.Since(start)
	s.Behind.Wait()
	for _, p := range s.opened {
		if kept := s.err == nil && p == s.result.Path; kept != (p.discarded == 0) || p.discarded > 1 {
			t.Errorf("a path was discarded %d times, and the handshake gave %v", p.discarded, s.err)
		}
	}
}

// A pipe has no buffer, so two sides that are out of step hang on it.
func meet(t *testing.T, dialer, listener *fakeSide) { meetWithin(t, 24*time.Hour, dialer, listener) }

func meetWithin(t *testing.T, deadline time.Duration, dialer, listener *fakeSide) {
	ctx, cancel := context.WithTimeout(t.Context(), deadline)
	defer cancel()
	near, far := net.Pipe()
	defer near.Close()
	defer far.Close()
	done := make(chan struct{})
	go func() {
		defer close(done)
		listener.run(t.Context(), t, far)
	}()
	dialer.run(ctx, t, near)
	<-done
}

func wantText(t *testing.T, err error, text string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), text) || errors.Is(err, io.EOF) {
		t.Fatalf("got error %v, want one that mentions %q and is no io.EOF", err, text)
	}
}

func TestBothSidesFallBackTogetherAndKnowWhy(t *testing.T) {
	for _, step := range []string{"open", "connect", "prove"} {
		for _, failing := range []string{"dialler", "listener"} {
			t.Run(failing+" "+step, func(t *testing.T) {
				dialer, listener := newSide(1, true), newSide(2, false)
				sides := []*fakeSide{dialer, listener}
				if failing == "listener" {
					slices.Reverse(sides)
				}
				sides[0].failAt = map[wire.Transport]string{wire.Verbs: step, wire.SHM: step}
				sides[1].failAt = map[wire.Transport]string{wire.Verbs: "wait"}
				meet(t, dialer, listener)
				for _, s := range sides {
					if s.err != nil || s.result.Transport != wire.TCP {
						t.Fatalf("got %v and error %v", s.result.Transport, s.err)
					}
					wantText(t, s.result.Passed[wire.Verbs], errPlanned.Error())
					wantText(t, s.result.Passed[wire.SHM], errPlanned.Error())
				}
			})
		}
	}
}

func TestBothReasonsAreKeptWhenBothSidesFail(t *testing.T) {
	dialer, listener := newSide(1, true), newSide(2, false)
	dialer.failAt = map[wire.Transport]string{wire.Verbs: "prove", wire.SHM: "prove"}
	listener.failAt = map[wire.Transport]string{wire.Verbs: "prove", wire.SHM: "wait"}
	meet(t, dialer, listener)
	own, told := errPlanned.Error(), "at the peer: "+errPlanned.Error()
	for _, c := range []struct {
		got  error
		want string
	}{
		{dialer.result.Passed[wire.Verbs], own + "\n" + told},
		{listener.result.Passed[wire.Verbs], own + "\n" + told},
		{dialer.result.Passed[wire.SHM], own}, // a probe that was only cut short adds nothing
		{listener.result.Passed[wire.SHM], told},
	} {
		if c.got == nil || c.got.Error() != c.want {
			t.Errorf("got %q, want %q", c.got, c.want)
		}
	}
}

func TestDiallersOrderDecidesAndSharedMemoryNeedsOneHost(t *testing.T) {
	for host, want := range map[string]wire.Transport{string(Host()): wire.SHM, "elsewhere": wire.Verbs} {
		dialer, listener := newSide(1, true), newSide(2, false)
		dialer.Hello.Transports, dialer.Hello.Host = []wire.Transport{99, wire.SHM, wire.Verbs}, []byte(host)
		meet(t, dialer, listener)
		if err := errors.Join(dialer.err, listener.err); err != nil || dialer.result.Transport != want || listener.result.Transport != want {
			t.Fatalf("got %v, %v and error %v, want %v", dialer.result.Transport, listener.result.Transport, err, want)
		}
	}
}

func TestRefusalsReachTheDialler(t *testing.T) {
	for text, change := range map[string]func(dialer, listener *fakeSide){
		"refused the connection: a planned": func(_, l *fakeSide) { l.Admit = func() error { return errPlanned } },
		"the peer says: a planned": func(d, l *fakeSide) {
			d.Hello.Transports, l.Hello.Transports, l.Missing = everyTransport[:1], everyTransport[1:], errPlanned
		},
		"no transport worked": func(_, l *fakeSide) {
			l.failAt = map[wire.Transport]string{wire.Verbs: "prove", wire.SHM: "open", wire.TCP: "connect"}
		},
	} {
		dialer, listener := newSide(1, true), newSide(2, false)
		change(dialer, listener)
		meet(t, dialer, listener)
		wantText(t, dialer.err, text)
		if listener.err == nil {
			t.Fatalf("the listener went on after %v", dialer.err)
		}
	}
}

func hello(change func(*wire.Hello)) []byte {
	h := newSide(1, true).Hello
	h.Oldest, h.Newest = wire.Version, wire.Version+1
	change(&h)
	return append([]byte(wire.Magic), h.Encode()...)
}

// script is a peer that sends fixed bytes, hangs up, and reads nothing.
type script struct {
	net.Conn
	input *strings.Reader
}

func (s script) Read(p []byte) (int, error) { return s.input.Read(p) }
func (script) Write(p []byte) (int, error)  { return len(p), nil }
func (script) SetDeadline(time.Time) error  { return nil }
func (script) Close() error                 { return nil }
func (script) LocalAddr() net.Addr          { return nil }
func (script) RemoteAddr() net.Addr         { return nil }

var badOpenings = []struct {
	input []byte
	text  string
}{
	{nil, "hung up"},
	{[]byte("GET / HTTP/1.1\r\n"), "not Verbena"},
	{[]byte(wire.Magic + "\x01\x08"), "over the limit"},
	{[]byte(wire.Magic + "\x02\x00ab"), "cut short"},
	{hello(func(*wire.Hello) {})[:20], "hung up"},
	{hello(func(h *wire.Hello) { h.Oldest++ }), "upgrade the older one"},
	{hello(func(h *wire.Hello) { h.Transports = nil }), "no transport in common"},
	{hello(func(h *wire.Hello) { h.ID = 2 }), "impossible"},
	{hello(func(h *wire.Hello) { h.MaxMessageSize = 0 }), "impossible"},
	{hello(func(h *wire.Hello) { h.PeerTimeout = MinPeerTimeout - 1 }), "impossible"},
}

func TestBadHelloSpendsNothing(t *testing.T) {
	for _, c := range badOpenings {
		for _, dialer := range []bool{false, true} {
			s := newSide(2, dialer)
			s.Admit = func() error { t.Error("it was admitted"); return nil }
			s.run(t.Context(), t, script{input: strings.NewReader(string(c.input))})
			if wantText(t, s.err, c.text); len(s.opened) > 0 {
				t.Fatalf("a path was opened before %v", s.err)
			}
		}
	}
}

func TestSilentPeerMeetsTheTimeoutOrTheContext(t *testing.T) {
	const short = 20 * time.Millisecond
	greeting := hello(func(*wire.Hello) {})
	offered := append(slices.Clone(greeting), wire.Offer{}.Encode()...)
	for _, input := range [][]byte{nil, greeting, offered} {
		for _, want := range []error{os.ErrDeadlineExceeded, context.Canceled} {
			near, far := net.Pipe()
			go func() { _, _ = io.Copy(io.Discard, near) }()
			go func() { _, _ = near.Write(input) }()
			s := newSide(2, false)
			ctx, cancel := context.WithCancel(t.Context())
			if errors.Is(want, context.Canceled) {
				time.AfterFunc(short, cancel)
			} else if s.Timeout = short; input == nil {
				s.HelloTimeout = short
			}
			s.run(ctx, t, far)
			if cancel(); !errors.Is(s.err, want) {
				t.Fatalf("after %d bytes: got error %v, want %v", len(input), s.err, want)
			}
		}
	}
}

// FuzzHandshake shows that no input makes a side hang, panic or keep a path that it does not return.
func FuzzHandshake(f *testing.F) {
	for _, c := range badOpenings {
		f.Add(c.input, false)
	}
	empty, refusal := wire.Offer{}.Encode(), wire.Offer{Refusal: "no"}.Encode()
	for _, dialer := range []bool{false, true} {
		f.Add(slices.Concat(hello(func(*wire.Hello) {}), empty, empty), dialer)
		f.Add(slices.Concat(hello(func(*wire.Hello) {}), wire.Offer{Patience: 1}.Encode(), empty, empty), dialer)
		f.Add(slices.Concat(hello(func(*wire.Hello) {}), empty, refusal, refusal, empty), dialer)
		first, last := wire.Offer{Pair: 1}.Encode(), wire.Offer{Pair: 1, Final: true}.Encode()
		f.Add(slices.Concat(hello(func(*wire.Hello) {}), empty, first, first, wire.Offer{Pair: 2}.Encode(), last), dialer)
	}
	f.Fuzz(func(t *testing.T, input []byte, dialer bool) {
		s := newSide(2, dialer)
		s.run(t.Context(), t, script{input: strings.NewReader(string(input))})
		if len(s.opened) >= MaxTries+len(everyTransport) || errors.Is(s.err, io.EOF) {
			t.Fatalf("%d paths were opened, and the error is %v", len(s.opened), s.err)
		}
	})
}
