//go:build lab

package runtime_test

import (
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/verbena-rdma/verbena/internal/testenv"
	"github.com/verbena-rdma/verbena/mr"
	"github.com/verbena-rdma/verbena/rdmatest"
)

// asNobody runs a command without privilege, since root may pin any amount.
func asNobody(t *testing.T, limitKiB string, command ...string) (string, error) {
	args := append([]string{"-c", `ulimit -l "$0" && exec setpriv --reuid=65534 --regid=65534 --clear-groups "$@"`, limitKiB}, command...)
	out, err := exec.CommandContext(testenv.Context(t), "bash", args...).CombinedOutput()
	return string(out), err
}

func wantOutput(t *testing.T, out string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(out, part) {
			t.Fatalf("%q is missing from:\n%s", part, out)
		}
	}
}

func TestExampleUnderMemoryLimits(t *testing.T) {
	out, err := asNobody(t, "8192", "async-rpc")
	wantOutput(t, out, "transport verbs, device "+testenv.Device(), "ok:")
	check(t, err)

	out, err = asNobody(t, "64", "async-rpc")
	wantOutput(t, out, "transport shm", "64 KiB", "ulimit -l", "ok:")
	check(t, err)

	out, err = asNobody(t, "64", "env", "VERBENA_TRANSPORTS=verbs", "async-rpc")
	wantOutput(t, out, "64 KiB", "ulimit -l")
	if err == nil {
		t.Fatal("it succeeded with no transport left")
	}
}

func TestMemoryThatCannotBePinned(t *testing.T) {
	if os.Getuid() == 0 {
		self, err := os.Executable()
		check(t, err)
		out, err := asNobody(t, "1024", self, "-test.v", "-test.run=^"+t.Name()+"$")
		wantOutput(t, out, "--- PASS: "+t.Name()+"/verbs")
		check(t, err)
		return
	}
	eachPair(t, func(t *testing.T, a, b rdmatest.End) {
		const size = 2 << 20
		ctx, big := testenv.Context(t), region(t, a.Runtime, pattern(1, size))
		check(t, a.Conn.Send(ctx, big))
		wantMessage(t, b.Conn, big.Bytes())
		if n := a.Runtime.Stats().BytesCopied; n != size {
			t.Fatalf("%d bytes were copied", n)
		}
		_, _, remote := share(t, b, a, make([]byte, 64), mr.Read|mr.Write)
		_, lendErr := a.Conn.Lend(ctx, big, mr.Read, 0)
		for _, err := range []error{lendErr, a.Conn.Write(ctx, remote, slice(t, big, 0, 64))} {
			wantError(t, err, mr.ErrNoMemory)
			wantText(t, err, "ulimit -l")
		}
		wantUsable(t, a, b)
	})
}
