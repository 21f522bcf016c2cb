package main

import (
	"context"
	_ "embed"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/ebitengine/purego"
)

//go:embed standin/verbs.c
var standInSource string

const libraryVariable = "VERBENA_LIBIBVERBS"

// withStandIn is a job whose libibverbs is the stand-in.
type withStandIn job

func (w withStandIn) start(ctx context.Context, s *settings, profile string) (*runner, error) {
	dir, err := os.MkdirTemp("", "verbena-bench")
	if err != nil {
		return nil, err
	}
	library := filepath.Join(dir, "standin.so")
	cc := command(ctx, []string{"cc", "-O2", "-Wall", "-shared", "-fPIC", "-o", library, "-xc", "-"})
	cc.Stdin = strings.NewReader(standInSource)
	defer func() { _ = os.RemoveAll(dir) }() // a process that is ready has loaded it
	if out, err := cc.CombinedOutput(); err != nil {
		return nil, errors.Join(fmt.Errorf("the stand-in does not compile (%w); install gcc and libibverbs-dev", err), errors.New(string(out)))
	}
	w.Env = []string{libraryVariable + "=" + library}
	return job(w).start(ctx, s, profile)
}

// counter is a function of the stand-in's that returns a count.
type counter struct {
	fn   uintptr
	args []uintptr // as many as a post or a poll has; reused, as Verbena reuses its own
	want uintptr
}

func newCounter(name string) (*counter, error) {
	fn, err := lookUp(os.Getenv(libraryVariable), name)
	return &counter{fn: fn, args: make([]uintptr, 3)}, err
}

func (c *counter) Check() error {
	if got, _, _ := purego.SyscallN(c.fn, c.args...); got != c.want {
		return fmt.Errorf("the stand-in counted %d operations, not %d", got, c.want)
	}
	return nil
}

// standInWrites move no bytes, so they are checked by their number.
type standInWrites struct {
	*counter
	write func(n int) error
}

func (w standInWrites) Do(n int) error {
	w.want += uintptr(n)
	return w.write(n)
}

// connectStandIn runs both ends, since the stand-in's device reaches only its own process.
func connectStandIn(ctx context.Context, j job) (_ measurer, err error) {
	if j.Server, err = serveVerbena(ctx, j); err != nil {
		return nil, err
	}
	rt, err := j.newRuntime()
	if err != nil {
		return nil, err
	}
	test, err := j.openTest(ctx, rt)
	if err != nil {
		return nil, err
	}
	writes, err := newCounter("standin_writes")
	return j.timing(standInWrites{writes, test.Do}), err
}

type bareCalls struct{ *counter }

func (w bareCalls) Do(n int) error {
	for range n {
		purego.SyscallN(w.fn, w.args...)
	}
	w.want += uintptr(n)
	return nil
}

func (w bareCalls) Check() error {
	w.want++ // asking is a call too
	return w.counter.Check()
}

func connectPurego(_ context.Context, j job) (measurer, error) {
	calls, err := newCounter("standin_call")
	return j.timing(bareCalls{calls}), err
}
