package main

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"os"
	"runtime"
	"runtime/debug"
	"runtime/pprof"
	"sync"
	"sync/atomic"

	"github.com/verbena-rdma/verbena/internal/perf"
)

// jobVariable holds a job, as JSON, in the processes that the harness starts.
const jobVariable = "VERBENA_BENCH_JOB"

// order is a line on such a process's input. It replies on its output to each,
// and once before them. It exits when its input ends.
type order string

const (
	begin   order = "begin" // a run is about to start
	measure order = "measure"
	end     order = "end"
)

type reply struct {
	Err        string
	DoesNotFit doesNotFit
	Addrs      []string // of a server

	// To measure.
	Result perf.Result
	Output string // of a tool, or a note

	// To begin and end.
	Mallocs     uint64
	Own, Shared int64 // bytes of memory, for residentPerConn
	Peak        int64 // of resident bytes, for serverPeak
}

func respond(r reply) {
	_ = json.NewEncoder(os.Stdout).Encode(r) // if the harness has gone, so has the input
}

// check ends such a process at an error, since a case that fails is given up. Only a
// server's goroutines must not call it, because they fail whenever their client leaves.
func check(err error) {
	if err != nil {
		why, _ := errors.AsType[doesNotFit](err)
		respond(reply{Err: err.Error(), DoesNotFit: why})
		os.Exit(0) // the reply carries the failure
	}
}

// must is check for a call that has a result.
func must[T any](result T, err error) T {
	check(err)
	return result
}

// work is the main function of such a process.
func work(text string) {
	var j job
	check(json.Unmarshal([]byte(text), &j))
	// A context that can be cancelled costs what a user's would.
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()

	p, isServer := programs[j.Program], j.servedApart() && j.Server == nil
	if p.serve != nil && j.Server == nil {
		server := j.newWorker(ctx)
		p.serve(server)
		j.Server = server.Server
	}
	var run measurer
	if !isServer {
		run = p.connect(j.newWorker(ctx))
	}
	if j.Profile != "" {
		file := must(os.Create(j.Profile))
		defer file.Close()
		check(pprof.StartCPUProfile(file))
		defer pprof.StopCPUProfile()
	}
	respond(reply{Addrs: j.Server})
	j.obey(run)
}

func (j job) obey(run measurer) {
	var (
		load     sync.WaitGroup
		stopping atomic.Bool
	)
	for orders := bufio.NewScanner(os.Stdin); orders.Scan(); {
		switch order(orders.Text()) {
		case begin:
			r := j.usage()
			stopping.Store(false)
			if j.Load {
				for range runtime.GOMAXPROCS(0) + 1 {
					load.Go(func() { computeUntil(&stopping) })
				}
			}
			respond(r)
		case measure:
			respond(run())
		case end:
			stopping.Store(true)
			load.Wait()
			respond(j.usage())
		}
	}
}

func (j job) usage() (r reply) {
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	r.Mallocs = stats.Mallocs
	switch j.Statistic {
	case serverPeak:
		r.Peak = statusBytes("VmHWM")
	case residentPerConn:
		debug.FreeOSMemory() // garbage belongs to no connection
		r.Own, r.Shared = footprint()
	}
	return r
}

// computeUntil never blocks or yields.
func computeUntil(stopping *atomic.Bool) {
	for spins := 0; !stopping.Load(); {
		spins++
	}
}
