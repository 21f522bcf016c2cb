//go:build linux && (amd64 || arm64) && !noverbs

package ibv

import (
	"fmt"
	"path/filepath"
	"syscall"
	"unsafe"
)

// checkNode tries a device's node. If that does not open, libibverbs waits five seconds
// for udev to make another (util/open_cdev.c), and loses the reason. A device cgroup
// shows in no mode bit, so this opens the node, and through libc as the library would.
func checkNode(c *cDevice) error {
	node := filepath.Join(deviceFiles, cString(c.devName[:]))
	fd, errno := openInC(uintptr(unsafe.Pointer(&append([]byte(node), 0)[0])))
	if fd >= 0 {
		call(libc.close, uintptr(fd))
		return nil
	}
	switch errno {
	case syscall.EPERM:
		return fmt.Errorf("a device cgroup forbids %s; ask the scheduler for this card (Slurm's --gres), or give it to the container (--device): %w", node, errno)
	case syscall.EACCES, syscall.ENOENT:
		return fmt.Errorf("this user needs to read and write %s, as rdma-core's udev rules allow, and a container must be given it: %w", node, errno)
	default:
		return orShortage(fmt.Errorf("%s: %w", node, errno))
	}
}

//go:uintptrescapes
func openInC(path uintptr) (int, syscall.Errno) {
	fd, errno := callErrno(libc.open, []uintptr{path, syscall.O_RDWR | syscall.O_CLOEXEC})
	return cInt(fd), errno
}
