package main

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"time"
)

// tool is another project's benchmark program, run as a server and as its
// client. Each is given -p PORT, and the client then the loopback address.
type tool struct {
	Server, Client []string
	Isolated       bool // in a network namespace of its own
}

// start returns a runner that reads its figure from the client's output.
func (t tool) start(s *stage, env []string, cure string, parse func(string) (float64, error)) (runner, error) {
	if _, err := exec.LookPath(t.Client[0]); err != nil {
		return nil, fmt.Errorf("%s is not in PATH; %s", t.Client[0], cure)
	}
	var wrapper []string
	if t.Isolated {
		if wrapper = []string{"unshare", "-n"}; os.Geteuid() != 0 {
			wrapper = append(wrapper, "-r")
		}
		if out, err := command(s.ctx, append(wrapper, "true")).CombinedOutput(); err != nil {
			return nil, fmt.Errorf("%s fails (%w: %s); install util-linux, and be root or allow user namespaces", wrapper, err, out)
		}
	}
	p, err := s.spawn(job{Program: "tool", Tool: &t, Env: env}, wrapper...)
	return func() (sample, error) {
		r, err := p.ask(measure)
		if err != nil {
			return sample{}, err
		}
		value, err := parse(r.Output)
		return sample{value: value}, err
	}, err
}

func connectTool(w *worker) measurer {
	if w.Tool.Isolated {
		raiseLoopback()
	}
	return func() reply { return reply{Output: must(w.Tool.run(w.ctx))} }
}

func (t tool) run(ctx context.Context) (string, error) {
	port := freePort()
	flags := []string{"-p", strconv.Itoa(port)}
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	served := make(chan struct{})
	go func() {
		defer close(served)
		if _, err := output(ctx, slices.Concat(t.Server, flags)); err != nil {
			cancel(err)
		}
	}()
	for !listening(port) && ctx.Err() == nil {
		time.Sleep(5 * time.Millisecond)
	}
	text, err := output(ctx, slices.Concat(t.Client, flags, []string{"127.0.0.1"}))
	if err != nil {
		cancel(err)
	}
	<-served
	return text, context.Cause(ctx)
}

func output(ctx context.Context, args []string) (string, error) {
	out, err := command(ctx, args).CombinedOutput()
	if err != nil {
		err = fmt.Errorf("%s: %w\n%s", strings.Join(args, " "), err, out)
	}
	return string(out), err
}

func freePort() int {
	l := must(net.Listen("tcp", loopback))
	defer l.Close()
	return l.Addr().(*net.TCPAddr).Port
}

// listening asks the kernel, since these servers take a probe for their client.
func listening(port int) bool {
	const stateListen = "0A"
	for _, table := range []string{"/proc/net/tcp", "/proc/net/tcp6"} {
		text, _ := os.ReadFile(table)
		for line := range strings.Lines(string(text)) {
			if f := strings.Fields(line); len(f) > 3 && strings.HasSuffix(f[1], fmt.Sprintf(":%04X", port)) && f[3] == stateListen {
				return true
			}
		}
	}
	return false
}

// positive reads a figure that a tool printed.
func positive(field string) (float64, error) {
	v, err := strconv.ParseFloat(strings.TrimSpace(field), 64)
	if err == nil && !(v > 0) {
		err = errors.New("the figure is " + field)
	}
	return v, err
}
