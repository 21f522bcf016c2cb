package engine

import (
	"errors"
	"testing"

	"golang.org/x/sys/unix"
)

// The netpoller is edge-triggered, so each opening on a readable channel must be an edge.
func TestGateWakesEachTimeItOpens(t *testing.T) {
	gate, gateErr := newGate()
	channel, channelErr := unix.Eventfd(1, unix.EFD_CLOEXEC)
	watcher, watcherErr := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err := errors.Join(gateErr, channelErr, watcherErr); err != nil {
		t.Fatal(err)
	}
	defer gate.Close()
	defer unix.Close(channel)
	defer unix.Close(watcher)
	fd := gate.Fd()
	if err := unix.EpollCtl(watcher, unix.EPOLL_CTL_ADD, int(fd), &unix.EpollEvent{Events: unix.EPOLLIN | unix.EPOLLET}); err != nil {
		t.Fatal(err)
	}
	for i := range 3 {
		openErr := setGate(fd, channel, true)
		n, waitErr := unix.EpollWait(watcher, make([]unix.EpollEvent, 1), 0)
		if err := errors.Join(openErr, waitErr, setGate(fd, channel, false)); n != 1 || err != nil {
			t.Fatalf("opening %d gave %d events and error %v", i, n, err)
		}
	}
}
