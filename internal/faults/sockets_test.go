package faults

import (
	"bytes"
	"context"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	goruntime "runtime"
	"sync"
	"testing"
	"time"

	"github.com/verbena-rdma/verbena/internal/testenv"
	"github.com/verbena-rdma/verbena/internal/wire"
	"github.com/verbena-rdma/verbena/runtime"
)

// givenSockets is a listener whose connections the test supplies.
type givenSockets struct {
	sockets chan net.Conn
	closing sync.Once
}

func listenerOf(c net.Conn) net.Listener {
	l := &givenSockets{sockets: make(chan net.Conn, 1)}
	l.sockets <- c
	return l
}

func (l *givenSockets) Accept() (net.Conn, error) {
	if c, ok := <-l.sockets; ok {
		return c, nil
	}
	return nil, net.ErrClosed
}

func (l *givenSockets) Close() error {
	l.closing.Do(func() { close(l.sockets) })
	return nil
}

func (*givenSockets) Addr() net.Addr { return &net.UnixAddr{} }

// trickle reads a few bytes at a time.
type trickle struct{ net.Conn }

func (c trickle) Read(p []byte) (int, error) { return c.Conn.Read(p[:min(len(p), 1+len(p)/7)]) }

// noDeadlines is like a channel of an SSH connection.
type noDeadlines struct{ net.Conn }

func (noDeadlines) SetDeadline(time.Time) error { return errors.ErrUnsupported }

func tcpSockets(t *testing.T) (near, far net.Conn) { return testenv.Sockets(t, "tcp", "127.0.0.1:0") }

func tlsOver(near, far net.Conn) (client, server net.Conn) {
	return tls.Client(near, tlsConfig()), tls.Server(far, tlsConfig())
}

func TestCallersSockets(t *testing.T) {
	for name, sockets := range map[string]func(*testing.T) (near, far net.Conn){
		"tcp": tcpSockets,
		"unix": func(t *testing.T) (_, _ net.Conn) {
			return testenv.Sockets(t, "unix", filepath.Join(t.TempDir(), "s"))
		},
		"pipe":     func(*testing.T) (_, _ net.Conn) { return net.Pipe() },
		"tls":      func(t *testing.T) (_, _ net.Conn) { return tlsOver(tcpSockets(t)) },
		"tls pipe": func(*testing.T) (_, _ net.Conn) { return tlsOver(net.Pipe()) },
		"awkward": func(t *testing.T) (_, _ net.Conn) {
			near, far := tcpSockets(t)
			return noDeadlines{trickle{near}}, trickle{far}
		},
		"old deadline": func(t *testing.T) (_, _ net.Conn) {
			near, far := tcpSockets(t)
			check(t, errors.Join(near.SetDeadline(time.Unix(1, 0)), far.SetDeadline(time.Unix(1, 0))))
			return near, far
		},
	} {
		t.Run(name, func(t *testing.T) {
			testenv.Each(t, func(t *testing.T, cfg runtime.Config) {
				rt, server := newRuntime(t, cfg), newRuntime(t, cfg)
				connect := func() (*runtime.Conn, net.Conn) {
					near, far := sockets(t)
					startServer(t, server, server.NewListener(listenerOf(far)))
					c, err := rt.Client(testenv.Context(t), near)
					check(t, err)
					return c, near
				}
				c, sock := connect()
				useAndClose(t, rt, c)
				if _, err := sock.Write([]byte{0}); err == nil {
					t.Fatal("the socket is open after Close")
				}

				c, sock = connect()
				greet(t, rt, c)
				_ = sock.Close()
				wantClosed(t, "Done", c.Done())
				wantError(t, c.Err(), runtime.ErrPeerLost)
				wantNoMemory(t, rt)
				wantNoMemory(t, server)
			})
		})
	}
}

func TestTLSIsBypassedOnlyWhenTheConfigNamesVerbs(t *testing.T) {
	device := testenv.Device()
	implied := runtime.Config{Device: device}
	named := runtime.Config{Device: device, Transports: []runtime.Transport{runtime.Verbs, runtime.TCP}}
	t.Setenv("VERBENA_TRANSPORTS", "verbs,tcp")
	for name, ends := range map[string][2]runtime.Config{
		"neither": {implied, implied}, "dialler": {named, implied}, "listener": {implied, named}, "both": {named, named},
	} {
		t.Run(name, func(t *testing.T) {
			rt, server := newRuntime(t, ends[0]), newRuntime(t, ends[1])
			l, err := listenMaybeTLS(server, true)
			check(t, err)
			c, err := dialMaybeTLS(testenv.Context(t), rt, startServer(t, server, l), true)
			check(t, err)
			info := c.Info()
			if info.TLS == nil || !info.TLS.HandshakeComplete || len(info.TLS.PeerCertificates) != 1 {
				t.Fatalf("Info.TLS is %+v", info.TLS)
			}
			if name != "both" && info.Transport != runtime.TCP || name == "both" && device != "" && info.Transport != runtime.Verbs {
				t.Fatalf("connected over %s", info.Transport)
			}
			if ends[0].Transports == nil {
				wantText(t, info.Fallback, "TLS")
			}
			useAndClose(t, rt, c)
		})
	}
}

// tap keeps what is written.
type tap struct {
	net.Conn
	written bytes.Buffer
}

func (c *tap) Write(p []byte) (int, error) {
	c.written.Write(p)
	return c.Conn.Write(p)
}

func TestTCPTransportStaysInsideTLS(t *testing.T) {
	for _, secure := range []bool{false, true} {
		cfg := testenv.Software()[0]
		rt, server := newRuntime(t, cfg), newRuntime(t, cfg)
		near, far := tcpSockets(t)
		tapped := &tap{Conn: near}
		if near = tapped; secure {
			near, far = tlsOver(tapped, far)
		}
		startServer(t, server, server.NewListener(listenerOf(far)))
		c, err := rt.Client(testenv.Context(t), near)
		check(t, err)
		useAndClose(t, rt, c)
		if seen := bytes.Contains(tapped.written.Bytes(), noise(0, roundSizes[0])); seen == secure || tapped.written.Len() < 2*scratchSize {
			t.Fatalf("with TLS %v, %d bytes were written, and a message was readable: %v", secure, tapped.written.Len(), seen)
		}
	}
}

// answer is a server that sends reply to its one client, and then waits for it to leave.
func answer(t *testing.T, reply []byte) string {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	check(t, err)
	var wg sync.WaitGroup
	wg.Go(func() {
		if c, err := l.Accept(); err == nil {
			_, _ = c.Write(reply)
			_, _ = io.Copy(io.Discard, c)
			_ = c.Close()
		}
	})
	t.Cleanup(func() {
		_ = l.Close()
		wg.Wait()
	})
	return l.Addr().String()
}

func TestDiallingSomethingElse(t *testing.T) {
	cfg := testenv.Software()[0]
	cfg.PeerTimeout = time.Second
	rt, server := newRuntime(t, cfg), newRuntime(t, testenv.Software()[0])
	web := httptest.NewServer(http.NotFoundHandler())
	defer web.Close()
	secured, err := listenMaybeTLS(server, true)
	check(t, err)
	newer := wire.Hello{Oldest: 7, Newest: 9, Transports: []wire.Transport{wire.TCP}}
	g := together{T: t}
	for name, c := range map[string]struct{ addr, text string }{
		"ssh":     {answer(t, []byte("SSH-2.0-x\r\n")), "not Verbena"},
		"http":    {web.Listener.Addr().String(), "Verbena"},
		"silent":  {answer(t, nil), "silent for 1s"},
		"version": {answer(t, append([]byte(wire.Magic), newer.Encode()...)), "versions 7 to 9"},
		"tls":     {secured.Addr().String(), "TLS at both ends"},
	} {
		g.run(name, func(t *testing.T) {
			_, err := rt.Dial(testenv.Context(t), c.addr)
			wantText(t, err, c.text)
			if errors.Is(err, io.EOF) {
				t.Fatalf("%v looks like an orderly end", err)
			}
		})
	}
	g.Wait()
	_, err = rt.Dial(testenv.Within(t, 20*time.Millisecond), answer(t, nil))
	wantError(t, err, context.DeadlineExceeded)
	wantNoMemory(t, rt)
}

func goMemory() int64 {
	var m goruntime.MemStats
	goruntime.GC()
	goruntime.GC() // for what pools held
	goruntime.ReadMemStats(&m)
	return int64(m.HeapAlloc + m.StackInuse)
}

// No stranger times out during the test, so a real peer that waited for one would hang.
func TestStrangersCostLittleAndDelayNobody(t *testing.T) {
	const each, budget = 100, 48 << 10
	testenv.Each(t, func(t *testing.T, cfg runtime.Config) {
		cfg.PeerTimeout = time.Hour
		rt, server := newRuntime(t, cfg), newRuntime(t, cfg)
		addr, before := startServer(t, server, listen(t, server)), goMemory()
		visit := func(opening []byte) net.Conn {
			c, err := net.Dial("tcp", addr)
			check(t, err)
			t.Cleanup(func() { _ = c.Close() })
			_, _ = c.Write(opening) // it may be turned away first
			return c
		}
		var refused []net.Conn
		for i := range each {
			visit(nil)
			visit([]byte(wire.Magic[:3]))
			visit([]byte(wire.Magic + "\x00\x08 and the rest of 2,048 bytes never comes"))
			refused = append(refused,
				visit([]byte("GET / HTTP/1.1\r\n\r\n")), visit(noise(i, 4096)), visit([]byte(wire.Magic+"\xff\xff")))
		}
		for _, c := range refused {
			check(t, c.SetDeadline(time.Now().Add(testenv.Patience)))
			if n, err := c.Read(make([]byte, 1)); n > 0 || errors.Is(err, os.ErrDeadlineExceeded) {
				t.Fatalf("a stranger read %d bytes and %v, and was not turned away", n, err)
			}
		}
		if s, grown := server.Stats(), goMemory()-before; s != (runtime.Stats{}) || grown > 3*each*budget {
			t.Fatalf("%d waiting strangers cost %d bytes, and %+v", 3*each, grown, s)
		}
		useAndClose(t, rt, dial(t, rt, addr))
		wantNoMemory(t, server)
	})
}
