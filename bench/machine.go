package main

import (
	"fmt"
	"os"
	"runtime"
	"strings"

	"github.com/verbena-rdma/verbena/bench/internal/report"
)

func thisMachine() report.Machine {
	m := report.Machine{CPU: runtime.GOARCH, Processors: runtime.NumCPU(), Go: runtime.Version()}
	info, _ := os.ReadFile("/proc/cpuinfo")
	for line := range strings.Lines(string(info)) {
		if key, value, _ := strings.Cut(line, ":"); strings.TrimSpace(key) == "model name" {
			m.CPU = strings.TrimSpace(value)
		}
	}
	release, _ := os.ReadFile("/proc/sys/kernel/osrelease")
	m.Kernel = strings.TrimSpace(string(release))
	return m
}

// statusBytes is a field of the kernel's account of this process's memory.
func statusBytes(field string) (n int64) {
	_, rest, _ := strings.Cut(string(must(os.ReadFile("/proc/self/status"))), "\n"+field+":")
	must(fmt.Sscan(rest, &n))
	return n * kib
}

// footprint is this process's own memory, and what it shares with its peer. A
// shared page stays in memory when it leaves a process's resident set, so those
// are counted by asking which pages of each shared mapping exist.
func footprint() (own, shared int64) {
	own = statusBytes("RssAnon") + statusBytes("RssFile") // a device's queues are among the files
	for line := range strings.Lines(string(must(os.ReadFile("/proc/self/maps")))) {
		var (
			from, to uintptr
			rights   string
		)
		must(fmt.Sscanf(line, "%x-%x %s", &from, &to, &rights))
		if strings.HasSuffix(rights, "s") && strings.HasSuffix(line, "(deleted)\n") { // as memory with no name appears
			shared += must(bytesInCore(from, to-from))
		}
	}
	return own, shared
}

func openDescriptors() int { return len(must(os.ReadDir("/proc/self/fd"))) }
