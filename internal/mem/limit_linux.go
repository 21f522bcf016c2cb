package mem

import (
	"io/fs"
	"os"
	"path"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// availableMemory is the machine's memory, or the cgroup's if that is less.
func availableMemory() int64 {
	total := int64(maxLimit)
	var info unix.Sysinfo_t
	if unix.Sysinfo(&info) == nil {
		total = int64(info.Totalram) * int64(info.Unit)
	}
	return min(total, cgroupLimit(os.DirFS("/")))
}

// pinnableMemory is the locked-memory limit, which binds only where there is a device.
func pinnableMemory() int64 {
	var limit unix.Rlimit
	if unix.Access("/dev/infiniband", unix.F_OK) != nil || unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit) != nil {
		return maxLimit
	}
	return int64(min(limit.Cur, maxLimit))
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
