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
	return slices.Concat(deviceCases(), transportCases(), costCases(), serviceCases(), busyCases(), memoryCases())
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
		name: "rxe/round-trip", title: "64 B round trip", unit: report.Nanoseconds, target: atMost(1.3),
		method:   "Medians: of SendBytes and RecvInto, against twice t_typical, which is half a round trip. Both send inline.",
		ours:     verbena(runtime.Verbs, smallEcho, medianTime),
		peerName: "ib_send_lat", peer: perftest{"ib_send_lat -s 64 -I 64 -n 1000", "t_typical[usec]", 2 * microsecond},
	}, {
		name: "rxe/read", title: "64 B Read", unit: report.Nanoseconds, target: atMost(1.3),
		method:   "Medians: of a blocking Read, against t_typical.",
		ours:     verbena(runtime.Verbs, perf.Spec{Op: perf.Read, Size: small}, medianTime),
		peerName: "ib_read_lat", peer: perftest{"ib_read_lat -s 64 -n 1000", "t_typical[usec]", microsecond},
	}, {
		name: "rxe/sleep", title: "64 B round trip in Sleep mode", unit: report.Nanoseconds, target: atMost(2.5),
		method:   "Means: a loop's time over its round trips. Both ends of both sleep on the completion channel.",
		ours:     verbena(runtime.Verbs, smallEcho, meanTime).with(sleeping),
		peerName: "ibv_rc_pingpong -e", peer: pingpong("ibv_rc_pingpong -e -s 64 -n 1500"),
	}, {
		name: "rxe/write-1m", title: "1 MiB writes", unit: report.Bandwidth, target: atLeast(0.95),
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

func transportCases() []benchmark {
	bulk := ucx{"-t tag_bw -s 1048576 -O 8 -n 1000 -w 200", "overall_mr", mib}
	return []benchmark{{
		name: "tcp/round-trip", title: "64 B round trip", unit: report.Nanoseconds, target: atMost(1),
		method:   "Medians: of SendBytes and RecvInto, against Write and ReadFull on a net.TCPConn, both on loopback.",
		ours:     verbena(runtime.TCP, smallEcho, medianTime),
		peerName: "a Go socket", peer: job{Program: "socket", Spec: smallEcho},
	}, {
		name: "shm/round-trip", title: "64 B round trip", unit: report.Nanoseconds, target: atMost(1.5),
		method: "Medians: of SendBytes and RecvInto, timed eight round trips at a time to keep the clock out, " +
			"against twice UCX's 50th percentile, which is half a round trip.",
		ours:     verbena(runtime.SHM, smallEcho, medianTime).with(func(j *job) { j.Group = 8 }),
		peerName: "UCX tag_lat", peer: ucx{"-t tag_lat -s 64 -n 100000 -w 20000", "50.0_percentile_lat", 2 * microsecond},
	}, {
		name: "shm/write-1m", title: "1 MiB writes", unit: report.Bandwidth, target: atLeast(0.8),
		method:   "Mean bandwidth with 8 transfers of one buffer outstanding: WriteAsync, against -O 8.",
		ours:     verbena(runtime.SHM, perf.Spec{Op: perf.Write, Size: mib, Depth: 8}, bandwidth),
		peerName: "UCX tag_bw", peer: bulk,
	}, {
		name: "shm/send-1m", title: "1 MiB messages", unit: report.Bandwidth, target: atLeast(0.8),
		method: "Mean bandwidth with 8 sends of one buffer outstanding, until the receiver has them all: SendAsync, Recv and Free, " +
			"against -O 8. UCX receives into one buffer, and Verbena into a new region each time.",
		ours:     verbena(runtime.SHM, perf.Spec{Op: perf.Send, Size: mib, Depth: 8}, bandwidth),
		peerName: "UCX tag_bw", peer: bulk,
	}, {
		name: "shm/message-rate", title: "64 B message rate", unit: report.PerSecond, target: atLeast(0.5),
		method:   "Mean rate of one sender, until the receiver has them all: SendBytes and RecvInto, against UCX's default window.",
		ours:     verbena(runtime.SHM, perf.Spec{Op: perf.Send, Size: small}, rate),
		peerName: "UCX tag_bw", peer: ucx{"-t tag_bw -s 64 -n 500000 -w 100000", "overall_mr", 1},
	}}
}

// costCases measure the library's own work, in one process.
func costCases() []benchmark {
	block := perf.Spec{Size: 4 * kib}
	ours := func(spec perf.Spec) contender {
		return onCard{Program: "card", Transport: runtime.Verbs, Statistic: meanTime, Spec: spec}
	}
	const card = " Both go through libmlx5 to the simulated card, whose thread spins on one processor. C's requests are inline where they can be."
	return []benchmark{{
		name: "cost/alloc", title: "Alloc and Free of 4 KiB", unit: report.PerSecond, target: atLeast(3),
		method:   "Mean rate of one goroutine, which touches each zeroed block. make's includes collecting an otherwise empty heap.",
		ours:     job{Program: "alloc", Spec: block, Statistic: rate},
		peerName: "make", peer: job{Program: "heap", Spec: block, Statistic: rate},
	}, {
		name: "cost/read", title: "a blocking 64 B Read", unit: report.Nanoseconds, target: atMost(1.2),
		method: "Means: of a whole Read, against a post and the polls until its completion." + card,
		ours:   ours(perf.Spec{Op: perf.Read, Size: small}), peerName: "a C loop", peer: verbsLoop("read"),
	}, {
		name: "cost/write", title: "a blocking 64 B Write", unit: report.Nanoseconds, target: atMost(1.2),
		method: "Means: of a whole Write, against a post and the polls until its completion." + card,
		ours:   ours(perf.Spec{Op: perf.Write, Size: small}), peerName: "a C loop", peer: verbsLoop("write"),
	}, {
		name: "cost/message", title: "a 64 B message", unit: report.Nanoseconds, target: atMost(1.3),
		method:   "Means: of SendBytes and then RecvInto at the other end, on one goroutine, against a send, the polls until its receive, and a new receive." + card,
		ours:     onCard{Program: "message", Transport: runtime.Verbs, Statistic: meanTime, Spec: perf.Spec{Size: small}},
		peerName: "a C loop", peer: verbsLoop("send"),
	}, {
		name: "cost/write-batch", title: "batched 64 B writes", unit: report.PerSecond, target: atLeast(0.9),
		method:   "Mean rate with two lists of 64 writes outstanding: WriteBatch, against chains whose last request is signalled." + card,
		ours:     onCard{Program: "card", Transport: runtime.Verbs, Statistic: rate, Spec: perf.Spec{Op: perf.Write, Size: small, Depth: 2, Batch: batch}},
		peerName: "a C loop", peer: verbsLoop("batch"),
	}}
}

func serviceCases() (cases []benchmark) {
	for _, c := range []struct {
		transport runtime.Transport
		callers   int
		target    float64
	}{{runtime.TCP, 1, 3}, {runtime.TCP, 64, 3}, {runtime.SHM, 1, 15}, {runtime.SHM, 64, 8}} {
		spec := perf.Spec{Op: perf.RPC, Size: small, Depth: c.callers}
		name, title := fmt.Sprintf("%s/rpc-%d", c.transport, c.callers), fmt.Sprintf("64 B calls, %d at a time", c.callers)
		cases = append(cases, benchmark{
			name: name, title: title, unit: report.PerSecond, target: atLeast(c.target),
			method: "Mean rate of echo calls on one connection, with a context that can be cancelled and has no deadline. " +
				"grpc-go has its default settings on loopback TCP, with no TLS, and a codec that only copies in place of protobuf.",
			ours: verbena(c.transport, spec, rate), peerName: "grpc-go", peer: job{Program: "grpc", Spec: spec, Statistic: rate},
		}, benchmark{
			name: name + "-allocs", title: "allocations of " + title, unit: report.Allocations, target: atMost(1),
			method: "Everything that both processes allocate on the heap in a run, over its calls.",
			ours:   verbena(c.transport, spec, allocations), peerName: "the limit", peer: limit(4),
		})
	}
	callers := func(n int) job {
		return job{
			Program: "overload", Transport: runtime.TCP, Spec: perf.Spec{Size: 15 * kib, Depth: n}, MaxMemory: 8 * mib,
			Statistic: serverPeak, Duration: 4 * time.Second,
		}
	}
	blocks := perf.Spec{Op: perf.Send, Size: 256 * kib}
	return append(cases, benchmark{
		name: "tcp/stream", title: "a stream's bulk throughput", unit: report.Bandwidth, target: atLeast(0.7),
		method:   "Mean bandwidth of 256 KiB Writes one way, until the reader has them all. Both sides run the same code on a net.Conn.",
		ours:     job{Program: "stream", Transport: runtime.TCP, Spec: blocks, Statistic: bandwidth},
		peerName: "a Go socket", peer: job{Program: "socket", Spec: blocks, Statistic: bandwidth},
	}, benchmark{
		name: "tcp/overload", title: "a server's memory with 10,000 callers", unit: report.Bytes, target: atMost(1.2),
		method: "The peak resident set of a server whose 8 workers each sleep 2 ms over a 15 KiB call, with a MaxMemory of 8 MiB. " +
			"The callers share 32 clients, whose windows let 10,000 offer it 60 MiB at once, and 2,000 offer 30 MiB. Any unanswered call fails the case.",
		once: true, ours: callers(10000), peerName: "2,000 callers", peer: callers(2000),
	})
}

func busyCases() (cases []benchmark) {
	loaded := func(j *job) { j.Load, j.Duration = true, 250*time.Millisecond }
	beside := func(j *job) { j.Neighbour, j.Duration = true, 250*time.Millisecond }
	alone := func(j *job) { j.Env = []string{"GOMAXPROCS=1"} }
	socket := job{Program: "socket", Spec: smallEcho}
	const load = "Both processes also run goroutines that never yield, one more than they have processors."
	for _, t := range onHost {
		echo, mean := verbena(t, smallEcho, medianTime), verbena(t, smallEcho, meanTime)
		crowded := mean.with(func(j *job) { j.Active = 32 })
		grouped := echo.with(func(j *job) { j.Group = 8 })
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
			method: "Medians of 64 B round trips, timed eight at a time. Each idle connection has a goroutine blocked in Recv at each end.",
			ours:   grouped.with(func(j *job) { j.Idle = 1000 }), peerName: "one alone", peer: grouped,
		}, {
			name: "tail-load", title: "64 B round trip under CPU load",
			method: "Medians, and the p99 of all runs together. " + load,
			ours:   echo.with(loaded), peerName: "a Go socket", peer: socket.with(loaded),
		}, {
			name: "tail-one-proc", title: "64 B round trip with GOMAXPROCS=1",
			method: "Medians, and the p99 of all runs together. The setting applies to both processes.",
			ours:   echo.with(alone), peerName: "a Go socket", peer: socket.with(alone),
		}, {
			name: "tail-bulk", title: "64 B round trip beside bulk writes",
			method: "Medians, and the p99 of all runs together, while another goroutine repeats a 1 MiB Write on the same connection.",
			ours:   echo.with(func(j *job) { j.Spec.Bulk = mib }), peerName: "without them", peer: echo,
		}}
		for _, c := range group {
			c.name, c.unit = fmt.Sprintf("%s/%s", t, c.name), report.Nanoseconds
			cases = append(cases, c)
		}
	}
	return cases
}

func memoryCases() []benchmark {
	const method = "The growth of the larger process's resident set over its connections, once each has gone round all its buffers " +
		"and has a goroutine blocked in Recv. Shared pages count at both ends; the kernel's own memory does not count."
	fleet := func(t runtime.Transport, n int) job {
		return job{Program: "fleet", Transport: t, Idle: n, Statistic: residentPerConn}
	}
	thousand := func(prefix string, t runtime.Transport) benchmark {
		return benchmark{
			name: prefix + "/memory-1k", title: "memory for each end of 1,000 connections", unit: report.Bytes, target: atMost(1),
			method: method, once: true, ours: fleet(t, 1000), peerName: "the limit", peer: limit(256 * kib),
		}
	}
	cases := []benchmark{thousand("rxe", runtime.Verbs)}
	for _, t := range onHost {
		many, title := 10000, "memory for each end of 10,000 connections"
		if t == runtime.SHM { // at a little over two descriptors each, these fit under a limit of 20,000
			many, title = 9500, "memory for each end of 9,500 connections"
		}
		cases = append(cases, thousand(string(t), t), benchmark{
			name: string(t) + "/memory-10k", title: title, unit: report.Bytes, target: atMost(1),
			method: method, once: true, ours: fleet(t, many), peerName: "of 1,000", peer: fleet(t, 1000),
		})
	}
	return cases
}
