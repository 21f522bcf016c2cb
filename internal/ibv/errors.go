package ibv

import (
	"errors"
	"syscall"
)

var shortages = [...]struct {
	errno syscall.Errno
	cure  string
}{
	{syscall.EMFILE, "close some, or raise `ulimit -n`, and try again"},
	{syscall.ENFILE, "close some, or raise the sysctl fs.file-max, and try again"},
	{syscall.ENOMEM, "free some, or raise the limit (`ulimit -v`, `ulimit -l` or the cgroup's), and try again"},
}

func shortageIn(err error) (errno syscall.Errno, cure string) {
	for _, s := range shortages {
		if errors.Is(err, s.errno) {
			return s.errno, s.cure
		}
	}
	return 0, ""
}

// IsShortage reports whether err is a lack of descriptors or memory, which may
// pass, and says nothing about what the machine has.
func IsShortage(err error) bool {
	errno, _ := shortageIn(err)
	return errno != 0
}
