package device

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"go.uber.org/zap"

	"github.com/nearkv/nearkv/device"
	"github.com/nearkv/nearkv/device/backend"
	"github.com/nearkv/nearkv/internal/host"
	"github.com/nearkv/nearkv/internal/step"
	"github.com/nearkv/nearkv/model"
	"github.com/nearkv/nearkv/model/shapes"
	"github.com/nearkv/nearkv/scheduler"
)

// hardware is what really does the work.
type hardware string

const (
	onGPU     hardware = "gpu"
	onCPU     hardware = "cpu"
	onStandIn hardware = "stand-in" // the test driver, which runs GPU kernels on the CPU
)

func hardwareOf(deviceName string) hardware {
	switch {
	case !strings.HasPrefix(deviceName, "cuda"):
		return onCPU
	case strings.Contains(deviceName, "stand-in"):
		return onStandIn
	}
	return onGPU
}

// target is the device to measure.
type target struct {
	name      string
	hardware  hardware
	freeBytes int64
}

// flag returns the --device that chooses it again.
func (t target) flag() string {
	if t.hardware == onCPU {
		return "cpu"
	}
	return "cuda"
}

// bare describes a device that runs no model.
func bare(dtype step.DType, rows int) device.Config {
	layout := step.Uniform(step.Shape{Heads: 1, KVHeads: 1, HeadDim: 64}, 1)
	return device.Config{Layout: layout, DType: dtype, Vocab: 1, MaxRows: rows, MaxSampled: 1}
}

// probe opens a device only to learn what it is, since every size depends on that.
func probe(flag string, log *zap.Logger) (t target, err error) {
	b, err := backend.Choose(backend.Options{Device: flag, Log: log})
	if err != nil {
		return t, err
	}
	defer func() { err = errors.Join(err, b.Close()) }()
	b.MemoryUtilization = 1 // so that a GPU's spare pages are all its free memory
	config := bare(step.Float16, 1)
	dev, err := b.OpenUnchecked(config)
	if err != nil {
		return t, err
	}
	t = target{name: dev.Name(), hardware: hardwareOf(dev.Name())}
	if t.hardware == onCPU {
		t.freeBytes, err = host.AvailableMemory()
		return t, err
	}
	pages, err := dev.SparePages(func() error { return nil })
	t.freeBytes = int64(pages) * config.Layout.PageBytes()
	return t, err
}

// run is one benchmark under way.
type run struct {
	settings
	target target
	log    *zap.Logger
	result *Result
}

// Run measures a device. Once it has the ceilings it returns a result, even with an error.
func Run(ctx context.Context, cfg Config, log *zap.Logger) (*Result, error) {
	if err := check(cfg); err != nil {
		return nil, err
	}
	t, err := probe(cfg.Device, log)
	if err != nil {
		return nil, err
	}
	r := &run{settings: withDefaults(cfg, t.hardware), target: t, log: log, result: &Result{
		FormatVersion: formatVersion, Source: "measured", Date: time.Now().UTC().Format(time.RFC3339),
		Hardware: t.hardware, Device: t.name, Notes: []string{}, Decode: []Decode{},
	}}
	err = r.inModelFolder(ctx, func(dir string) error { return r.measure(ctx, dir) })
	if r.result.Ceilings == nil {
		return nil, err
	}
	if err != nil {
		r.result.Error = err.Error()
	}
	r.result.judge()
	return r.result, err
}

// inModelFolder settles which model runs, and calls use with its folder.
func (r *run) inModelFolder(ctx context.Context, use func(dir string) error) (err error) {
	switch {
	case !isOpen(r.Model):
	case r.CeilingsOnly:
		r.Model = defaults[r.target.hardware].Model + r.Model // only its format matters
	default:
		var passedOver []string
		r.Model, passedOver, err = r.needs().chooseShape(r.target, r.Model)
		if err != nil {
			return err
		}
		note := choiceNote(r.Model, passedOver)
		r.log.Info(note)
		r.result.Notes = append(r.result.Notes, note)
	}
	return shapes.Resolve(ctx, r.Model, r.log, use)
}

func (r *run) measure(ctx context.Context, dir string) error {
	config, err := model.ReadConfig(dir)
	if err != nil {
		return err
	}
	format, err := step.ParseKVFormat(r.KVCacheDType)
	if err != nil {
		return err
	}
	b, err := backend.Choose(backend.Options{Device: r.target.flag()})
	if err != nil {
		return err
	}
	w := work{Config: config, dtype: b.DefaultDType(config.DType), kv: format.OnDevice()}
	if dtype, ok := dtypes[r.DType]; ok {
		w.dtype = dtype
	}
	if err := r.needs().fit(r.Model, w, r.target.freeBytes); err != nil && !r.CeilingsOnly {
		return errors.Join(fmt.Errorf("%w: %s, or choose another model", err, r.needs().advice), b.Close())
	}
	r.result.DType = w.dtype.String()
	r.result.Ceilings, err = r.ceilings(ctx, b, w.dtype)
	r.result.GPU = b.GPUStats()
	err = errors.Join(err, b.Close())
	if err != nil {
		return err
	}
	r.log.Info(r.result.Ceilings.String())
	if r.CeilingsOnly {
		return nil
	}

	r.result.Model, r.result.EnforceEager = r.Model, r.EnforceEager
	r.result.Quantization = model.Dummy(config, 0).Quantisation()
	if config.Experts.Count > 0 {
		r.result.Notes = append(r.result.Notes, "The bytes of a batch count the experts that its rows would choose with even routing. They are exact only for one row.")
	}
	r.result.NCPUMoE = min(r.hostLayers(), config.Layers)
	if r.result.NCPUMoE > 0 {
		r.result.Notes = append(r.result.Notes, fmt.Sprintf("With --n-cpu-moe %d, the host's bytes and arithmetic count toward the device's ceilings.", r.result.NCPUMoE))
	}
	r.result.KVCacheDType, r.result.OffloadRatio, r.result.TopP = format.String(), r.OffloadRatio, r.TopP
	r.result.DraftTokens = r.DraftTokens
	engineConfig := scheduler.Config{
		Model: dir, LoadFormat: "dummy", DType: w.dtype.String(), Device: r.target.flag(), EnforceEager: r.EnforceEager, Workers: "none",
		DeviceKVTokens: r.kvTokens(), MaxModelLen: r.longest(), MaxNumSeqs: r.decodeRows(), MaxNumBatchedTokens: r.rows(), Log: r.log,
		KVCacheDType: r.KVCacheDType, NCPUMoE: fmt.Sprint(r.hostLayers()), StreamExperts: r.StreamExperts, SpeculativeConfig: r.speculation(),
	}
	if r.OffloadRatio > 0 { // serial hides no round trip
		engineConfig.Workers, engineConfig.Command = "", r.Command
		engineConfig.Strategy, engineConfig.OffloadRatio = step.Serial.String(), fmt.Sprint(r.OffloadRatio)
	}
	engine, err := scheduler.NewEngine(ctx, engineConfig)
	if err != nil {
		return err
	}
	return errors.Join(r.steps(ctx, engine.Service(), w), engine.Close())
}

// steps times prefill and then each batch size, and adds each figure to the result as it comes.
func (r *run) steps(ctx context.Context, service step.Service, w work) error {
	result, t := r.result, newTimer(service, w, float32(r.TopP))
	t.drafted = r.DraftTokens
	result.KVTokens = service.Device().KVTokens
	prefill, err := t.prefill(ctx, r.PrefillTokens)
	if err != nil {
		return fmt.Errorf("prefill: %w", err)
	}
	prefill.Share = prefill.Rate / result.Ceilings.MatMulRate
	result.Prefill, result.GPU = &prefill, service.Device().GPU
	r.log.Info(prefill.String())
	before := service.Stats().Times
	for _, batch := range r.BatchSizes {
		if most := service.Device().Sequences; batch > most {
			return fmt.Errorf("decode at batch %d: the device has room for the recurrent states of only %d requests: lower --batch-sizes", batch, most)
		}
		decode, err := t.decode(ctx, batch, r.settings)
		if err != nil {
			return fmt.Errorf("decode at batch %d: %w", batch, err)
		}
		decode.Share = decode.Rate / result.Ceilings.CopyRate
		result.Decode = append(result.Decode, decode)
		info := service.Device()
		result.GPU, result.Waits = info.GPU, new(newWaits(info, &before, new(service.Stats().Times)))
		r.log.Info(decode.String())
	}
	r.log.Info(result.Waits.Text())
	return nil
}
