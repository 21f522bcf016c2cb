package report

import (
	"fmt"
	"slices"
	"strings"
)

const (
	tableStart = "<!-- results -->"
	tableEnd   = "<!-- /results -->"
)

// Splice replaces what lies between a page's two markers.
func Splice(page, table string) (string, error) {
	before, rest, _ := strings.Cut(page, tableStart)
	_, after, found := strings.Cut(rest, tableEnd)
	if !found {
		return "", fmt.Errorf("add the lines %s and %s where the table belongs", tableStart, tableEnd)
	}
	return before + tableStart + "\n\n" + table + "\n" + tableEnd + after, nil
}

// Table is the results in Markdown, followed by their notes and where they were measured.
func Table(results []Result) string {
	var (
		table, notes strings.Builder
		sessions     []string
	)
	table.WriteString("| case | work | Verbena | against | ratio (quartiles) | control | target | verdict |\n|---|---|---|---|---|---|---|---|\n")
	for _, r := range results {
		if r.NotRun != "" {
			fmt.Fprintf(&table, "| `%s` | %s | | | | | %v | not run |\n", r.Name, r.Title, r.Target)
			fmt.Fprintf(&notes, "- `%s`: %s.\n", r.Name, r.NotRun)
			continue
		}
		control := ""
		if r.Control != nil {
			control = r.Control.String()
		}
		fmt.Fprintf(&table, "| `%s` | %s | %s | %s: %s | %v | %s | %v | %s |\n", r.Name, r.Title,
			r.Unit.Format(r.Ours.Median), r.Peer, r.Unit.Format(r.Theirs.Median), r.Ratio, control, r.Target, r.Target.Verdict(r.Ratio))
		if len(r.Notes) > 0 {
			fmt.Fprintf(&notes, "- `%s`. %s.\n", r.Name, strings.Join(r.Notes, "; "))
		}
		if !slices.Contains(sessions, r.session()) {
			sessions = append(sessions, r.session())
		}
	}
	parts := []string{table.String()}
	if notes.Len() > 0 {
		parts = append(parts, notes.String())
	}
	for _, session := range sessions {
		parts = append(parts, describeSession(session, results))
	}
	return strings.Join(parts, "\n")
}

func (r Result) session() string { return r.Date + " on " + r.Machine.String() }

func describeSession(session string, results []Result) string {
	var groups, peers []string
	for _, r := range results {
		if r.session() != session {
			continue
		}
		group, _, _ := strings.Cut(r.Name, "/")
		groups = append(groups, "`"+group+"`")
		if r.PeerVersion != "" {
			peers = append(peers, r.PeerVersion)
		}
	}
	distinct := func(names []string) string {
		return strings.Join(slices.Compact(slices.Sorted(slices.Values(names))), ", ")
	}
	if len(peers) > 0 {
		session += ", with " + distinct(peers)
	}
	return fmt.Sprintf("Cases of %s: measured %s.\n", distinct(groups), session)
}
