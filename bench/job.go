package main

import (
	"cmp"
	"fmt"
	"strings"
	"time"

	"google.golang.org/grpc"

	"github.com/verbena-rdma/verbena/bench/internal/report"
	"github.com/verbena-rdma/verbena/internal/perf"
	"github.com/verbena-rdma/verbena/internal/simcard"
	"github.com/verbena-rdma/verbena/pollers"
	"github.com/verbena-rdma/verbena/runtime"
)

// job is a contender written in Go: what its processes are to do.
type job struct {
	Program   string // a key of programs
	Spec      perf.Spec
	Statistic statistic
	Duration  time.Duration // of a run; 0: runLength
	Env       []string

	Transport runtime.Transport // for a net.Conn: that of a stream, or none for a plain socket
	Poll      pollers.Mode
	MaxMemory int64
	OwnSocket bool // NewListener and Client, in place of Listen and Dial
	Probe     bool // single operations are timed, each after a pause
	Active    int  // connections that share the work; 0: 1
	Idle      int  // connections beside them
	Load      bool // more goroutines than processors compute throughout a run
	Neighbour bool // another process has such a load
	Cold      bool // no run is spent on warming up
	Tool      *tool
	Cards     *simcard.Machine // simulated ones, which reach only their own process

	// Filled in for each process.
	Device  string
	Server  []string // its addresses; nil in the server itself
	Profile string
}

// servedApart reports whether the job's server has a process of its own.
func (j job) servedApart() bool { return programs[j.Program].serve != nil && j.Cards == nil }

const runLength = 100 * time.Millisecond

// statistic is the figure that a job reports.
type statistic int

const (
	medianTime statistic = iota
	meanTime
	rate
	bandwidth
	allocations // for each operation, in all the processes
	residentPerConn
	serverPeak // of its resident memory
)

func (s statistic) timed() bool { return s <= bandwidth }

func (j job) sample(o outcome) sample {
	switch j.Statistic {
	case medianTime:
		return sample{value: float64(o.Result.Times.Quantile(0.5)), times: o.Result.Times}
	case meanTime:
		return sample{value: o.Result.Mean(), times: o.Result.Times, note: o.Output}
	case rate:
		return sample{value: o.Result.Rate(), note: o.Output}
	case bandwidth:
		return sample{value: o.Result.Rate() * float64(j.Spec.Size)}
	case allocations:
		var total uint64
		for i := range o.after {
			total += o.after[i].Mallocs - o.before[i].Mallocs
		}
		return sample{value: float64(total) / float64(o.Result.AllOps)}
	case serverPeak:
		return sample{value: float64(o.after[1].Peak), note: fmt.Sprintf("all %d calls answered", o.Result.AllOps)}
	default:
		var ends [2]float64
		var notes []string
		for i, role := range []string{"client", "server"} {
			own := float64(o.after[i].Own-o.before[i].Own) / float64(j.Idle)
			shared := float64(o.after[i].Shared-o.before[i].Shared) / float64(j.Idle)
			ends[i] = own + shared/2
			notes = append(notes, fmt.Sprintf("%s %s and half of %s shared", role, report.Bytes.Format(own), report.Bytes.Format(shared)))
		}
		return sample{value: max(ends[0], ends[1]), note: strings.Join(notes, ", ")}
	}
}

// program is the code of a contender.
type program struct {
	serve   func(*worker)          // if there is a server, starts it
	connect func(*worker) measurer // readies the client
	version string
}

// measurer makes one run.
type measurer func() reply

var programs = map[string]program{
	"verbena":  {serve: serveVerbena, connect: connectVerbena},
	"fleet":    {serve: serveVerbena, connect: connectFleet},
	"bytes":    {serve: serveByteStream, connect: connectByteStream},
	"grpc":     {serve: serveGRPC, connect: connectGRPC, version: "grpc-go " + grpc.Version},
	"overload": {serve: serveOverload, connect: connectOverload},
	"lend":     {serve: serveLend, connect: connectLend},
	"tool":     {connect: connectTool},
	"alloc":    {connect: connectAlloc},
	"heap":     {connect: connectHeap},
	"message":  {connect: connectMessages},
	"nothing":  {connect: func(*worker) measurer { return nil }},

	"stripe":      {serve: serveVerbena, connect: onRails((*railTest).all)},
	"flap":        {serve: serveVerbena, connect: onRails((*railTest).flap)},
	"card-stripe": {serve: serveVerbena, connect: onRails((*railTest).least)},

	"pages": {serve: lentPages.serve, connect: lentPages.connect},
	"pool":  {serve: lentPool.serve, connect: lentPool.connect},

	"values":     {serve: serveValues, connect: connectValues, version: "grpc-go " + grpc.Version},
	"web":        {serve: serveWeb, connect: connectWeb},
	"web-shared": {serve: serveWeb, connect: connectWeb},
}

// timing measures w as the job's statistic needs.
func (j job) timing(w perf.Workload) measurer {
	d := cmp.Or(j.Duration, runLength)
	return func() reply {
		if j.Statistic == medianTime {
			return reply{Result: must(perf.Latency(w, d, 1))}
		}
		return reply{Result: must(perf.Throughput(w, d, j.Spec.Unit()*max(j.Active, 1)))}
	}
}

// repeating is the workload of an operation beside which a call costs nothing.
func repeating(op, verify func() error) perf.Workload {
	return perf.Workload{Check: verify, Do: func(n int) (err error) {
		for ; n > 0 && err == nil; n-- {
			err = op()
		}
		return err
	}}
}
