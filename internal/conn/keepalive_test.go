package conn

import (
	"net"
	"runtime"
	"testing"
	"time"
)

func TestKeepAlivesMakeNoGarbage(t *testing.T) {
	const beats, stray = 2000, 100 // the process has other goroutines
	l, err := net.Listen("tcp", "127.0.0.1:0")
	check(t, err)
	defer l.Close()
	sender, receiver := &Conn{terms: terms{pace: time.Second}}, &Conn{terms: terms{pace: time.Second}}
	sender.sock, err = net.Dial("tcp", l.Addr().String())
	check(t, err)
	receiver.sock, err = l.Accept()
	check(t, err)
	defer receiver.sock.Close()
	counted := &countingSocket{Conn: sender.sock}
	sender.sock = counted
	ended := make(chan error)
	go func() { ended <- receiver.readKeepAlives(time.Now().Add(-time.Hour)) }()

	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	for range beats {
		sender.keepSocketAlive(time.Second / beatsPerTimeout)
		for sender.keepAlive.queued.Load() {
			runtime.Gosched()
		}
	}
	runtime.ReadMemStats(&after)
	check(t, sender.sock.Close())
	if why, n := <-ended, after.Mallocs-before.Mallocs; n > stray || counted.writes.Load() != beats || why.Error() != "its socket ended: EOF" {
		t.Fatalf("%d keep-alives made %d allocations, and then %v", counted.writes.Load(), n, why)
	}
}
