package runtime_test

import (
	"crypto/tls"
	"errors"
	"io"
	"net"
	"testing"

	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/verbena-rdma/verbena/runtime"
)

func TestPanicInATLSCallbackEndsOnlyItsHandshake(t *testing.T) {
	core, logs := observer.New(zap.ErrorLevel)
	rt, err := runtime.New(runtime.Config{Logger: zap.New(core)})
	check(t, err)
	defer rt.Close()
	socket, err := net.Listen("tcp", "127.0.0.1:0")
	check(t, err)
	rt.NewListener(tls.NewListener(socket, &tls.Config{GetCertificate: func(*tls.ClientHelloInfo) (*tls.Certificate, error) { panic("planned") }}))

	const clients = 3
	for range clients {
		if _, err := tls.Dial("tcp", socket.Addr().String(), nil); !errors.Is(err, io.EOF) {
			t.Fatalf("a client got %v, and no hang-up", err)
		}
	}
	if n := logs.FilterField(zap.String("panic", "planned")).Len(); n != clients {
		t.Fatalf("%d of %d panics were logged", n, clients)
	}
}
