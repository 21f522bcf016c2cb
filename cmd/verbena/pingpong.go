package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"math"
	"slices"
	"strings"
	"time"

	"github.com/verbena-rdma/verbena/rdma"
)

const pingpongHelp = `Usage: verbena pingpong rc|uc|ud|dc [flags]        a server, for one client
       verbena pingpong rc|uc|ud|dc [flags] HOST   a client of the server on HOST

Times round trips on one kind of queue pair. The other end is another verbena, or
rdma-core's ibv_rc_pingpong, ibv_uc_pingpong or ibv_ud_pingpong. Both ends need
the same -s, -m and -n. On soft0 they must be one user's processes on one host.

  -p, --port N       TCP port on which addresses are swapped (default 18515)
  -d, --ib-dev NAME  device (default: the best active one, soft0 if there is no other)
  -i, --ib-port N    port of the device (default 1)
  -s, --size N       bytes in a message (default 4096; for ud 1024, and at most the MTU)
  -m, --mtu N        path MTU: 256, 512, 1024, 2048 or 4096 (default 1024; for ud the port's)
  -r, --rx-depth N   receives to post at a time (default 500)
  -n, --iters N      round trips (default 1000)
  -l, --sl N         service level (default 0)
  -e, --events       sleep on completion events instead of polling (soft0 always does)
  -g, --gid-idx N    index of the local GID (default: the recommended one)
  -c, --chk          check the data; give it to both ends
      --timeout D    give up when the peer is silent for so long (default 5s)
`

var services = map[string]rdma.QPType{"rc": rdma.RC, "uc": rdma.UC, "ud": rdma.UD, "dc": rdma.DC}

type pingpongOptions struct {
	service rdma.QPType
	host    string // "" for the server
	device  string

	tcpPort, port, size, mtu, depth, iters, level int

	gidIndex      *int
	events, check bool
	timeout       time.Duration
}

func parsePingpong(args []string, out io.Writer) (o pingpongOptions, err error) {
	var fs flag.FlagSet
	var gidIndex int
	numbers := []struct {
		short, long      string
		value            *int
		preset, min, max int
	}{
		{"p", "port", &o.tcpPort, 18515, 0, math.MaxUint16},
		{"i", "ib-port", &o.port, 1, 1, math.MaxUint8},
		{"s", "size", &o.size, 4096, 0, math.MaxInt32},
		{"m", "mtu", &o.mtu, 1024, 256, 4096},
		{"r", "rx-depth", &o.depth, 500, 1, math.MaxInt32},
		{"n", "iters", &o.iters, 1000, 1, math.MaxInt32},
		{"l", "sl", &o.level, 0, 0, 15},
		{"g", "gid-idx", &gidIndex, 0, 0, math.MaxInt32},
	}
	for _, n := range numbers {
		fs.IntVar(n.value, n.short, n.preset, "")
		fs.IntVar(n.value, n.long, n.preset, "")
	}
	fs.StringVar(&o.device, "d", "", "")
	fs.BoolVar(&o.events, "e", false, "")
	fs.BoolVar(&o.check, "c", false, "")
	for short, long := range map[string]string{"d": "ib-dev", "e": "events", "c": "chk"} {
		fs.Var(fs.Lookup(short).Value, long, "")
	}
	fs.DurationVar(&o.timeout, "timeout", 5*time.Second, "")
	operands, err := parseFlags(&fs, splitShortFlags(&fs, args), 2, pingpongHelp, out)
	if err != nil {
		return o, err
	}
	for _, n := range numbers {
		if *n.value < n.min || *n.value > n.max {
			return o, usagef("-%s (--%s) is %d, outside %d to %d", n.short, n.long, *n.value, n.min, n.max)
		}
	}
	operands = append(operands, "", "")
	service, known := services[strings.ToLower(operands[0])]
	switch {
	case !known:
		return o, usagef("the first argument must be rc, uc, ud or dc, not %q", operands[0])
	case o.mtu&(o.mtu-1) != 0:
		return o, usagef("-m (--mtu) is %d, not 256, 512, 1024, 2048 or 4096", o.mtu)
	case o.timeout <= 0:
		return o, usagef("--timeout must be positive")
	}
	o.service, o.host = service, strings.Trim(operands[1], "[]")

	given := func(names ...string) (found bool) {
		fs.Visit(func(f *flag.Flag) { found = found || slices.Contains(names, f.Name) })
		return found
	}
	if given("g", "gid-idx") {
		o.gidIndex = &gidIndex
	}
	if service == rdma.UD && !given("s", "size") {
		o.size = 1024
	}
	if service == rdma.UD && !given("m", "mtu") {
		o.mtu = 0
	}
	return o, nil
}

func runPingpong(ctx context.Context, args []string, out io.Writer) (err error) {
	o, err := parsePingpong(args, out)
	if err != nil {
		return err
	}
	p := &player{pingpongOptions: o}
	defer func() { err = errors.Join(err, p.close()) }()
	if err := p.open(); err != nil {
		return err
	}
	fmt.Fprintf(out, "  device:         %v port %d, %v\n  local address:  %v\n", p.dev, p.port, p.service, p.local)
	socket, err := o.meet(ctx, out)
	if err != nil {
		return err
	}
	defer socket.Close()
	peer, err := o.swapAddresses(socket, p.local, p.connect)
	if err != nil {
		return err
	}
	fmt.Fprintf(out, "  remote address: %v\n", peer)

	took, err := p.play(ctx)
	if err != nil {
		return err
	}
	o.linger(socket)
	bytes, seconds := 2*int64(o.size)*int64(o.iters), took.Seconds()
	fmt.Fprintf(out, "%d bytes in %.2f seconds = %.2f Mbit/sec\n", bytes, seconds, float64(bytes)*8/1e6/seconds)
	fmt.Fprintf(out, "%d iters in %.2f seconds = %.2f usec/iter\n", o.iters, seconds, seconds*1e6/float64(o.iters))
	return nil
}
