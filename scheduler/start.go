package scheduler

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/nearkv/nearkv/device"
	"github.com/nearkv/nearkv/device/backend"
	"github.com/nearkv/nearkv/internal/host"
	"github.com/nearkv/nearkv/internal/step"
	"github.com/nearkv/nearkv/model"
	"github.com/nearkv/nearkv/model/gguf"
	"github.com/nearkv/nearkv/model/hub"
	"github.com/nearkv/nearkv/pipeline/timeline"
	"github.com/nearkv/nearkv/scheduler/calibration"
	"github.com/nearkv/nearkv/scheduler/core"
)

// This file is what starting on real hardware adds to the set-up: downloads, checks and saved calibrations.

// prepareEngine returns an engine that does not run yet, and its model's configuration. The caller must release it.
func prepareEngine(ctx context.Context, s *settings) (*Engine, *model.Config, error) {
	e := &Engine{stopped: make(chan struct{})}
	e.work.L = &e.mu
	e.release = sync.OnceValue(e.free)
	config, err := e.start(ctx, s)
	if err != nil {
		return nil, nil, errors.Join(err, e.release())
	}
	return e, config, nil
}

func (e *Engine) start(ctx context.Context, s *settings) (*model.Config, error) {
	if s.TraceOut != "" {
		if err := timeline.Check(s.TraceOut); err != nil {
			return nil, fmt.Errorf("--trace-out: %w", err)
		}
	}
	if err := e.chooseBackend(s); err != nil {
		return nil, err
	}
	dir, config, err := findModel(ctx, s)
	if err != nil {
		return nil, err
	}
	if err := e.loadDraftModel(ctx, s, dir, config); err != nil {
		return nil, err
	}
	if err := e.setUp(ctx, s, dir, config, e, stopwatch()); err != nil {
		return nil, err
	}
	e.logPools()
	if drafts := &e.info.Speculation; drafts.Drafters != 0 {
		e.log.Info("speculation is on", zap.Stringer("methods", drafts.Drafters), zap.Int("num_speculative_tokens", drafts.MaxTokens))
	}
	if err := e.fitContext(s); err != nil {
		return nil, err
	}
	if err := e.selfTest(s, config); err != nil {
		return nil, err
	}
	if err := e.warm(ctx, s); err != nil {
		return nil, err
	}
	if err := e.calibrate(ctx, s, config); err != nil {
		return nil, err
	}
	return config, e.startTimeline(s.TraceOut)
}

// chooseBackend also fills in the settings whose defaults depend on the device.
func (e *Engine) chooseBackend(s *settings) (err error) {
	e.backend, err = backend.Choose(backend.Options{
		Device: s.Device, CPUs: s.deviceCPUs, Eager: s.EnforceEager, MemoryUtilization: s.GPUMemoryUtilization, Log: s.Log,
	})
	if err != nil {
		return err
	}
	s.MaxNumBatchedTokens = cmp.Or(s.MaxNumBatchedTokens, e.backend.DefaultRows())
	if s.DeviceKVTokens == 0 {
		s.poolFlag = e.backend.PoolFlag()
	}
	return nil
}

// findModel judges a model's configuration before it downloads the weights.
func findModel(ctx context.Context, s *settings) (dir string, config *model.Config, err error) {
	options := hub.Options{Revision: s.Revision, CacheDir: s.DownloadDir, Token: s.HFToken, Progress: s.Progress, Log: s.Log, Weights: !s.dummy}
	options.MTP = s.speculation.Drafters.Has(step.MTP)
	options.Check = func(dir string) error {
		_, err := readConfig(s, dir)
		return err
	}
	dir, err = hub.Resolve(ctx, s.Model, options)
	if err != nil {
		return "", nil, err
	}
	config, err = readConfig(s, dir)
	return dir, config, err
}

func readConfig(s *settings, dir string) (*model.Config, error) {
	if isGGUF := gguf.Is(dir); s.LoadFormat == "gguf" && !isGGUF || s.LoadFormat == "safetensors" && isGGUF {
		return nil, fmt.Errorf("--load-format %s is not the format of %s: leave the flag out", s.LoadFormat, s.Model)
	}
	config, err := model.ReadConfig(dir)
	if err != nil {
		return nil, err
	}
	if s.MaxModelLen > config.MaxPositions {
		return nil, fmt.Errorf("--max-model-len %d is beyond the %d positions that the model was made for", s.MaxModelLen, config.MaxPositions)
	}
	config, err = s.withMTP(config)
	if err != nil {
		return nil, err
	}
	config.Quantisation, err = config.Quantisation.WithFlag(s.Quantization)
	return config, cmp.Or(err, s.checkExperts(config))
}

func (e *Engine) defaultDType(stored step.DType) step.DType { return e.backend.DefaultDType(stored) }

func (e *Engine) openDevice(config device.Config, weightBytes int64) (device.Device, error) {
	dev, err := e.backend.Open(config, weightBytes)
	if err == nil {
		e.deviceName = dev.Name()
	}
	return dev, err
}

func stopwatch() func() time.Duration {
	start := time.Now()
	return func() time.Duration { return time.Since(start) }
}

func (e *Engine) logPools() {
	log := func(place string, pages int, pageBytes int64) {
		e.log.Info("KV pool", zap.String("place", place), zap.Int("tokens", e.setup.Layout.PoolTokens(pages)), zap.String("size", host.FormatBytes(int64(pages)*pageBytes)))
	}
	log("device", e.devicePages(), e.backend.PageBytes(e.setup.Layout))
	for _, w := range e.workers.leases {
		log("worker "+w.String(), w.Pages(), e.setup.WorkerLayout().PageBytes())
	}
}

// fitContext makes sure that the pools can hold one sequence of the longest
// length, so that every accepted request can finish.
func (e *Engine) fitContext(s *settings) error {
	layout := e.setup.Layout
	holder, fix := "device and workers", "raise "+s.poolFlag+" or --kv-memory"
	switch e.core.Home() {
	case core.OnDevice:
		holder, fix = "device", "raise "+s.poolFlag+", or offload to workers"
	case core.OnWorkers:
		holder, fix = "workers", "raise --kv-memory"
		layout = layout.As(s.kvFormat)
	}
	pages, _ := e.core.Capacity(e.core.Home())
	need, tokens := layout.Footprint(e.info.MaxModelLen), layout.Longest(pages, e.info.MaxModelLen)
	switch {
	case need <= pages:
	case s.MaxModelLen != 0:
		return fmt.Errorf("--max-model-len %d needs %s of KV, but the %s can hold %s (%d tokens): %s", s.MaxModelLen,
			host.FormatBytes(int64(need)*layout.PageBytes()), holder, host.FormatBytes(int64(pages)*layout.PageBytes()), tokens, fix)
	default:
		e.log.Warn("the KV pools limit the context: "+fix, zap.Int("max_model_len", tokens), zap.Int("model_positions", e.info.MaxModelLen))
		e.info.MaxModelLen = tokens
		e.contextNote = fmt.Sprintf(" (all the KV that the %s can hold: %s)", holder, fix)
	}
	e.info.SlidTokens = e.info.MaxModelLen - int(layout.Held(float64(e.info.MaxModelLen)))
	return nil
}

// warm has a GPU capture its usual graphs, for as many sequences as can run, and says how it reaches the workers.
func (e *Engine) warm(ctx context.Context, s *settings) error {
	if err := e.executor.CannotRing(); e.offloads && e.backend.IsGPU() && err != nil {
		e.log.Warn("the GPU cannot ring the workers itself, so every layer is handed off through the host, which is slower", zap.Error(err))
	}
	pages, _ := e.core.Capacity(e.core.Home())
	return e.executor.Warm(ctx, min(s.MaxNumSeqs, pages), e.offloads)
}

// calibrate adds the controller, if one is needed.
func (e *Engine) calibrate(ctx context.Context, s *settings, config *model.Config) error {
	if !e.needsController() {
		return nil
	}
	stop := context.AfterFunc(ctx, e.workers.fleet.End)
	costs, err := calibration.Cache{SaveAfter: s.saveCalibrationAfter, Log: e.log}.Costs(e.deployment(config), e.executor)
	interrupted := !stop()
	if interrupted || err != nil {
		return cmp.Or(ctx.Err(), err)
	}
	e.addController(costs)
	return nil
}

func (e *Engine) deployment(config *model.Config) *calibration.Deployment {
	d := &calibration.Deployment{
		Device: e.deviceName, Cores: e.backend.Cores(), DevicePages: e.devicePages(), DType: e.dtype, Quantisation: e.quantisation, Model: config, Setup: e.setup,
		Split: e.split, ExpertCores: e.expertCores,
	}
	for _, w := range e.workers.leases {
		d.Workers = append(d.Workers, w)
	}
	return d
}

func (e *Engine) startTimeline(file string) (err error) {
	if file == "" {
		return nil
	}
	e.timeline, err = timeline.Create(file)
	if err != nil {
		return fmt.Errorf("--trace-out: %w", err)
	}
	e.log.Info("writing a timeline", zap.String("file", e.timeline.Name()))
	e.executor.Trace(e.timeline)
	return nil
}
