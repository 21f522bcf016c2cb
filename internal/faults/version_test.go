package faults

import (
	"fmt"
	"io"
	"net"
	"strings"
	"testing"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/verbena-rdma/verbena/internal/testenv"
	"github.com/verbena-rdma/verbena/internal/wire"
	"github.com/verbena-rdma/verbena/runtime"
)

func TestPeerOfVersion1IsToldAndNamed(t *testing.T) {
	const both = "the peer speaks protocol version 1 and this side speaks version 2"
	old := wire.Hello{
		Oldest: 1, Newest: 1, ID: 1, MaxMessageSize: 1, PeerTimeout: time.Hour, Transports: []wire.Transport{wire.Verbs, wire.SHM, wire.TCP},
	}
	opening := append([]byte(wire.Magic), old.Encode()...)
	testenv.Each(t, func(t *testing.T, cfg runtime.Config) {
		core, logs := observer.New(zap.WarnLevel)
		cfg.Logger = zap.New(core)
		rt := newRuntime(t, cfg)
		_, err := rt.Dial(testenv.Context(t), answer(t, opening))
		wantText(t, err, both)

		sock, err := net.Dial("tcp", listen(t, rt).Addr().String())
		check(t, err)
		defer sock.Close()
		_, err = sock.Write(opening)
		check(t, err)
		reply, err := io.ReadAll(sock)
		check(t, err)
		if h, err := wire.DecodeHello(reply[len(wire.Magic)+2:]); err != nil || h.Oldest != 2 || h.Newest != 2 {
			t.Fatalf("the listener answered %+v, %v", h, err)
		}
		eventually(t, "the listener warns", func() bool { return logs.Len() > 0 })
		if entry := fmt.Sprint(logs.All()[0].ContextMap()); !strings.Contains(entry, both) {
			t.Fatalf("it logged %s", entry)
		}
	})
}
