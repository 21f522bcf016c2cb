// Bench measures Verbena's public API beside its peers. make bench runs the
// cases that need no RDMA device, and make bench-lab runs the rest on Soft-RoCE.
// It builds only for Linux, since Verbena runs nowhere else.
//
// A machine's speed drifts from one second to the next, so a case takes turns
// between many short runs of Verbena and of its peer, and reports the median of
// their ratios with its quartiles. In the headline cases a second copy of the
// peer takes turns too, as a control: a difference inside its spread is no result.
//
// The exit status is 1 if a case could not be measured, and 2 for bad flags. A
// missed target is a result, not a failure.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"os/signal"
	"regexp"
	"slices"
	"strings"
	"syscall"

	"github.com/verbena-rdma/verbena/bench/internal/report"
)

// settings are the flags.
type settings struct {
	pairs         int
	control       bool
	lab, list     bool
	chosen        *regexp.Regexp
	json, profile string
	devices       []string // the client's and the server's
}

func main() {
	if text := os.Getenv(jobVariable); text != "" {
		work(text)
		os.Exit(0)
	}
	raiseDescriptorLimit()
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	status := run(ctx, os.Args[1:], os.Stdout, os.Stderr)
	stop()
	os.Exit(status)
}

func parseFlags(args []string, stderr io.Writer) (*settings, error) {
	s := &settings{chosen: regexp.MustCompile("")}
	flags := flag.NewFlagSet("bench", flag.ContinueOnError)
	flags.SetOutput(stderr)
	flags.Func("run", "run only the cases whose names match this `regexp`", func(text string) (err error) {
		s.chosen, err = regexp.Compile(text)
		return err
	})
	flags.IntVar(&s.pairs, "pairs", 12, "runs of Verbena, and of its peer, in each headline case; the others have half")
	flags.BoolVar(&s.control, "control", true, "in the headline cases, also run the peer against itself")
	flags.BoolVar(&s.lab, "lab", false, "run the cases that need RDMA devices, instead of the others")
	flags.BoolVar(&s.list, "list", false, "describe the cases instead of running them")
	flags.StringVar(&s.json, "json", "", "merge the results into this `file`, by case name")
	flags.StringVar(&s.profile, "profile", "", "write CPU profiles of Verbena's processes to this `directory`")
	devices := flags.String("devices", "rxe0,rxe1", "with -lab, the `client,server` devices")
	err := flags.Parse(args)
	if err != nil {
		return nil, err
	}
	switch s.devices = strings.Split(*devices, ","); {
	case flags.NArg() > 0:
		err = fmt.Errorf("%q is not a flag; choose cases with -run", flags.Arg(0))
	case s.pairs < 1:
		err = errors.New("-pairs must be at least 1")
	case len(s.devices) != 2:
		err = errors.New("-devices takes two names, as in rxe0,rxe1")
	case !slices.ContainsFunc(allCases(), s.chooses):
		err = fmt.Errorf("no case matches %q; -list shows them, and -lab -list the others", s.chosen)
	default:
		return s, nil
	}
	fmt.Fprintln(stderr, "bench:", err)
	return nil, err
}

func (s *settings) chooses(c benchmark) bool { return c.lab() == s.lab && s.chosen.MatchString(c.name) }

func run(ctx context.Context, args []string, stdout, stderr io.Writer) (status int) {
	s, err := parseFlags(args, stderr)
	if errors.Is(err, flag.ErrHelp) {
		return 0
	} else if err != nil {
		return 2
	}
	if err := s.prepareOutput(); err != nil {
		fmt.Fprintln(stderr, "bench:", err)
		return 1
	}
	if !s.list {
		fmt.Fprintln(stdout, thisMachine())
	}
	for _, c := range allCases() {
		if !s.chooses(c) || ctx.Err() != nil {
			continue
		}
		fmt.Fprintf(stdout, "\n%s: %s\n", c.name, c.title)
		if s.list {
			fmt.Fprintf(stdout, "  against %s; target %v\n  %s\n", c.peerName, c.target, c.method)
			continue
		}
		result, err := c.compare(ctx, s)
		if err == nil {
			printResult(stdout, result)
			err = s.save(result)
		}
		if err != nil {
			fmt.Fprintf(stderr, "  FAILED: %v\n", err)
			status = 1
		}
	}
	return status
}

// prepareOutput finds a bad path before minutes have been spent.
func (s *settings) prepareOutput() error {
	if s.profile != "" {
		if err := os.MkdirAll(s.profile, 0o755); err != nil {
			return err
		}
	}
	return s.save()
}

func (s *settings) save(results ...report.Result) error {
	if s.json == "" {
		return nil
	}
	var order []string
	for _, c := range allCases() {
		order = append(order, c.name)
	}
	return report.Merge(s.json, order, results...)
}

func printResult(w io.Writer, r report.Result) {
	if r.NotRun != "" {
		fmt.Fprintln(w, "  not run:", r.NotRun)
		return
	}
	fmt.Fprintf(w, "  Verbena %s; %s %s\n", r.Unit.Format(r.Ours.Median), r.Peer, r.Unit.Format(r.Theirs.Median))
	fmt.Fprintf(w, "  ratio %v; target %v: %s\n", r.Ratio, r.Target, r.Target.Verdict(r.Ratio))
	if r.Control != nil {
		fmt.Fprintln(w, "  control", r.Control)
	}
	for _, note := range r.Notes {
		fmt.Fprintln(w, " ", note)
	}
}
