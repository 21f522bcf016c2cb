// Chart draws the benchmarks' results, and rewrites their table in a page.
//
//	chart RESULTS.json CHART.svg PAGE.md
package main

import (
	"fmt"
	"os"

	"github.com/verbena-rdma/verbena/bench/internal/report"
)

func main() {
	if len(os.Args) != 4 {
		fmt.Fprintln(os.Stderr, "usage: chart RESULTS.json CHART.svg PAGE.md")
		os.Exit(2)
	}
	if err := run(os.Args[1], os.Args[2], os.Args[3]); err != nil {
		fmt.Fprintln(os.Stderr, "chart:", err)
		os.Exit(1)
	}
}

func run(resultsPath, chartPath, pagePath string) error {
	results, err := report.Load(resultsPath)
	if err == nil && len(results) == 0 {
		err = fmt.Errorf("%s is empty", resultsPath)
	}
	if err != nil {
		return fmt.Errorf("%w; make bench BENCHFLAGS='-json bench/results.json' records results", err)
	}
	old, err := os.ReadFile(pagePath)
	if err != nil {
		return err
	}
	page, err := report.Splice(string(old), report.Table(results))
	if err != nil {
		return fmt.Errorf("%s: %w", pagePath, err)
	}
	if err := os.WriteFile(chartPath, []byte(report.Chart(results)), 0o644); err != nil {
		return err
	}
	return os.WriteFile(pagePath, []byte(page), 0o644)
}
