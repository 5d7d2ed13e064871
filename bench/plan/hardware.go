package plan

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"
	"time"

	"github.com/nearkv/nearkv/device/sim"
	"github.com/nearkv/nearkv/internal/host"
	"github.com/nearkv/nearkv/internal/step"
	"github.com/nearkv/nearkv/model"
	"github.com/nearkv/nearkv/scheduler"
)

// A worker, unless flags or a calibration describe it: one socket of a server, on the GPU's host.
const (
	defaultBandwidth = 120 // GB/s
	defaultCores     = 32
	defaultKVMemory  = 128 << 30
	defaultRoundTrip = 4 * time.Microsecond
	// A core's share of attention, in bytes and in float32 operations a second, is about what `nearkv bench kernel` measures.
	coreBytes, coreFLOPs = 12e9, 47e9

	usualUtilization, tightUtilization = 0.9, 0.98
	maxWorkers                         = 256
)

// hardware is what a plan is for.
type hardware struct {
	sim.Rig
	name, host       string
	cores            int     // of each worker; 0 if the workers were measured
	bandwidth        float64 // likewise, in bytes a second
	weightBytes      int64
	activeBytes      int64 // of those, what one token reads; 0 without experts or per-layer embeddings
	activity         string
	split            model.Split // of the weights, between a --gpu and its host
	calibratedLayers int         // whose experts were on the host of a measured device
	quantisation     string
	rows             int   // in a step
	pool             int   // the device's, in tokens
	stateBytes       int64 // of one recurrent state; 0 if the model has none
	states           scheduler.StateBudget
	utilization      float64 // --gpu-memory-utilization, unless the default will do
	notes            []string
	layout           *step.Layout
}

func newHardware(cfg Config, m *model.Config, layout *step.Layout) (_ *hardware, err error) {
	h := &hardware{rows: cmp.Or(cfg.MaxNumBatchedTokens, 2048), pool: cfg.DeviceKVTokens, layout: layout, stateBytes: m.Delta.StateBytes()}
	h.DType = step.Float16 // bfloat16 takes the same time and room
	weights := model.Dummy(m, 0)
	h.quantisation = weights.Quantisation()
	var measured *calibrationFile
	if cfg.Calibration != "" {
		measured, err = readCalibration(cfg.Calibration)
		if err != nil {
			return nil, err
		}
	}
	if err := checkHost(cfg); err != nil {
		return nil, err
	}
	card := slices.IndexFunc(sim.Cards, func(c sim.Card) bool { return strings.EqualFold(c.Name, cfg.GPU) })
	switch {
	case card >= 0:
		h.Card, h.name = sim.Cards[card], "simulated "+sim.Cards[card].Name
	case cfg.GPU != "" || measured == nil:
		return nil, fmt.Errorf("--gpu %q: use t4, a10, a10g, l4, a100 or h100, or give a --calibration of another device", cfg.GPU)
	case measured.Sizes != m.Sizes():
		return nil, fmt.Errorf("--calibration is of %s (%s), and says nothing of the device with this model (%s): calibrate this one, or add --gpu to use only its workers",
			measured.Model, measured.Sizes, m.Sizes())
	case measured.Quantization != h.quantisation:
		return nil, fmt.Errorf("--calibration is of other weights (%s), and says nothing of the device with these (%s): calibrate this model, or add --gpu to use only its workers",
			cmp.Or(measured.Quantization, "not quantised"), cmp.Or(h.quantisation, "not quantised"))
	case measured.deviceFormat() != layout.Format().OnDevice():
		return nil, fmt.Errorf("--calibration is of a device with %v KV, and says nothing of it with %v: give calibrate and plan the same --kv-cache-dtype, or add --gpu to use only its workers",
			measured.deviceFormat(), layout.Format().OnDevice())
	default:
		h.Card.Measured = &measured.Device
		h.SharedCores, h.calibratedLayers = measured.SharedCores, measured.NCPUMoE
		if measured.NCPUMoE > 0 {
			h.notes = append(h.notes, "The calibration counts the host's experts as the device's time, so a gain from two sub-batches is overstated. With --gpu, they share the workers' cores.")
		}
		h.name = "simulated " + measured.DeviceName
		h.rows, h.pool = cmp.Or(cfg.MaxNumBatchedTokens, measured.MaxRows), cmp.Or(h.pool, measured.DeviceKVTokens)
		if measured.DType == step.Float32.String() {
			h.DType = step.Float32
		}
	}
	h.weightBytes = model.MatrixBytes(weights, h.DType)
	h.activity = weights.Activity()
	if h.activity != "" {
		h.activeBytes = model.StepBytes(m, weights, h.DType, 1)
	}
	if m.Experts.Count > 0 {
		h.notes = append(h.notes, "Tokens are taken to choose experts evenly. Real routers have favourites, so a small batch reads fewer.")
	}
	if card >= 0 {
		if err := h.splitExperts(cfg, m); err != nil {
			return nil, err
		}
		if err := h.sizePool(cfg, m, layout.OnDevice()); err != nil {
			return nil, err
		}
	}
	if measured != nil {
		h.host = measured.HostCPU
		err = h.measuredHosts(cfg, measured, layout)
	} else {
		err = h.describedHosts(cfg, layout)
	}
	if err == nil && h.split.Mixtures > 0 {
		h.findExpertCores(cfg)
	}
	return h, err
}

// describedHosts takes the workers from the flags.
func (h *hardware) describedHosts(cfg Config, layout *step.Layout) error {
	h.cores, h.bandwidth = cmp.Or(cfg.HostCores, defaultCores), 1e9*cmp.Or(cfg.HostBandwidth, defaultBandwidth)
	h.host = fmt.Sprintf("sockets of %.4g GB/s", h.bandwidth/1e9)
	h.Hosts = slices.Repeat([]sim.Host{{
		Processor: h.socket(h.cores), KVBytes: cmp.Or(cfg.KVMemory, defaultKVMemory),
		Latency: cmp.Or(cfg.LinkLatency, defaultRoundTrip) / 2, Link: 1e9 * cfg.LinkBandwidth,
	}}, cmp.Or(cfg.Workers, 1))
	if cfg.KVMemory != 0 && cfg.KVMemory < step.PageTokens*layout.TokenBytes() {
		return fmt.Errorf("--kv-memory is less than a page of this model, which takes %s", host.FormatBytes(step.PageTokens*layout.TokenBytes()))
	}
	return nil
}

func checkHost(cfg Config) error {
	var errs []error
	within := func(flag string, value, least, most float64) {
		if value != 0 && !(value >= least && value <= most) {
			errs = append(errs, fmt.Errorf("%s %v is out of range: use %v to %v", flag, value, least, most))
		}
	}
	within("--workers", float64(cfg.Workers), 1, maxWorkers)
	within("--host-bandwidth", cfg.HostBandwidth, 0.1, 100_000)
	within("--host-cores", float64(cfg.HostCores), 1, 4096)
	within("--link-bandwidth", cfg.LinkBandwidth, 0.001, 100_000)
	within("--link-latency, in seconds,", cfg.LinkLatency.Seconds(), 1e-9, 10)
	within("--gpu-memory-utilization", cfg.GPUMemoryUtilization, 0.01, 1)
	if cfg.Calibration != "" && (cfg.HostBandwidth != 0 || cfg.HostCores != 0) {
		errs = append(errs, errors.New("--calibration has the workers' speed: drop it, or --host-bandwidth and --host-cores"))
	}
	if cfg.GPUMemoryUtilization != 0 && (cfg.DeviceKVTokens != 0 || cfg.GPU == "") {
		errs = append(errs, errors.New("--gpu-memory-utilization sizes the pool of a --gpu, and not beside --device-kv-tokens: drop it"))
	}
	if cfg.GPU == "" && (cfg.CPUMoE || cmp.Or(cfg.NCPUMoE, "auto") != "auto" || cmp.Or(cfg.StreamExperts, "auto") != "auto") {
		errs = append(errs, errors.New("--cpu-moe, --n-cpu-moe and --stream-experts need a --gpu: a calibrated device has its experts where they were"))
	}
	return errors.Join(errs...)
}

// socket returns the speed of a worker that has some of the cores.
func (h *hardware) socket(cores int) sim.Processor {
	return sim.Processor{FLOPs: coreFLOPs * float64(cores), Bytes: min(h.bandwidth, coreBytes*float64(cores)), Start: sim.Socket.Start}
}

// sizePool gives KV what the weights and the activations leave of a card, unless the user has sized it.
func (h *hardware) sizePool(cfg Config, m *model.Config, layout *step.Layout) (err error) {
	working := model.WorkingBytes(m, h.rows, cmp.Or(cfg.MaxNumSeqs, 256), h.weightBytes)
	spare := func(share float64) int64 { return int64(share*float64(h.Card.Memory)) - h.split.DeviceBytes - working }
	stateBytes := scheduler.LeastStates * h.stateBytes
	tokens := func(share float64) int {
		return layout.PoolTokens(int(max(0, spare(share)-stateBytes) / layout.PageBytes()))
	}
	h.utilization = cfg.GPUMemoryUtilization
	if h.pool == 0 {
		if h.utilization == 0 && tokens(usualUtilization) == 0 {
			h.utilization = tightUtilization
			h.notes = append(h.notes, fmt.Sprintf("The model leaves no KV within the default --gpu-memory-utilization, so the plan is for %v.", h.utilization))
		}
		h.pool = tokens(cmp.Or(h.utilization, usualUtilization))
	} else if h.pool > tokens(1) {
		h.notes = append(h.notes, fmt.Sprintf("--device-kv-tokens %d is more than the %d that a real %s is expected to hold.", h.pool, tokens(1), h.Card.Name))
	}
	if h.pool == 0 {
		room := int64(cmp.Or(cfg.GPUMemoryUtilization, usualUtilization)*float64(h.Card.Memory)) - working - stateBytes
		return fmt.Errorf("the weights take %s and the activations %s, which leaves no KV within --gpu-memory-utilization of a %s's %s, and offload moves only KV and experts: %s",
			host.FormatBytes(h.split.DeviceBytes), host.FormatBytes(working), h.Card.Name, host.FormatBytes(h.Card.Memory),
			cmp.Or(model.WouldFit(m, h.DType, room), "choose a larger GPU or a smaller model"))
	}
	if h.stateBytes == 0 {
		return nil
	}
	share := cmp.Or(h.utilization, usualUtilization)
	config := scheduler.Config{Model: cfg.Model, DeviceKVTokens: cfg.DeviceKVTokens, MaxNumSeqs: cfg.MaxNumSeqs}
	h.states, err = scheduler.BudgetStates(config, h.stateBytes, spare(share)-int64(layout.PoolPages(cfg.DeviceKVTokens))*layout.PageBytes())
	h.States, stateBytes = h.states.States, int64(h.states.States)*h.stateBytes
	h.pool = cmp.Or(cfg.DeviceKVTokens, max(step.PageTokens, tokens(share)))
	return err
}

// deviceFormat returns the format of the KV that the device was timed with. measuredHosts refuses an unknown one.
func (c *calibrationFile) deviceFormat() step.KVFormat {
	format, _ := step.ParseKVFormat(c.KVCacheDType)
	return format.OnDevice()
}

// measuredHosts takes a calibration's workers, over and over if more are asked for.
func (h *hardware) measuredHosts(cfg Config, c *calibrationFile, layout *step.Layout) error {
	format, err := step.ParseKVFormat(c.KVCacheDType)
	if err != nil {
		return fmt.Errorf("--calibration: %w", err)
	}
	was := step.Shape{Heads: c.Heads, KVHeads: c.KVHeads, HeadDim: c.HeadDim, Format: format}
	bytes := layout.Mean((*step.Shape).PageElems) / float64(was.PageElems())
	arithmetic := layout.Mean(func(s *step.Shape) int { return s.Heads * s.HeadDim }) / float64(was.Heads*was.HeadDim)
	if bytes != 1 || arithmetic != 1 {
		h.notes = append(h.notes, fmt.Sprintf("The workers were timed with %s, and their times are scaled to this model's attention.", c.Model))
	}
	for i := range cmp.Or(cfg.Workers, len(c.Workers)) {
		r := c.Workers[i%len(c.Workers)]
		if bytes != 1 || arithmetic != 1 { // a token takes the longer of its reading and its arithmetic
			r.Token, r.Pair, r.Page = math.Max(r.Token*bytes, r.Pair*arithmetic), r.Pair*arithmetic, r.Page*bytes
		}
		w := sim.Host{KVBytes: max(step.PageTokens*layout.TokenBytes(), cmp.Or(cfg.KVMemory, c.WorkerKVBytes[i%len(c.Workers)]))}
		w.Measured, w.Latency = &r, cmp.Or(cfg.LinkLatency, time.Duration(r.LinkCall*1e9))/2
		w.Link = 1e9 * cfg.LinkBandwidth
		if w.Link == 0 && r.LinkByte > 0 {
			w.Link = 1 / r.LinkByte
		}
		h.Hosts = append(h.Hosts, w)
	}
	return nil
}

// with returns the rig with another number of workers, and of cores for each unless that is 0.
func (h *hardware) with(workers, cores int) *sim.Rig {
	rig := h.Rig
	rig.Hosts = make([]sim.Host, workers)
	for i := range rig.Hosts {
		rig.Hosts[i] = h.Hosts[i%len(h.Hosts)]
		if cores > 0 {
			rig.Hosts[i].Processor = h.socket(cores)
		}
	}
	return &rig
}
