//go:build linux && (amd64 || arm64) && !noverbs

package ibv

import (
	"fmt"
	"path/filepath"
	"syscall"
	"unsafe"
)

// checkNode tries a device's node, and then its other name in /dev/char. If neither opens,
// libibverbs waits five seconds for udev (util/open_cdev.c), and loses the reason.
func checkNode(c *cDevice) error {
	node := filepath.Join(deviceFiles, cString(c.devName[:]))
	errno := tryNode(node)
	if errno == syscall.ENOENT || errno == syscall.EACCES {
		numbers, err := readSysfs(cString(c.devPath[:]), "dev")
		if err != nil {
			return err
		}
		if numbers != "" {
			if second := tryNode(filepath.Join("/dev/char", numbers)); second != syscall.ENOENT {
				errno = second
			}
		}
	}
	switch errno {
	case 0:
		return nil
	case syscall.EPERM:
		return fmt.Errorf("a device cgroup forbids %s; ask the scheduler for this card (Slurm's --gres), or give it to the container (--device): %w", node, errno)
	case syscall.EACCES, syscall.ENOENT:
		return fmt.Errorf("this user needs to read and write %s, as rdma-core's udev rules allow, and a container must be given it: %w", node, errno)
	default:
		return orShortage(fmt.Errorf("%s: %w", node, errno))
	}
}

// tryNode opens a node, since a device cgroup shows in no mode bit, and through libc as the library would.
func tryNode(path string) syscall.Errno {
	fd, errno := openInC(uintptr(unsafe.Pointer(&append([]byte(path), 0)[0])))
	if fd < 0 {
		return errno
	}
	call(libc.close, uintptr(fd))
	return 0
}

//go:uintptrescapes
func openInC(path uintptr) (int, syscall.Errno) {
	fd, errno := callErrno(libc.open, []uintptr{path, syscall.O_RDWR | syscall.O_CLOEXEC})
	return cInt(fd), errno
}
