// Command rping is rdma-core's rping in Go, and either end can be the C program.
// It connects through rdma_cm, so it needs a device of the kernel's: RoCE,
// InfiniBand or iWARP.
//
//	rping -s -a 192.0.2.1
//	rping -c -a 192.0.2.1 -C 10 -v -V
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"math"
	"net"
	"net/netip"
	"os"
	"strings"
)

// The sizes that the C program allows.
const minSize, maxSize = 26, 1<<16 - 1

type options struct {
	server, client    bool
	host              string
	port, count, size int
	validate, verbose bool
	out               io.Writer
}

func main() { os.Exit(run(context.Background(), os.Args[1:], os.Stdout, os.Stderr)) }

func run(ctx context.Context, args []string, stdout, stderr io.Writer) (exitCode int) {
	o := options{out: stdout}
	switch err := o.parse(args); {
	case errors.Is(err, flag.ErrHelp):
		return 0
	case err != nil:
		fmt.Fprintf(stderr, "rping: %v\nRun 'rping -h' for its usage.\n", err)
		return 2
	}
	role := o.ping
	if o.server {
		role = o.serve
	}
	addr, err := o.resolve(ctx)
	if err == nil {
		err = role(ctx, addr)
	}
	if err != nil {
		fmt.Fprintln(stderr, "rping:", err)
		return 1
	}
	return 0
}

func (o *options) parse(args []string) error {
	var fs flag.FlagSet
	fs.BoolVar(&o.server, "s", false, "be the server, for one client")
	fs.BoolVar(&o.client, "c", false, "be the client")
	fs.StringVar(&o.host, "a", "", "the server's `address`, on its RDMA device's interface (a server's default: all)")
	fs.IntVar(&o.port, "p", 7174, "the server's `port`")
	fs.IntVar(&o.count, "C", 0, "how many `pings` the client makes (default: no end)")
	fs.IntVar(&o.size, "S", 64, "the `bytes` in the client's pings")
	fs.BoolVar(&o.validate, "V", false, "have the client check each echo")
	fs.BoolVar(&o.verbose, "v", false, "print each ping")
	fs.SetOutput(io.Discard)
	switch err := fs.Parse(splitSwitches(args)); {
	case errors.Is(err, flag.ErrHelp):
		fmt.Fprintln(o.out, "Usage: rping -s [-a address] [flags]\n       rping -c -a address [flags]")
		fs.SetOutput(o.out)
		fs.PrintDefaults()
		return err
	case err != nil:
		return err
	case fs.NArg() > 0:
		return fmt.Errorf("unexpected argument %q", fs.Arg(0))
	case o.server == o.client:
		return errors.New("give either -s or -c")
	case o.client && o.host == "":
		return errors.New("a client needs the server's address, in -a")
	case o.size < minSize || o.size > maxSize:
		return fmt.Errorf("-S is %d, outside %d to %d", o.size, minSize, maxSize)
	case o.port < 0 || o.port > math.MaxUint16:
		return fmt.Errorf("-p is %d, outside 0 to %d", o.port, math.MaxUint16)
	case o.count < 0:
		return errors.New("-C must not be negative")
	}
	return nil
}

// splitSwitches reads -cvV as the C program does.
func splitSwitches(args []string) (split []string) {
	for _, arg := range args {
		for len(arg) > 2 && arg[0] == '-' && strings.IndexByte("scvV", arg[1]) >= 0 && arg[2] != '=' {
			split, arg = append(split, arg[:2]), "-"+arg[2:]
		}
		if len(arg) > 2 && arg[0] == '-' && strings.IndexByte("apCS", arg[1]) >= 0 && arg[2] != '=' {
			split, arg = append(split, arg[:2]), arg[2:]
		}
		split = append(split, arg)
	}
	return split
}

func (o *options) resolve(ctx context.Context) (netip.AddrPort, error) {
	addr, err := netip.ParseAddr(o.host)
	if err != nil && o.host != "" {
		found, err := net.DefaultResolver.LookupNetIP(ctx, "ip", o.host)
		if err != nil {
			return netip.AddrPort{}, err
		}
		addr = found[0]
	}
	return netip.AddrPortFrom(addr.Unmap(), uint16(o.port)), nil
}
