// Async-rpc makes 64 concurrent calls on one connection, then writes 1 MiB into
// the server's memory and reads it back.
//
// With no flags it runs both ends. To split it across hosts, run it with
// -listen :7471 on one, and with -dial thathost:7471 on the other.
package main

import (
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"flag"
	"fmt"
	"os"
	"sync"
	"time"

	"github.com/verbena-rdma/verbena/mr"
	"github.com/verbena-rdma/verbena/rpc"
	"github.com/verbena-rdma/verbena/runtime"
)

const (
	calls    = 64
	bulkSize = 1 << 20
)

func main() {
	listen := flag.String("listen", "", "serve one client on this `address`")
	dial := flag.String("dial", "", "be the client of the server at this `address`")
	flag.Parse()
	if *listen != "" && *dial != "" || flag.NArg() > 0 {
		fmt.Fprintln(os.Stderr, "async-rpc: give -listen, -dial or nothing")
		os.Exit(2)
	}
	if err := run(context.Background(), *listen, *dial); err != nil {
		fmt.Fprintln(os.Stderr, "async-rpc:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, listen, dial string) error {
	rt, err := runtime.New(runtime.Config{})
	if err != nil {
		return err
	}
	defer rt.Close()
	if dial != "" {
		return client(ctx, rt, dial)
	}
	l, err := rt.Listen(cmp.Or(listen, "127.0.0.1:0"))
	if err != nil {
		return err
	}
	if listen != "" {
		fmt.Println("listening on", l.Addr())
		return server(ctx, rt, l)
	}
	served := make(chan error, 1)
	go func() { served <- server(ctx, rt, l) }()
	err = client(ctx, rt, l.Addr().String())
	if err != nil {
		_ = l.Close()
	}
	return errors.Join(err, <-served)
}

// server answers one client: it turns text into upper case, and lends a buffer.
func server(ctx context.Context, rt *runtime.Runtime, l *runtime.Listener) error {
	conn, err := l.Accept(ctx)
	if errors.Is(err, runtime.ErrClosed) {
		return nil // the client failed, and says why
	} else if err != nil {
		return err
	}
	defer conn.Close()

	shared, err := rt.Alloc(bulkSize)
	if err != nil {
		return err
	}
	defer shared.Free()
	lease, err := conn.Lend(ctx, shared, mr.Read|mr.Write, 0)
	if err != nil {
		return err
	}
	s := rpc.NewServer(rpc.ServerConfig{})
	defer s.Close()
	s.Handle("upper", func(_ context.Context, text, reply []byte) ([]byte, error) {
		return append(reply, bytes.ToUpper(text)...), nil
	})
	s.Handle("token", func(_ context.Context, _, reply []byte) ([]byte, error) {
		return append(reply, lease.Token()...), nil
	})
	return s.ServeConn(conn)
}

func client(ctx context.Context, rt *runtime.Runtime, addr string) error {
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	c, err := rpc.Dial(ctx, rt, addr)
	if err != nil {
		return err
	}
	defer c.Close()
	conn, err := c.Conn(ctx)
	if err != nil {
		return err
	}
	info := conn.Info()
	fmt.Printf("transport %s, device %s\n", info.Transport, info.Device)
	if info.Fallback != nil {
		fmt.Println("not using", info.Fallback)
	}

	token, err := c.Call(ctx, "token", nil, nil)
	if err != nil {
		return err
	}
	remote, err := conn.Borrow(token)
	if err != nil {
		return err
	}
	if err := timed("64 concurrent calls", func() error { return callAll(ctx, c) }); err != nil {
		return err
	}
	return writeAndRead(ctx, rt, conn, remote)
}

// callAll makes each call from a goroutine of its own.
func callAll(ctx context.Context, c *rpc.Client) error {
	var callers sync.WaitGroup
	errs := make([]error, calls)
	for i := range calls {
		callers.Go(func() {
			reply, err := c.Call(ctx, "upper", fmt.Append(nil, "call ", i), nil)
			if err == nil && string(reply) != fmt.Sprint("CALL ", i) {
				err = fmt.Errorf("wrong reply %q", reply)
			}
			errs[i] = err
		})
	}
	callers.Wait()
	return cmp.Or(errs...)
}

// writeAndRead moves bulk data without the server's application taking part.
func writeAndRead(ctx context.Context, rt *runtime.Runtime, conn *runtime.Conn, remote mr.RemoteMemoryRegion) error {
	out, err := rt.Alloc(bulkSize)
	if err != nil {
		return err
	}
	defer out.Free()
	back, err := rt.Alloc(bulkSize)
	if err != nil {
		return err
	}
	defer back.Free()
	_, _ = rand.Read(out.Bytes())

	if err := timed("1 MiB Write", func() error { return conn.Write(ctx, remote, out) }); err != nil {
		return err
	}
	if err := timed("1 MiB Read", func() error { return conn.Read(ctx, remote, back) }); err != nil {
		return err
	}
	if !bytes.Equal(out.Bytes(), back.Bytes()) {
		return errors.New("the bytes read differ from those written")
	}
	fmt.Println("ok: the bytes read match those written")
	return nil
}

func timed(name string, step func() error) error {
	start := time.Now()
	if err := step(); err != nil {
		return fmt.Errorf("%s: %w", name, err)
	}
	fmt.Printf("%-20s %v\n", name, time.Since(start).Round(time.Microsecond))
	return nil
}
