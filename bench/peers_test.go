package main

import (
	"math"
	"strings"
	"testing"
)

const (
	latencyOutput = `---------------------------------------------------------------------------------------
 #bytes #iterations    t_min[usec]    t_max[usec]  t_typical[usec]    t_avg[usec]    t_stdev[usec]   99% percentile[usec]   99.9% percentile[usec] 
 64      1000          56.91          20856.34      60.15  	       3551.36     	3457.22		14551.73 		20856.34
---------------------------------------------------------------------------------------
`
	bandwidthOutput = ` #bytes     #iterations    BW peak[MB/sec]    BW average[MB/sec]   MsgRate[Mpps]
Conflicting CPU frequency values detected: 1200.000000 != 2400.000000. CPU Frequency is not max.
 64         8192             0.00               1.09   		   0.017900
`
	pingpongOutput = "192000 bytes in 0.25 seconds = 6.21 Mbit/sec\n1500 iters in 0.25 seconds = 165.00 usec/iter\n"
	ucxOutput      = `[1.5] [host:7:0] perftest.c:9 UCX WARN CPU affinity is not set (bound to 2 cpus), so results may vary
iterations,50.0_percentile_lat,avg_lat,overall_lat,avg_bw,overall_bw,avg_mr,overall_mr
 2000,0.130,195.442,195.442,0.31,0.31,5000,5117
`
)

func TestParsers(t *testing.T) {
	for _, c := range []struct {
		name   string
		parse  func(string) (float64, error)
		output string
		want   float64 // 0: an error
	}{
		{"typical", perftest{column: "t_typical[usec]", scale: 2000}.parse, latencyOutput, 120300},
		{"a heading with a space", perftest{column: "99% percentile[usec]", scale: 1}.parse, latencyOutput, 14551.73},
		{"rate after a warning", perftest{column: "MsgRate[Mpps]", scale: 1e6}.parse, bandwidthOutput, 17900},
		{"MiB", perftest{column: "BW average[MB/sec]", scale: 1}.parse, strings.ReplaceAll(bandwidthOutput, "MB", "MiB"), 1.09},
		{"zero", perftest{column: "BW peak[MB/sec]", scale: 1}.parse, bandwidthOutput, 0},
		{"another table", perftest{column: "t_typical[usec]", scale: 1}.parse, bandwidthOutput, 0},
		{"cut short", perftest{column: "t_min[usec]", scale: 1}.parse, strings.Split(latencyOutput, "60.15")[0], 0},
		{"pingpong", parsePingpong, pingpongOutput, 165000},
		{"pingpong refused", parsePingpong, "Couldn't connect to 127.0.0.1:18515\n", 0},
		{"UCX median", ucx{column: "50.0_percentile_lat", scale: 2000}.parse, ucxOutput, 260},
		{"UCX rate", ucx{column: "overall_mr", scale: 1}.parse, ucxOutput, 5117},
		{"UCX not a number", ucx{column: "overall_mr", scale: 1}.parse, strings.Replace(ucxOutput, "5117", "nan", 1), 0},
		{"UCX silent", ucx{column: "overall_mr", scale: 1}.parse, "", 0},
	} {
		got, err := c.parse(c.output)
		if (err != nil) != (c.want == 0) || err == nil && math.Abs(got-c.want) > 1e-6 {
			t.Errorf("%s: got %v, %v; want %v", c.name, got, err, c.want)
		}
	}
}
