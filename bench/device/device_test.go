package device

import (
	"context"
	"errors"
	"slices"
	"strings"
	"testing"

	"go.uber.org/zap"

	"github.com/nearkv/nearkv/device"
	"github.com/nearkv/nearkv/device/backend"
	"github.com/nearkv/nearkv/internal/step"
	"github.com/nearkv/nearkv/model"
	"github.com/nearkv/nearkv/model/checkpoint"
	"github.com/nearkv/nearkv/model/shapes"
	"github.com/nearkv/nearkv/scheduler"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func shape(t *testing.T, name string) work {
	config, err := shapes.Config(name)
	must(t, err)
	return work{Config: config, dtype: config.DType}
}

func TestWorkLeavesOutWhatAStepDoesNotDo(t *testing.T) {
	// The published parameter counts, less the norms and an untied embedding.
	const layers, head = 8_030_261_248 - 65*4096 - 2*128256*4096, 128256 * 4096
	w := shape(t, "llama-3-8b")
	if got := w.weightBytes(1); got != 2*(layers+head) {
		t.Errorf("%d bytes of weights", got)
	}
	if got := shape(t, "smollm2-135m").weightBytes(1); got != 2*(134_515_008-61*576) {
		t.Errorf("%d bytes of tied weights", got)
	}
	if got := shape(t, "llama-3-8b:awq").weightBytes(1); got != layers/128*(64+2+1)+2*head {
		t.Errorf("%d bytes of 4-bit weights", got)
	}
	if got := shape(t, "smollm2-135m:Q8_0").weightBytes(1); got != (134_515_008-61*576)/32*34 {
		t.Errorf("%d bytes of tied 8-bit weights", got)
	}
	if got := w.kvBytes(1000); got != 1000*128<<10 {
		t.Errorf("%d bytes of KV", got)
	}
	if got := (work{Config: w.Config, kv: step.KVE4M3}).kvBytes(1000); got != 1000*64<<10 {
		t.Errorf("%d bytes of FP8 KV", got)
	}
	if got := w.prefillFLOPs(2048); got != 2*2048*layers+2*head+32*4*4096*(2048*2049/2) {
		t.Errorf("%v FLOPs", got)
	}

	windowed := work{Config: &model.Config{Config: checkpoint.Config{Heads: 1, KVHeads: 1, HeadDim: 1}}}
	windowed.SetAttention(nil, []int{0, 2})
	if kv, flops := windowed.kvBytes(4), windowed.prefillFLOPs(4); kv != 4*(4+2) || flops != 4*(1+2+3+4+1+2+2+2) {
		t.Errorf("with a window, %d bytes of KV and %v FLOPs", kv, flops)
	}
	windowed.Attention[1].Shape = step.Shape{Heads: 6, KVHeads: 3, HeadDim: 5, Window: 2}
	if kv, flops := windowed.kvBytes(4), windowed.prefillFLOPs(4); kv != 4*(4+15*2) || flops != 4*(1+2+3+4+30*(1+2+2+2)) {
		t.Errorf("with layers of two shapes, %d bytes of KV and %v FLOPs", kv, flops)
	}
}

func TestTheLargestShapeThatFitsIsChosen(t *testing.T) {
	for _, c := range []struct {
		on      hardware
		freeMiB int64
		cfg     Config
		want    string
		passed  int
	}{
		{onGPU, 80_000, Config{}, "llama-3-8b", 0},
		{onGPU, 22_000, Config{}, "llama-3-8b", 0},   // an A10G
		{onGPU, 14_700, Config{}, "llama-3.2-3b", 2}, // a T4 holds the 7B's weights, but not its KV
		{onGPU, 14_700, Config{BatchSizes: []int{1}, PrefillTokens: 512}, "llama-2-7b", 1},
		{onGPU, 80_000, Config{Context: 9000}, "llama-3.2-3b", 2},
		{onGPU, 14_700, Config{Model: ":Q4_K_M"}, "llama-3-8b:Q4_K_M", 0},
		{onGPU, 1000, Config{}, "", 0},
		{onCPU, 80_000, Config{}, "smollm2-135m", 0},
		{onStandIn, 80_000, Config{}, "tiny", 0},
	} {
		got, passed, err := withDefaults(c.cfg, c.on).needs().chooseShape(target{hardware: c.on, freeBytes: c.freeMiB << 20}, c.cfg.Model)
		if got != c.want || len(passed) != c.passed || (err != nil) != (c.want == "") {
			t.Errorf("%+v: chose %q after %q, %v", c, got, passed, err)
		}
	}
}

func TestOnlyAGPUAtTheStatedSizesIsJudged(t *testing.T) {
	const gpu = "cuda (NVIDIA A10, sm_86, cuBLAS 12)"
	for _, c := range []struct {
		device, model  string
		matMul, tokens int
		want           string // prefill, then batches 1, 32 and 64
	}{
		{gpu, "llama-3-8b", 8192, 2048, "yyn-"},
		{gpu, "llama-3-8b", 8192, 512, "-yn-"},
		{gpu, "llama-3-8b", 256, 2048, "----"},
		{gpu, "llama-3.2-3b", 8192, 2048, "----"},
		{"cuda (NVIDIA A10, sm_86, own matmul)", "llama-3-8b", 8192, 2048, "-yn-"},
		{"cuda (CPU stand-in for an A10, sm_86, cuBLAS 12)", "llama-3-8b", 8192, 2048, "----"},
		{"cpu (any, avx2, threads: 2)", "llama-3-8b", 8192, 2048, "----"},
	} {
		r := Result{
			Hardware: hardwareOf(c.device), Device: c.device, Model: c.model, Ceilings: &Ceilings{CopyBytes: 1 << 30, MatMulSize: c.matMul},
			Prefill: &Prefill{Tokens: c.tokens, Verdict: Verdict{Share: 0.71}},
			Decode:  []Decode{{Batch: 1, Verdict: Verdict{Share: 0.8}}, {Batch: 32, Verdict: Verdict{Share: 0.79}}, {Batch: 64}},
		}
		r.judge()
		var got string
		for _, v := range []Verdict{r.Prefill.Verdict, r.Decode[0].Verdict, r.Decode[1].Verdict, r.Decode[2].Verdict} {
			switch {
			case v.Met == nil:
				got += "-"
			case *v.Met:
				got += "y"
			default:
				got += "n"
			}
		}
		var text strings.Builder
		must(t, r.WriteText(&text))
		if got != c.want || (got == "----" && len(r.Notes) == 0) || strings.Count(text.String(), "MISSES") != strings.Count(got, "n") {
			t.Errorf("%+v: got %s\n%s", c, got, &text)
		}
	}
}

func TestACeilingThatPrefillBeatsJudgesNothing(t *testing.T) {
	r := Result{
		Hardware: onGPU, Model: targetShape, Ceilings: &Ceilings{CopyBytes: 1 << 30, MatMulSize: 8192},
		Prefill: &Prefill{Tokens: 2048, Verdict: Verdict{Share: 1.2}},
	}
	r.judge()
	if r.Prefill.Met != nil || len(r.Notes) != 1 {
		t.Errorf("%v, with notes %q", r.Prefill, r.Notes)
	}
}

func TestOnlyStepsOfTheWholeBatchAreSampled(t *testing.T) {
	b := &batch{work: shape(t, "tiny"), wanted: 9, lengths: []int{10, 10}}
	for _, yielding := range [][]int{{0}, {0}, {0, 1}, {0, 1}, {0, 1}, {1}} { // the second prefills, and the first ends early
		for _, i := range yielding {
			sink{b, i}.Emit(&step.Sample{}, false)
		}
	}
	var contexts []int
	for _, s := range b.samples {
		contexts = append(contexts, s.contextTokens)
	}
	if !slices.Equal(contexts, []int{13 + 11, 14 + 12}) {
		t.Errorf("sampled contexts of %v", contexts)
	}
	d := summarise([]sample{{seconds: 9}, {seconds: 2, kvBytes: 1e9}, {seconds: 1}}, 4, 5e9)
	if d.Rate != 3 || d.TokenRate != 2 || d.Timing != (Timing{2000, 1000, 9000}) {
		t.Errorf("got %#v", d)
	}
}

func TestCountedContextsAreThoseThatTheEngineAttended(t *testing.T) {
	must(t, shapes.InFolder("tiny", func(dir string) error {
		engine, err := scheduler.NewEngine(t.Context(), scheduler.Config{Model: dir, LoadFormat: "dummy", Device: "cpu", Workers: "none", DeviceKVTokens: 256})
		must(t, err)
		service := engine.Service()
		b, err := newTimer(service, shape(t, "tiny"), defaultTopP).run(t.Context(), 1, 40, 50, 7)
		must(t, err)
		var counted int
		for _, s := range b.samples {
			counted += s.contextTokens
		}
		if attended := service.Stats().Device.AttendedTokens; len(b.samples) != 7 || uint64(counted) != attended {
			t.Errorf("%d samples count %d tokens, and the engine %d", len(b.samples), counted, attended)
		}
		return engine.Close()
	}))
}

func TestABatchThatCannotRunTogetherIsNotTried(t *testing.T) {
	must(t, shapes.InFolder("tiny", func(dir string) error {
		engine, err := scheduler.NewEngine(t.Context(), scheduler.Config{Model: dir, LoadFormat: "dummy", Device: "cpu", Workers: "none", DeviceKVTokens: 1024, MaxNumSeqs: 4})
		must(t, err)
		r := run{settings: withDefaults(smallDevice(), onCPU), log: zap.NewNop(), result: &Result{Ceilings: &Ceilings{}}}
		err = r.steps(t.Context(), engine.Service(), shape(t, "tiny"))
		if err == nil || !strings.Contains(err.Error(), "only 4 requests") || len(r.result.Decode) != 1 {
			t.Errorf("got %v, after %d batches", err, len(r.result.Decode))
		}
		return engine.Close()
	}))
}

// lazy is a device that leaves out one kind of operation.
type lazy struct {
	device.Device
	skips string
}

func (l lazy) Copy(dst, src device.Buffer) {
	if l.skips != "copy" {
		l.Device.Copy(dst, src)
	}
}

func (l lazy) Norm(dst, src device.Buffer, norm device.Norm) {
	if l.skips != "matmul" { // its operand stays zero
		l.Device.Norm(dst, src, norm)
	}
}

func TestACeilingNeedsRightValues(t *testing.T) {
	for _, skips := range []string{"copy", "matmul"} {
		b, err := backend.Choose(backend.Options{Device: "cpu"})
		must(t, err)
		dev, err := b.Open(bare(step.BFloat16, 64), 0)
		must(t, err)
		if _, err := measureCeilings(t.Context(), lazy{dev, skips}, 4, 64); err == nil || !strings.Contains(err.Error(), "the "+skips+" ceiling") {
			t.Errorf("a faulty %s gave %v", skips, err)
		}
		cancelled, cancel := context.WithCancel(t.Context())
		cancel()
		if _, err := (gauge{Queue: dev}).best(cancelled, func() {}); !errors.Is(err, context.Canceled) {
			t.Errorf("cancelling gave %v", err)
		}
		must(t, b.Close())
	}
}
