package mem

import (
	"bytes"
	"io/fs"
	"os"
	"path"
	"slices"
	"strconv"
	"strings"
	"sync"

	"golang.org/x/sys/unix"
)

// groupMemory is read as the process starts. Later, a shortage of descriptors could hide it for good.
var groupMemory = cgroupLimit(os.DirFS("/"))

// availableMemory is the machine's memory, or the cgroup's if that is less.
func availableMemory() int64 {
	total := int64(maxLimit)
	var info unix.Sysinfo_t
	if unix.Sysinfo(&info) == nil {
		total = int64(info.Totalram) * int64(info.Unit)
	}
	return min(total, groupMemory)
}

// pinnableMemory is the locked-memory limit, which binds only where there is a device.
func pinnableMemory() int64 {
	if unix.Access("/dev/infiniband", unix.F_OK) != nil {
		return unlimited
	}
	return int64(lockLimit())
}

// lockLimit looks afresh, since a process may change its limit or its user.
func lockLimit() int {
	var limit unix.Rlimit
	if unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit) != nil || limit.Cur >= unlimited || mayLockAnyAmount() {
		return unlimited
	}
	return int(limit.Cur)
}

// mayLockAnyAmount looks for CAP_IPC_LOCK, which counts only in the first user namespace.
func mayLockAnyAmount() bool {
	var caps [2]unix.CapUserData
	err := unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &caps[0])
	return err == nil && caps[0].Effective&(1<<unix.CAP_IPC_LOCK) != 0 && inFirstUserNamespace()
}

// A process with threads cannot change its user namespace.
var inFirstUserNamespace = sync.OnceValue(func() bool {
	const firstInode = 0xeffffffd // PROC_USER_INIT_INO
	var stat unix.Stat_t
	return unix.Stat("/proc/self/ns/user", &stat) != nil || stat.Ino == firstInode
})

// pinnedByProcess is what the kernel holds against the locked-memory limit, or 0
// if it will not say, which leaves the decision to it.
func pinnedByProcess() int {
	status, _ := os.ReadFile("/proc/self/status")
	_, rest, _ := bytes.Cut(status, []byte("\nVmPin:"))
	kib, _, _ := bytes.Cut(rest, []byte("kB"))
	n, _ := strconv.Atoi(string(bytes.TrimSpace(kib)))
	return n << 10
}

// cgroupLimit is the lowest memory limit on this process's cgroup, of either
// version, and on its ancestors; maxLimit if there is none.
func cgroupLimit(root fs.FS) int64 {
	limit := int64(maxLimit)
	groups, _ := fs.ReadFile(root, "proc/self/cgroup") // unreadable means none
	for line := range strings.Lines(string(groups)) {
		_, rest, _ := strings.Cut(strings.TrimSpace(line), ":")
		controllers, group, _ := strings.Cut(rest, ":")
		mount, file := "sys/fs/cgroup", "memory.max"
		if slices.Contains(strings.Split(controllers, ","), "memory") {
			mount, file = "sys/fs/cgroup/memory", "memory.limit_in_bytes"
		} else if controllers != "" {
			continue
		}
		for dir := path.Join("/", group); ; dir = path.Dir(dir) {
			text, _ := fs.ReadFile(root, path.Join(mount, dir, file))
			if n, err := strconv.ParseInt(strings.TrimSpace(string(text)), 10, 64); err == nil {
				limit = min(limit, n)
			}
			if dir == "/" {
				break
			}
		}
	}
	return limit
}
