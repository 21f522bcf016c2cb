package main

import (
	"fmt"
	"slices"
	"time"

	"github.com/verbena-rdma/verbena/bench/internal/report"
	"github.com/verbena-rdma/verbena/internal/perf"
	"github.com/verbena-rdma/verbena/pollers"
	"github.com/verbena-rdma/verbena/runtime"
)

const (
	small = 64
	kib   = 1 << 10
	mib   = 1 << 20
	batch = 64

	// The lab's processor is emulated, and some twenty times slower.
	labRun = 200 * time.Millisecond
)

var (
	smallEcho = perf.Spec{Op: perf.Echo, Size: small}
	onHost    = []runtime.Transport{runtime.SHM, runtime.TCP}
)

func atMost(ratio float64) report.Target  { return report.Target{AtMost: ratio} }
func atLeast(ratio float64) report.Target { return report.Target{AtLeast: ratio} }

func allCases() []benchmark {
	return slices.Concat(ucxCases(), socketCases(), behindCases(), costCases(), deviceCases(), memoryCases(), callCases(), busyCases(),
		railCases(), pageCases(), rolloutCases())
}

func verbena(t runtime.Transport, spec perf.Spec, s statistic) job {
	j := job{Program: "verbena", Transport: t, Spec: spec, Statistic: s}
	if t == runtime.Verbs {
		j.Duration = labRun
	}
	return j
}

// with returns a changed copy.
func (j job) with(change func(*job)) job {
	change(&j)
	return j
}

func sleeping(j *job) { j.Poll = pollers.Sleep }

func deviceCases() []benchmark {
	return []benchmark{{
		name: "rxe/round-trip", headline: true, title: "64 B round trip", unit: report.Nanoseconds, target: atMost(1.3),
		method:   "Medians: of SendBytes and RecvInto, against twice t_typical, which is half a round trip. Both send inline.",
		ours:     verbena(runtime.Verbs, smallEcho, medianTime),
		peerName: "ib_send_lat", peer: perftest{"ib_send_lat -s 64 -I 64 -n 1000", "t_typical[usec]", 2 * microsecond},
	}, {
		name: "rxe/read", headline: true, title: "64 B Read", unit: report.Nanoseconds, target: atMost(1.3),
		method:   "Medians: of a blocking Read, against t_typical.",
		ours:     verbena(runtime.Verbs, perf.Spec{Op: perf.Read, Size: small}, medianTime),
		peerName: "ib_read_lat", peer: perftest{"ib_read_lat -s 64 -n 1000", "t_typical[usec]", microsecond},
	}, {
		name: "rxe/sleep", title: "64 B round trip in Sleep mode", unit: report.Nanoseconds, target: atMost(2.5),
		method:   "Means: a loop's time over its round trips. Both ends of both sleep on the completion channel.",
		ours:     verbena(runtime.Verbs, smallEcho, meanTime).with(sleeping),
		peerName: "ibv_rc_pingpong -e", peer: pingpong("ibv_rc_pingpong -e -s 64 -n 1500"),
	}, {
		name: "rxe/write-1m", headline: true, title: "1 MiB writes", unit: report.Bandwidth, target: atLeast(0.95),
		method:   "Mean bandwidth with 8 writes of one buffer outstanding, each signalled: WriteAsync, against -t 8 -Q 1.",
		ours:     verbena(runtime.Verbs, perf.Spec{Op: perf.Write, Size: mib, Depth: 8}, bandwidth),
		peerName: "ib_write_bw", peer: perftest{"ib_write_bw -s 1048576 -t 8 -Q 1 -n 32 -N --perform_warm_up", "BW average[MB/sec]", mib},
	}, {
		name: "rxe/write-batch", title: "batched 64 B writes", unit: report.PerSecond, target: atLeast(0.9),
		method:   "Mean rate with two lists of 64 writes outstanding: WriteBatch, against -t 128 -l 64 -Q 64, inline.",
		ours:     verbena(runtime.Verbs, perf.Spec{Op: perf.Write, Size: small, Depth: 2, Batch: batch}, rate),
		peerName: "ib_write_bw", peer: perftest{"ib_write_bw -s 64 -I 64 -t 128 -l 64 -Q 64 -n 8192 -N --perform_warm_up", "MsgRate[Mpps]", 1e6},
	}}
}

// ucxCases set two spinners side by side: Verbena's default mode polls while traffic flows.
// UCX's counts make its runs last 0.1 s or more.
func ucxCases() []benchmark {
	const both = " Both sides poll, neither is pinned, and both ends of both read the cycle counter once for each."
	roundTrip := func(t runtime.Transport, tls, counts string) benchmark {
		return benchmark{
			name: string(t) + "/round-trip", headline: true, title: "64 B round trip", unit: report.Nanoseconds, target: atMost(1),
			method:   "Means: of SendBytes and RecvInto, against twice UCX's latency, which is half a round trip." + both,
			ours:     verbena(t, perf.Spec{Op: perf.Echo, Size: small, Tick: true}, meanTime),
			peerName: "UCX tag_lat", peer: ucx{tls, "-t tag_lat -s 64 " + counts, "overall_lat", 2 * microsecond},
		}
	}
	messageRate := func(t runtime.Transport, tls, counts string, target float64) benchmark {
		return benchmark{
			name: string(t) + "/message-rate", headline: true, title: "64 B messages", unit: report.PerSecond, target: atLeast(target),
			method: "Mean rate of one sender, until the receiver has copied them all out: SendBytes and RecvInto, against UCX's 32 outstanding. " +
				"Each sends as far ahead as its own flow control allows." + both,
			ours:     verbena(t, perf.Spec{Op: perf.Send, Size: small, Tick: true}, rate),
			peerName: "UCX tag_bw", peer: ucx{tls, "-t tag_bw -s 64 " + counts, "overall_mr", 1},
		}
	}
	writes := func(t runtime.Transport, tls, counts string, target float64) benchmark {
		return benchmark{
			name: string(t) + "/write-1m", headline: true, title: "1 MiB writes", unit: report.Bandwidth, target: atLeast(target),
			method:   "Mean bandwidth with 8 writes of one buffer outstanding: WriteAsync, against -O 8. Both ask for transparent huge pages.",
			ours:     verbena(t, perf.Spec{Op: perf.Write, Size: mib, Depth: 8}, bandwidth),
			peerName: "UCX ucp_put_bw", peer: ucx{tls, "-t ucp_put_bw -s 1048576 -O 8 " + counts, "overall_mr", mib},
		}
	}
	return []benchmark{
		roundTrip(runtime.SHM, "sm", "-n 400000 -w 100000"),
		messageRate(runtime.SHM, "sm", "-n 2000000 -w 500000", 1),
		writes(runtime.SHM, "sm", "-n 2400 -w 600", 1.2),
		{
			name: "shm/send-1m", headline: true, title: "1 MiB messages", unit: report.Bandwidth, target: atLeast(1.2),
			method: "Mean bandwidth with 8 sends of one buffer outstanding, until the receiver has them all: SendAsync, Recv and Free, " +
				"against -O 8. UCX receives into one buffer, and Verbena into a new region each time. Both ask for transparent huge pages.",
			ours:     verbena(runtime.SHM, perf.Spec{Op: perf.Send, Size: mib, Depth: 8}, bandwidth),
			peerName: "UCX tag_bw", peer: ucx{"sm", "-t tag_bw -s 1048576 -O 8 -n 2400 -w 600", "overall_mr", mib},
		},
		roundTrip(runtime.TCP, "tcp", "-n 10000 -w 2500"),
		messageRate(runtime.TCP, "tcp", "-n 20000 -w 5000", 8),
		writes(runtime.TCP, "tcp", "-n 300 -w 75", 2.5),
	}
}

// socketCases set Verbena beside Go's own sockets. Those sleep, so Verbena does too.
func socketCases() []benchmark {
	const tuned = " grpc-go has fixed windows, stream workers, no TLS, and a codec that only copies. All processes have GOGC=400."
	calling := func(program string, t runtime.Transport, callers int, s statistic) job {
		return job{
			Program: program, Transport: t, Poll: pollers.Sleep, Spec: perf.Spec{Op: perf.RPC, Size: small, Depth: callers},
			Statistic: s, Duration: 150 * time.Millisecond, Env: []string{"GOGC=400"},
		}
	}
	call := verbena(runtime.TCP, perf.Spec{Op: perf.RPC, Size: small}, meanTime)
	cases := []benchmark{{
		name: "tcp/sleep", headline: true, title: "64 B round trip, sleeping", unit: report.Nanoseconds,
		method:   "Means: of SendBytes and RecvInto in Sleep mode, against Write and ReadFull on a net.TCPConn.",
		ours:     verbena(runtime.TCP, smallEcho, meanTime).with(sleeping),
		peerName: "a Go socket", peer: job{Program: "bytes", Spec: smallEcho, Statistic: meanTime},
	}, {
		name: "tcp/own-socket", headline: true, title: "a call through NewListener and Client", unit: report.Nanoseconds, target: atMost(1.1),
		method:   "Means of 64 B echo calls, one at a time, in the default mode. The caller's socket is a bare net.TCPConn.",
		ours:     call.with(func(j *job) { j.OwnSocket = true }),
		peerName: "Listen and Dial", peer: call,
	}}
	for _, callers := range []int{1, 64} {
		cases = append(cases, benchmark{
			name: fmt.Sprint("tcp/rpc-", callers), headline: true, title: fmt.Sprintf("64 B calls, %d at a time, sleeping", callers), unit: report.PerSecond,
			method: "Mean rate of echo calls on one connection, in Sleep mode, with a context that can be cancelled and has no deadline." + tuned,
			ours:   calling("verbena", runtime.TCP, callers, rate), peerName: "tuned grpc-go", peer: calling("grpc", "", callers, rate),
		})
	}
	blocks := job{Program: "bytes", Poll: pollers.Sleep, Spec: perf.Spec{Op: perf.Send, Size: 256 * kib}, Statistic: bandwidth}
	grpcOn := func(t runtime.Transport, target float64) benchmark {
		return benchmark{
			name: string(t) + "/grpc", title: "a gRPC call over a stream", unit: report.Nanoseconds, target: atMost(target),
			method: "Means of 64 B echo calls, one at a time. Only the net.Conn differs." + tuned,
			ours:   calling("grpc", t, 1, meanTime), peerName: "over a TCP socket", peer: calling("grpc", "", 1, meanTime),
		}
	}
	for _, c := range []benchmark{{
		name: "tcp/stream", title: "a stream in bulk", unit: report.Bandwidth, target: atLeast(0.9),
		method:   "Mean bandwidth of 256 KiB Writes one way, until the reader has them all. Only the net.Conn differs.",
		ours:     blocks.with(func(j *job) { j.Transport = runtime.TCP }),
		peerName: "a Go socket", peer: blocks,
	}, grpcOn(runtime.TCP, 1.1), grpcOn(runtime.SHM, 0.7)} {
		// A program that swaps its socket for a stream gets the default mode, unless it asks.
		c.headline = true
		polling := c
		polling.name, polling.title = c.name+"-polling", c.title+", polling"
		polling.ours = c.ours.(job).with(func(j *job) { j.Poll = pollers.Adaptive })
		c.title += ", sleeping"
		cases = append(cases, c, polling)
	}
	return cases
}

// behindCases show whether small work waits for bulk on the same connection. The target
// allows for one piece of the bulk, and as long again for the small work itself.
func behindCases() (cases []benchmark) {
	const method = " Means of single operations, each after a pause of 1 ms. Verbena's count if they begin while the load is in flight."
	probe := func(j *job) { j.Probe = true }
	for _, t := range onHost {
		piece := verbena(t, perf.Spec{Op: perf.Read, Size: mib}, meanTime).with(probe)
		cases = append(cases, benchmark{
			name: string(t) + "/behind-reads", headline: true, title: "round trip behind eight 64 MiB reads", unit: report.Nanoseconds, target: atMost(2),
			method:   "Another goroutine queues the reads, and awaits them." + method,
			ours:     verbena(t, perf.Spec{Op: perf.Echo, Size: small, Bulk: 64 * mib, Reads: 8}, meanTime).with(probe),
			peerName: "a 1 MiB Read", peer: piece,
		}, benchmark{
			name: string(t) + "/behind-lend", headline: true, title: "a call beside one that lends 64 MiB", unit: report.Nanoseconds, target: atMost(2),
			method:   "The other call's handler reads the whole buffer, then writes it." + method,
			ours:     job{Program: "lend", Transport: t, Spec: perf.Spec{Size: small, Bulk: 64 * mib}, Statistic: meanTime},
			peerName: "a 1 MiB Read", peer: piece,
		})
	}
	return cases
}

// costCases measure the library's own work, in one process.
func costCases() []benchmark {
	block := perf.Spec{Size: 4 * kib}
	ours := func(program string, spec perf.Spec, s statistic) job {
		return job{Program: program, Transport: runtime.Verbs, Cards: &oneCard, Statistic: s, Spec: spec}
	}
	const card = " Both go through libmlx5 to the simulated card, whose thread spins on one processor. C's requests are inline where they can be."
	return []benchmark{{
		name: "heap/alloc", title: "Alloc and Free of 4 KiB", unit: report.PerSecond, target: atLeast(3),
		method:   "Mean rate of one goroutine, which touches each zeroed block. make's includes collecting an otherwise empty heap.",
		ours:     job{Program: "alloc", Spec: block, Statistic: rate},
		peerName: "make", peer: job{Program: "heap", Spec: block, Statistic: rate},
	}, {
		name: "card/read", headline: true, title: "a blocking 64 B Read", unit: report.Nanoseconds, target: atMost(1.2),
		method: "Means: of a whole Read, against a post and the polls until its completion." + card,
		ours:   ours("verbena", perf.Spec{Op: perf.Read, Size: small}, meanTime), peerName: "a C loop", peer: verbsLoop("read"),
	}, {
		name: "card/write", headline: true, title: "a blocking 64 B Write", unit: report.Nanoseconds, target: atMost(1.2),
		method: "Means: of a whole Write, against a post and the polls until its completion." + card,
		ours:   ours("verbena", perf.Spec{Op: perf.Write, Size: small}, meanTime), peerName: "a C loop", peer: verbsLoop("write"),
	}, {
		name: "card/message", headline: true, title: "a 64 B message", unit: report.Nanoseconds, target: atMost(1.3),
		method:   "Means: of SendBytes and then RecvInto at the other end, on one goroutine, against a send, the polls until its receive, and a new receive. Only Verbena copies the bytes out." + card,
		ours:     ours("message", perf.Spec{Size: small}, meanTime),
		peerName: "a C loop", peer: verbsLoop("send"),
	}, {
		name: "card/write-batch", headline: true, title: "batched 64 B writes", unit: report.PerSecond, target: atLeast(0.9),
		method:   "Mean rate with two lists of 64 writes outstanding: WriteBatch, against chains whose last request is signalled." + card,
		ours:     ours("verbena", perf.Spec{Op: perf.Write, Size: small, Depth: 2, Batch: batch}, rate),
		peerName: "a C loop", peer: verbsLoop("batch"),
	}}
}

func callCases() (cases []benchmark) {
	for _, t := range onHost {
		for _, callers := range []int{1, 64} {
			cases = append(cases, benchmark{
				name: fmt.Sprintf("%s/rpc-%d-allocs", t, callers), title: fmt.Sprintf("allocations of 64 B calls, %d at a time", callers),
				unit: report.Allocations, target: atMost(1),
				method: "Everything that both processes allocate on the heap in a run, over its calls.",
				once:   true, ours: verbena(t, perf.Spec{Op: perf.RPC, Size: small, Depth: callers}, allocations), peerName: "the limit", peer: limit(4),
			})
		}
	}
	callers := func(n int) job {
		return job{
			Program: "overload", Transport: runtime.TCP, Spec: perf.Spec{Size: 15 * kib, Depth: n}, MaxMemory: 8 * mib,
			Statistic: serverPeak, Duration: 4 * time.Second,
		}
	}
	return append(cases, benchmark{
		name: "tcp/overload", title: "a server's memory with 10,000 callers", unit: report.Bytes, target: atMost(1.2),
		method: "The peak resident set of a server whose 8 workers each sleep 2 ms over a 15 KiB call, with a MaxMemory of 8 MiB. " +
			"The callers share 32 clients, whose windows let 10,000 offer it 60 MiB at once, and 2,000 offer 30 MiB. Any unanswered call fails the case.",
		once: true, ours: callers(10000), peerName: "2,000 callers", peer: callers(2000),
	})
}

func busyCases() (cases []benchmark) {
	loaded := func(j *job) { j.Load, j.Duration = true, 250*time.Millisecond }
	beside := func(j *job) { j.Neighbour = true }
	alone := func(j *job) { j.Env = []string{"GOMAXPROCS=1"} }
	socket := job{Program: "bytes", Spec: smallEcho}
	const load = "Both processes also run goroutines that never yield, one more than they have processors."
	for _, t := range onHost {
		echo, mean := verbena(t, smallEcho, medianTime), verbena(t, smallEcho, meanTime)
		crowded := mean.with(func(j *job) { j.Active = 32 })
		group := []benchmark{{
			name: "adaptive-load", title: "Adaptive under CPU load", target: atMost(1.5),
			method: "Means of a 64 B round trip. " + load,
			ours:   mean.with(loaded), peerName: "Sleep", peer: mean.with(loaded).with(sleeping),
		}, {
			name: "adaptive-neighbour", title: "Adaptive beside a busy process", target: atMost(1.5),
			method: "Means of a 64 B round trip, while a third process computes on every core.",
			ours:   mean.with(beside), peerName: "Sleep", peer: mean.with(beside).with(sleeping),
		}, {
			name: "adaptive-crowd", title: "Adaptive with 32 active connections", target: atMost(1.5),
			method: "A run's time over all its 64 B round trips. Each connection has a goroutine at each end.",
			ours:   crowded, peerName: "Sleep", peer: crowded.with(sleeping),
		}, {
			name: "among-idle", title: "one connection among 1,000 idle", target: atMost(1.2),
			method: "Means of 64 B round trips. Each idle connection has a goroutine blocked in Recv at each end.",
			ours:   mean.with(func(j *job) { j.Idle = 1000 }), peerName: "one alone", peer: mean,
		}}
		if t == runtime.TCP {
			group = append(group, benchmark{
				name: "tail-load", title: "64 B round trip under CPU load, sleeping",
				method: "Medians, and the p99 of all runs together. " + load,
				ours:   echo.with(loaded).with(sleeping), peerName: "a Go socket", peer: socket.with(loaded),
			}, benchmark{
				name: "tail-one-proc", title: "64 B round trip with GOMAXPROCS=1, sleeping",
				method: "Medians, and the p99 of all runs together. The setting applies to both processes.",
				ours:   echo.with(alone).with(sleeping), peerName: "a Go socket", peer: socket.with(alone),
			})
		}
		for _, c := range group {
			c.name, c.unit = fmt.Sprintf("%s/%s", t, c.name), report.Nanoseconds
			cases = append(cases, c)
		}
	}
	return cases
}

func memoryCases() []benchmark {
	const method = "The larger process's growth over its connections, once each has echoed small and bulk messages and then rested for 4 s " +
		"with a goroutine blocked in Recv. Each end is charged half of the shared pages that exist, mapped in or not. " +
		"Go's garbage and the kernel's own memory do not count."
	fleet := func(t runtime.Transport, n int) job {
		return job{Program: "fleet", Transport: t, Idle: n, Statistic: residentPerConn}
	}
	thousand := func(prefix string, t runtime.Transport, most limit) benchmark {
		return benchmark{
			name: prefix + "/memory-1k", headline: true, title: "each end of 1,000 idle connections", unit: report.Bytes, target: atMost(1),
			method: method, once: true, ours: fleet(t, 1000), peerName: "the limit", peer: most,
		}
	}
	cases := []benchmark{thousand("rxe", runtime.Verbs, 192*kib)}
	for _, t := range onHost {
		many, title := 10000, "each end of 10,000 idle connections"
		if t == runtime.SHM { // at a little over two descriptors each, these fit under a limit of 20,000
			many, title = 9500, "each end of 9,500 idle connections"
		}
		cases = append(cases, thousand(string(t), t, 64*kib), benchmark{
			name: string(t) + "/memory-10k", title: title, unit: report.Bytes, target: atMost(1),
			method: method, once: true, ours: fleet(t, many), peerName: "of 1,000", peer: fleet(t, 1000),
		})
	}
	return cases
}
