package soft

import (
	"bytes"
	"context"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"io"
	"net"
	"slices"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/verbena-rdma/verbena/internal/driver"
	"golang.org/x/sys/unix"
)

var emptySend = driver.SendRequest{Op: driver.OpSend, Flags: driver.Signaled}

func TestCloseDeliversThenFlushes(t *testing.T) {
	eachLink(t, func(t *testing.T, a, b *end) {
		for range 4 {
			b.receive()
		}
		a.post(emptySend, emptySend, emptySend)
		for range 3 {
			a.next(driver.Success)
		}
		// Closing with unread input would reset the connection.
		a.until("the greeting", func() bool { return a.link.Received() > 0 && b.link.Received() > 0 })
		check(t, a.link.Close())
		for range 3 {
			b.next(driver.Success)
		}
		b.next(driver.Flushed)
		wantErr(t, a.link.Err(), net.ErrClosed)
		wantErr(t, b.link.Err(), io.EOF)
	})
}

func TestCutWakesBothEnds(t *testing.T) {
	eachLink(t, func(t *testing.T, a, b *end) {
		var sleepers sync.WaitGroup
		for _, e := range []*end{a, b} {
			e.receive()
			wait := e.sleeper()
			sleepers.Go(func() {
				var c [1]driver.Completion
				if _, err := wait(c[:]); err != nil || c[0].Status != driver.Flushed || e.link.Err() == nil {
					t.Errorf("got %+v, %v", c, err)
				}
			})
		}
		time.Sleep(time.Millisecond)
		a.link.Cut()
		sleepers.Wait()
	})
}

func TestHold(t *testing.T) {
	eachLink(t, func(t *testing.T, a, b *end) {
		first, second := a.link.Hold(), a.link.Hold()
		a.receive()
		b.receive()
		a.post(driver.SendRequest{Op: driver.OpSend})
		b.post(driver.SendRequest{Op: driver.OpSend})
		first()
		first()
		a.quiet()
		b.quiet()
		a.drainEvents()
		check(t, a.cq.Arm(false))
		if a.poll(); readable(a.channel.FD()) {
			t.Fatal("a held link keeps its sleeper awake")
		}
		second()
		b.next(driver.Success)
		a.next(driver.Success)
	})
}

func TestFailNext(t *testing.T) {
	eachLink(t, func(t *testing.T, a, b *end) {
		dst := b.memory(8)
		write := access(driver.OpWrite, a.memory(8).fill(1), dst)
		a.link.FailNext()
		a.post(write, write)
		a.next(driver.LocalQPError)
		a.next(driver.Flushed)
		b.post(driver.SendRequest{Op: driver.OpWrite})
		if b.next(driver.RetriesExceeded); !dst.untouched() {
			t.Fatal("the request was carried out")
		}
	})
}

// echo sends each message back, or starts with one, and sleeps whenever it has to wait.
func echo(e *end, wait func([]driver.Completion) (int, error), m *memory, rounds int, starts bool) {
	var into [1]driver.Completion
	r := send(m)
	for i := range 2 * rounds {
		if (i%2 == 0) == starts {
			e.receive(m.all()...)
			e.post(r)
		}
		if _, err := wait(into[:]); err != nil || into[0].Status != driver.Success {
			e.tb.Errorf("step %d: got %+v, %v", i, into, err)
			return
		}
	}
}

func TestSleepersMissNothing(t *testing.T) {
	for name, c := range map[string]struct {
		size, rounds int
		meddle       bool
	}{"small": {64, 500, false}, "small, with a second poller": {64, 500, true}, "large": {6 << 20, 2, false}, "large, with a second poller": {6 << 20, 2, true}} {
		t.Run(name, func(t *testing.T) {
			eachLink(t, func(_ *testing.T, a, b *end) {
				ctx, stop := context.WithCancel(context.Background())
				var ends, meddlers sync.WaitGroup
				ma, mb := a.memory(c.size), b.memory(c.size)
				b.receive(mb.all()...)
				for e, m := range map[*end]*memory{a: ma, b: mb} {
					wait := e.sleeper()
					ends.Go(func() { echo(e, wait, m, c.rounds, e == a) })
					meddlers.Go(func() {
						for c.meddle && ctx.Err() == nil {
							must(e.cq.Poll(nil))
							time.Sleep(20 * time.Microsecond)
						}
					})
				}
				ends.Wait()
				stop()
				meddlers.Wait()
			})
		})
	}
}

func TestManyLinksOnOneChannel(t *testing.T) {
	for name, link := range linkers {
		t.Run(name, func(t *testing.T) {
			const links = maxFired + 6
			server, client := newEnd(t), newEnd(t)
			var clients []*end
			for range links {
				s, c := link.between(server.another(), client.another())
				s.receive()
				s.receive()
				clients = append(clients, c)
			}
			wait, before := server.sleeper(), Activity(server.channel.FD()).Load()
			for _, c := range clients {
				c.post(emptySend)
			}
			for got := 0; got < links; {
				got += must(wait(make([]driver.Completion, 8)))
			}
			if moved := Activity(server.channel.FD()).Load() > before; moved != (clients[0].link.polled != nil) {
				t.Errorf("activity was reported: %v", moved)
			}
			// Hot links must not starve cold ones.
			for _, c := range clients {
				c.post(emptySend)
				server.next(driver.Success)
			}
		})
	}
}

func TestOneSidedTrafficWarmsALink(t *testing.T) {
	a, b := linker(overShared).pair(t)
	check(t, b.cq.Arm(false))
	a.post(driver.SendRequest{Flags: driver.Signaled})
	if a.next(driver.Success); !b.link.hot || b.drainEvents() != 1 {
		t.Fatal("want a hot link, and an event for whoever sleeps")
	}
}

func TestAskingForLifeFindsColdLinks(t *testing.T) {
	busy, server := linker(overShared).pair(t)
	quiet, cold := linker(overShared).between(busy.another(), server.another())
	busy.post(driver.SendRequest{Flags: driver.Signaled})
	busy.next(driver.Success)
	check(t, server.cq.Arm(false))
	busy.post(driver.SendRequest{Flags: driver.Signaled})
	busy.next(driver.Success)

	quiet.post(driver.SendRequest{})
	before := cold.link.Received()
	if server.poll(); cold.link.Received() == before {
		t.Fatal("the poll passed over a cold link")
	}
}

func TestConcurrentSenders(t *testing.T) {
	eachLink(t, func(_ *testing.T, a, b *end) {
		const senders, each = 4, 100
		var group sync.WaitGroup
		for range senders {
			from, to := connectEnds(a.another(), b.another())
			r, dst := send(a.memory(20<<10)), b.memory(20<<10)
			for range each {
				to.receive(dst.all()...)
			}
			group.Go(func() {
				for range each {
					from.post(r)
				}
			})
		}
		for range senders * each {
			a.next(driver.Success)
			b.next(driver.Success)
		}
		group.Wait()
	})
}

func TestRevokedMemoryIsLeftAlone(t *testing.T) {
	const size, poison = 16 << 20, 0xff
	revocations := map[string]func(e *end, m *memory){
		"region":     func(e *end, m *memory) { check(e.tb, m.close()) },
		"queue pair": func(e *end, _ *memory) { e.closeQP() },
	}
	for how, revoke := range revocations {
		for name, c := range map[string]struct {
			op       driver.Opcode
			ofSource bool
		}{
			"source of a write": {driver.OpWrite, true}, "target of a write": {driver.OpWrite, false},
			"source of a read": {driver.OpRead, true}, "target of a read": {driver.OpRead, false},
		} {
			t.Run(how+"/"+name, func(t *testing.T) {
				eachLink(t, func(t *testing.T, from, to *end) {
					src, dst := from.memory(size), to.memory(size)
					owner, revoked := to, dst
					if c.ofSource {
						owner, revoked = from, src
					}
					// A first exchange lets shared memory agree on loans.
					from.post(driver.SendRequest{Flags: driver.Signaled})
					from.next(driver.Success)
					requester, r := from, access(c.op, src, dst)
					if c.op == driver.OpRead {
						requester, r = to, access(c.op, dst, src)
					}
					requester.post(r)
					to.until("the first bytes", func() bool { return to.link.Received() > 1000 })
					revoke(owner, revoked)
					poisoned := bytes.Repeat([]byte{poison}, size)
					copy(revoked.bytes, poisoned)
					if requester.qp != nil {
						requester.until("the end", func() bool { return len(requester.polled) > 0 })
					} else {
						requester.quiet()
					}
					if c.ofSource && bytes.IndexByte(dst.bytes, poison) >= 0 || !bytes.Equal(revoked.bytes, poisoned) {
						t.Fatal("revoked memory was used")
					}
					check(t, owner.link.Err())
				})
			})
		}
	}
}

func tlsPair() (client, server net.Conn) {
	public, private, _ := ed25519.GenerateKey(nil)
	template := &x509.Certificate{DNSNames: []string{"peer"}, NotAfter: time.Now().Add(time.Hour)}
	der := must(x509.CreateCertificate(rand.Reader, template, template, public, private))
	roots := x509.NewCertPool()
	roots.AddCert(must(x509.ParseCertificate(der)))
	a, b := net.Pipe()
	c := tls.Client(a, &tls.Config{RootCAs: roots, ServerName: "peer"})
	s := tls.Server(b, &tls.Config{
		Certificates: []tls.Certificate{{Certificate: [][]byte{der}, PrivateKey: private}}, SessionTicketsDisabled: true,
	})
	var both sync.WaitGroup
	both.Go(func() { must(0, c.Handshake()) })
	both.Go(func() { must(0, s.Handshake()) })
	both.Wait()
	return c, s
}

func TestCloseIgnoresADeafPeer(t *testing.T) {
	for _, started := range []bool{false, true} {
		c, deaf := tlsPair()
		a := newEnd(t)
		a.use(must(Attach(c, true)))
		if started {
			a.newQP().connect(5)
			a.link.Start()
		}
		// TLS by itself waits for five seconds.
		start := time.Now()
		if check(t, a.link.Close()); time.Since(start) >= 5*time.Second {
			t.Error("Close waited for the peer")
		}
		deaf.Close()
	}
}

func TestLinkOverTLS(t *testing.T) {
	a, b := over(tlsPair, true).pair(t)
	src, dst := a.memory(1<<20).fill(1), b.memory(1<<20)
	a.post(access(driver.OpWrite, src, dst))
	if a.next(driver.Success); !slices.Equal(src.bytes, dst.bytes) {
		t.Fatal("wrong bytes arrived")
	}
}

func TestConnectNeedsAnOpenLinkAndOneChannel(t *testing.T) {
	a, _ := overSocket.pair(t)
	attr := testAttr(a.link.GID(), 5)
	wantErr(t, bringUp(newEnd(t).newQP().qp, driver.RC, attr), syscall.EINVAL)
	check(t, a.link.Close())
	wantErr(t, bringUp(a.another().newQP().qp, driver.RC, attr), syscall.ENETUNREACH)
	_, err := Attach(nil, true)
	wantErr(t, err, syscall.EINVAL)
}

func TestLateWriterLeavesAReusedDescriptorAlone(t *testing.T) {
	a, _ := overSocket.pair(t)
	s, _ := a.link.carrier.(*socket)
	other := must(unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0))
	defer unix.Close(other[0])
	defer unix.Close(other[1])
	check(t, unix.Shutdown(s.fd, unix.SHUT_WR)) // the next write fails
	reused := -1
	s.afterWrite = func() {
		check(t, a.link.Close())
		reused = must(unix.FcntlInt(uintptr(other[0]), unix.F_DUPFD_CLOEXEC, s.fd))
	}
	a.post(emptySend)
	defer unix.Close(reused)
	if reused != s.fd {
		t.Fatalf("got descriptor %d, want %d again", reused, s.fd)
	}
	if readable(other[1]) {
		t.Fatal("another socket was shut down")
	}
}
