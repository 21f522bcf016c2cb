package faults

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	goruntime "runtime"
	"sync/atomic"
	"syscall"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/internal/testenv"
	"github.com/verbena-rdma/verbena/runtime"
)

const lossVariable = "VERBENA_FAULTS_LOSS"

// losses end the right of this process to read its parent's memory, or the reverse.
var losses = map[string]func() error{
	"credentials": func() error {
		if os.Getuid() == 0 {
			return syscall.Setuid(65534)
		}
		return unix.Prctl(unix.PR_SET_DUMPABLE, 0, 0, 0, 0)
	},
	"seccomp": func() error {
		filter := []unix.SockFilter{
			{Code: unix.BPF_LD | unix.BPF_W | unix.BPF_ABS},
			{Code: unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K, K: unix.SYS_PROCESS_VM_READV, Jf: 1},
			{Code: unix.BPF_RET | unix.BPF_K, K: unix.SECCOMP_RET_ERRNO | uint32(unix.EPERM)},
			{Code: unix.BPF_RET | unix.BPF_K, K: unix.SECCOMP_RET_ALLOW},
		}
		program := unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}
		if err := unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0); err != nil {
			return err
		}
		_, _, errno := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, unix.SECCOMP_FILTER_FLAG_TSYNC, uintptr(unsafe.Pointer(&program)))
		if errno != 0 {
			return errno
		}
		return nil
	},
}

var overSHM = runtime.Config{Transports: []runtime.Transport{runtime.SHM}}

// serveAndLose is the child. It suffers the loss at its first line of input.
func serveAndLose(t *testing.T, lose func() error) {
	rt := newRuntime(t, overSHM)
	fmt.Println(startServer(t, rt, listen(t, rt)))
	goruntime.LockOSThread() // a filter needs a setting of the thread that installs it
	for lines := bufio.NewScanner(os.Stdin); lines.Scan(); {
		fmt.Println(lose())
	}
}

func TestLosingTheRightToReadThePeerKeepsTheConnection(t *testing.T) {
	if name := os.Getenv(lossVariable); name != "" {
		serveAndLose(t, losses[name])
		return
	}
	self, err := os.Executable()
	check(t, err)
	pattern := "-test.run=^" + t.Name() + "$"
	for name := range losses {
		t.Run(name, func(t *testing.T) {
			server := &child{Cmd: exec.Command(self, pattern)}
			server.Env, server.Stderr = append(os.Environ(), lossVariable+"="+name), os.Stderr
			server.input, err = server.StdinPipe()
			check(t, err)
			output, err := server.StdoutPipe()
			check(t, err)
			server.output = bufio.NewScanner(output)
			check(t, server.Start())
			defer func() { _, _ = server.Process.Kill(), server.Wait() }()
			loseAmidTransfers(t, server)
		})
	}
}

// loseAmidTransfers has one connection for each kind of transfer that may be the
// first to meet the loss, and one that is idle until afterwards.
func loseAmidTransfers(t *testing.T, server *child) {
	ctx, rt, addr := testenv.Context(t), newRuntime(t, overSHM), server.readLine(t)
	work := []func(context.Context, *client, int) error{
		func(ctx context.Context, c *client, i int) error { return c.echo(ctx, noise(i, 3<<20)) },
		func(ctx context.Context, c *client, i int) error {
			return c.writeAndRead(ctx, c.scratch, noise(i, scratchSize))
		},
	}
	idle := greet(t, rt, dial(t, rt, addr))
	idle.wantWorking(t)
	var lost atomic.Bool
	results := make(chan error, len(work))
	for _, step := range work {
		c := greet(t, rt, dial(t, rt, addr))
		check(t, step(ctx, c, 0))
		go func() {
			var err error
			for i, after := 1, 0; err == nil && after < 3; i++ {
				if lost.Load() {
					after++
				}
				err = step(ctx, c, i)
			}
			results <- errors.Join(err, c.Close())
		}()
	}
	_, err := fmt.Fprintln(server.input)
	check(t, err)
	answer := server.readLine(t)
	lost.Store(true)
	for range work {
		if err := <-results; err != nil {
			t.Error(err)
		}
	}
	if answer != "<nil>" {
		t.Fatalf("the server kept its right: %s", answer)
	}
	idle.wantWorking(t)
	check(t, idle.Close())
}
