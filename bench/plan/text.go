package plan

import (
	"cmp"
	"fmt"
	"io"
	"strings"
	"text/tabwriter"

	"github.com/dustin/go-humanize"
	"github.com/dustin/go-humanize/english"

	"github.com/nearkv/nearkv/bench/results"
	"github.com/nearkv/nearkv/internal/host"
	"github.com/nearkv/nearkv/internal/step"
)

// WriteText writes the plan for a terminal.
func (r *Result) WriteText(out io.Writer) error {
	a, h, baseline := &r.Advice, r.hardware, r.strategies[0]
	w := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	line := func(format string, args ...any) { _, _ = fmt.Fprintf(w, format+"\n", args...) } // Flush reports the error
	line("PREDICTED, not measured: %s on a %s\n", r.Model, h.name)
	line("Load\t%s", baseline.Load)
	line("Weights\t%s, %s", host.FormatBytes(a.WeightBytes), cmp.Or(r.Quantization, "not quantised"))
	if h.activity != "" {
		line("Active\t%s; a token reads %s", h.activity, host.FormatBytes(a.ActiveWeightBytes))
	}
	if a.NCPUMoE > 0 {
		copies := "one copy"
		if h.split.Streamed {
			copies = "two copies, of which one is streamed"
		}
		line("On the host\tthe experts of %s: %s in %s; the GPU holds %s", english.Plural(a.NCPUMoE, "layer", "layers"), host.FormatBytes(a.HostWeightBytes), copies, host.FormatBytes(a.DeviceWeightBytes))
	}
	line("KV a token\t%s%s", host.FormatBytes(a.KVBytesPerToken), pastWindow(h.layout, a.KVBytesPerToken))
	if a.States > 0 {
		line("Recurrent states\t%d of %s each, for up to %s at once; the rest are snapshots", a.States, host.FormatBytes(a.StateBytes), english.Plural(h.states.Sequences, "request", "requests"))
	}
	capacity := func(tier string, tokens int, bytes int64) {
		line("%s\t%s tokens in %s: %.1f requests of the mean length", tier, humanize.Comma(int64(tokens)), host.FormatBytes(int64(tokens)*bytes), float64(tokens)/h.layout.Held(float64(a.TypicalTokens)))
	}
	capacity("Device KV", a.DeviceKVTokens, a.KVBytesPerToken)
	capacity("Worker KV", a.WorkerKVTokens, a.WorkerBytesPerToken)
	if h.cores > 0 {
		line("Workers\t%d, each with %s and %.4g GB/s", len(h.Hosts), english.Plural(h.cores, "core", "cores"), h.bandwidth/1e9)
	} else {
		line("Workers\t%d, as calibrated", len(h.Hosts))
	}
	line("Speculation\t%s", r.speculation)

	line("\nStrategy\tTokens/s\tGain\tOn workers\tDevice idle\tTTFT P50, s\tTPOT P50, ms\tP99\tEnd to end P50, s\tToo long")
	for _, s := range r.strategies {
		share, idle, p99 := "-", "-", "-"
		if s.RatioReached != nil {
			share = fmt.Sprintf("%.0f%%", 100**s.RatioReached)
		}
		if t := s.Time; t != nil { // while there were requests
			idle = fmt.Sprintf("%.1f%%", 100*(t.DeviceWaiting+t.DeviceIdle)/(t.DeviceBusy+t.DeviceWaiting+t.DeviceIdle))
		}
		if s.TPOT != nil {
			p99 = fmt.Sprintf("%.1f", s.TPOT.P99)
		}
		line("%s\t%.1f\t%s\t%s\t%s\t%s\t%s\t%s\t%s\t%d", s.strategy, s.OutputThroughput, times(s.gain(baseline)), share, idle,
			median(s.TTFT, 1000), median(s.TPOT, 1), p99, median(s.E2EL, 1000), s.Failed)
	}

	line("\nBottleneck, gpu-only\t%s", a.BottleneckWithout)
	if a.BottleneckWith != "" {
		line("Bottleneck, offloading\t%s", a.BottleneckWith)
	}
	rungs := func(name string, worth int, list []Rung) {
		var items []string
		for _, rung := range list {
			if rung.Gain == nil {
				items = append(items, fmt.Sprintf("%d: %.0f tokens/s", rung.Count, rung.Throughput))
			} else {
				items = append(items, fmt.Sprintf("%d: %s", rung.Count, times(rung.Gain)))
			}
		}
		if items != nil {
			line("%s\t%d (%s)", name, worth, strings.Join(items, ", "))
		}
	}
	rungs("Sockets worth having", a.SocketsWorth, a.Sockets)
	rungs("Cores worth having on each", a.CoresWorth, a.Cores)
	line("\n%s\n\n  nearkv serve MODEL %s\n", a.Verdict, results.Shell(a.Flags))
	for _, note := range r.Notes {
		line("%s", note)
	}
	return w.Flush()
}

func times(gain *float64) string {
	if gain == nil {
		return "-"
	}
	return fmt.Sprintf("%.2fx", *gain)
}

func median(l *results.Latency, unit float64) string {
	if l == nil {
		return "-"
	}
	return fmt.Sprintf("%.1f", l.P50/unit)
}

// pastWindow says how much of a token's KV stays once it has left every window, if there are any.
func pastWindow(layout *step.Layout, tokenBytes int64) string {
	if !layout.Slides() {
		return ""
	}
	var full int64
	for _, g := range layout.Groups {
		if g.Window == 0 {
			full++
		}
	}
	window := layout.Max(func(s *step.Shape) int { return s.Window })
	return fmt.Sprintf(", of which %s stays beyond the last %d tokens", host.FormatBytes(tokenBytes*full/int64(len(layout.Groups))), window)
}
