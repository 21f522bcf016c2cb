package stream_test

import (
	"bytes"
	"context"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"sync"
	"testing"

	"github.com/verbena-rdma/verbena/internal/testenv"
	"github.com/verbena-rdma/verbena/rdmatest"
	"github.com/verbena-rdma/verbena/runtime"
	"github.com/verbena-rdma/verbena/stream"
)

func TestHTTP(t *testing.T) {
	testenv.Each(t, func(t *testing.T, cfg runtime.Config) {
		client, server := rdmatest.Pair(t, cfg)
		for _, c := range []struct {
			name, proto string
			start       func(*httptest.Server)
		}{
			{"plain", "HTTP/1.1", (*httptest.Server).Start},
			{"TLS", "HTTP/1.1", (*httptest.Server).StartTLS},
			{"h2", "HTTP/2.0", func(s *httptest.Server) { s.EnableHTTP2 = true; s.StartTLS() }},
		} {
			t.Run(c.name, func(t *testing.T) {
				l, err := server.Runtime.Listen("127.0.0.1:0")
				check(t, err)
				s := &httptest.Server{Listener: stream.NewListener(l), Config: &http.Server{Handler: http.HandlerFunc(echoBody)}}
				c.start(s)
				defer s.Close()
				s.Client().Transport.(*http.Transport).DialContext = func(ctx context.Context, _, addr string) (net.Conn, error) {
					conn, err := client.Runtime.Dial(ctx, addr)
					if err != nil {
						return nil, err
					}
					return stream.New(conn), nil
				}
				var clients sync.WaitGroup
				for i := range 3 {
					clients.Go(func() {
						for _, size := range []int{0, 100, 400_000, 5000} {
							post(t, s, c.proto, testenv.Pattern(uint64(i), size))
						}
					})
				}
				clients.Wait()
			})
		}
	})
}

func echoBody(w http.ResponseWriter, r *http.Request) {
	if body, err := io.ReadAll(r.Body); err == nil {
		_, _ = w.Write(body)
	}
}

func post(t *testing.T, s *httptest.Server, proto string, body []byte) {
	resp, err := s.Client().Post(s.URL, "application/octet-stream", bytes.NewReader(body))
	if err != nil {
		t.Error(err)
		return
	}
	defer resp.Body.Close()
	if got, err := io.ReadAll(resp.Body); err != nil || !bytes.Equal(got, body) || resp.Proto != proto {
		t.Errorf("posted %d bytes, and got %d over %s with error %v", len(body), len(got), resp.Proto, err)
	}
}

func TestCloseEndsAccept(t *testing.T) {
	a, _ := rdmatest.Pair(t, testenv.Configs()[0])
	inner, err := a.Runtime.Listen("127.0.0.1:0")
	check(t, err)
	l := stream.NewListener(inner)
	accepted := inBackground(func() error { _, err := l.Accept(); return err })
	check(t, l.Close())
	wantError(t, <-accepted, net.ErrClosed)
}
