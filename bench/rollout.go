package main

import (
	"bytes"
	"context"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/peer"

	"github.com/verbena-rdma/verbena/bench/internal/report"
	"github.com/verbena-rdma/verbena/internal/perf"
	"github.com/verbena-rdma/verbena/mr"
	"github.com/verbena-rdma/verbena/pollers"
	"github.com/verbena-rdma/verbena/runtime"
	"github.com/verbena-rdma/verbena/stream"
)

func rolloutCases() (cases []benchmark) {
	values := job{
		Program: "values", Poll: pollers.Sleep, Spec: perf.Spec{Op: perf.RPC, Size: 4 * mib},
		Statistic: bandwidth, Duration: 200 * time.Millisecond, Env: []string{"GOGC=400"},
	}
	for t, target := range []report.Target{atLeast(3), {}} {
		cases = append(cases, benchmark{
			name: string(onHost[t]) + "/grpc-values", headline: t == 0, title: "4 MiB values by gRPC with ConnOf, sleeping", unit: report.Bandwidth, target: target,
			method: "Mean bandwidth of unary calls, one at a time, that each fill the caller's buffer: by Lend, a write, Finish and Wait, or " +
				"from the reply. grpc-go has fixed windows, stream workers, no TLS, and a codec that copies once. All processes have GOGC=400.",
			ours: values.with(func(j *job) { j.Transport = onHost[t] }), peerName: "tuned grpc-go over TCP", peer: values,
		})
	}
	for _, c := range []struct {
		name, title string
		op          perf.Op
	}{{"tcp/share", "on one connection", perf.RPC}, {"tcp/share-connect", "each on a new connection", perf.Echo}} {
		web := job{Program: "web", Spec: perf.Spec{Op: c.op}, Statistic: meanTime}
		cases = append(cases, benchmark{
			name: c.name, headline: c.op == perf.RPC, title: "a plain client through Share, requests " + c.title, unit: report.Nanoseconds, target: atMost(1.05),
			method: "Means of small requests by net/http, one at a time. Only the server's listener differs.",
			ours:   web.with(func(j *job) { j.Program = "web-shared" }), peerName: "without Share", peer: web,
		})
	}
	return cases
}

// fillValue gives both processes the same bytes.
func fillValue(p []byte) []byte {
	_, _ = rand.NewChaCha8([32]byte{}).Read(p)
	return p
}

// serveValues answers an empty request with the value, and writes it through any other, which is a token.
func serveValues(w *worker) {
	if w.rt == nil { // the peer's value is in a region too
		w.rt = must(runtime.New(runtime.Config{Transports: onHost, Poll: w.Poll}))
	}
	region, l := must(w.rt.Alloc(w.Spec.Size)), w.listenPlain()
	if w.Transport != "" {
		l = stream.Share(w.rt, l)
	}
	value := fillValue(region.Bytes())
	w.serveMethod(l, func(_ any, ctx context.Context, decode func(any) error, _ grpc.UnaryServerInterceptor) (any, error) {
		var token []byte
		if err := decode(&token); err != nil || len(token) == 0 {
			return &value, err
		}
		caller, _ := peer.FromContext(ctx)
		conn := stream.ConnOf(caller.Addr)
		buf, err := conn.Borrow(token)
		if err != nil {
			return nil, err
		}
		conn.WriteAsync(ctx, buf, region)
		return new([]byte), conn.Finish(ctx, buf)
	})
}

// fetching is a workload that fills buf again and again.
func fetching(buf []byte, fetch func() error) perf.Workload {
	return repeating(fetch, func() error {
		defer clear(buf)
		if !bytes.Equal(buf, fillValue(make([]byte, len(buf)))) {
			return perf.ErrCorrupt
		}
		return nil
	})
}

func connectValues(w *worker) measurer {
	if w.Transport == "" {
		client, buf := w.dialGRPC(w.netDial), make([]byte, w.Spec.Size)
		return w.timing(fetching(buf, func() error { return client.Invoke(w.ctx, grpcMethod, new([]byte), new(buf[:0])) }))
	}
	buf, conn := must(w.rt.Alloc(w.Spec.Size)), w.dial(w.Server[0])
	client := w.dialGRPC(func(context.Context, string) (net.Conn, error) { return stream.New(conn), conn.Err() })
	return w.timing(fetching(buf.Bytes(), func() error {
		lease, err := conn.Lend(w.ctx, buf, mr.Write, 0)
		if err == nil {
			err = client.Invoke(w.ctx, grpcMethod, new([]byte(lease.Token())), new([]byte))
		}
		if err != nil {
			return err
		}
		return lease.Wait(w.ctx)
	}))
}

func serveWeb(w *worker) {
	l := w.listenPlain()
	if w.Program == "web-shared" {
		l = stream.Share(must(runtime.New(runtime.Config{})), l)
	}
	page := fillValue(make([]byte, small))
	show := func(out http.ResponseWriter, _ *http.Request) { _, _ = out.Write(page) }
	go func() { w.complain(http.Serve(l, http.HandlerFunc(show))) }()
}

// connectWeb keeps its connection for perf.RPC, and for no other op.
func connectWeb(w *worker) measurer {
	client := http.Client{Transport: &http.Transport{DisableKeepAlives: w.Spec.Op != perf.RPC}}
	page := make([]byte, small)
	return w.timing(fetching(page, func() error {
		resp, err := client.Get("http://" + w.Server[0])
		if err != nil {
			return err
		}
		_, err = io.ReadFull(resp.Body, page)
		return errors.Join(err, resp.Body.Close())
	}))
}
