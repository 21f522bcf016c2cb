package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"
	"sync"
	"time"

	"github.com/verbena-rdma/verbena/bench/internal/report"
	"github.com/verbena-rdma/verbena/internal/perf"
	"github.com/verbena-rdma/verbena/internal/simcard"
	"github.com/verbena-rdma/verbena/runtime"
)

const cardSpeed = 50 * mib // one thread copies for all the cards

var fourCards = simcard.Machine{Cards: []simcard.Card{
	{Fabric: 1, BytesPerSecond: cardSpeed}, {Fabric: 2, BytesPerSecond: cardSpeed},
	{Fabric: 3, BytesPerSecond: cardSpeed}, {Fabric: 4, BytesPerSecond: cardSpeed},
}}

func railCases() []benchmark {
	const writes = "Mean bandwidth of writes of one 1 MiB buffer on one connection, 2 outstanding for each rail. "
	striping := func(program string, rails int, d time.Duration) railJob {
		return railJob{rails, job{Program: program, Spec: perf.Spec{Op: perf.Write, Size: mib, Depth: 2 * rails}, Statistic: rate, Duration: d}}
	}
	flapping := railJob{2, job{Program: "flap", Spec: perf.Spec{Op: perf.Write, Size: 128 * kib}, Statistic: meanTime}}
	one, two := striping("stripe", 1, 2*time.Second), striping("stripe", 2, 2*time.Second)
	equal, unequal := megabits{20, 20}, megabits{20, 5}
	return []benchmark{{
		name: "rxe/rails", headline: true, title: "1 MiB writes on two equal rails", unit: report.Bandwidth, target: atLeast(1.8),
		method: writes + "netem holds each link to 20 Mb/s.",
		once:   true, ours: inLab{two, equal}, peerName: "one rail", peer: inLab{contender: one},
	}, {
		name: "rxe/rails-perftest", title: "1 MiB writes on two equal rails", unit: report.Bandwidth, target: atLeast(0.9),
		method: writes + "netem holds each link to 20 Mb/s. The peer is the sum of one ib_write_bw on each, side by side.",
		once:   true, ours: inLab{two, equal}, peerName: "two ib_write_bw", peer: inLab{contender: sideBySide(equal)},
	}, {
		name: "rxe/rails-unequal", headline: true, title: "1 MiB writes on rails of 1:4 in speed", unit: report.Bandwidth, target: atLeast(0.85),
		method: writes + "netem holds the links to 20 and 5 Mb/s, which Verbena is not told. The peer is the sum of one ib_write_bw on each, side by side.",
		once:   true, ours: inLab{two, unequal}, peerName: "two ib_write_bw", peer: inLab{contender: sideBySide(unequal)},
	}, {
		name: "card/rails", title: "1 MiB writes on the least used of four cards", unit: report.Bandwidth, target: atLeast(0.85),
		method: writes + "Only the card that carried least counts. Each simulated card moves 50 MiB/s.",
		ours:   striping("card-stripe", 4, 300*time.Millisecond), peerName: "one card alone", peer: striping("card-stripe", 1, 300*time.Millisecond),
	}, {
		name: "card/flaps", headline: true, title: "the longest stall while two links flap", unit: report.Nanoseconds, target: atMost(1),
		method: "The longest of all blocking 128 KiB Writes, while each link in turn goes down for 0.5 s and comes back, 8 times in all. " +
			"Each simulated card moves 50 MiB/s.",
		once: true, ours: flapping, peerName: "the limit", peer: limit(50 * time.Millisecond),
	}}
}

// railJob is a job on the first few of the lab's links, or of fourCards.
type railJob struct {
	rails int
	job
}

func (j railJob) devices(format string, first, step int) string {
	names := make([]string, j.rails)
	for i := range names {
		names[i] = fmt.Sprintf(format, first+i*step)
	}
	return strings.Join(names, ",")
}

func (j railJob) start(s *stage) (runner, error) {
	j.Transport, j.Cold = runtime.Verbs, true // onRails works until they are all up
	if s.lab {
		s.devices = []string{j.devices("rxe%d", 0, 2), j.devices("rxe%d", 1, 2)}
	} else {
		j.Cards, j.Device = &fourCards, j.devices("mlx5_%d", 0, 1)
	}
	return j.job.start(s)
}

// megabits is the speed of each of the lab's links, a second.
type megabits []int

// inLab is a contender that needs the lab's own links. It holds them to rates from its start to its stop.
type inLab struct {
	contender
	rates megabits
}

func (l inLab) start(s *stage) (runner, error) {
	if host, _ := os.Hostname(); host != "rdmalab" {
		return func() (sample, error) {
			return sample{}, doesNotFit("it changes the links of scripts/rdmalab; use make bench-lab")
		}, nil
	}
	for i := range 2 * len(l.rates) {
		if err := configure(s.ctx, "tc qdisc add dev veth%d root netem rate %dmbit", i, l.rates[i/2]); err != nil {
			return nil, err
		}
		s.undo = append(s.undo, func() error { return configure(context.WithoutCancel(s.ctx), "tc qdisc del dev veth%d root", i) })
	}
	return l.contender.start(s)
}

func configure(ctx context.Context, format string, args ...any) error {
	_, err := output(ctx, strings.Fields(fmt.Sprintf(format, args...)))
	return err
}

// sideBySide is an ib_write_bw on each link, all at once. Its figure is their sum.
type sideBySide megabits

func (rates sideBySide) start(s *stage) (_ runner, err error) {
	all := make([]runner, len(rates))
	for i, rate := range rates {
		s.devices = []string{fmt.Sprint("rxe", 2*i), fmt.Sprint("rxe", 2*i+1)}
		// Each runs for 2 s. With its default timeout it would resend what is only queued.
		one := perftest{fmt.Sprint("ib_write_bw -s 262144 -t 2 -Q 1 -u 20 -N -n ", rate), "BW average[MB/sec]", mib}
		if all[i], err = one.start(s); err != nil {
			return nil, err
		}
	}
	return func() (sum sample, _ error) {
		var running sync.WaitGroup
		got, errs := make([]sample, len(all)), make([]error, len(all))
		for i, run := range all {
			running.Go(func() { got[i], errs[i] = run() })
		}
		running.Wait()
		var parts []string
		for _, one := range got {
			sum.value, parts = sum.value+one.value, append(parts, report.Bandwidth.Format(one.value))
		}
		sum.note = strings.Join(parts, " and ")
		return sum, errors.Join(errs...)
	}, nil
}
