package main

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/verbena-rdma/verbena/bench/internal/report"
)

func TestMain(m *testing.M) {
	if os.Getenv(jobVariable) != "" {
		main()
	}
	m.Run()
}

func bench(t *testing.T, args ...string) (status int, output string) {
	var out strings.Builder
	status = run(t.Context(), args, &out, &out)
	return status, out.String()
}

func TestCasesAreMeasuredAndRecorded(t *testing.T) {
	dir := t.TempDir()
	file := filepath.Join(dir, "results.json")
	status, output := bench(t, "-run", "^tcp/(sleep|behind-lend)$", "-pairs", "1", "-json", file, "-profile", dir)
	results, err := report.Load(file)
	if status != 0 || err != nil || len(results) != 2 {
		t.Fatalf("status %d, results %v, %v:\n%s", status, results, err, output)
	}
	for _, r := range results {
		if r.Ours.Median <= 0 || r.Ratio.Median != r.Ours.Median/r.Theirs.Median || r.Control == nil || r.Machine.Kernel == "" {
			t.Errorf("the result is %+v", r)
		}
	}
	for _, role := range []string{"client", "server"} {
		if info, err := os.Stat(filepath.Join(dir, "tcp-sleep-"+role+".prof")); err != nil || info.Size() == 0 {
			t.Errorf("the %s left no profile: %v", role, err)
		}
	}
}

func TestMistakesNameTheCure(t *testing.T) {
	t.Setenv("PATH", t.TempDir())
	t.Setenv("XDG_CACHE_HOME", t.TempDir()) // which may hold the simulated card, compiled
	for _, c := range []struct {
		args   string
		status int
		want   string
	}{
		{"-run shm/round-trip", 1, "install Debian's ucx-utils"},
		{"-run card/write$", 1, "install gcc"},
		{"-run rxe/read", 2, "-lab -list"},
		{"-run (", 2, "missing closing )"},
		{"-pairs 0", 2, "at least 1"},
		{"-devices rxe0", 2, "two names"},
		{"shm", 2, "choose cases with -run"},
	} {
		if status, output := bench(t, strings.Fields(c.args)...); status != c.status || !strings.Contains(output, c.want) {
			t.Errorf("%s: got status %d, want %d and %q in:\n%s", c.args, status, c.status, c.want, output)
		}
	}
}

func TestAWorkersFailureIsItsReply(t *testing.T) {
	for _, program := range []string{"verbena", "message"} { // in a server, and in a client
		s := &stage{ctx: t.Context()}
		_, err := job{Program: program, Transport: "pigeon"}.start(s)
		if err == nil || !strings.Contains(err.Error(), "pigeon") {
			t.Errorf("%s: got %v", program, err)
		}
		if err := s.clear(nil); err != nil {
			t.Errorf("%s: its process ended with %v", program, err)
		}
	}
}

func TestEachSeriesLeadsEquallyOften(t *testing.T) {
	for count := 2; count <= 3; count++ {
		var (
			all   []*series
			turns []int
		)
		for i := range count {
			all = append(all, &series{run: func() (sample, error) {
				turns = append(turns, i)
				return sample{value: 1}, nil
			}})
		}
		if err := alternate(all, 2*count); err != nil {
			t.Fatal(err)
		}
		lead := 0
		for round := range slices.Chunk(turns, count) {
			if len(slices.Compact(slices.Sorted(slices.Values(round)))) != count {
				t.Errorf("a round is %v", round)
			}
			if slices.Index(round, 0) < slices.Index(round, 1) {
				lead++
			}
		}
		if lead != count {
			t.Errorf("Verbena ran before its peer in %d of these rounds: %v", lead, turns)
		}
	}
}
