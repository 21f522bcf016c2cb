package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"sync"
	"time"

	"github.com/verbena-rdma/verbena/internal/perf"
	"github.com/verbena-rdma/verbena/runtime"
)

const (
	perfDialTimeout = 30 * time.Second
	// perfMessageLimit leaves room for a call's header beside the largest size.
	perfMessageLimit = perf.MaxSize + 4<<10
)

func runPerf(ctx context.Context, args []string, out io.Writer) error {
	o, err := parsePerf(args, out)
	if err != nil {
		return err
	}
	if info, err := os.Stderr.Stat(); err == nil && info.Mode()&os.ModeCharDevice != 0 {
		o.progress = os.Stderr
	}
	return o.run(ctx, out)
}

func (o perfOptions) run(ctx context.Context, out io.Writer) error {
	o.config.MaxMessageSize = perfMessageLimit
	if o.dial != "" {
		return o.client(ctx, o.dial, out)
	}
	rt, err := runtime.New(o.config)
	if err != nil {
		return err
	}
	defer rt.Close()
	l, err := rt.Listen(cmp.Or(o.listen, "127.0.0.1:0"))
	if err != nil {
		return err
	}
	if o.listen != "" {
		fmt.Fprintln(out, "listening on", l.Addr())
		return servePerf(ctx, rt, l)
	}
	var server sync.WaitGroup
	defer server.Wait()
	defer l.Close()
	server.Go(func() { _ = servePerf(ctx, rt, l) }) // the client learns of each failure
	return o.client(ctx, l.Addr().String(), out)
}

// servePerf serves one client, which makes a connection for each test. It holds
// another throughout, and closes that unused when it has finished.
func servePerf(ctx context.Context, rt *runtime.Runtime, l *runtime.Listener) error {
	var tests sync.WaitGroup
	defer tests.Wait()
	defer l.Close()
	ctx, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	for {
		conn, err := l.Accept(ctx)
		if errors.Is(context.Cause(ctx), io.EOF) {
			return nil
		} else if err != nil {
			return cmp.Or(context.Cause(ctx), err)
		}
		tests.Go(func() {
			if err := perf.Serve(ctx, rt, conn); err != nil {
				stop(err)
			}
		})
	}
}

// perfClient measures against one server.
type perfClient struct {
	perfOptions
	rt    *runtime.Runtime
	addr  string
	info  runtime.Info
	rails *perfRails
}

func (o perfOptions) client(ctx context.Context, addr string, out io.Writer) error {
	rt, err := runtime.New(o.config)
	if err != nil {
		return err
	}
	defer rt.Close()
	c := perfClient{perfOptions: o, rt: rt, addr: addr}
	session, err := c.connect(ctx)
	if _, ofSocket := errors.AsType[*net.OpError](err); ofSocket {
		return fmt.Errorf("%w; start 'verbena perf -listen ADDR' there first", err)
	} else if err != nil {
		return err
	}
	c.info = session.Info()

	sweep := newSweep(o, c.info, out)
	c.rails = &sweep.Rails
	for _, size := range o.sizes {
		row, err := c.measure(ctx, size)
		c.showProgress("")
		if err != nil {
			return fmt.Errorf("%s of %d bytes: %w", o.operation, size, err)
		}
		sweep.add(row)
	}
	return sweep.finish()
}

func (c perfClient) connect(ctx context.Context) (*runtime.Conn, error) {
	ctx, cancel := context.WithTimeout(ctx, perfDialTimeout)
	defer cancel()
	return c.rt.Dial(ctx, c.addr)
}

// showProgress overwrites the progress line.
func (c perfClient) showProgress(text string) { fmt.Fprint(c.progress, "\r\x1b[K", text) }

func (c perfClient) measure(ctx context.Context, size int) (perfRow, error) {
	ops := perfOperations[c.operation]
	c.showProgress(fmt.Sprintf("%d bytes of up to %d: latency", size, c.sizes[len(c.sizes)-1]))
	latency, err := c.test(ctx, perf.Spec{Op: ops.latency, Size: size}, perf.Latency)
	if err != nil {
		return perfRow{}, err
	}
	fmt.Fprint(c.progress, ", bandwidth")
	throughput, err := c.test(ctx, perf.Spec{Op: ops.throughput, Size: size, Depth: c.depth}, perf.Throughput)
	return newPerfRow(size, latency, throughput), err
}

func (c perfClient) test(ctx context.Context, spec perf.Spec, loop func(perf.Workload, time.Duration, int) (perf.Result, error)) (perf.Result, error) {
	conn, err := c.connect(ctx)
	if err != nil {
		return perf.Result{}, err
	}
	if info := conn.Info(); info.Transport != c.info.Transport {
		return perf.Result{}, fmt.Errorf("the transport changed from %s to %s: %w", c.info.Transport, info.Transport, cmp.Or(info.Fallback, c.info.Fallback))
	}
	test, err := perf.Open(ctx, c.rt, conn, spec)
	if err != nil {
		return perf.Result{}, err
	}
	result, err := loop(test.Workload, c.duration, spec.Unit())
	c.rails.add(conn.Rails())
	return result, cmp.Or(err, test.Close())
}
