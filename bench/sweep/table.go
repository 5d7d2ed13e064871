package sweep

import (
	"fmt"
	"io"
	"slices"
	"strings"
	"text/tabwriter"

	"github.com/nearkv/nearkv/bench/results"
	"github.com/nearkv/nearkv/internal/step"
)

// writeTable gives each setting's medians over its measured repeats, load by load.
func writeTable(w io.Writer, g grid, loads []workload, points []results.Point) error {
	repeats := map[results.Setting][]results.Point{}
	var sparseTokens int
	for _, p := range points {
		sparseTokens = max(sparseTokens, p.SparseTokens)
		repeats[p.Setting] = append(repeats[p.Setting], p)
	}
	throughput := func(p results.Point) *float64 { return &p.OutputThroughput }
	var text strings.Builder
	table := tabwriter.NewWriter(&text, 0, 0, 2, ' ', tabwriter.AlignRight)
	for i := range loads {
		header := "\n" + loads[i].name + "\nStrategy\tRatio\tReached\tWorkers\tDepth\tPool\tNeighbour\tTokens/s\tRange\tGain\tTTFT ms\tTPOT ms\tNeighbour speed\tFailed\t\n"
		for _, r := range slices.Concat(g.servers...) {
			own := repeats[r.setting()]
			if r.load != &loads[i] || own == nil {
				continue
			}
			rates, gain, spread := values(own, throughput), "-", "-"
			r0 := run{engine: baseline(r.pool), load: r.load, threads: r.threads}
			if base := values(repeats[r0.setting()], throughput); len(rates) > 0 && len(base) > 0 && median(base) > 0 {
				gain = fmt.Sprintf("%.2fx", median(rates)/median(base))
			}
			if len(rates) > 1 {
				spread = fmt.Sprintf("%.0f-%.0f", rates[0], rates[len(rates)-1])
			}
			cell := func(format string, figure func(results.Point) *float64) string {
				if xs := values(own, figure); len(xs) > 0 {
					return fmt.Sprintf(format, median(xs))
				}
				return "-"
			}
			_, _ = fmt.Fprintf(table, "%s%s\t\n", header, strings.Join([]string{
				r.strategy, r.ratio, cell("%.2f", func(p results.Point) *float64 { return p.RatioReached }),
				orDash(r.workers.count), orDash(r.depth), orDash(r.pool), orDash(r.threads), cell("%.1f", throughput), spread, gain,
				cell("%.0f", func(p results.Point) *float64 { return p50(p.TTFT) }),
				cell("%.1f", func(p results.Point) *float64 { return p50(p.TPOT) }),
				cell("%.2f", func(p results.Point) *float64 { return p.NeighbourSpeed }),
				fmt.Sprintf("%d/%d", countFailed(own), len(own)),
			}, "\t"))
			header = ""
		}
	}
	if err := table.Flush(); err != nil {
		return err
	}
	if slices.ContainsFunc(points, func(p results.Point) bool { return p.Drafts != nil && p.Accepted > 0 }) {
		text.WriteString("\nDrafts were accepted, on random prompts: real text may be slower.")
	}
	if sparseTokens > 0 {
		text.WriteString("\nWorkers used " + step.DescribeSparse(sparseTokens) + ".")
	}
	_, err := fmt.Fprint(w, text.String(), "\nMedians over repeats. Tokens are output tokens; gain is over gpu-only with the same pool and neighbour.\n")
	return err
}

// values returns a figure of each measured point that has it, in ascending order.
func values(points []results.Point, figure func(results.Point) *float64) (xs []float64) {
	for _, p := range points {
		if x := figure(p); measured(p) && x != nil {
			xs = append(xs, *x)
		}
	}
	slices.Sort(xs)
	return xs
}

func median(sorted []float64) float64 { return (sorted[(len(sorted)-1)/2] + sorted[len(sorted)/2]) / 2 }

func p50(l *results.Latency) *float64 {
	if l == nil {
		return nil
	}
	return &l.P50
}

func orDash(n int) string {
	if n == 0 {
		return "-"
	}
	return fmt.Sprint(n)
}

func failed(p results.Point) bool { return !measured(p) || p.Failed > 0 }

func countFailed(points []results.Point) (n int) {
	for _, p := range points {
		if failed(p) {
			n++
		}
	}
	return n
}
