package scheduler

import (
	"errors"
	"fmt"
	"math"
	"slices"
	"strconv"
	"time"

	"go.uber.org/zap"

	"github.com/nearkv/nearkv/device"
	"github.com/nearkv/nearkv/internal/host"
	"github.com/nearkv/nearkv/internal/step"
	"github.com/nearkv/nearkv/model"
	"github.com/nearkv/nearkv/pipeline/executor"
	"github.com/nearkv/nearkv/rworker/spawn"
)

// This file decides which experts are on the host, and from how many rows they are streamed through the device.

// streamedShare is the most of the host's available memory that experts may take, with their second copy, unless streaming was asked for.
const streamedShare = 0.8

// spareStates is the recurrent states that experts leave room for, if so many sequences may run.
const spareStates = 16

// expertSettings is the flags for experts.
type expertSettings struct {
	fits       bool // as many layers as need to are on the host
	layers     int  // or else so many
	streams    bool
	streamFrom int // rows; 0 has it measured
}

func (s *settings) parseExperts() error {
	x := &s.experts
	*x = expertSettings{fits: !s.CPUMoE && isAuto(s.NCPUMoE), streams: s.StreamExperts != "none"}
	var err error
	switch {
	case s.CPUMoE && !isAuto(s.NCPUMoE):
		return errors.New("--cpu-moe and --n-cpu-moe both say which experts are on the host: drop one of them")
	case s.CPUMoE:
		x.layers = math.MaxInt
	case !x.fits:
		x.layers, err = strconv.Atoi(s.NCPUMoE)
		if err != nil || x.layers < 0 {
			return fmt.Errorf("--n-cpu-moe %q: use auto, or a number of layers", s.NCPUMoE)
		}
	}
	if x.streams && !isAuto(s.StreamExperts) {
		x.streamFrom, err = strconv.Atoi(s.StreamExperts)
		if err != nil || x.streamFrom < 1 {
			return fmt.Errorf("--stream-experts %q: use auto, none, or a number of tokens", s.StreamExperts)
		}
		if !x.fits && x.layers == 0 {
			return errors.New("--stream-experts is for experts on the host, and --n-cpu-moe 0 puts none there: drop one of them")
		}
	}
	return nil
}

// checkExperts comes before a model's weights are fetched.
func (s *settings) checkExperts(config *model.Config) error {
	if config.Experts.Count == 0 && (s.experts.layers > 0 || s.experts.streamFrom > 0) {
		return fmt.Errorf("%s has no experts: drop --cpu-moe, --n-cpu-moe and --stream-experts", s.Model)
	}
	if s.experts.streamFrom > s.MaxNumBatchedTokens {
		return fmt.Errorf("--stream-experts %d would never stream, since --max-num-batched-tokens is %d: lower it, or use none", s.experts.streamFrom, s.MaxNumBatchedTokens)
	}
	return nil
}

// expertRoom is the memory that a split of the weights has to fit.
type expertRoom struct {
	gpuBytes  int64 // for weights, activations and KV
	hostBytes int64
}

// SplitExperts is for nearkv's own planner. It returns the split that an engine would choose, given a GPU's
// room for weights, activations and KV, and the host's available memory. The config must give the rows of a step.
func SplitExperts(config Config, m *model.Config, gpuBytes, hostBytes int64) (model.Split, error) {
	s, err := config.parse()
	if err != nil {
		return model.Split{}, err
	}
	described, err := model.Describe(m, step.Float16, 1, 1)
	if err != nil {
		return model.Split{}, err
	}
	described.Layout = described.Layout.As(s.kvFormat.OnDevice())
	return s.splitExperts(m, model.Dummy(m, 0), described, expertRoom{gpuBytes, hostBytes}, true), s.checkExperts(m)
}

// splitExperts streams only if that can pay, and if the device and the host have room for it.
func (s *settings) splitExperts(config *model.Config, weights *model.Weights, described device.Config, room expertRoom, isGPU bool) model.Split {
	x := s.experts
	left := room.gpuBytes - model.WorkingBytes(config, s.MaxNumBatchedTokens, s.maxSampled(), model.MatrixBytes(weights, described.DType))
	left -= int64(min(s.MaxNumSeqs+1, spareStates)) * config.Delta.StateBytes()
	choose := func(streamed bool) model.Split {
		splits := model.Splits(config, weights, described.DType, streamed)
		if x.fits && isGPU {
			return model.Fit(splits, left, described.Layout, s.DeviceKVTokens)
		}
		return splits[min(x.layers, config.Layers)]
	}
	if isGPU && x.streams {
		split := choose(true)
		hasRoom := split.DeviceBytes < left && float64(split.HostMemoryBytes()) <= streamedShare*float64(room.hostBytes)
		if x.streamFrom > 0 || hasRoom && s.MaxNumBatchedTokens >= executor.LeastStreamedRows {
			return split
		}
	}
	return choose(false)
}

func (e *Engine) placeExperts(s *settings, config *model.Config, weights *model.Weights, described device.Config) (_ model.Split, err error) {
	isGPU, log := e.backend.IsGPU(), e.log
	if !isGPU && s.experts.streamFrom > 0 {
		return model.Split{}, errors.New("--stream-experts copies experts to a GPU, and the device is the CPU: drop it")
	}
	if len(host.AllowedCPUs().Without(e.backend.Cores())) == 0 && s.experts.layers > 0 {
		log.Info("the experts are on the host already, since the device has all its cores; they get any that --device-cpus leaves")
		s.experts.layers = 0
	}
	var room expertRoom
	room.gpuBytes, err = e.backend.GPURoom(s.DeviceKVTokens == 0)
	if err != nil {
		return model.Split{}, err
	}
	room.hostBytes, err = host.AvailableMemory()
	if err != nil {
		return model.Split{}, err
	}
	split := s.splitExperts(config, weights, described, room, isGPU)
	if split.Mixtures == 0 {
		if s.experts.layers > 0 {
			log.Warn("--n-cpu-moe changes nothing, since those first layers have no experts")
		} else if s.experts.streamFrom > 0 {
			log.Info("--stream-experts changes nothing, since all the experts fit the GPU")
		}
		return split, nil
	}
	need, fix := split.HostMemoryBytes(), "choose a smaller model, or one with fewer bits"
	if split.Streamed {
		fix = "--stream-experts none halves that"
	}
	if need > room.hostBytes {
		return split, fmt.Errorf("the experts of %d layers need %s on the host, and %s of its memory is available: %s",
			split.Mixtures, host.FormatBytes(need), host.FormatBytes(room.hostBytes), fix)
	}
	sizes := []zap.Field{
		zap.Int("n_cpu_moe", split.Layers), zap.Int("layers", config.Layers),
		zap.String("on_host", host.FormatBytes(need)), zap.String("on_device", host.FormatBytes(split.DeviceBytes)),
	}
	if s.experts.fits {
		log.Warn("the weights do not fit the GPU, so some experts run on the host, which is slower; --n-cpu-moe sets how many", sizes...)
	} else {
		log.Info("experts run on the host", sizes...)
	}
	if isGPU && s.experts.streams && !split.Streamed && s.MaxNumBatchedTokens >= executor.LeastStreamedRows {
		log.Warn("long prompts will be slow: streaming needs room for a second copy of those experts on the host, and for one layer's on the GPU")
	}
	return split, nil
}

// openHost gives experts the cores that child workers would have.
func (e *Engine) openHost(s *settings, config device.Config) (device.Host, error) {
	shares, _ := spawn.Divide(host.This(), spawn.Demand{Taken: s.deviceCPUs, NearGPU: e.backend.NearGPU()})
	for _, share := range shares {
		e.expertCores = append(e.expertCores, share.CPUs()...)
	}
	slices.Sort(e.expertCores)
	e.log.Info("threads for experts", zap.Stringer("cpus", e.expertCores))
	return e.backend.OpenHost(config, e.expertCores)
}

func (l *loop) withHostExperts(s *settings, dev device.Device, described device.Config, config *model.Config, h hardware) (device.Device, error) {
	cores, err := h.openHost(s, described)
	if err != nil {
		return nil, err
	}
	return executor.NewHostExperts(dev, described, cores, l.split, config.Hidden)
}

// startExperts comes before any step of a model with experts on the host.
func (l *loop) startExperts(s *settings, x *executor.HostExperts) error {
	l.executor.HandOffExperts(x)
	if gpu, ok := x.Device.(device.Autonomous); ok && gpu.CannotRing() != nil {
		l.log.Warn("the GPU cannot ring for experts itself, so each such layer ends a launch, which is slower", zap.Error(gpu.CannotRing()))
	}
	l.setup.HostExpertLayers, l.setup.StreamExpertsFrom = l.split.Mixtures, s.experts.streamFrom
	if !l.split.Streamed || s.experts.streamFrom > 0 {
		return nil
	}
	took, err := l.executor.TimeStreaming()
	switch from, timed := l.setup.StreamExpertsFrom, zap.Duration("streamed_step", took.Round(time.Millisecond)); {
	case err != nil:
		return fmt.Errorf("the device failed on the model's first step: %w", err)
	case from == 0:
		l.log.Info("the host's cores are always quicker than streaming, so --stream-experts none would save memory", timed)
	default:
		l.log.Info("large steps stream the experts through the GPU", zap.Int("from_tokens", from), timed)
	}
	return nil
}
