package results

import (
	"encoding/csv"
	"fmt"
	"io"
	"regexp"
	"strconv"
	"strings"
)

// WriteCSV writes a header and a row for each point. Every row repeats the file's
// own fields, so that the rows of several files can be joined.
func (f *File) WriteCSV(w io.Writer) error {
	rows := [][]string{f.row(Point{}).names}
	for _, p := range f.Points {
		rows = append(rows, f.row(p).cells)
	}
	return csv.NewWriter(w).WriteAll(rows)
}

type row struct{ names, cells []string }

func (f *File) row(p Point) (r row) {
	measured := p.Error == ""
	r.text("model", f.Model)
	r.text("source", f.Source)
	r.text("strategy", p.Strategy)
	r.text("offload_ratio", p.OffloadRatio)
	r.text("load", p.Load)
	r.plain("workers", p.Workers)
	r.plain("delay_depth", p.DelayDepth)
	r.plain("interference_threads", p.Interference)
	r.plain("device_kv_tokens", p.DeviceKVTokens)
	r.number("device_capacity_tokens", float64(p.DeviceCapacityTokens), p.DeviceCapacityTokens > 0)
	r.number("worker_kv_tokens", float64(p.WorkerKVTokens), measured)
	r.plain("repeat", p.Repeat)
	r.text("error", p.Error)
	r.number("duration", p.Seconds, measured)
	r.plain("completed", p.Completed)
	r.plain("failed", p.Failed)
	r.number("total_input_tokens", float64(p.InputTokens), measured)
	r.number("total_output_tokens", float64(p.OutputTokens), measured)
	r.number("total_cached_tokens", float64(p.CachedTokens), measured)
	r.number("output_throughput", p.OutputThroughput, measured)
	r.latency("ttft", p.TTFT)
	r.latency("tpot", p.TPOT)
	r.latency("itl", p.ITL)
	r.latency("e2el", p.E2EL)
	r.optional("offload_ratio_reached", p.RatioReached)
	t, known := deref(p.Time)
	r.number("device_busy_seconds", t.DeviceBusy, known)
	r.number("device_waiting_seconds", t.DeviceWaiting, known)
	r.number("device_idle_seconds", t.DeviceIdle, known)
	r.number("workers_seconds", t.Workers, known)
	r.number("transfer_seconds", t.Transfer, known)
	r.optional("mean_power_watts", p.PowerWatts)
	r.optional("neighbour_speed", p.NeighbourSpeed)
	r.text("warnings", strings.Join(p.Warnings, " | "))
	r.text("dtype", f.DType)
	r.text("device", f.Hardware.Device)
	r.plain("gpu", f.Hardware.GPU)
	r.text("backend", f.Hardware.Backend)
	r.text("device_cpus", f.Hardware.DeviceCPUs)
	r.text("host_cpu", f.Hardware.HostCPU)
	r.plain("host_cores", f.Hardware.HostCores)
	r.plain("format_version", f.FormatVersion)
	r.text("kind", f.Kind)
	r.text("date", f.Date)
	r.text("commit", f.Commit)
	r.text("quantization", f.Quantization)
	r.plain("modified", f.Modified)
	r.text("command", strings.Join(f.Command, " "))
	r.text("speculative_config", p.SpeculativeConfig)
	r.optional("assumed_acceptance_rate", f.AssumedAcceptance)
	drafts, known := deref(p.Drafts)
	r.number("spec_decode_num_drafts", float64(drafts.Verified), known)
	r.number("spec_decode_draft_tokens", float64(drafts.Tokens), known)
	r.number("spec_decode_accepted_tokens", float64(drafts.Accepted), known)
	r.number("sparse_attention_tokens", float64(p.SparseTokens), p.SparseTokens > 0)
	return r
}

func (r *row) plain(name string, value any) {
	r.names, r.cells = append(r.names, name), append(r.cells, fmt.Sprint(value))
}

// A spreadsheet set to split at semicolons or tabs also starts a cell after those, and after a line break.
var formulaStart = regexp.MustCompile(`(^|[;\t\r\n])([\s"]*[-=+@＝＋－＠])`)

// text puts an apostrophe before whatever a spreadsheet would take for a formula.
func (r *row) text(name, value string) { r.plain(name, formulaStart.ReplaceAllString(value, "$1'$2")) }

func (r *row) number(name string, value float64, known bool) {
	cell := ""
	if known {
		cell = strconv.FormatFloat(value, 'f', -1, 64)
	}
	r.plain(name, cell)
}

func (r *row) optional(name string, value *float64) {
	x, known := deref(value)
	r.number(name, x, known)
}

func (r *row) latency(name string, latency *Latency) {
	l, known := deref(latency)
	r.number("mean_"+name+"_ms", l.Mean, known)
	r.number("p50_"+name+"_ms", l.P50, known)
	r.number("p95_"+name+"_ms", l.P95, known)
	r.number("p99_"+name+"_ms", l.P99, known)
}

func deref[T any](p *T) (value T, known bool) {
	if p != nil {
		value = *p
	}
	return value, p != nil
}
