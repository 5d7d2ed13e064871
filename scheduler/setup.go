package scheduler

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"go.uber.org/zap"

	"github.com/nearkv/nearkv/device"
	"github.com/nearkv/nearkv/device/backend"
	"github.com/nearkv/nearkv/internal/host"
	"github.com/nearkv/nearkv/internal/step"
	"github.com/nearkv/nearkv/model"
	"github.com/nearkv/nearkv/model/checkpoint"
	"github.com/nearkv/nearkv/pipeline/controller"
	"github.com/nearkv/nearkv/pipeline/drafter"
	"github.com/nearkv/nearkv/pipeline/executor"
	"github.com/nearkv/nearkv/scheduler/core"
)

// hardware is what a loop is set up on: an Engine's, or a Simulation's.
type hardware interface {
	// defaultDType returns the format in which the device runs weights that are stored in another.
	defaultDType(stored step.DType) step.DType
	placeExperts(s *settings, config *model.Config, weights *model.Weights, described device.Config) (model.Split, error)
	openDevice(config device.Config, weightBytes int64) (device.Device, error)
	openHost(s *settings, config device.Config) (device.Host, error)
	// stateBudget is for a model with recurrent states.
	stateBudget(s *settings, dev device.Device, stateBytes int64) (StateBudget, error)
	// addWorkers gives each worker a place in the executor, and returns their pages.
	addWorkers(ctx context.Context, s *settings) (pages []int, err error)
}

// setUp loads the model in dir, adds the workers and sizes the pools. Steps are timed by now.
func (l *loop) setUp(ctx context.Context, s *settings, dir string, config *model.Config, h hardware, now func() time.Duration) error {
	l.log = s.Log
	l.info = step.ModelInfo{
		Name: s.Model, Dir: dir, Vocab: config.Vocab, MaxModelLen: cmp.Or(s.MaxModelLen, config.DefaultContext), EOS: config.EOS,
		PrefixCaching: !s.NoEnablePrefixCaching, MaxQueued: s.MaxNumQueuedReqs,
	}
	l.info.Speculation = s.speculation.Speculation
	dev, m, err := l.loadModel(ctx, s, config, h)
	if err != nil {
		return err
	}
	l.setup = s.setup(m, l.info.MaxModelLen)
	loadedOn := dev
	if err := l.checkSparse(); err != nil {
		return err
	}
	experts, handsOff := dev.(*executor.HostExperts)
	if handsOff {
		dev = experts.Device
	}
	l.executor = executor.New(l.setup, dev, m, now)
	if handsOff {
		if err := l.startExperts(s, experts); err != nil {
			return err
		}
	}
	workerPages, err := h.addWorkers(ctx, s)
	if err != nil {
		return err
	}
	l.offloads = s.ratio != 0 && len(workerPages) > 0
	l.setup.DeviceOnly = !l.offloads
	if m.Delta.Layers > 0 {
		if err := l.allocateStates(s, dev, m.Delta.StateBytes(), h); err != nil {
			return err
		}
	}
	var proposer step.Proposer
	if l.draftModel != nil {
		proposer, err = l.draftModel.start(ctx, s, l)
		if err != nil {
			return fmt.Errorf("--speculative-config: the draft model %s: %w", s.speculation.model, err)
		}
	}
	var head *drafter.MTP
	if m.MTP != nil {
		head, err = drafter.NewMTP(m, loadedOn, s.MaxNumSeqs, s.speculation.MaxTokens, now)
		if err != nil {
			return fmt.Errorf("the MTP head's hidden states: %w", err)
		}
	}
	devicePages, mtpPages, err := l.sizeDevicePool(s, dev)
	if err != nil {
		return err
	}
	l.core = core.New(s.coreConfig(config, l.setup), append([]int{step.Device: devicePages}, workerPages...))
	l.core.Proposer = proposer
	if head != nil {
		return l.startMTP(s, head, mtpPages)
	}
	return nil
}

// needsController reports whether anything is left to decide by predicted costs.
func (l *loop) needsController() bool { return l.offloads || l.setup.Speculation.Drafters != 0 }

// addController ends the set-up of a loop that needs one.
func (l *loop) addController(costs step.Costs) {
	l.controller = controller.New(l.setup, costs)
	if l.offloads {
		l.core.Advisor = l.controller
	}
}

func (l *loop) devicePages() int {
	pages, _ := l.core.Capacity(core.OnDevice)
	return pages
}

func (s *settings) setup(m *model.Model, maxContext int) *step.Setup {
	setup := &step.Setup{
		Layout: m.Layout, WorkerFormat: s.kvFormat, SparseTokens: s.SparseAttentionTokens,
		MaxRows: s.MaxNumBatchedTokens, MaxSampled: s.maxSampled(), MaxContext: maxContext, HeadShare: m.HeadShare,
		DelayDepth: cmp.Or(s.DelayDepth, 1), FixedPlacement: s.ratio != freePlacement, Strategy: s.strategy, TPOT: s.tpot,
		Speculation: s.speculation.Speculation,
	}
	if s.Policy != nil {
		setup.Policy = controllerPolicy{s.Policy}
	}
	return setup
}

func (s *settings) coreConfig(config *model.Config, setup *step.Setup) core.Config {
	p := core.Config{Layout: setup.Layout, MaxSeqs: s.MaxNumSeqs, MaxRows: s.MaxNumBatchedTokens, Caches: !s.NoEnablePrefixCaching, EOS: config.EOS}
	switch {
	case s.ratio != freePlacement:
		p.Ratio = s.ratio
	case s.strategy == step.Auto:
		p.Mode = core.ByQuota
	default:
		p.Mode = core.ByOverflow
	}
	if setup.SparseTokens > 0 {
		p.SparseLayout = setup.WorkerLayout()
	}
	p.Staggers = s.strategy == step.Symmetric
	p.States = setup.States
	p.Speculation = setup.Speculation
	p.Relays = setup.StreamPages > 0
	return p
}

// dummySeed makes dummy weights the same in every run, so that runs compare.
const dummySeed = 0

func openWeights(s *settings, dir string, config *model.Config) (*model.Weights, error) {
	if s.dummy {
		return model.Dummy(config, dummySeed), nil
	}
	return model.Open(dir, config)
}

func (l *loop) loadModel(ctx context.Context, s *settings, config *model.Config, h hardware) (_ device.Device, _ *model.Model, err error) {
	weights, err := openWeights(s, l.info.Dir, config)
	if err != nil {
		return nil, nil, err
	}
	defer func() { err = errors.Join(err, weights.Close()) }()
	if s.dtype != nil {
		l.dtype = *s.dtype
	} else {
		l.dtype = h.defaultDType(weights.DType)
	}
	described, err := model.Describe(config, l.dtype, s.MaxNumBatchedTokens, s.maxSampled())
	if err != nil {
		return nil, nil, err
	}
	described, err = model.WithKVFormat(described, s.kvFormat.OnDevice(), weights)
	if err != nil {
		return nil, nil, err
	}
	described.Encodings = weights.Encodings()
	l.logKVScales(s.kvFormat, weights.HasKVScales())
	l.logQuantisation(&config.Quantisation, weights)
	size := model.MatrixBytes(weights, l.dtype)
	l.quantisation = weights.Quantisation()
	l.split, err = h.placeExperts(s, config, weights, described)
	if err != nil {
		return nil, nil, err
	}
	dev, err := h.openDevice(described, l.split.DeviceBytes)
	if full, ok := errors.AsType[*backend.NoRoomError](err); ok {
		room := full.FreeBytes*9/10 - model.WorkingBytes(config, s.MaxNumBatchedTokens, s.maxSampled(), size)
		fix := cmp.Or(model.WouldFit(config, l.dtype, room), "choose a smaller model")
		if config.Experts.Count > 0 && !s.experts.fits && l.split.Layers < config.Layers {
			fix = "without --n-cpu-moe, as many experts go to the host as need to"
		}
		err = fmt.Errorf("%w: %s", err, fix)
	}
	if err == nil && l.split.Mixtures > 0 {
		dev, err = l.withHostExperts(s, dev, described, config, h)
	}
	if err != nil {
		return nil, nil, err
	}
	l.log.Info("loading", zap.String("model", s.Model), zap.String("architecture", config.Architecture), zap.Bool("dummy_weights", s.dummy),
		zap.Stringer("dtype", l.dtype), zap.String("size", host.FormatBytes(size)), zap.String("device", dev.Name()))
	m, err := model.Load(ctx, dev, described, config, weights)
	return dev, m, err
}

func (l *loop) logQuantisation(q *checkpoint.Quantisation, weights *model.Weights) {
	var encodings []string
	for encoding, amount := range weights.Quantised {
		encodings = append(encodings, fmt.Sprintf("%v: %s", encoding, host.FormatBytes(amount.Bytes)))
	}
	slices.Sort(encodings)
	switch {
	case q.Method == checkpoint.Unquantised, q.Method == checkpoint.GGUF && len(encodings) == 0:
	case len(encodings) > 0:
		l.log.Info("weights are quantised", zap.String("method", string(q.Method)), zap.Strings("encodings", encodings))
	default:
		l.log.Info("config.json names a quantisation, but no matrix is stored quantised", zap.String("method", string(q.Method)))
	}
	if len(q.Activations) > 0 {
		l.log.Info("activations keep more precision than the checkpoint asks for, so its scales for them are not used", zap.Strings("asked", q.Activations))
	}
}

func (l *loop) logKVScales(format step.KVFormat, stored bool) {
	switch {
	case format.Float8() != nil && stored:
		l.log.Info("KV is FP8, with the checkpoint's scales", zap.Stringer("kv_cache_dtype", format))
	case format.Float8() != nil:
		l.log.Info("KV is FP8, with scales of 1, since the checkpoint has none", zap.Stringer("kv_cache_dtype", format), zap.Float32("saturates_at", format.Float8().Largest))
	case stored:
		l.log.Info("the checkpoint has scales for FP8 KV, which only --kv-cache-dtype fp8 uses")
	}
}

// sizeDevicePool allocates the device's KV, and returns the pages that are left for sequences beside the stream buffer, and those of an MTP head.
func (l *loop) sizeDevicePool(s *settings, dev device.Device) (pages, mtpPages int, _ error) {
	layout, hasMTP := l.setup.Layout, s.speculation.Drafters.Has(step.MTP)
	pages = layout.PoolPages(s.DeviceKVTokens)
	if pages == 0 {
		spare, err := dev.SparePages(l.executor.Rehearse)
		if err != nil {
			return 0, 0, err
		}
		useful := s.fullPages(layout, l.info.MaxModelLen)
		if hasMTP {
			useful += useful/layout.Planes + 1
		}
		pages = max(len(layout.Groups), min(spare, useful, layout.PoolPages(maxTokens)))
	}
	if hasMTP {
		pages, mtpPages = carveMTP(layout, pages)
	}
	if pages == 0 {
		return 0, 0, fmt.Errorf("the device's one page of KV leaves none for the MTP head: raise %s", s.poolFlag)
	}
	if l.offloads {
		pages, l.setup.StreamPages = l.executor.CarveStreamBuffer(pages)
	}
	if err := dev.NewPages(pages, l.setup.StreamPages+mtpPages); err != nil {
		return 0, 0, fmt.Errorf("%w: lower %s", err, s.poolFlag)
	}
	return pages, mtpPages, nil
}
