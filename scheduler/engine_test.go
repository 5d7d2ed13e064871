package scheduler

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	"go.uber.org/goleak"

	"github.com/nearkv/nearkv/internal/race"
	"github.com/nearkv/nearkv/internal/step"
	"github.com/nearkv/nearkv/model"
	"github.com/nearkv/nearkv/model/reference"
	"github.com/nearkv/nearkv/model/testmodel"
	"github.com/nearkv/nearkv/model/tokenizer"
	"github.com/nearkv/nearkv/rworker"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// startWorker serves a worker in this process. stop returns once it has ended.
func startWorker(t testing.TB, config rworker.Config) (address string, stop func()) {
	w, err := rworker.New(config)
	must(t, err)
	ctx, cancel := context.WithCancel(t.Context())
	served := make(chan error, 1)
	go func() { served <- w.Serve(ctx) }()
	wait := sync.OnceValue(func() error { return <-served })
	t.Cleanup(func() { must(t, wait()) })
	return w.Addr(), func() {
		cancel()
		_ = wait()
	}
}

// startWorkers serves n workers, and returns their --workers flag.
func startWorkers(t *testing.T, n int, kvBytes int64) (flag string, stops []func()) {
	var addresses []string
	for range n {
		address, stop := startWorker(t, rworker.Config{Listen: "127.0.0.1:0", KVMemory: kvBytes})
		addresses, stops = append(addresses, address), append(stops, stop)
	}
	return strings.Join(addresses, ","), stops
}

// anyDevice is CUDA if the environment names a driver, as it does for the stand-in.
func anyDevice() string {
	if os.Getenv("NEARKV_LIBCUDA") != "" {
		return "cuda"
	}
	return ""
}

func startEngine(t testing.TB, config Config, changes ...func(*settings)) service {
	t.Helper()
	if config.Device == "" {
		config.Device, config.DType = "cpu", "float32"
	}
	s, err := config.parse()
	must(t, err)
	for _, change := range changes {
		change(s)
	}
	e, err := newEngine(t.Context(), s)
	must(t, err)
	t.Cleanup(func() { must(t, e.Close()) })
	return service{e}
}

// answer is a sink that keeps everything.
type answer struct {
	prompt  []step.Token
	samples []step.Sample
	onToken func(count int)
	reason  step.Finish
	err     error
	done    chan struct{}
}

func (a *answer) Emit(sample *step.Sample, _ bool) bool {
	a.samples = append(a.samples, *sample)
	if a.onToken != nil {
		a.onToken(len(a.samples))
	}
	return false
}

func (a *answer) Finish(reason step.Finish, err error) {
	a.reason, a.err = reason, err
	close(a.done)
}

func ask(ctx context.Context, t *testing.T, e service, prompt []step.Token, tokens int, onToken func(int)) *answer {
	t.Helper()
	a := &answer{prompt: prompt, onToken: onToken, done: make(chan struct{})}
	sampling := step.Sampling{Temperature: 1, TopP: 1, Seed: uint64(len(prompt)), Logprobs: true, TopLogprobs: 5}
	must(t, e.Submit(ctx, &step.Request{Prompt: prompt, MaxTokens: tokens, IgnoreEOS: true, Sampling: sampling, Sink: a}))
	return a
}

// verify waits for the answers, checks them against the oracle, and checks that no page is left active.
func verify(t *testing.T, e service, answers []*answer) step.Stats {
	t.Helper()
	config, err := model.ReadConfig(e.Model().Dir)
	must(t, err)
	weights, err := model.Open(e.Model().Dir, config)
	must(t, err)
	defer func() { must(t, weights.Close()) }()
	for _, a := range answers {
		<-a.done
		must(t, a.err)
		tokens := slices.Clone(a.prompt)
		for _, sample := range a.samples {
			tokens = append(tokens, sample.Token)
		}
		logits, limit := reference.Logits(config, weights, tokens), testmodel.Float32Limit
		switch e.dtype {
		case step.Float16:
			limit = 0.05
		case step.BFloat16: // as in the device suite; losing a page moves logits by 0.5 or more
			limit = 0.15
		default:
		}
		for i := range a.samples {
			testmodel.CheckSample(t, &a.samples[i], logits[len(a.prompt)-1+i], limit)
		}
	}
	e.untilNoPageIsActive(t)
	stats := e.Stats()
	if stats.Running+stats.Waiting != 0 {
		t.Errorf("left over: %+v", stats)
	}
	return stats
}

// untilNoPageIsActive allows for a step that was planned ahead, which may outlast its requests.
func (e service) untilNoPageIsActive(t *testing.T) {
	t.Helper()
	e.until(t, "no page is active", func(s step.Stats) bool { return s.Device.ActivePages+s.Workers.ActivePages == 0 })
}

func TestAnswersAreRightUnderEveryPlacement(t *testing.T) {
	fixture := testmodel.Named(t, "llama")
	for _, c := range [][2]string{
		{"0", "auto"}, {"0.5", "auto"}, {"1", "serial"}, {"auto", "auto"},
		{"auto", "serial"}, {"0.5", "symmetric"}, {"auto", "asymmetric"}, {"auto", "delayed"}, {"auto", "stream"},
	} {
		ratio, strategy := c[0], c[1]
		for _, workers := range []int{1, 2} {
			t.Run(fmt.Sprintf("%s at ratio %s, %d workers", strategy, ratio, workers), func(t *testing.T) {
				flag, _ := startWorkers(t, workers, 64<<10) // 8 pages each
				e := startEngine(t, Config{Model: fixture.Dir, Workers: flag, OffloadRatio: ratio, Strategy: strategy, DeviceKVTokens: 256, MaxNumBatchedTokens: 48})
				var answers []*answer
				for i := range 16 {
					ctx, cancel := context.WithCancel(t.Context())
					defer cancel()
					answers = append(answers, ask(ctx, t, e, fixture.Tokens[:1+6*i], 70, func(count int) {
						if i%4 == 3 && count == i {
							cancel()
						}
					}))
				}
				stats := verify(t, e, answers)
				for i, a := range answers {
					if i%4 != 3 && (a.reason != step.FinishLength || len(a.samples) != 70) {
						t.Errorf("request %d ended with %v after %d tokens", i, a.reason, len(a.samples))
					}
				}
				if ratio == "auto" && strategy == "auto" {
					return // what it chose depends on the machine
				}
				var ran bool
				for s, steps := range stats.Steps {
					ran = ran || steps > 0 && (strategy == "auto" || step.Strategy(s).String() == strategy)
				}
				if (stats.Workers.AttendedTokens > 0) != (ratio != "0" && strategy != "stream") || (stats.Device.AttendedTokens > 0) != (ratio != "1") ||
					!ran || stats.Preemptions+stats.Moves == 0 {
					t.Errorf("stats: %+v", stats)
				}
			})
		}
	}
}

func TestTheRealModelMatchesTheOracle(t *testing.T) {
	if race.Enabled {
		t.Skip("the oracle is too slow under the race detector")
	}
	dir := testmodel.Fetch(t, testmodel.SmolLM2)
	tok, err := tokenizer.Load(dir)
	must(t, err)
	prompt, err := tok.Encode("The lighthouse keeper counted the ships, wrote their names in a book, and then", true)
	must(t, err)
	flag, _ := startWorkers(t, 1, 64<<20)
	// This ratio starts the sequence on the device, which it outgrows. What auto does depends on the machine.
	e := startEngine(t, Config{Model: dir, Workers: flag, OffloadRatio: "0.25", DeviceKVTokens: 32})
	if stats := verify(t, e, []*answer{ask(t.Context(), t, e, prompt, 40, nil)}); stats.Device.AttendedTokens == 0 || stats.Workers.AttendedTokens == 0 {
		t.Errorf("the sequence did not span both places: %+v", stats)
	}
}

func TestRefusedRequests(t *testing.T) {
	fixture := testmodel.Named(t, "llama")
	e := startEngine(t, Config{Model: fixture.Dir, Workers: "none", DeviceKVTokens: 64})
	for text, change := range map[string]func(*step.Request){
		"has 70 tokens, but the maximum context length is 64":   func(r *step.Request) { r.Prompt = fixture.Tokens[:70] },
		"65 in all, but the maximum context length is 64 token": func(r *step.Request) { r.MaxTokens = 64 },
		"raise --device-kv-tokens":                              func(r *step.Request) { r.MaxTokens = math.MaxInt },
		"no tokens":                                             func(r *step.Request) { r.Prompt = nil },
		"is id 101":                                             func(r *step.Request) { r.Prompt = []step.Token{101} },
		"is id -1":                                              func(r *step.Request) { r.Prompt = []step.Token{-1} },
		"temperature":                                           func(r *step.Request) { r.Sampling.Temperature = float32(math.NaN()) },
		"top_p":                                                 func(r *step.Request) { r.Sampling.TopP = 0 },
		"top_k":                                                 func(r *step.Request) { r.Sampling.TopK = -2 },
		"0 to 20":                                               func(r *step.Request) { r.Sampling.TopLogprobs = 21 },
	} {
		request := step.Request{Prompt: []step.Token{1}, Sampling: step.Sampling{TopP: 1}}
		change(&request)
		refused, ok := errors.AsType[*step.RefusedError](e.Submit(t.Context(), &request))
		if !ok || !strings.Contains(refused.Message, text) {
			t.Errorf("got %v, want %q", refused, text)
		}
	}
	// The longest request that is accepted does finish.
	a := ask(t.Context(), t, e, fixture.Tokens[:5], 0, nil)
	verify(t, e, []*answer{a})
	if len(a.samples) != 59 {
		t.Errorf("%d tokens", len(a.samples))
	}
}

func TestCloseEndsOpenRequests(t *testing.T) {
	e := startEngine(t, Config{Model: testmodel.Named(t, "llama").Dir, Workers: "none", MaxNumSeqs: 1})
	var last *answer
	for range 200 {
		last = ask(t.Context(), t, e, []step.Token{1}, 0, nil)
	}
	must(t, e.Close())
	<-last.done
	err := e.Submit(t.Context(), &step.Request{Prompt: []step.Token{1}, Sampling: step.Sampling{TopP: 1}})
	if refused, ok := errors.AsType[*step.RefusedError](err); !errors.Is(last.err, errClosed) || e.Err() == nil || !ok || refused.Kind != step.RefusedUnavailable {
		t.Errorf("the open request got %v, and a new one %v", last.err, err)
	}
}

func TestDummyWeightsNeedOnlyAConfig(t *testing.T) {
	config, err := os.ReadFile(filepath.Join(testmodel.Named(t, "qwen3").Dir, "config.json"))
	must(t, err)
	dir := t.TempDir()
	must(t, os.WriteFile(filepath.Join(dir, "config.json"), config, 0o644))
	var runs [2]*answer
	for i := range runs {
		runs[i] = ask(t.Context(), t, startEngine(t, Config{Model: dir, LoadFormat: "dummy", Workers: "none"}), []step.Token{1, 2}, 20, nil)
		<-runs[i].done
	}
	if len(runs[0].samples) != 20 || !slices.Equal(runs[0].samples, runs[1].samples) {
		t.Errorf("two seeded runs differ: %v, %v", runs[0].err, runs[1].err)
	}
}

func TestConfigurationErrors(t *testing.T) {
	dir := testmodel.Named(t, "llama").Dir
	for text, config := range map[string]Config{
		"gpu-only never attends there":    {Strategy: "gpu-only", OffloadRatio: "0.5"},
		"needs a worker":                  {OffloadRatio: "1", Workers: "none"},
		`--offload-ratio "NaN"`:           {OffloadRatio: "NaN"},
		`--offload-ratio "50%"`:           {OffloadRatio: "50%"},
		`--strategy "fast"`:               {Strategy: "fast"},
		`--dtype "int4"`:                  {DType: "int4"},
		`--device "tpu"`:                  {Device: "tpu"},
		`--kv-cache-dtype "nvfp4"`:        {KVCacheDType: "nvfp4"},
		`--load-format "ggml"`:            {LoadFormat: "ggml"},
		"--workers -1":                    {Workers: "-1"},
		"twice":                           {Workers: "127.0.0.1:1, 127.0.0.1:1"},
		"--workers names none":            {TokenFile: "token"},
		"starts none":                     {Workers: "none", KVMemory: 1},
		"--device-kv-tokens 5 is out":     {DeviceKVTokens: 5},
		"beside the device's KV":          {DeviceKVTokens: 1 << 30},
		"does not apply to the CPU":       {GPUMemoryUtilization: 0.5},
		"both size":                       {GPUMemoryUtilization: 0.5, DeviceKVTokens: 64},
		`--tpot-slo "50"`:                 {TPOTSLO: "50"},
		"guides --strategy auto":          {TPOTSLO: "50ms", Strategy: "serial"},
		"--delay-depth -1":                {DelayDepth: -1},
		"--trace-out":                     {Workers: "none", TraceOut: dir},
		"--device-cpus":                   {DeviceCPUs: "x"},
		"positions that the model":        {MaxModelLen: 1 << 20},
		"can hold 16 KiB (64 tokens)":     {Workers: "none", MaxModelLen: 100, DeviceKVTokens: 64},
		"start a worker":                  {Command: []string{filepath.Join(dir, "missing")}},
		"lease the worker at unix:" + dir: {Workers: "unix:" + dir + "/missing"},
	} {
		config.Model, config.Device = dir, cmp.Or(config.Device, "cpu")
		if _, err := NewEngine(t.Context(), config); err == nil || !strings.Contains(err.Error(), text) {
			t.Errorf("got %v, want %q", err, text)
		}
	}
}
