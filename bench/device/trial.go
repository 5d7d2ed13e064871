package device

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"time"

	"go.uber.org/zap"

	"github.com/nearkv/nearkv/internal/step"
	"github.com/nearkv/nearkv/scheduler"
)

const (
	maxPrompts, maxRounds = 1 << 12, 100
	maxPoolTokens         = 1 << 30

	spread = 10 // lengths differ from their mean by up to one part in this, so that requests do not end in step
	// The warm-up's requests end one after another over so many steps, which captures the graphs of most batch sizes.
	warmUpSteps = 32
)

// Load is the requests of every run, and the pool that they overflow.
type Load struct {
	NumPrompts       int `json:"num_prompts"`
	InputLen         int `json:"input_len"`
	OutputLen        int `json:"output_len"`
	RestrictedTokens int `json:"restricted_kv_tokens"`
}

// loads overflow the restricted pool three or four times.
var loads = map[hardware]Load{
	onGPU:     {NumPrompts: 96, InputLen: 1000, OutputLen: 200, RestrictedTokens: 26_400}, // an A10G's pool
	onCPU:     {NumPrompts: 16, InputLen: 128, OutputLen: 64, RestrictedTokens: 768},
	onStandIn: {NumPrompts: 8, InputLen: 24, OutputLen: 4, RestrictedTokens: 64},
}

// CompareConfig configures `nearkv bench strategies`. Zero values are defaults that suit the hardware.
type CompareConfig struct {
	Model      string // a built-in shape, a Hugging Face id or a folder
	Device     string // auto, cpu or cuda
	DeviceCPUs string

	NumPrompts          int
	InputLen, OutputLen int // in the mean
	DeviceKVTokens      int // of the restricted pool

	Rounds    int // of gpu-only and auto, if time allows
	TimeLimit time.Duration

	LogVerdict bool     // for whoever watches while the result goes to a file
	Command    []string // the nearkv program, for child workers
}

func checkStrategies(cfg CompareConfig) error {
	errs := []error{
		within("--num-prompts", cfg.NumPrompts, maxPrompts), within("--input-len", cfg.InputLen, maxContext),
		within("--output-len", cfg.OutputLen, maxContext), within("--device-kv-tokens", cfg.DeviceKVTokens, maxPoolTokens),
		within("--rounds", cfg.Rounds, maxRounds),
	}
	if cfg.TimeLimit < 0 {
		errs = append(errs, fmt.Errorf("--time-limit %v is negative", cfg.TimeLimit))
	}
	if cfg.Device == "cuda" && cfg.DeviceCPUs != "" {
		errs = append(errs, errors.New("--device-cpus pins the CPU device, and --device is cuda: drop one of them"))
	}
	return errors.Join(errs...)
}

func loadFor(cfg CompareConfig, on hardware) Load {
	l := loads[on]
	return Load{
		NumPrompts: cmp.Or(cfg.NumPrompts, l.NumPrompts), InputLen: cmp.Or(cfg.InputLen, l.InputLen),
		OutputLen: cmp.Or(cfg.OutputLen, l.OutputLen), RestrictedTokens: cmp.Or(cfg.DeviceKVTokens, l.RestrictedTokens),
	}
}

// needs allows twice the load's sequences, since an engine takes no larger a pool than its sequences could fill.
func (l Load) needs(on hardware) needs {
	return needs{
		longest: l.InputLen + l.InputLen/spread + l.OutputLen + l.OutputLen/spread, sequences: 2 * l.NumPrompts,
		kvTokens: l.RestrictedTokens / step.PageTokens * step.PageTokens,
		rows:     map[hardware]int{onGPU: chunkRows, onCPU: 512, onStandIn: 32}[on],
		advice:   "lower --device-kv-tokens, --num-prompts, --input-len or --output-len",
	}
}

// tally counts the tokens of a group of requests.
type tally struct {
	group
	tokens int
}

func (t *tally) Emit(*step.Sample, bool) (stop bool) {
	t.tokens++
	return false
}

// requests returns a run's warm-up and timed requests. Every run has the same lengths, and prompts of its own.
func (l Load) requests(run, vocab int, sink step.Sink) (warmUp, timed []step.Request) {
	lengths, rng := rand.New(rand.NewPCG(0, 0)), rand.New(rand.NewPCG(1, uint64(run)))
	near := func(mean int) int { return mean - mean/spread + lengths.IntN(2*(mean/spread)+1) }
	for i := range l.NumPrompts {
		prompt := min(l.InputLen, step.PageTokens/2)
		if i == 0 {
			prompt = l.InputLen
		}
		warmUp = append(warmUp, randomRequest(rng, vocab, prompt, 1+i%min(warmUpSteps, l.OutputLen), defaultTopP, sink))
		timed = append(timed, randomRequest(rng, vocab, near(l.InputLen), near(l.OutputLen), defaultTopP, sink))
	}
	return warmUp, timed
}

// runner makes each run on a new engine, so that none inherits another's pages or corrected costs.
type runner struct {
	cfg   CompareConfig
	dir   string
	load  Load
	needs needs
	log   *zap.Logger
}

func (r runner) measure(ctx context.Context, run Trial, until time.Time, most time.Duration) (Trial, error) {
	config := scheduler.Config{
		Model: r.dir, LoadFormat: "dummy", Device: r.cfg.Device, DeviceCPUs: r.cfg.DeviceCPUs, Strategy: run.Strategy, NCPUMoE: "0",
		MaxModelLen: r.needs.longest, MaxNumSeqs: r.needs.sequences, MaxNumBatchedTokens: r.needs.rows, Command: r.cfg.Command, Log: r.log,
		SpeculativeConfig: "none",
	}
	if run.Pool == restricted {
		config.DeviceKVTokens = r.load.RestrictedTokens
	}
	switch run.Strategy {
	case step.GPUOnly.String():
		config.Workers = "none"
	case step.Auto.String():
		config.TPOTSLO = "none"
	}
	ctx, cancel := context.WithDeadline(ctx, until)
	defer cancel()
	engine, err := scheduler.NewEngine(ctx, config)
	if err != nil {
		if ctx.Err() != nil {
			err = nil // it has not run
		}
		return run, err
	}
	err = r.serve(ctx, engine.Service(), &run, most)
	return run, errors.Join(err, engine.Close())
}

func (r runner) serve(ctx context.Context, service step.Service, run *Trial, most time.Duration) error {
	info, t := service.Device(), &tally{}
	run.DType, run.DeviceKVTokens, run.WorkerKVTokens = info.DType, info.KVTokens, info.WorkerKVTokens
	warmUp, timed := r.load.requests(run.number, service.Model().Vocab, t)
	if err := t.serve(ctx, service, warmUp); err != nil || ctx.Err() != nil {
		return err
	}

	ctx, cancel := context.WithTimeout(ctx, most)
	defer cancel()
	t.tokens = 0
	before, start := service.Stats(), time.Now()
	err := t.serve(ctx, service, timed)
	run.Seconds = time.Since(start).Seconds()
	after := service.Stats()

	var wanted int
	for i := range timed {
		wanted += timed[i].MaxTokens
	}
	run.count(t.tokens, wanted, &before, &after)
	run.Waits = newWaits(info, &before.Times, &after.Times)
	if after.WorkersDown > 0 || after.WorkerLosses > 0 {
		return errors.Join(err, errors.New("a worker was lost"))
	}
	return err
}

// count fills in a run's figures from the engine's counters before and after it.
func (t *Trial) count(tokens, wanted int, before, after *step.Stats) {
	t.Status, t.OutputTokens, t.TokenRate = complete, tokens, float64(tokens)/t.Seconds
	if tokens < wanted {
		t.Status = cutShort
	}
	onWorkers := after.Workers.AttendedTokens - before.Workers.AttendedTokens
	t.OffloadRatio = float64(onWorkers) / float64(max(1, onWorkers+after.Device.AttendedTokens-before.Device.AttendedTokens))
	t.Steps = map[string]uint64{}
	for s := range step.Strategies {
		t.Steps[s.String()] = after.Steps[s] - before.Steps[s]
	}
	t.Preemptions, t.Moves = after.Preemptions-before.Preemptions, after.Moves-before.Moves
	t.CacheHits = after.CacheHits - before.CacheHits
	t.DeviceWaiting = after.Times.DeviceWaiting - before.Times.DeviceWaiting
	t.DeviceIdle = after.Times.DeviceIdle - before.Times.DeviceIdle
	t.WorkerSeconds = after.Times.Workers - before.Times.Workers
	t.TransferSeconds = after.Times.Transfer - before.Times.Transfer
	if after.Times.PredictionError > 0 {
		t.PredictionError = new(after.Times.PredictionError)
	}
}
