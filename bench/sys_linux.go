package main

import (
	"context"
	"os"
	"os/exec"
	"syscall"
	"unsafe" //nolint:depguard // x/sys has no mincore for Linux

	"golang.org/x/sys/unix"
)

// command makes a child that dies with ctx, and with this process.
func command(ctx context.Context, args []string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, args[0], args[1:]...)
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	return cmd
}

// raiseLoopback brings up lo, which is down in a new network namespace.
func raiseLoopback() {
	fd := must(unix.Socket(unix.AF_INET, unix.SOCK_DGRAM, 0))
	defer func() { _ = unix.Close(fd) }()
	request := must(unix.NewIfreq("lo"))
	request.SetUint16(unix.IFF_UP)
	check(unix.IoctlIfreq(fd, unix.SIOCSIFFLAGS, request))
}

// raiseDescriptorLimit raises the hard limit, if this user may. Go raises the soft one.
func raiseDescriptorLimit() {
	const wanted = 1 << 16
	if descriptorLimit() < wanted {
		_ = syscall.Setrlimit(syscall.RLIMIT_NOFILE, &syscall.Rlimit{Cur: wanted, Max: wanted})
	}
}

func descriptorLimit() int {
	var limit syscall.Rlimit
	_ = syscall.Getrlimit(syscall.RLIMIT_NOFILE, &limit) // it fails only for a bad argument
	return int(min(limit.Cur, 1<<30))
}

// bytesInCore is how much of a mapping is in memory, whichever process touched it.
func bytesInCore(start, length uintptr) (n int64, err error) {
	size := os.Getpagesize()
	pages := make([]byte, int(length)/size)
	if _, _, errno := unix.Syscall(unix.SYS_MINCORE, start, length, uintptr(unsafe.Pointer(&pages[0]))); errno != 0 {
		return 0, os.NewSyscallError("mincore", errno)
	}
	for _, page := range pages {
		n += int64(page&1) * int64(size)
	}
	return n, nil
}
