package verify

import (
	"errors"
	"slices"
	"strings"
	"testing"

	"github.com/nearkv/nearkv/device"
	"github.com/nearkv/nearkv/device/cpu"
	"github.com/nearkv/nearkv/internal/host"
	"github.com/nearkv/nearkv/internal/race"
	"github.com/nearkv/nearkv/internal/step"
	"github.com/nearkv/nearkv/model"
	"github.com/nearkv/nearkv/model/shapes"
)

// These tests check a CPU device that is slightly wrong. Package backend's break each kernel on the stand-in driver.

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// fault is what a flawed device gets wrong.
type fault struct {
	config func(*device.Config)
	shape  func(*step.Shape)
	batch  func(*step.Batch)
	norms  func(*device.HeadNorms)
	run    func(*step.Run)
	skip   string
}

// flawed names its operations as if they were kernels.
type flawed struct {
	device.Device
	fault    fault
	launched []string
}

func (f *flawed) launch(name string, do func()) {
	if !slices.Contains(f.launched, name) {
		f.launched = append(f.launched, name)
	}
	if name != f.fault.skip {
		do()
	}
}

func (f *flawed) Launched() (names []string) {
	names, f.launched = f.launched, nil
	return names
}

func (f *flawed) Begin(index int, batch *step.Batch) {
	if f.fault.batch != nil {
		f.fault.batch(batch)
	}
	f.Device.Begin(index, batch)
}

func (f *flawed) Embed(dst device.Buffer, tokens, positions device.Matrix) {
	f.launch("embed", func() { f.Device.Embed(dst, tokens, positions) })
}

func (f *flawed) Store(qkv device.Buffer, layer int, norms device.HeadNorms) {
	if f.fault.norms != nil {
		f.fault.norms(&norms)
	}
	f.launch("store", func() { f.Device.Store(qkv, layer, norms) })
}

func (f *flawed) SoftCap(rows device.Buffer, limit float32) {
	f.launch("soft_cap", func() { f.Device.SoftCap(rows, limit) })
}

func (f *flawed) Assign(dst, src device.Buffer) {
	f.launch("assign", func() { f.Device.Assign(dst, src) })
}

func (f *flawed) Attend(out, qkv device.Buffer, layer int) {
	f.launch("attend", func() { f.Device.Attend(out, qkv, layer) })
}

func (f *flawed) FinishAttention(out device.Buffer, layer int, sinks device.Vector) {
	f.launch("finish_attention", func() { f.Device.FinishAttention(out, layer, sinks) })
}

func (f *flawed) Gate(dst, src, gates device.Buffer, add bool) {
	f.launch("gate", func() { f.Device.Gate(dst, src, gates, add) })
}

func (f *flawed) DeltaNet(dst, scratch, src device.Buffer, layer device.DeltaLayer, runs []step.Run) {
	for i := 0; i < len(runs) && f.fault.run != nil; i++ {
		f.fault.run(&runs[i])
	}
	f.launch("delta", func() { f.Device.DeltaNet(dst, scratch, src, layer, runs) })
}

func (f *flawed) Sample(logits device.Buffer) { f.launch("sample", func() { f.Device.Sample(logits) }) }

func (f fault) open(config device.Config) (Device, error) {
	if f.config != nil {
		f.config(&config)
	}
	if f.shape != nil {
		groups := slices.Clone(config.Layout.Groups)
		for i := range groups {
			f.shape(&groups[i].Shape)
		}
		config.Layout = must(step.LayoutOf(groups, config.Layout.Planes))
	}
	dev, err := cpu.Open(config, host.ISAs()[0], host.AllowedCPUs()[:1], false)
	return &flawed{Device: dev, fault: f}, err
}

// windowed describes a model whose second layer has a window, and a scale that would make its scores large.
func windowed(dtype step.DType, format step.KVFormat) device.Config {
	shape := step.Shape{Heads: 4, KVHeads: 2, HeadDim: 32, Format: format, BFloat16: dtype == step.BFloat16}
	other := shape
	other.Window, other.Scale = 100, 1
	rope := &step.Rope{Scale: 1}
	for i := range 16 {
		rope.InvFreq = append(rope.InvFreq, 1/float32(int(1)<<i))
	}
	config := device.Config{Layout: must(step.NewLayout([]step.Shape{shape, other, shape})), DType: dtype, Vocab: 1000, NormEps: 1e-5, Ropes: []*step.Rope{rope, rope, rope}}
	config.Delta = step.DeltaShape{Layers: 3, KeyHeads: 4, Heads: 8, KeyDim: 16, ValueDim: 8, Taps: 4}
	if format != step.KVFloat16 {
		config.KVScales = make([]step.KVScales, 3)
	}
	return config
}

func skipUnderRace(t *testing.T) {
	if race.Enabled {
		t.Skip("the CPU device then fills new pages with NaN, and the check compares whole pages")
	}
}

func TestACorrectDevicePassesWithRoomToSpare(t *testing.T) {
	skipUnderRace(t)
	for _, dtype := range []step.DType{step.Float16, step.BFloat16} {
		for _, format := range []step.KVFormat{step.KVFloat16, step.KVE4M3, step.KVE5M2} {
			report, err := Run(windowed(dtype, format), fault{}.open)
			if err != nil || !(report.Margin < 0.5) || !slices.Contains(report.Kernels, "attend") {
				t.Errorf("%v with KV in %v: %+v, %v", dtype, format, report, err)
			}
		}
	}
}

func TestSlightFaultsAreFoundAndNamed(t *testing.T) {
	skipUnderRace(t)
	sampling := func(change func(*step.Sampling)) fault {
		return fault{batch: func(b *step.Batch) {
			for i := range b.Sampling {
				change(&b.Sampling[i])
			}
		}}
	}
	for name, c := range map[string]struct {
		fault         fault
		suspect, text string
	}{
		"a window one token too long": {fault{shape: func(s *step.Shape) { s.Window += min(s.Window, 1) }}, "attend", "a window of 100"},
		"scores 5% too large":         {fault{shape: func(s *step.Shape) { s.Scale = 1.05 * float32(s.ScoreScale()) }}, "attend", "attention (4 heads of size 32"},
		"a long context loses its last tenth": {fault{batch: func(b *step.Batch) {
			for _, q := range b.Queries {
				if len(q.Spans) == 1 && len(q.Spans[0].Pages) > 100 {
					q.Spans[0].Pages = q.Spans[0].Pages[:len(q.Spans[0].Pages)*9/10]
				}
			}
		}}, "attend", "a long context"},
		"angles a millionth too large": {fault{config: func(c *device.Config) {
			rope := step.Rope{Scale: 1}
			for _, f := range c.Ropes[0].InvFreq {
				rope.InvFreq = append(rope.InvFreq, f*1.000001)
			}
			c.Ropes = []*step.Rope{&rope, &rope}
		}}, "store", "storing KV"},
		"queries that grow": {fault{config: func(c *device.Config) {
			rope := *c.Ropes[0]
			rope.QueryGrowth, rope.QueryPeriod = 0.01, 16384
			c.Ropes = []*step.Rope{&rope, &rope}
		}}, "store", "storing KV"},
		"no norm of the values":            {fault{norms: func(n *device.HeadNorms) { n.V = 0 }}, "store", "a norm of each head"},
		"values of their own":              {fault{norms: func(n *device.HeadNorms) { n.KeysAsValues = false }}, "store", "made from keys"},
		"a snapshot one row early":         {fault{run: func(r *step.Run) { r.States.SnapshotRows = min(r.States.SnapshotRows, 18) }}, "delta", "Gated DeltaNet"},
		"a state that is not its source's": {fault{run: func(r *step.Run) { r.States.From = min(r.States.From, 1) * r.States.To }}, "delta", "Gated DeltaNet"},
		"no gates":                         {fault{skip: "gate"}, "gate", "sigmoid gates"},
		"no assignment":                    {fault{skip: "assign"}, "assign", "assigning"},
		"no soft cap":                      {fault{skip: "soft_cap"}, "soft_cap", "a soft cap"},
		"values stay scaled":               {fault{skip: "finish_attention"}, "finish_attention", "merging"},
		"no top-p":                         {sampling(func(s *step.Sampling) { s.TopP = 1 }), "sample", "top-p"},
		"no top-k":                         {sampling(func(s *step.Sampling) { s.TopK = 0 }), "sample", "top-k"},
		"no min-p":                         {sampling(func(s *step.Sampling) { s.MinP = 0 }), "sample", "min-p"},
		"no mask":                          {sampling(func(s *step.Sampling) { s.Allowed = nil }), "sample", "mask"},
		"no edits":                         {sampling(func(s *step.Sampling) { s.Edits = nil }), "sample", "edits"},
	} {
		_, err := Run(windowed(step.BFloat16, step.KVE4M3), c.fault.open)
		if m, ok := errors.AsType[*Mismatch](err); !ok || !slices.Equal(m.Suspects, []string{c.suspect}) || !strings.Contains(err.Error(), c.text) {
			t.Errorf("%s gave %v", name, err)
		}
	}
}

// BenchmarkCheck times both sides on the CPU. A GPU's start waits for one of them, and for the GPU.
func BenchmarkCheck(b *testing.B) {
	for _, name := range []string{"llama-3-8b", "llama-2-7b"} {
		config := must(model.Describe(must(shapes.Config(name)), step.BFloat16, 2048, 256))
		b.Run(name, func(b *testing.B) {
			for b.Loop() {
				b.ReportMetric(must(Run(config, fault{}.open)).Margin, "margin")
			}
		})
	}
}
