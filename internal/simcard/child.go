//go:build linux && (amd64 || arm64) && !noverbs

package simcard

import (
	"bytes"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"syscall"
	"testing"
	"time"
)

const testVariable = "SIMCARD_TEST"

// Run starts the calling test again in a new process on m, and there calls test with
// the machine's cards, in order. A test or subtest calls it once, and does nothing
// after. The process inherits the environment, as t.Setenv leaves it.
func Run(t *testing.T, m Machine, test func(cards []*Device)) {
	t.Helper()
	if os.Getenv(testVariable) == t.Name() {
		test(attach(t, m.cards()))
		return
	}
	m.journal = true
	env, err := m.Install(t.Context(), t.TempDir())
	if err != nil {
		t.Fatal(err)
	}
	self, err := os.Executable()
	if err != nil {
		t.Fatal(err)
	}
	child := exec.CommandContext(t.Context(), self, "-test.v", "-test.run="+only(t.Name()))
	if deadline, ok := t.Deadline(); ok { // a child that hangs must print its stacks before this process ends
		child.Args = append(child.Args, "-test.timeout="+(time.Until(deadline)*9/10).String())
	}
	child.Env = append(append(os.Environ(), env...), testVariable+"="+t.Name())
	child.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	out, err := child.CombinedOutput()
	if err != nil || !bytes.Contains(out, []byte("--- PASS: "+t.Name()+" (")) {
		t.Fatalf("on the simulated card, the test did not pass (%v):\n%s", err, out)
	}
}

// only returns the pattern that matches one test.
func only(name string) string {
	return "^" + strings.ReplaceAll(regexp.QuoteMeta(name), "/", "$/^") + "$"
}
