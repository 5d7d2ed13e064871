package plan

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"regexp"
	"runtime"
	"slices"
	"strconv"
	"time"

	"go.uber.org/zap"
	"golang.org/x/sync/errgroup"

	"github.com/nearkv/nearkv/bench/load"
	"github.com/nearkv/nearkv/bench/results"
	"github.com/nearkv/nearkv/bench/trace"
	"github.com/nearkv/nearkv/internal/outfile"
	"github.com/nearkv/nearkv/internal/step"
	"github.com/nearkv/nearkv/model"
	"github.com/nearkv/nearkv/model/shapes"
	"github.com/nearkv/nearkv/scheduler"
)

// Config configures `nearkv plan`. Zero values are defaults.
type Config struct {
	Model       string // a built-in shape, or any model that can be served
	GPU         string
	Calibration string // a file

	Workers       int
	HostBandwidth float64 // GB/s, of each worker
	HostCores     int
	KVMemory      int64
	LinkLatency   time.Duration // a round trip
	LinkBandwidth float64       // GB/s

	// These are the engine's flags of the same names.
	Strategies            []string // none gives the whole plan
	OffloadRatio          string
	TPOTSLO               string
	Quantization          string
	KVCacheDType          string
	DelayDepth            int
	DeviceKVTokens        int
	GPUMemoryUtilization  float64
	MaxNumSeqs            int
	MaxNumBatchedTokens   int
	CPUMoE                bool
	NCPUMoE               string
	StreamExperts         string
	SparseAttentionTokens int
	SpeculativeConfig     string

	// AcceptanceRate is the chance that is assumed for each token of a draft, given those before it. With nil, nothing is drafted.
	AcceptanceRate *float64

	// Policy, if set, is predicted beside the strategies, in one run named "policy". The advice leaves it out.
	Policy scheduler.Policy

	Load load.Config

	Out string // a file for the JSON, or ""
}

// Result is a plan's points, as a report reads them, and what follows from them.
type Result struct {
	*results.File
	Advice Advice `json:"plan"`

	hardware    *hardware
	speculation speculation
	strategies  []*run // gpu-only first
}

// policyRun stands for a strategy in the run of Config.Policy.
const policyRun = "policy"

// run is one setting to predict, and then its outcome.
type run struct {
	strategy, ratio string
	workers, cores  int // cores is 0 for all of them
	load            load.Config
	requests        []trace.Request

	results.Point
	occupancy
}

type planner struct {
	cfg         Config
	model       *model.Config
	hardware    *hardware
	speculation speculation
	longest     int
	runs        []*run
}

var planFile = outfile.Kind{Name: "a plan", Head: regexp.MustCompile(`^\{\s*"format_version": *\d+,\s*"kind": *"plan"`)}

// Run makes a plan, and saves it in cfg.Out if that is set. A plan that could not be saved comes with the error.
func Run(ctx context.Context, cfg Config, log *zap.Logger) (*Result, error) {
	if cfg.Out != "" {
		if err := planFile.Check(cfg.Out); err != nil {
			return nil, fmt.Errorf("--out: %w", err)
		}
	}
	m, err := shapes.Read(ctx, cfg.Model, cfg.Quantization, log)
	if err != nil {
		return nil, err
	}
	p := &planner{cfg: cfg, model: m}
	p.speculation, err = newSpeculation(cfg)
	if err != nil {
		return nil, err
	}
	p.model, err = p.speculation.withHead(m)
	if err != nil {
		return nil, err
	}
	layout, err := p.layout()
	if err != nil {
		return nil, err
	}
	p.hardware, err = newHardware(cfg, p.model, layout)
	if err != nil {
		return nil, err
	}
	p.hardware.Acceptance = p.speculation.acceptance
	given := run{strategy: step.Auto.String(), ratio: cmp.Or(cfg.OffloadRatio, "auto"), workers: len(p.hardware.Hosts), load: cfg.Load}
	given.requests, err = load.Workload(cfg.Load)
	if err != nil {
		return nil, err
	}
	for _, r := range given.requests {
		p.longest = max(p.longest, r.InputTokens+r.OutputTokens)
	}
	r := &Result{File: results.New(results.KindPlan, results.Predicted), hardware: p.hardware, strategies: p.addStrategies(given)}
	r.speculation, r.AssumedAcceptance = p.speculation, cfg.AcceptanceRate
	var sockets, cores []*run
	if len(cfg.Strategies) == 0 {
		sockets, cores = p.addSizes(given)
		if err := p.addCurves(given); err != nil {
			return nil, err
		}
	}
	byFlags := r.strategies
	if cfg.Policy != nil {
		given.strategy = policyRun
		r.strategies = append(r.strategies, p.add(given))
	}
	if cfg.SparseAttentionTokens > 0 && !slices.ContainsFunc(p.runs, func(r *run) bool { return p.sparseTokens(r) > 0 }) {
		return nil, errors.New("--sparse-attention-tokens applies only to attention on workers, and this --strategy and --offload-ratio have none: drop one of them")
	}
	log.Info("simulating", zap.Int("requests", len(given.requests)), zap.Int("runs", len(p.runs)))
	if cfg.AcceptanceRate != nil && !slices.ContainsFunc(p.runs, func(r *run) bool { return p.speculation.of(r) != noSpeculation }) {
		return nil, errors.New("the method self drafts for sequences that workers attend, and this --strategy and --offload-ratio have none: drop one of them, or --acceptance-rate")
	}
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(runtime.GOMAXPROCS(0))
	for _, one := range p.runs {
		group.Go(func() error { return p.predict(ctx, one) })
	}
	if err := group.Wait(); err != nil {
		return nil, err
	}
	r.Model, r.DType, r.Notes = cfg.Model, p.hardware.DType.String(), p.notes()
	r.Quantization = p.hardware.quantisation
	r.Hardware = results.Hardware{Device: p.hardware.name, GPU: cfg.GPU != "", HostCPU: p.hardware.host, HostCores: p.hardware.cores * len(p.hardware.Hosts)}
	for _, one := range p.runs {
		if one.cores == 0 { // a point has no field for fewer
			r.Points = append(r.Points, one.Point)
		}
	}
	r.Advice = p.advise(layout, byFlags, sockets, cores)
	if cfg.Out == "" {
		return r, nil
	}
	var data bytes.Buffer
	if err := results.WriteJSON(&data, r); err != nil {
		return r, err
	}
	return r, planFile.Write(cfg.Out, data.Bytes())
}

// layout returns the model's KV, as workers store it.
func (p *planner) layout() (*step.Layout, error) {
	format, err := step.ParseKVFormat(p.cfg.KVCacheDType)
	if err != nil {
		return nil, err
	}
	described, err := model.Describe(p.model, step.Float16, 1, 1)
	if err != nil {
		return nil, err
	}
	return described.Layout.As(format).Sparse(p.cfg.SparseAttentionTokens), step.CheckSparseTokens(p.cfg.SparseAttentionTokens)
}

// add returns the run of a setting, which it adds unless it has been.
func (p *planner) add(r run) *run {
	if r.strategy == step.GPUOnly.String() {
		r.ratio, r.workers = "auto", 0
	}
	r.Setting = results.Setting{
		Strategy: r.strategy, OffloadRatio: r.ratio, Load: load.Describe(r.load), Workers: r.workers,
		DelayDepth: cmp.Or(p.cfg.DelayDepth, 1), DeviceKVTokens: p.hardware.pool,
	}
	if i := slices.IndexFunc(p.runs, func(other *run) bool { return other.Setting == r.Setting && other.cores == r.cores }); i >= 0 {
		return p.runs[i]
	}
	p.runs = append(p.runs, &r)
	return &r
}

func (p *planner) addStrategies(r run) (runs []*run) {
	names := []string{step.GPUOnly.String()}
	for s := step.Serial; s <= step.Auto && len(p.cfg.Strategies) == 0; s++ {
		if s != step.Stream || r.ratio == "auto" { // it attends on the device, whatever the ratio
			names = append(names, s.String())
		}
	}
	for _, r.strategy = range append(names, p.cfg.Strategies...) {
		if added := p.add(r); !slices.Contains(runs, added) {
			runs = append(runs, added)
		}
	}
	return runs
}

// addSizes adds auto with other numbers of workers, and with fewer cores for each.
func (p *planner) addSizes(given run) (sockets, cores []*run) {
	if p.hardware.SharedCores {
		return nil, nil // more workers would have no more cores
	}
	r := given
	for _, r.workers = range slices.Compact(slices.Sorted(slices.Values([]int{1, 2, 4, 8, given.workers}))) {
		sockets = append(sockets, p.add(r))
	}
	r = given
	for _, eighths := range []int{1, 2, 4, 6} {
		r.cores = p.hardware.cores * eighths / 8
		if r.cores > 0 && (len(cores) == 0 || cores[len(cores)-1].cores != r.cores) {
			cores = append(cores, p.add(r))
		}
	}
	if p.hardware.cores > 0 {
		cores = append(cores, p.add(given))
	}
	return sockets, cores
}

// addCurves adds what a report draws beside the strategies: fixed ratios, and for a load that comes all at once, fewer users.
func (p *planner) addCurves(given run) (err error) {
	r := given
	for _, ratio := range []float64{0.25, 0.5, 0.75, 1} {
		r.ratio = strconv.FormatFloat(ratio, 'g', -1, 64)
		p.add(r)
	}
	if l := given.load; l.Trace.Path != "" || l.MaxConcurrency > 0 || !math.IsInf(l.RequestRate, 1) {
		return nil
	}
	r = given
	for users := 1; users < min(given.load.NumPrompts, 256); users *= 4 {
		r.load.MaxConcurrency, r.load.NumPrompts = users, min(given.load.NumPrompts, max(16, 4*users))
		r.requests, err = load.Workload(r.load)
		if err != nil {
			return err
		}
		for _, r.strategy = range []string{step.GPUOnly.String(), step.Auto.String()} {
			p.add(r)
		}
	}
	return nil
}

// kvCacheDType returns a run's --kv-cache-dtype. Only workers store int8.
func (p *planner) kvCacheDType(r *run) string {
	if r.workers == 0 && p.cfg.KVCacheDType == step.KVInt8.String() {
		return ""
	}
	return p.cfg.KVCacheDType
}

// sparseTokens returns a run's --sparse-attention-tokens. It applies only where workers attend.
func (p *planner) sparseTokens(r *run) int {
	if ratio, err := strconv.ParseFloat(r.ratio, 64); r.workers == 0 || r.strategy == step.Stream.String() || err == nil && ratio == 0 {
		return 0
	}
	return p.cfg.SparseAttentionTokens
}

func (p *planner) predict(ctx context.Context, r *run) error {
	config := scheduler.Config{
		Model: p.cfg.Model, Strategy: r.strategy, OffloadRatio: r.ratio, DelayDepth: p.cfg.DelayDepth,
		DeviceKVTokens: p.hardware.pool, MaxModelLen: p.longest, MaxNumSeqs: p.cfg.MaxNumSeqs, MaxNumBatchedTokens: p.hardware.rows,
	}
	r.SparseTokens = p.sparseTokens(r)
	config.KVCacheDType, config.SparseAttentionTokens = p.kvCacheDType(r), r.SparseTokens
	r.SpeculativeConfig = p.speculation.of(r)
	config.SpeculativeConfig = r.SpeculativeConfig
	config.NCPUMoE, config.StreamExperts = strconv.Itoa(p.hardware.split.Layers), "none"
	if p.hardware.split.Streamed {
		config.StreamExperts = p.cfg.StreamExperts
	}
	if r.strategy == policyRun {
		config.Strategy = step.Auto.String()
		config.Policy = p.cfg.Policy
	}
	if config.Strategy == step.Auto.String() {
		config.TPOTSLO = p.cfg.TPOTSLO
	}
	engine, err := scheduler.Simulate(config, p.model, p.hardware.with(r.workers, r.cores))
	if err != nil {
		return err
	}
	d := &driver{engine: engine, requests: r.requests, vocab: p.model.Vocab, concurrency: r.load.MaxConcurrency, point: r.Point}
	err = d.run(ctx)
	r.Point, r.occupancy = d.point, d.occupancy
	return err
}

func (p *planner) notes() []string {
	notes := append([]string{}, p.hardware.notes...)
	if p.cfg.GPU != "" {
		notes = append(notes, "The GPU is its datasheet, at 60% of its arithmetic, 80% of its memory's speed and 75% of its bus, with launches and waits as published for other cards. No real GPU has confirmed that.")
	}
	if p.cfg.GPU != "" && p.hardware.quantisation != "" {
		notes = append(notes, "Quantised weights are priced as read and dequantised once for every 32 rows, at 60% of the GPU's rate of instructions, and above 128 rows as expanded for cuBLAS.")
	}
	if tokens := p.cfg.SparseAttentionTokens; tokens > 0 {
		notes = append(notes, "Workers use "+step.DescribeSparse(tokens)+". The device, and so gpu-only and stream, attends exactly.")
	}
	notes = append(notes, p.speculation.note())
	if p.longest > p.model.MaxPositions {
		notes = append(notes, fmt.Sprintf("The longest request has %d tokens, and the model only %d positions. It is planned for, but a server would refuse it.", p.longest, p.model.MaxPositions))
	}
	return notes
}
