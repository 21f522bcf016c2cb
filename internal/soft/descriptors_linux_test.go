package soft

import (
	"context"
	"errors"
	"strings"
	"syscall"
	"testing"
)

// withSpareDescriptors runs step in a process that can open only so many more.
func withSpareDescriptors(t *testing.T, spare int, step func()) {
	var usual syscall.Rlimit
	check(t, syscall.Getrlimit(syscall.RLIMIT_NOFILE, &usual))
	check(t, syscall.Setrlimit(syscall.RLIMIT_NOFILE, &syscall.Rlimit{Cur: min(usual.Cur, 512), Max: usual.Max}))
	defer func() { check(t, syscall.Setrlimit(syscall.RLIMIT_NOFILE, &usual)) }()
	var taken []int
	for fd, err := syscall.Dup(syscall.Stderr); err == nil; fd, err = syscall.Dup(syscall.Stderr) {
		taken = append(taken, fd)
	}
	release := func(fds []int) {
		for _, fd := range fds {
			check(t, syscall.Close(fd))
		}
	}
	release(taken[:spare])
	defer release(taken[spare:])
	step()
}

func TestSharingNamesALackOfDescriptorsAtEveryStep(t *testing.T) {
	const needed = 3 // the socket, the memory, and the socket's copy
	for _, short := range []string{"joining", "accepting"} {
		for spare := range needed + 1 {
			ctx, cancel := context.WithTimeout(t.Context(), patience)
			offer := must(OfferShared())
			var link *Link
			var err error
			if short == "joining" {
				withSpareDescriptors(t, spare, func() { link, err = JoinShared(ctx, offer.Ticket()) })
			} else {
				closeLater(t, must(JoinShared(ctx, offer.Ticket())))
				withSpareDescriptors(t, spare, func() { link, err = offer.Accept(ctx) })
			}
			cancel()
			check(t, offer.Close())
			if spare == needed {
				check(t, err)
				check(t, link.Close())
			} else if !errors.Is(err, syscall.EMFILE) || !strings.Contains(err.Error(), "ulimit -n") || strings.Contains(err.Error(), "namespace") {
				t.Errorf("%s with %d descriptors to spare: %v", short, spare, err)
			}
		}
	}
}
