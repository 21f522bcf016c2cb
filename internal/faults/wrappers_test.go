package faults

import (
	"crypto/tls"
	"net"
	"strings"
	"testing"

	"golang.org/x/net/netutil"

	"github.com/verbena-rdma/verbena/internal/testenv"
	"github.com/verbena-rdma/verbena/runtime"
)

type (
	embedsConn    struct{ net.Conn }
	embedsTLS     struct{ *tls.Conn }
	embedsValue   struct{ embedsConn }
	embedsPointer struct{ *embedsConn }

	// hidden shows nothing of what it wraps.
	secret interface{ net.Conn }
	hidden struct{ secret }

	hasNetConn struct{ hidden }
	hasUnwrap  struct{ hidden }
	endless    struct{ net.Conn }

	// hasOther knows a TLS socket that is not the one that it wraps.
	hasOther struct {
		Other net.Conn
		hidden
	}
)

func (c hasNetConn) NetConn() net.Conn { return c.secret }
func (c hasUnwrap) Unwrap() net.Conn   { return c.secret }
func (c endless) Unwrap() net.Conn     { return c }

func limited(c net.Conn) net.Conn {
	c, _ = netutil.LimitListener(listenerOf(c), 1).Accept()
	return c
}

func TestWrappedSocketsGetVerbsOnlyByName(t *testing.T) {
	type wrapper struct {
		wrap  func(net.Conn) net.Conn
		shows bool // the TLS beneath it
	}
	wrappers := map[string]wrapper{
		"LimitListener": {limited, true},
		"embedded":      {func(c net.Conn) net.Conn { return embedsConn{c} }, true},
		"by value":      {func(c net.Conn) net.Conn { return embedsValue{embedsConn{c}} }, true},
		"by pointer":    {func(c net.Conn) net.Conn { return &embedsPointer{&embedsConn{c}} }, true},
		"NetConn":       {func(c net.Conn) net.Conn { return hasNetConn{hidden{c}} }, true},
		"Unwrap":        {func(c net.Conn) net.Conn { return limited(hasUnwrap{hidden{limited(c)}}) }, true},
		"hidden":        {func(c net.Conn) net.Conn { return hidden{c} }, false},
		"endless":       {func(c net.Conn) net.Conn { return endless{c} }, false},
		"other":         {func(c net.Conn) net.Conn { return hasOther{c, hidden{c}} }, false},
		"tls.Conn": {func(c net.Conn) net.Conn {
			if secure, ok := c.(*tls.Conn); ok {
				return embedsTLS{secure}
			}
			return &embedsConn{c}
		}, true},
	}
	device := testenv.Device()
	t.Setenv("VERBENA_TRANSPORTS", "verbs,tcp")
	implied := newRuntime(t, runtime.Config{Device: device})
	named := newRuntime(t, runtime.Config{Device: device, Transports: []runtime.Transport{runtime.Verbs, runtime.TCP}})
	connect := func(t *testing.T, dialler, server *runtime.Runtime, near, far net.Conn) [2]runtime.Info {
		l := server.NewListener(listenerOf(far))
		defer l.Close()
		c, err := dialler.Client(testenv.Context(t), near)
		check(t, err)
		accepted, err := l.Accept(testenv.Context(t))
		check(t, err)
		check(t, c.Close())
		check(t, accepted.Close())
		return [...]runtime.Info{c.Info(), accepted.Info()}
	}
	for name, w := range wrappers {
		t.Run(name, func(t *testing.T) {
			for _, secure := range []bool{false, true} {
				near, far := tcpSockets(t)
				if secure {
					near, far = tlsOver(near, far)
				}
				for _, info := range connect(t, implied, implied, w.wrap(near), w.wrap(far)) {
					found, why := secure && w.shows, "may encrypt"
					if found {
						why = "this socket's TLS"
					}
					wantText(t, info.Fallback, why, "name Verbs in Config.Transports")
					if info.Transport != runtime.TCP || (info.TLS != nil) != found || found && len(info.TLS.PeerCertificates) != 1 {
						t.Fatalf("with TLS %v, got %+v", secure, info)
					}
				}
			}
		})
	}

	// Without a device, verbs is at least tried.
	near, far := tcpSockets(t)
	bare := connect(t, implied, implied, near, far)
	near, far = tcpSockets(t)
	for _, info := range [...]runtime.Info{bare[0], connect(t, named, named, hidden{near}, hidden{far})[0]} {
		if device != "" && info.Transport != runtime.Verbs || info.Fallback != nil && strings.Contains(info.Fallback.Error(), "bypass") {
			t.Fatalf("got %+v", info)
		}
	}
}
