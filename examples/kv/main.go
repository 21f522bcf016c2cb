// Kv is a cache server and its client, written to be copied.
//
//	kv serve [-addr ADDR] [-memory BYTES] [-debug ADDR]
//	kv put [-addr ADDR] KEY < VALUE
//	kv get [-addr ADDR] KEY
//	kv delete [-addr ADDR] KEY
//
// The server keeps its values in one region, the arena. A put, or a get of a large
// value, lends the client's buffer for the call, and the server moves the bytes. A
// client that gets a key often learns where its record is, and from then on reads it
// without the server's help. Every client can read the whole arena, so this suits
// clients that may all see every value.
package main

import (
	"context"
	"errors"
	"expvar"
	"flag"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/verbena-rdma/verbena/runtime"
)

const (
	usage        = "usage: kv serve [flags] | kv put|get|delete [flags] KEY; put reads the value from standard input"
	drainTimeout = 30 * time.Second
)

func main() {
	log.SetFlags(0)
	if err := run(os.Args[1:]); err != nil {
		log.Fatal("kv: ", err)
	}
}

func run(args []string) error {
	if len(args) == 0 {
		return errors.New(usage)
	}
	command, flags := args[0], flag.NewFlagSet("kv "+args[0], flag.ExitOnError)
	addr := flags.String("addr", "127.0.0.1:7471", "the server's `address`")
	switch command {
	case "serve":
		memory := flags.Int("memory", 64<<20, "`bytes` for values; on an RDMA device, ulimit -l must allow them")
		debug := flags.String("debug", "", "serve /debug/vars at this `address`")
		if _ = flags.Parse(args[1:]); flags.NArg() == 0 {
			return serve(*addr, *debug, *memory)
		}
	case "put", "get", "delete":
		timeout := flags.Duration("timeout", 30*time.Second, "how long to wait")
		if _ = flags.Parse(args[1:]); flags.NArg() == 1 {
			return request(command, *addr, flags.Arg(0), *timeout)
		}
	}
	return errors.New(usage)
}

func serve(addr, debugAddr string, memory int) error {
	stopping, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM, os.Interrupt)
	defer stop()
	// Values never travel in messages, so a client needs no room for large ones.
	rt, err := runtime.New(runtime.Config{MaxMessageSize: 2 * maxInline})
	if err != nil {
		return err
	}
	defer rt.Close()
	s, err := NewServer(rt, memory)
	if err != nil {
		return err
	}
	defer s.Close()

	if debugAddr != "" {
		expvar.Publish("verbena", expvar.Func(func() any { return rt.Stats() }))
		expvar.Publish("kv", expvar.Func(func() any { return s.Stats() }))
		l, err := net.Listen("tcp", debugAddr)
		if err != nil {
			return err
		}
		defer l.Close()
		go func() { _ = http.Serve(l, nil) }()
		fmt.Printf("statistics at http://%s/debug/vars\n", l.Addr())
	}

	l, err := rt.Listen(addr)
	if err != nil {
		return err
	}
	fmt.Println("listening on", l.Addr())
	served := make(chan error, 1)
	go func() { served <- s.Serve(l) }()
	select {
	case err := <-served:
		return err
	case <-stopping.Done():
	}

	stop() // a second signal kills the process
	ctx, cancel := context.WithTimeout(context.Background(), drainTimeout)
	defer cancel()
	if err := s.Shutdown(ctx); err != nil {
		return fmt.Errorf("draining: %w", err)
	}
	fmt.Println("drained")
	return nil
}

func request(command, addr, key string, timeout time.Duration) (err error) {
	var value []byte
	if command == "put" {
		if value, err = io.ReadAll(os.Stdin); err != nil {
			return err
		}
	}
	ctx, cancel := context.WithTimeout(context.Background(), timeout)
	defer cancel()
	rt, err := runtime.New(runtime.Config{})
	if err != nil {
		return err
	}
	defer rt.Close()
	c, err := Dial(ctx, rt, addr)
	if err != nil {
		return err
	}
	defer c.Close()

	switch command {
	case "put":
		return c.Put(ctx, key, value)
	case "delete":
		return c.Delete(ctx, key)
	}
	if value, err = c.Get(ctx, key); err == nil {
		_, err = os.Stdout.Write(value)
	}
	return err
}
