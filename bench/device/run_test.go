package device

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"math"
	"strings"
	"testing"

	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"
	"go.uber.org/zap/zaptest"

	"github.com/nearkv/nearkv/bench/results"
	"github.com/nearkv/nearkv/model/testmodel"
)

func smallDevice() Config {
	return Config{
		Model: "tiny", Device: "cpu", BatchSizes: []int{1, 5}, Context: 40, DecodeSteps: 3, PrefillTokens: 48,
		CopyBytes: 64 << 10, MatMulSize: 64,
	}
}

// runAsJSON writes whatever a run has measured, also if it fails.
func runAsJSON(ctx context.Context, cfg Config, out *bytes.Buffer, log *zap.Logger) error {
	r, err := Run(ctx, cfg, log)
	if r == nil {
		return err
	}
	return errors.Join(err, results.WriteJSON(out, r))
}

type deviceResult struct {
	Version                               int `json:"format_version"`
	Source, Hardware, DType, Model, Error string
	KVTokens                              int `json:"device_kv_tokens"`
	Ceilings, Prefill                     map[string]float64
	Decode                                []map[string]float64
}

func TestDeviceReportsFiguresThatAddUp(t *testing.T) {
	near := func(got, want float64) bool { return want > 0 && math.Abs(got/want-1) < 1e-9 }
	for _, model := range []string{"tiny", testmodel.Named(t, "gpt2").Dir} {
		cfg := smallDevice()
		cfg.Model, cfg.DType = model, "half"
		var out bytes.Buffer
		var r deviceResult
		if err := errors.Join(runAsJSON(t.Context(), cfg, &out, zap.NewNop()), json.Unmarshal(out.Bytes(), &r)); err != nil {
			t.Fatal(err)
		}
		p := r.Prefill
		if r.Version != 1 || r.Source != "measured" || r.Hardware != "cpu" || r.DType != "float16" || r.Model != model || r.KVTokens < 5*40 ||
			len(r.Decode) != 2 || bytes.Contains(out.Bytes(), []byte(`"target`)) || p["tokens"] != 48 ||
			!near(p["share_of_ceiling"], p["flops"]/p["median_ms"]/1e9/r.Ceilings["matmul_tflop_per_s"]) {
			t.Fatal(out.String())
		}
		for i, d := range r.Decode {
			if d["batch"] != float64(cfg.BatchSizes[i]) || d["steps"] != 3 || d["context_tokens"] <= 40*d["batch"] ||
				!near(d["share_of_ceiling"], (d["weight_bytes"]+d["kv_bytes"])/d["median_ms"]/1e6/r.Ceilings["copy_gb_per_s"]) {
				t.Errorf("%v", d)
			}
		}
	}
}

func TestAStepVerifiesItsDrafts(t *testing.T) {
	cfg := smallDevice()
	cfg.DraftTokens = 7
	r, err := Run(t.Context(), cfg, zap.NewNop())
	if err != nil {
		t.Fatal(err)
	}
	for _, d := range r.Decode { // a step is timed only if it gave every sequence eight tokens
		if d.Steps != cfg.DecodeSteps || math.Abs(d.TokenRate*d.Median/1e3/float64(d.Batch)-8) > 1e-6 || d.ContextTokens/d.Batch < cfg.Context+8*warmSteps {
			t.Errorf("%+v", d)
		}
	}
}

func TestAnInterruptedDeviceRunReportsWhatItHas(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	log := zaptest.NewLogger(t).WithOptions(zap.Hooks(func(e zapcore.Entry) error {
		if strings.HasPrefix(e.Message, "decode") {
			cancel()
		}
		return nil
	}))
	var out bytes.Buffer
	var r deviceResult
	err := runAsJSON(ctx, smallDevice(), &out, log)
	if !errors.Is(err, context.Canceled) || json.Unmarshal(out.Bytes(), &r) != nil || len(r.Decode) != 1 || !strings.Contains(r.Error, "batch 5") {
		t.Errorf("%v: %s", err, &out)
	}
}

func TestDeviceRefusesWhatItCannotRun(t *testing.T) {
	for want, change := range map[string]func(*Config){
		"--batch-sizes":      func(c *Config) { c.BatchSizes = []int{1, 0} },
		"--context -1":       func(c *Config) { c.Context = -1 },
		"--matmul-size":      func(c *Config) { c.MatMulSize = 100 },
		"--copy-memory":      func(c *Config) { c.CopyBytes = 1 },
		"--dtype":            func(c *Config) { c.DType = "int8" },
		"--top-p":            func(c *Config) { c.TopP = math.NaN() },
		"--offload-ratio":    func(c *Config) { c.OffloadRatio = -1 },
		"--kv-cache-dtype":   func(c *Config) { c.KVCacheDType = "int3" },
		"--device":           func(c *Config) { c.Device = "tpu" },
		"--ceilings-only":    func(c *Config) { c.CeilingsOnly = true },
		"has 8192 positions": func(c *Config) { c.PrefillTokens = 8192 },
		"built-in shapes":    func(c *Config) { c.Model = "./missing" },
		"of recurrent states for 1024 requests": func(c *Config) {
			c.Model, c.BatchSizes, c.Context, c.PrefillTokens = "qwen3.5-27b", []int{1024}, 100_000, 65536
		},
		"of KV": func(c *Config) {
			c.Model, c.BatchSizes, c.Context, c.PrefillTokens = "llama-3.2-3b", []int{1024}, 100_000, 65536
		},
	} {
		cfg := smallDevice()
		change(&cfg)
		var out bytes.Buffer
		if err := runAsJSON(t.Context(), cfg, &out, zap.NewNop()); err == nil || !strings.Contains(err.Error(), want) || out.Len() > 0 {
			t.Errorf("want %q, got %v and %q", want, err, &out)
		}
	}
}
