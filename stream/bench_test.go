package stream_test

import (
	"fmt"
	"io"
	"net"
	"testing"

	"github.com/verbena-rdma/verbena/internal/testenv"
)

func BenchmarkBulk(b *testing.B) {
	for _, size := range []int{4 << 10, 32 << 10, 128 << 10, 1 << 20} {
		b.Run(fmt.Sprintf("%dKiB/socket", size>>10), func(b *testing.B) {
			w, r := testenv.Sockets(b, "tcp", "127.0.0.1:0")
			bulk(b, w, r, size)
		})
		for _, cfg := range testenv.Configs() {
			b.Run(fmt.Sprintf("%dKiB/%s", size>>10, cfg.Transports[0]), func(b *testing.B) {
				w, r := pair(b, cfg)
				bulk(b, w, r, size)
			})
		}
	}
}

func bulk(b *testing.B, w, r net.Conn, size int) {
	defer r.Close()
	b.SetBytes(int64(size))
	b.ResetTimer()
	go func() {
		defer w.Close()
		p := testenv.Pattern(1, size)
		for range b.N {
			if _, err := w.Write(p); err != nil {
				return
			}
		}
	}()
	p := make([]byte, size)
	for range b.N {
		_, err := io.ReadFull(r, p)
		check(b, err)
	}
	b.StopTimer()
}

func BenchmarkRoundTrip(b *testing.B) {
	for _, cfg := range testenv.Configs() {
		b.Run(string(cfg.Transports[0]), func(b *testing.B) {
			near, far := pair(b, cfg)
			go func() { _, _ = io.Copy(far, far) }()
			p := make([]byte, 64)
			b.ReportAllocs()
			for b.Loop() {
				_, err := near.Write(p)
				check(b, err)
				_, err = io.ReadFull(near, p)
				check(b, err)
			}
		})
	}
}
