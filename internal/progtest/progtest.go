// Package progtest runs programs for the tests of commands and examples.
package progtest

import (
	"bytes"
	"context"
	"io"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"sync"
	"testing"

	"github.com/verbena-rdma/verbena/internal/testenv"
)

const asProgram = "VERBENA_TEST_AS_PROGRAM"

// Main runs the tests, or main in a process that Self started.
func Main(m *testing.M, main func()) {
	if os.Getenv(asProgram) != "" {
		main()
		return
	}
	testenv.Main(m)
}

// Program is a running program. It is stopped when the test ends.
type Program struct {
	t    *testing.T
	name string
	stop context.CancelFunc
	done chan struct{}
	code int

	mu     sync.Mutex
	output bytes.Buffer
}

// Func is a program's main function, which returns its exit code.
type Func func(ctx context.Context, args []string, stdout, stderr io.Writer) int

// Call runs a program in this process, which in the lab is much quicker than
// starting one. The command line is split at spaces.
func Call(t *testing.T, main Func, line string) *Program {
	ctx, stop := context.WithCancel(testenv.Context(t))
	p := &Program{t: t, name: line, stop: stop, done: make(chan struct{})}
	go func() {
		defer close(p.done)
		p.code = main(ctx, strings.Fields(line), p, p)
	}()
	t.Cleanup(p.Kill)
	return p
}

// Start runs a command line as a process.
func Start(t *testing.T, line string) *Program {
	return Call(t, func(ctx context.Context, args []string, out, _ io.Writer) int {
		cmd := exec.CommandContext(ctx, args[0], args[1:]...)
		cmd.Stdout, cmd.Stderr = out, out
		if err := cmd.Run(); err != nil {
			_, _ = io.WriteString(out, err.Error())
		}
		return cmd.ProcessState.ExitCode()
	}, line)
}

// Self returns the start of a command line that runs the program under test.
func Self(t *testing.T) string {
	self, err := os.Executable()
	testenv.Check(t, err)
	return "env " + asProgram + "=1 " + self + " "
}

// Write collects the program's output.
func (p *Program) Write(b []byte) (int, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.output.Write(b)
}

// Output is what the program has printed so far, on both streams.
func (p *Program) Output() string {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.output.String()
}

// Await waits until the output matches pattern, and returns its last group.
func (p *Program) Await(pattern string) string {
	p.t.Helper()
	re := regexp.MustCompile(pattern)
	var match []string
	testenv.Eventually(p.t, p.name+" prints "+pattern, func() (ended bool) {
		select {
		case <-p.done:
			ended = true
		default:
		}
		match = re.FindStringSubmatch(p.Output())
		return ended || match != nil
	})
	if match == nil {
		p.t.Fatalf("%s: no match for %q in:\n%s", p.name, pattern, p.Output())
	}
	return match[len(match)-1]
}

// Port waits until the program says where it listens.
func (p *Program) Port() string {
	p.t.Helper()
	return p.Await(`listening on .*:(\d+)\n`)
}

// Want waits for the program's end, and checks its exit code and output.
func (p *Program) Want(code int, patterns ...string) {
	p.t.Helper()
	if <-p.done; p.code != code {
		p.t.Fatalf("%s: exit code %d, want %d:\n%s", p.name, p.code, code, p.Output())
	}
	for _, pattern := range patterns {
		p.Await(pattern)
	}
}

// Kill ends the program, and waits for that.
func (p *Program) Kill() {
	p.stop()
	<-p.done
}
