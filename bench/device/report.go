package device

import (
	"fmt"
	"io"
	"strings"

	"github.com/nearkv/nearkv/bench/results"
	"github.com/nearkv/nearkv/internal/host"
	"github.com/nearkv/nearkv/internal/step"
)

// formatVersion rises when a JSON key goes or changes its meaning, not when one is added.
const formatVersion = 1

var notAGPU = map[hardware]string{
	onStandIn: "This is the stand-in driver, which runs on the CPU: these figures say nothing about any GPU, and no target applies.",
	onCPU:     "This is the CPU device, so the GPU targets do not apply.",
}

// Result is a run's settings and figures. Rates are in powers of ten.
type Result struct {
	FormatVersion int            `json:"format_version"`
	Source        string         `json:"source"`
	Date          string         `json:"date"`
	Hardware      hardware       `json:"hardware"`
	Device        string         `json:"device"`
	DType         string         `json:"dtype"`
	GPU           *step.GPUStats `json:"gpu"` // just after the last measurement; nil without NVML

	Model        string  `json:"model,omitempty"`
	Quantization string  `json:"quantization,omitempty"`
	EnforceEager bool    `json:"enforce_eager"`
	KVCacheDType string  `json:"kv_cache_dtype,omitempty"`
	OffloadRatio float64 `json:"offload_ratio"`
	NCPUMoE      int     `json:"n_cpu_moe,omitempty"`
	TopP         float64 `json:"top_p,omitempty"`
	DraftTokens  int     `json:"draft_tokens,omitempty"`
	KVTokens     int     `json:"device_kv_tokens,omitempty"`

	Ceilings *Ceilings `json:"ceilings"`
	Prefill  *Prefill  `json:"prefill"`
	Decode   []Decode  `json:"decode"`
	Waits    *Waits    `json:"waits"` // while the batches ran, their prompts included

	Notes []string `json:"notes"`
	Error string   `json:"error,omitempty"` // why the run ended early
}

// Ceilings are the device's own limits.
type Ceilings struct {
	CopyBytes  int64   `json:"copy_bytes"`
	CopyRate   float64 `json:"copy_gb_per_s"` // read and written
	MatMulSize int     `json:"matmul_size"`
	MatMulRate float64 `json:"matmul_tflop_per_s"`
}

// Timing is the time of a step.
type Timing struct {
	Median float64 `json:"median_ms"`
	Min    float64 `json:"min_ms"`
	Max    float64 `json:"max_ms"`
}

// Verdict compares a rate with its ceiling.
type Verdict struct {
	Share  float64 `json:"share_of_ceiling"`
	Target float64 `json:"target,omitempty"`
	Met    *bool   `json:"target_met,omitempty"` // nil where no target applies
}

// Prefill is one prompt, run in one step.
type Prefill struct {
	Tokens int `json:"tokens"`
	Rounds int `json:"rounds"`
	Timing
	TokenRate float64 `json:"tokens_per_s"`
	FLOPs     float64 `json:"flops"`
	Rate      float64 `json:"tflop_per_s"`
	Verdict
}

// Decode is the median step at one batch size.
type Decode struct {
	Batch         int `json:"batch"`
	ContextTokens int `json:"context_tokens"` // of the whole batch
	Steps         int `json:"steps"`
	Timing
	TokenRate   float64 `json:"tokens_per_s"`
	WeightBytes int64   `json:"weight_bytes"`
	KVBytes     int64   `json:"kv_bytes"`
	Rate        float64 `json:"gb_per_s"`
	Verdict
}

func (v *Verdict) hold(target float64) { v.Target, v.Met = target, new(v.Share >= target) }

// judge holds figures to the targets where those apply, and otherwise says why they do not.
func (r *Result) judge() {
	note := func(format string, args ...any) { r.Notes = append(r.Notes, fmt.Sprintf(format, args...)) }
	full := defaults[onGPU]
	ownMatMul := r.Hardware == onGPU && strings.Contains(r.Device, "own matmul")
	if ownMatMul {
		note("Without cuBLAS, the matmul ceiling is that of nearkv's own kernel and not the card's, so prefill is not judged.")
	}
	beaten := r.Prefill != nil && r.Prefill.Share > 1
	if beaten && r.Hardware != onGPU && r.Quantization != "" {
		note("The matmul ceiling is for weights that are not quantised, and a CPU multiplies most quantised ones faster.")
	} else if beaten {
		note("Prefill beat the matmul ceiling, which is therefore too low: the device was busy or throttled, or --matmul-size is too small.")
	}
	if r.DraftTokens > 0 {
		note("Each sequence verifies a draft of %d tokens in every step. All are forced to be right, so tokens/s is an upper bound.", r.DraftTokens)
	}
	switch {
	case r.Hardware != onGPU:
		note("%s", notAGPU[r.Hardware])
	case r.Ceilings.CopyBytes < full.CopyBytes || r.Ceilings.MatMulSize < full.MatMulSize:
		note("The ceilings were measured below their default sizes and may not be the card's, so nothing is judged.")
	case r.Model == "":
	case r.Model != targetShape:
		note("The targets are stated for %s, so nothing is judged.", targetShape)
	case r.DraftTokens > 0:
		note("The targets are stated for steps without drafts, so nothing is judged.")
	case r.OffloadRatio > 0:
		note("The ceilings do not bound a step that waits for workers, so nothing is judged.")
	default:
		for i := range r.Decode {
			if r.Decode[i].Batch <= targetMaxBatch {
				r.Decode[i].hold(decodeTarget)
			}
		}
		if r.Prefill != nil && r.Prefill.Tokens == targetPrefillTokens && !ownMatMul && !beaten {
			r.Prefill.hold(prefillTarget)
		}
	}
}

func (v Verdict) text() string {
	text := fmt.Sprintf("%5.1f%% of the ceiling", 100*v.Share)
	switch {
	case v.Met == nil:
		return text
	case *v.Met:
		return fmt.Sprintf("%s, meets %.0f%%", text, 100*v.Target)
	}
	return fmt.Sprintf("%s, MISSES %.0f%%", text, 100*v.Target)
}

func (c Ceilings) String() string {
	return fmt.Sprintf("ceilings: copy %.4g GB/s (%s, read and written), matmul %.4g TFLOP/s (%d square)",
		c.CopyRate, host.FormatBytes(c.CopyBytes), c.MatMulRate, c.MatMulSize)
}

func (p Prefill) String() string {
	return fmt.Sprintf("prefill, %5d tokens: %8.2f ms %7.0f tokens/s %9.4g TFLOP/s %s", p.Tokens, p.Median, p.TokenRate, p.Rate, p.text())
}

func (d Decode) String() string {
	return fmt.Sprintf("decode, batch %7d: %8.2f ms %7.0f tokens/s %9.4g GB/s    %s", d.Batch, d.Median, d.TokenRate, d.Rate, d.text())
}

// WriteText writes the result for a person.
func (r *Result) WriteText(out io.Writer) error {
	lines := []string{fmt.Sprintf("Measured on %s, in %s.", r.Device, results.Weights(r.DType, r.Quantization))}
	if g := r.GPU; g != nil && g.PowerWatts != nil && g.PowerLimitWatts != nil {
		lines = append(lines, fmt.Sprintf("Driver %s, drawing %.0f of %.0f W at the end.", g.DriverVersion, *g.PowerWatts, *g.PowerLimitWatts))
	}
	if r.KVTokens > 0 {
		line := fmt.Sprintf("%s with dummy weights, top-p %v, and a KV pool of %d tokens in %s.", r.Model, r.TopP, r.KVTokens, r.KVCacheDType)
		if r.OffloadRatio > 0 {
			line += fmt.Sprintf(" An offload ratio of %v, with the serial strategy.", r.OffloadRatio)
		}
		if r.EnforceEager {
			line += " No graphs."
		}
		lines = append(lines, line)
	}
	lines = append(append(lines, r.Notes...), "", r.Ceilings.String())
	if r.Prefill != nil {
		lines = append(lines, r.Prefill.String())
	}
	for _, d := range r.Decode {
		lines = append(lines, fmt.Sprintf("%v (mean context %d)", d, d.ContextTokens/d.Batch))
	}
	if r.Waits != nil {
		lines = append(lines, r.Waits.Text())
	}
	if r.Error != "" {
		lines = append(lines, "Incomplete: "+r.Error)
	}
	_, err := fmt.Fprintln(out, strings.Join(lines, "\n"))
	return err
}
