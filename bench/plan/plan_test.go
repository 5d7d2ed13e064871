package plan

import (
	"bytes"
	"encoding/json"
	"math"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"go.uber.org/zap"

	"github.com/nearkv/nearkv/bench/load"
	"github.com/nearkv/nearkv/bench/results"
	"github.com/nearkv/nearkv/bench/trace"
	"github.com/nearkv/nearkv/internal/step"
	"github.com/nearkv/nearkv/model/testmodel"
	"github.com/nearkv/nearkv/rworker"
	"github.com/nearkv/nearkv/scheduler"
)

func small(gpu string, change func(*Config)) Config {
	cfg := Config{Model: "llama-3-8b", GPU: gpu, Strategies: []string{"auto"}, Load: load.DefaultConfig()}
	cfg.Load.NumPrompts, cfg.Load.InputTokens, cfg.Load.OutputTokens = 40, 200, 60
	change(&cfg)
	return cfg
}

func predict(t *testing.T, cfg Config) (*Result, string) {
	t.Helper()
	r, err := Run(t.Context(), cfg, zap.NewNop())
	if err != nil {
		t.Fatal(err)
	}
	var text bytes.Buffer
	if err := r.WriteText(&text); err != nil {
		t.Fatal(err)
	}
	return r, text.String()
}

func TestVerdicts(t *testing.T) {
	for _, c := range []struct {
		cfg   Config
		words []string
	}{
		{small("a10g", func(c *Config) { c.DeviceKVTokens = 1024 }), []string{"Offload: auto", "the device's KV pool", "--strategy auto --workers 1"}},
		{small("t4", func(c *Config) { c.Model = "llama-2-7b" }), []string{"Offload", "--gpu-memory-utilization 0.98", "512 KiB"}},
		{small("H100", func(c *Config) { c.Model, c.Load.NumPrompts = "gpt-oss-20b", 4 }), []string{"48 KiB, of which 24 KiB stays beyond the last 128 tokens"}},
		{small("a10g", func(c *Config) { c.Model = "qwen3.5-27b:Q4_K_M" }), []string{"of 150 MiB each", "memory for recurrent states", "a smaller --device-kv-tokens"}},
		{small("H100", func(*Config) {}), []string{"Do not offload", "--strategy gpu-only --workers none", "128 KiB"}},
		{small("a10g", func(c *Config) { c.DeviceKVTokens, c.LinkLatency = 1024, 50*time.Millisecond }), []string{"Do not offload"}},
		{small("a10g", func(c *Config) { c.DeviceKVTokens = 320 }), []string{"1 request runs at once"}},
		{small("H100", func(c *Config) { c.Load.MaxConcurrency = 1 }), []string{"its 1 user leaves room"}},
		{small("a10g", func(c *Config) { c.DeviceKVTokens = 128 }), []string{"cannot hold 40 of the 40 requests", "no request fits"}},
		{small("a10g", func(c *Config) { c.DeviceKVTokens, c.KVMemory = 128, 4<<20 }), []string{"40 of the 40 requests still do not fit"}},
		{small("a10g", func(c *Config) { c.DeviceKVTokens, c.Load.RequestRate = 1024, 0.05 }), []string{"Do not offload", "the device is idle"}},
	} {
		r, text := predict(t, c.cfg)
		for _, words := range append(c.words, "PREDICTED") {
			if !strings.Contains(text, words) || r.Advice.Offload == strings.Contains(text, "Do not") {
				t.Errorf("want %q in\n%s", words, text)
			}
		}
	}
}

func TestFourBitWeightsLeaveAT4APool(t *testing.T) {
	r, text := predict(t, small("t4", func(c *Config) { c.Model, c.Load.NumPrompts = "llama-3-8b:Q4_K_M", 4 }))
	const published = 4.92e9 // the size of its file
	a := r.Advice
	left := 0.9*16e9 - float64(a.WeightBytes) - float64(a.DeviceKVTokens)*(128<<10)
	if !(math.Abs(float64(a.WeightBytes)/published-1) < 0.03) || left < 0.9e9 || left > 1.6e9 || !strings.Contains(text, "Q6_K") || r.Quantization == "" {
		t.Error(text)
	}
}

func TestQuantisedWeightsSpeedUpDecodeAndSlowDownPrefill(t *testing.T) {
	times := func(name, flag string) (ttft, tpot float64) {
		r, _ := predict(t, small("a10", func(c *Config) {
			c.Model, c.Quantization, c.Strategies = name, flag, []string{"gpu-only"}
			c.Load.NumPrompts, c.Load.InputTokens, c.Load.OutputTokens = 1, 256, 8
		}))
		return r.Points[0].TTFT.Mean, r.Points[0].TPOT.Mean
	}
	const layers, bytesPerMilli = 6_979_321_856, 0.8 * 600e6
	prefill, decode := times("llama-3-8b", "")
	for _, c := range []struct {
		name, flag string
		bytes      float64 // of a weight
	}{{"llama-3-8b:awq", "", 67.0 / 128}, {"llama-3-8b", "fp8", 1}} {
		ttft, tpot := times(c.name, c.flag)
		saved, expansion := layers*(2-c.bytes)/bytesPerMilli, layers*(c.bytes+2)/bytesPerMilli
		if !(math.Abs((decode-tpot)/saved-1) < 0.1 && math.Abs((ttft-prefill)/expansion-1) < 0.1) {
			t.Errorf("%v: decode gains %v ms, want %v; prefill loses %v, want %v", c, decode-tpot, saved, ttft-prefill, expansion)
		}
	}
}

// With few bits, a fast memory delivers weights sooner than the GPU can dequantise them.
func TestDequantisingBindsWhereMemoryIsFast(t *testing.T) {
	tpot := func(gpu, tag string) float64 {
		r, _ := predict(t, small(gpu, func(c *Config) {
			c.Model, c.Strategies = "llama-3-8b:"+tag, []string{"gpu-only"}
			c.Load.NumPrompts, c.Load.InputTokens, c.Load.OutputTokens = 1, 16, 8
		}))
		return r.Points[0].TPOT.Mean
	}
	for gpu, binds := range map[string]bool{"h100": true, "a10": false} {
		// The table's lookups are 7 instructions a weight against 3.9, for slightly fewer bytes.
		if table, plain := tpot(gpu, "IQ4_XS"), tpot(gpu, "Q4_K_S"); (table > 1.2*plain) != binds {
			t.Errorf("on an %s, a token takes %v ms in IQ4_XS and %v in Q4_K_S", gpu, table, plain)
		}
	}
}

func TestFloat8DoublesEveryPool(t *testing.T) {
	before, _ := predict(t, small("a10g", func(c *Config) { c.Load.NumPrompts = 4 }))
	after, text := predict(t, small("a10g", func(c *Config) { c.Load.NumPrompts, c.KVCacheDType = 4, "fp8" }))
	a, b := before.Advice, after.Advice
	if b.DeviceKVTokens/64 != a.DeviceKVTokens/32 || b.WorkerKVTokens != 2*a.WorkerKVTokens || !strings.Contains(text, "--workers none --kv-cache-dtype fp8") {
		t.Errorf("%+v became %+v\n%s", a, b, text)
	}
	if was, is := before.strategies[0].TPOT.Mean, after.strategies[0].TPOT.Mean; !(is < was) {
		t.Errorf("without workers, a token takes %v ms, and %v with fp16", is, was)
	}
}

func TestAPoolHoldsMoreRequestsWithAWindow(t *testing.T) {
	_, text := predict(t, small("a10g", func(c *Config) {
		c.Model, c.DeviceKVTokens, c.Load.InputTokens, c.Load.NumPrompts = testmodel.Long(t).Dir, 2880, 2000, 4
	}))
	if want := "2,880 tokens in 720 KiB: 10.0 requests"; !strings.Contains(text, want) { // each holds its window, and about a page more
		t.Errorf("want %q in\n%s", want, text)
	}
}

func TestAWholePlanIsRepeatableAndOpensAsResults(t *testing.T) {
	cfg := small("t4", func(c *Config) {
		c.Model, c.Strategies, c.DeviceKVTokens, c.Load.NumPrompts, c.Load.OutputTokens = "llama-3.2-1b", nil, 512, 8, 12
	})
	r, text := predict(t, cfg)
	if _, again := predict(t, cfg); again != text || len(r.strategies) != 7 || len(r.Advice.Sockets) != 4 || len(r.Advice.Cores) != 5 {
		t.Errorf("first\n%s\nthen\n%s", text, again)
	}
	var data bytes.Buffer
	file := filepath.Join(t.TempDir(), "plan.json")
	if err := results.WriteJSON(&data, r); err != nil || os.WriteFile(file, data.Bytes(), 0o600) != nil {
		t.Fatal(err)
	}
	if read, err := results.Read(file); err != nil || read.Source != results.Predicted || len(read.Points) != len(r.Points) || read.Hardware.Device != "simulated T4" {
		t.Errorf("got %+v, %v", read, err)
	}
}

// ticking gives each of its requests a token every second.
type ticking struct {
	now  time.Duration
	open []*step.Request
}

func (e *ticking) Now() time.Duration    { return e.now }
func (e *ticking) Skip(to time.Duration) { e.now = to }
func (e *ticking) Stats() step.Stats     { return step.Stats{} }

func (e *ticking) Submit(r *step.Request) error {
	e.open = append(e.open, r)
	return nil
}

func (e *ticking) Step() (bool, error) {
	open := e.open
	if len(open) == 0 {
		return false, nil
	}
	e.now += time.Second
	e.open = nil
	for _, r := range open {
		r.Sink.Emit(&step.Sample{}, false)
		r.MaxTokens--
		if r.MaxTokens == 0 {
			r.Sink.Finish(step.FinishLength, nil)
		} else {
			e.open = append(e.open, r)
		}
	}
	return true, nil
}

func TestTheDriverKeepsTheSchedule(t *testing.T) {
	requests := []trace.Request{
		{OutputTokens: 3}, {At: time.Second / 2, OutputTokens: 5}, {After: []int{0, 1}, Gap: 10 * time.Second, OutputTokens: 2},
	}
	for i := range requests {
		requests[i].Prompt = func(int) []int32 { return nil }
	}
	// Without a limit, the second waits half a step. With one, it waits for the first, which is not latency.
	for concurrency, want := range [][2]float64{{18, 3500.0 / 3}, {20, 1000}} {
		d := &driver{engine: &ticking{now: time.Hour}, requests: requests, concurrency: concurrency}
		if err := d.run(t.Context()); err != nil || d.point.Seconds != want[0] || math.Abs(d.point.TTFT.Mean-want[1]) > 1e-6 || d.point.TPOT.Mean != 1000 || d.point.OutputTokens != 10 {
			t.Errorf("concurrency %d: %+v, TTFT %+v, %v", concurrency, d.point, d.point.TTFT, err)
		}
	}
}

// The file is of format version 1, which every release must read. One request's time follows from it by hand.
func TestACalibrationSetsTheTimes(t *testing.T) {
	cfg := small("", func(c *Config) {
		c.Model, c.Calibration, c.OffloadRatio, c.Strategies = "smollm2-135m", "testdata/calibration-v1.json", "1", []string{"serial"}
		c.Load.NumPrompts, c.Load.InputTokens, c.Load.OutputTokens = 1, 900, 201
	})
	r, _ := predict(t, cfg)
	const layers, context, dense = 30, 1000, 10 * (1 + 49152.0/(30*6144)) // milliseconds, with the head
	for i, want := range []float64{dense + layers*context*1e-4, dense + layers*(context*3e-4+0.05+0.1)} {
		if got := r.strategies[i].TPOT.Mean; !(math.Abs(got/want-1) < 0.02) {
			t.Errorf("%s takes %v ms a token, want %v", r.strategies[i].strategy, got, want)
		}
	}
}

func TestCalibrateWritesWhatAPlanReads(t *testing.T) {
	worker, err := rworker.New(rworker.Config{Listen: "127.0.0.1:0", KVMemory: 1 << 20})
	if err != nil {
		t.Fatal(err)
	}
	go func() { _ = worker.Serve(t.Context()) }()
	var data bytes.Buffer
	config := scheduler.Config{Model: "tiny:Q8_0", Device: "cpu", Workers: worker.Addr(), DeviceKVTokens: 512, MaxNumBatchedTokens: 32, Log: zap.NewNop()}
	file := filepath.Join(t.TempDir(), "calibration.json")
	if err := Calibrate(t.Context(), config, &data); err != nil || os.WriteFile(file, append([]byte("\uFEFF"), data.Bytes()...), 0o600) != nil {
		t.Fatal(err)
	}
	r, text := predict(t, small("", func(c *Config) { c.Model, c.Calibration, c.Load.NumPrompts = "tiny:Q8_0", file, 2 }))
	if r.Advice.DeviceKVTokens != 512 || r.Hardware.GPU || !strings.HasPrefix(r.Hardware.Device, "simulated cpu") || r.Points[1].Completed != 2 {
		t.Error(text)
	}
}

func TestMistakesNameTheirCause(t *testing.T) {
	changed := func(key string, value any) string {
		var fields map[string]any
		data, _ := os.ReadFile("testdata/calibration-v1.json")
		file := filepath.Join(t.TempDir(), "c.json")
		if err := json.Unmarshal(data, &fields); err != nil {
			t.Fatal(err)
		}
		fields[key] = value
		data, _ = json.Marshal(fields)
		if os.WriteFile(file, data, 0o600) != nil {
			t.Fatal("cannot write")
		}
		return file
	}
	for want, change := range map[string]func(*Config){
		`--gpu "v100"`:        func(c *Config) { c.GPU = "v100" },
		`--gpu ""`:            func(c *Config) { c.GPU = "" },
		"choose a larger GPU": func(c *Config) { c.GPU, c.GPUMemoryUtilization = "t4", 0.2 },
		"fit in 8.5 GiB with --quantization fp8, or in 4.7 GiB as a GGUF file in Q4_K_M": func(c *Config) { c.GPU = "t4" },
		"weights would fit in 3.0 GiB as a GGUF file in Q2_K":                            func(c *Config) { c.Model, c.GPU, c.GPUMemoryUtilization = "llama-3-8b:awq", "t4", 0.35 },
		"cannot apply to a GGUF":           func(c *Config) { c.Model, c.Quantization = "llama-3-8b:Q4_0", "fp8" },
		"of other weights (not quantised)": func(c *Config) { c.Model, c.Calibration, c.GPU = "smollm2-135m:Q8_0", changed("date", ""), "" },
		`--strategy "fast"`:                func(c *Config) { c.Strategies = []string{"fast"} },
		"--host-bandwidth NaN":             func(c *Config) { c.HostBandwidth = math.NaN() },
		"--workers -1":                     func(c *Config) { c.Workers = -1 },
		"needs an --acceptance-rate":       func(c *Config) { c.SpeculativeConfig = `{"method": "self"}` },
		"--acceptance-rate 85 is out":      func(c *Config) { c.AcceptanceRate = new(85.0) },
		`cannot price the method "eagle"`:  func(c *Config) { c.SpeculativeConfig, c.AcceptanceRate = `{"method": "eagle"}`, new(0.5) },
		"has no MTP head":                  func(c *Config) { c.SpeculativeConfig, c.AcceptanceRate = `{"method": "mtp"}`, new(0.5) },
		`unknown field "tokens"`:           func(c *Config) { c.SpeculativeConfig, c.AcceptanceRate = `{"method": "self", "tokens": 1}`, new(0.5) },
		"none has none":                    func(c *Config) { c.SpeculativeConfig, c.AcceptanceRate = "none", new(0.5) },
		"sequences that workers attend":    func(c *Config) { c.Strategies, c.AcceptanceRate = []string{"stream"}, new(0.5) },
		"less than a page":                 func(c *Config) { c.KVMemory = 1 },
		"--num-prompts 0":                  func(c *Config) { c.Load.NumPrompts = 0 },
		"has the workers' speed":           func(c *Config) { c.Calibration, c.HostCores = changed("date", ""), 4 },
		"add --gpu to use only":            func(c *Config) { c.Calibration, c.GPU = changed("date", ""), "" },
		"the same --kv-cache-dtype": func(c *Config) {
			c.Model, c.Calibration, c.GPU, c.KVCacheDType = "smollm2-135m", changed("date", ""), "", "fp8"
		},
		"format version 2":             func(c *Config) { c.Calibration = changed("format_version", 2) },
		"another kind of file":         func(c *Config) { c.Calibration = changed("kind", "sweep") },
		"a time in it is missing":      func(c *Config) { c.Calibration = changed("device", nil) },
		"lacks its workers or the mod": func(c *Config) { c.Calibration = changed("workers", nil) },
	} {
		if _, err := Run(t.Context(), small("a10", change), zap.NewNop()); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func TestSparseAttentionIsPredictedAndNamed(t *testing.T) {
	long := func(c *Config) {
		c.Strategies, c.OffloadRatio, c.Load.NumPrompts, c.Load.InputTokens, c.DeviceKVTokens = []string{"serial"}, "1", 1, 16000, 1024
	}
	exact, _ := predict(t, small("h100", long))
	cfg := small("h100", long)
	cfg.SparseAttentionTokens = 2048
	r, text := predict(t, cfg)
	if got, was := r.Points[1].TPOT.P50, exact.Points[1].TPOT.P50; !(got < 0.6*was) || r.Points[0].SparseTokens != 0 || r.Points[1].SparseTokens != 2048 ||
		!strings.Contains(text, "sparse attention to 2048 tokens (lossy)") || r.Advice.WorkerKVTokens >= exact.Advice.WorkerKVTokens {
		t.Errorf("%v ms a token, and %v without:\n%s", got, was, text)
	}
	cfg.Strategies, cfg.OffloadRatio = []string{"stream"}, "auto"
	if _, err := Run(t.Context(), cfg, zap.NewNop()); err == nil || !strings.Contains(err.Error(), "only to attention on workers") {
		t.Errorf("with stream: %v", err)
	}
}
