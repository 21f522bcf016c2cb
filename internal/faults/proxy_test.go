package faults

import (
	"crypto/tls"
	"errors"
	"io"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/verbena-rdma/verbena/internal/testenv"
	"github.com/verbena-rdma/verbena/runtime"
)

// relay is a proxy for one flow. It ends the flow with a reset, as any socket does
// that is closed with a byte unread.
type relay struct {
	idle     time.Duration   // that it allows in either direction, if not 0
	gaps     [2]atomic.Int64 // between pieces, towards the listener and towards the dialler
	relayed  [2]atomic.Int64
	timedOut atomic.Bool
}

func (r *relay) sockets(t *testing.T) (near, far net.Conn) {
	near, a := tcpSockets(t)
	b, far := tcpSockets(t)
	drop := func() {
		for _, c := range [...]net.Conn{a, b} {
			_, _ = c.(*net.TCPConn).SetLinger(0), c.Close()
		}
	}
	var wg sync.WaitGroup
	for way, ends := range [2][2]net.Conn{{a, b}, {b, a}} {
		wg.Go(func() {
			defer drop()
			for buf := make([]byte, 64); ; {
				if r.idle > 0 && r.relayed[way].Load() > 0 {
					_ = ends[0].SetReadDeadline(time.Now().Add(r.idle))
				}
				n, err := ends[0].Read(buf)
				if errors.Is(err, os.ErrDeadlineExceeded) {
					r.timedOut.Store(true)
				}
				time.Sleep(time.Duration(r.gaps[way].Load()))
				if _, failed := ends[1].Write(buf[:n]); err != nil || failed != nil {
					return
				}
				r.relayed[way].Add(int64(n))
			}
		})
	}
	t.Cleanup(func() {
		drop()
		wg.Wait()
	})
	return near, far
}

// offSocket runs test on each transport that leaves the socket to the keep-alives.
func offSocket(t *testing.T, test func(*testing.T, runtime.Config)) {
	configs := testenv.Configs()
	cfg := configs[len(configs)-1]
	t.Run(string(cfg.Transports[0]), func(t *testing.T) { test(t, cfg) })
}

func connectOver(t *testing.T, rt, server *runtime.Runtime, near, far net.Conn) (dialled, accepted *runtime.Conn) {
	t.Helper()
	l := server.NewListener(listenerOf(far))
	defer l.Close()
	dialled, err := rt.Client(testenv.Context(t), near)
	check(t, err)
	accepted, err = l.Accept(testenv.Context(t))
	check(t, err)
	return dialled, accepted
}

func wantOrderlyEnd(t *testing.T, closer, other *runtime.Conn) {
	t.Helper()
	check(t, closer.SendBytes(testenv.Context(t), []byte("last")))
	check(t, closer.Close())
	buf := make([]byte, 8)
	n, err := other.RecvInto(testenv.Context(t), buf)
	check(t, errors.Join(err, compare(buf[:n], []byte("last"))))
	wantClosed(t, "Done", other.Done())
	wantError(t, other.Err(), io.EOF)
	check(t, other.Close())
}

// stuck is a socket whose writes, once told to, block until it is closed.
type stuck struct {
	net.Conn
	blocking atomic.Bool
	blocked  atomic.Int64
	closing  sync.Once
	closed   chan struct{}
}

func (c *stuck) Write(p []byte) (int, error) {
	if c.blocking.Load() {
		c.blocked.Add(1)
		<-c.closed
	}
	return c.Conn.Write(p)
}

func (c *stuck) Close() error {
	c.closing.Do(func() { close(c.closed) })
	return c.Conn.Close()
}

func TestConnectionOutlivesAProxyThatDropsIdleFlows(t *testing.T) {
	offSocket(t, func(t *testing.T, cfg runtime.Config) {
		cfg.PeerTimeout = peerTimeout
		rt, server := newRuntime(t, cfg), newRuntime(t, cfg)
		// Sockets that block must hold up neither the others' keep-alives nor their own heartbeats.
		var blocked []*stuck
		var pairs [][2]*runtime.Conn
		for range 3 {
			near, far := tcpSockets(t)
			s := &stuck{Conn: near, closed: make(chan struct{})}
			a, b := connectOver(t, rt, server, s, far)
			s.blocking.Store(true)
			blocked, pairs = append(blocked, s), append(pairs, [...]*runtime.Conn{a, b})
		}
		relays := make([]relay, 4)
		for i := range relays {
			relays[i].idle = peerTimeout
			near, far := relays[i].sockets(t)
			if i >= 2 {
				near, far = tlsOver(near, far)
			}
			a, b := connectOver(t, rt, server, noDeadlines{near}, far)
			pairs = append(pairs, [...]*runtime.Conn{a, b})
		}

		before, start := relays[0].relayed[0].Load(), time.Now()
		time.Sleep(peerTimeout * 5 / 4)
		if n, beats := relays[0].relayed[0].Load()-before, int64(time.Since(start)/(peerTimeout/8)); n > 2*beats {
			t.Errorf("%d bytes were sent in %d beats", n, beats)
		}
		for i := range relays {
			if relays[i].timedOut.Load() {
				t.Fatalf("proxy %d dropped its flow", i)
			}
		}
		for _, s := range blocked {
			if n := s.blocked.Load(); n != 1 {
				t.Fatalf("%d writes wait on a blocked socket", n)
			}
		}
		for i, pair := range pairs {
			wantOrderlyEnd(t, pair[i%2], pair[1-i%2])
		}
		if lost := rt.Stats().PeersLost + server.Stats().PeersLost; lost != 0 {
			t.Fatalf("%d peers were lost", lost)
		}
	})
}

func TestPeerThatMisusesTheSocketIsLost(t *testing.T) {
	offSocket(t, func(t *testing.T, cfg runtime.Config) {
		cfg.PeerTimeout = time.Hour
		rt, server := newRuntime(t, cfg), newRuntime(t, cfg)
		for text, junk := range map[string][]byte{"flooded the socket": make([]byte, 1000), "not a keep-alive": {0, 1}} {
			near, far := tcpSockets(t)
			_, accepted := connectOver(t, rt, server, near, far)
			_, err := near.Write(junk)
			check(t, err)
			wantClosed(t, "Done", accepted.Done())
			wantError(t, accepted.Err(), runtime.ErrPeerLost)
			wantText(t, accepted.Err(), text)
		}
	})
}

// The first flight of TLS in each direction takes longer than the silence that its
// receiver allows, and shows it no byte until it is over.
func TestSlowButSteadyLinkConnects(t *testing.T) {
	g := together{T: t}
	defer g.Wait()
	for _, cfg := range testenv.Configs() {
		for way, name := range [...]string{"listener", "dialler"} {
			g.run(string(cfg.Transports[0])+"/"+name, func(t *testing.T) {
				ends := [...]runtime.Config{cfg, cfg}
				ends[way].PeerTimeout, ends[1-way].PeerTimeout = peerTimeout, time.Hour
				server, rt := newRuntime(t, ends[0]), newRuntime(t, ends[1])
				var r relay
				r.gaps[way].Store(int64(peerTimeout / 16))
				slow := time.AfterFunc(peerTimeout*5/4, func() { r.gaps[way].Store(0) })
				near, far := r.sockets(t)
				a, b := connectOver(t, rt, server, tls.Client(near, tlsConfig()), limited(tls.Server(far, tlsConfig())))
				if slow.Stop() {
					t.Fatal("the handshake was not slow")
				}
				check(t, errors.Join(a.Err(), b.Err()))
			})
		}
	}
}

func TestSilenceBeneathTLSIsNoticed(t *testing.T) {
	cfg := testenv.Configs()[0]
	cfg.PeerTimeout = time.Second
	_, err := dialMaybeTLS(testenv.Context(t), newRuntime(t, cfg), answer(t, nil), true)
	wantError(t, err, os.ErrDeadlineExceeded)
	wantText(t, err, "silent for 1s")
}
