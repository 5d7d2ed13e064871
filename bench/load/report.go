package load

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"strings"
	"time"
)

// formatVersion rises when a JSON key goes or changes its meaning, not when one is added.
const formatVersion = 1

// maxPrintedCauses bounds the text report; JSON has every cause.
const maxPrintedCauses = 10

// Result is a run's settings and figures. Where vLLM's result file has a key for
// the same thing, the JSON uses its name and form.
type Result struct {
	FormatVersion  int      `json:"format_version"`
	Date           string   `json:"date"` // UTC
	Backend        string   `json:"backend"`
	BaseURL        string   `json:"base_url"`
	Endpoint       string   `json:"endpoint"`
	Model          string   `json:"model_id"`
	Load           string   `json:"load"`
	NumPrompts     int      `json:"num_prompts"`
	InputLen       int      `json:"random_input_len"`
	OutputLen      int      `json:"random_output_len"`
	RangeRatio     float64  `json:"random_range_ratio"`
	VocabSize      int      `json:"random_vocab_size"`
	PromptFormat   string   `json:"prompt_format"`
	RequestRate    any      `json:"request_rate"`    // a number, or "inf"
	Burstiness     any      `json:"burstiness"`      // likewise
	MaxConcurrency *int     `json:"max_concurrency"` // nil for no limit
	Seed           int64    `json:"seed"`
	Temperature    *float64 `json:"temperature"` // nil for the server's
	IgnoreEOS      bool     `json:"ignore_eos"`

	Objectives objectives `json:"goodput_objectives_ms"`
	Trace      *Replayed  `json:"trace"` // nil for random prompts

	Server  *Server `json:"server"` // nil unless it has nearkv's metrics
	*Drafts         // nil unless it verified some

	Interrupted bool     `json:"interrupted"`
	Warnings    []string `json:"warnings"`
	Summary
}

func newResult(cfg Config, start time.Time, s Summary, warnings []string) *Result {
	r := &Result{
		FormatVersion: formatVersion, Date: start.UTC().Format("20060102-150405"),
		Backend: "openai", BaseURL: cfg.BaseURL, Endpoint: cfg.Endpoint, Model: cfg.Model,
		NumPrompts: cfg.NumPrompts, InputLen: cfg.InputTokens, OutputLen: cfg.OutputTokens,
		RangeRatio: cfg.RangeRatio, VocabSize: cfg.VocabSize, PromptFormat: cfg.PromptFormat,
		Load: Describe(cfg), RequestRate: orInf(cfg.RequestRate), Burstiness: orInf(cfg.Burstiness),
		Seed: cfg.Seed, Temperature: cfg.Temperature, IgnoreEOS: cfg.IgnoreEOS,
		Interrupted: s.Unfinished > 0, Warnings: append([]string{}, warnings...), Summary: s,
	}
	if isChat(cfg) {
		r.Backend = "openai-chat"
	}
	r.Objectives, _ = parseObjectives(cfg.Goodput) // normalize has checked them
	if cfg.MaxConcurrency > 0 {
		r.MaxConcurrency = &cfg.MaxConcurrency
	}
	if s.shorter > 0 && cfg.IgnoreEOS {
		r.Warnings = append(r.Warnings, fmt.Sprintf("%d answers were shorter than asked: the server does not honour ignore_eos, or its context is too short", s.shorter))
	}
	if s.longer > 0 {
		r.Warnings = append(r.Warnings, fmt.Sprintf("%d answers were longer than asked: the server does not honour the token limit", s.longer))
	}
	return r
}

// Err returns nil if every request completed. After an interrupt, the error wraps context.Canceled.
func (r *Result) Err() error {
	var failed, interrupted error
	if r.Failed > 0 {
		failed = fmt.Errorf("%d of %d requests failed, most often with: %s", r.Failed, r.NumPrompts, r.Causes[0].Message)
	}
	if r.Interrupted {
		interrupted = fmt.Errorf("interrupted with %d of %d requests unfinished: %w", r.Unfinished, r.NumPrompts, context.Canceled)
	}
	return errors.Join(failed, interrupted)
}

type latency struct {
	key, title string
	*Distribution
}

func (r *Result) latencies() []latency {
	return []latency{
		{"ttft", "Time to first token (TTFT)", r.TTFT},
		{"tpot", "Time per output token (TPOT)", r.TPOT},
		{"itl", "Inter-token latency (ITL)", r.ITL},
		{"e2el", "End-to-end latency (E2EL)", r.E2EL},
	}
}

// MarshalJSON adds the latencies as flat keys, such as p99_ttft_ms. One without
// samples is null, where vLLM writes a 0 that looks like a measurement.
func (r *Result) MarshalJSON() ([]byte, error) {
	type plain Result
	data, err := json.Marshal((*plain)(r))
	if err != nil {
		return nil, err
	}
	data = data[:len(data)-1] // reopen the object
	for _, l := range append(r.latencies(), latency{key: "client_lag", Distribution: r.Lag}) {
		values := make([]any, 6)
		if l.Distribution != nil {
			values = []any{l.Mean, l.P50, l.Std, l.P50, l.P95, l.P99}
		}
		for i, statistic := range []string{"mean", "median", "std", "p50", "p95", "p99"} {
			value, err := json.Marshal(values[i])
			if err != nil {
				return nil, err
			}
			data = fmt.Appendf(data, `,"%s_%s_ms":%s`, statistic, l.key, value)
		}
	}
	return append(data, '}'), nil
}

// WriteText writes the result for a person.
func (r *Result) WriteText(w io.Writer) error {
	var lines []string
	add := func(format string, args ...any) { lines = append(lines, fmt.Sprintf(format, args...)) }
	if r.Interrupted {
		add("INTERRUPTED: %d unfinished requests are left out, so throughput is understated\nand latency favours the quick ones.\n", r.Unfinished)
	}
	if r.Server != nil {
		add("%s\n", strings.Join(r.Server.lines(), "\n"))
	}
	if r.Trace != nil {
		add("%-30s%s (%s)\n", "Trace", oneLine(r.Load), r.Trace.Format)
	}
	add("%-30s%10d", "Completed requests", r.Completed)
	add("%-30s%10d", "Failed requests", r.Failed)
	add("%-30s%10.2f", "Duration (s)", r.DurationSeconds)
	add("%-30s%10d", "Input tokens", r.InputTokens)
	add("%-30s%10d", "Output tokens", r.OutputTokens)
	if r.CacheHitRate != nil {
		hits := fmt.Sprintf("%.1f%% of the input", 100**r.CacheHitRate)
		if r.Trace != nil && r.Trace.ReusablePageTokens > 0 && r.Completed == r.NumPrompts {
			hits += fmt.Sprintf(", %.1f%% of the %d reusable", 100*float64(r.CachedTokens)/float64(r.Trace.ReusablePageTokens), r.Trace.ReusablePageTokens)
		}
		add("%-30s%10d  %s", "Cached input tokens", r.CachedTokens, hits)
	}
	add("%-30s%10.2f", "Requests/s", r.RequestThroughput)
	if r.Goodput != nil {
		add("%-30s%10.2f", "Goodput (requests/s)", *r.Goodput)
	}
	add("%-30s%10.2f", "Output tokens/s", r.OutputThroughput)
	add("%-30s%10.2f", "Input and output tokens/s", r.TotalTokenThroughput)
	if r.Drafts != nil {
		lines = append(lines, r.draftLines()...)
	}
	add("\n%-30s%10s %10s %10s %10s", "Milliseconds", "Mean", "P50", "P95", "P99")
	for _, l := range r.latencies() {
		if l.Distribution == nil {
			add("%-30s%10s", l.title, "no samples")
		} else {
			add("%-30s%10.2f %10.2f %10.2f %10.2f", l.title, l.Mean, l.P50, l.P95, l.P99)
		}
	}
	if r.Failed > 0 {
		add("\nFailures, left out of the figures above:")
	}
	for i, cause := range r.Causes {
		if i == maxPrintedCauses {
			add("and %d more causes, which --json lists", len(r.Causes)-i)
			break
		}
		add("%6d  %s", cause.Count, cause.Message)
	}
	if r.Trace != nil {
		for _, note := range r.Trace.Notes {
			add("\nNote: %s", note)
		}
	}
	for _, warning := range r.Warnings {
		add("\nWarning: %s", warning)
	}
	_, err := io.WriteString(w, strings.Join(lines, "\n")+"\n")
	return err
}
