//go:build linux && (amd64 || arm64) && !noverbs

package rdma_test

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/verbena-rdma/verbena/rdma"
)

// withSpare runs f while the process can open only n more descriptors.
func withSpare(t *testing.T, n int, f func()) {
	t.Helper()
	r, w, err := os.Pipe() // Go's own poller must have its descriptors by now
	ok(t, errors.Join(err, r.Close(), w.Close()))
	var limit syscall.Rlimit
	ok(t, syscall.Getrlimit(syscall.RLIMIT_NOFILE, &limit))
	ok(t, syscall.Setrlimit(syscall.RLIMIT_NOFILE, &syscall.Rlimit{Cur: 64, Max: limit.Max}))
	defer func() { ok(t, syscall.Setrlimit(syscall.RLIMIT_NOFILE, &limit)) }()
	var taken []int
	for fd, err := syscall.Dup(0); err == nil; fd, err = syscall.Dup(0) {
		taken = append(taken, fd)
	}
	release := func(fds []int) {
		for _, fd := range fds {
			ok(t, syscall.Close(fd))
		}
	}
	release(taken[:n])
	defer release(taken[n:])
	f()
}

func isShortage(err error) bool {
	return errors.Is(err, syscall.EMFILE) && !errors.Is(err, errors.ErrUnsupported) &&
		strings.Contains(err.Error(), "ulimit -n") && !strings.Contains(err.Error(), "install")
}

func findDevice() error {
	list, err := rdma.Devices()
	if err == nil && !slices.ContainsFunc(list, func(d rdma.DeviceInfo) bool { return d.Name == deviceName }) {
		return fmt.Errorf("the devices are %v", list)
	}
	return err
}

func openBest() error {
	d, err := rdma.Open("")
	if err == nil && d.Info().Software && deviceName != "soft0" {
		err = errors.New("soft0 was taken for the best device")
	}
	return errors.Join(err, d.Close())
}

func TestShortageIsNamedAndForgotten(t *testing.T) {
	if !inChild(t) {
		return
	}
	uses := []func() error{findDevice, openBest}
	if deviceName != "soft0" {
		uses = append(uses, rdma.KernelSupport, func() error {
			l, err := rdma.ListenCM(netip.AddrPort{})
			return errors.Join(err, l.Close())
		})
	}
	withSpare(t, 0, func() {
		for _, use := range append(uses, rdma.KernelSupport) {
			if err := use(); !isShortage(err) {
				t.Errorf("the first use gave %v", err)
			}
		}
	})
	// Each step of a first use, and then of a later one, finds its own last descriptor gone.
	for _, spare := range []int{1, 2, 3, 4, 5, 3, 2, 1, 0} {
		withSpare(t, spare, func() {
			for _, use := range uses {
				if err := use(); err != nil && !errors.Is(err, syscall.EMFILE) {
					t.Errorf("with %d to spare: %v", spare, err)
				}
			}
		})
	}
	for _, use := range uses {
		ok(t, use())
	}
	if err := rdma.KernelSupport(); errors.Is(err, syscall.EMFILE) || err != nil && strings.Contains(err.Error(), "many open files") {
		t.Fatal(err)
	}
}
