package scheduler

import (
	"fmt"
	"math"
	"slices"
	"strings"
	"testing"

	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/nearkv/nearkv/device/sim"
	"github.com/nearkv/nearkv/internal/step"
	"github.com/nearkv/nearkv/model/shapes"
	"github.com/nearkv/nearkv/model/testmodel"
)

// make test-cuda also runs the tests with States in their names on the CUDA device.
func TestStatesAreRightUnderEveryPlacement(t *testing.T) {
	fixture := testmodel.Named(t, "qwen3.5")
	placements := [][2]string{{"0", "auto"}, {"0.5", "delayed"}, {"1", "symmetric"}, {"0.5", "asymmetric"}, {"auto", "serial"}, {"auto", "stream"}, {"auto", "auto"}}
	if anyDevice() != "" { // the stand-in is slow
		placements = placements[:3]
	}
	for i, c := range placements {
		t.Run(fmt.Sprintf("%s at ratio %s", c[1], c[0]), func(t *testing.T) {
			flag, _ := startWorkers(t, 1, 256<<10)
			e := startEngine(t, Config{
				Model: fixture.Dir, Device: anyDevice(), Workers: flag, OffloadRatio: c[0], Strategy: c[1], DeviceKVTokens: 384, MaxNumBatchedTokens: 48, MaxNumSeqs: 4,
			})
			force(e, []step.Reuse{step.Stay, step.Fetch}[i%2])
			var first, second []*answer
			for j := range 4 {
				first = append(first, ask(t.Context(), t, e, randomTokens(uint64(j), 26+20*j, e.info.Vocab), 24, nil))
			}
			for _, a := range first {
				second = append(second, ask(t.Context(), t, e, slices.Concat(a.prompt, a.tokens(), fixture.Tokens[:3]), 4, nil))
			}
			if stats := verify(t, e, slices.Concat(first, second)); stats.CacheHits == 0 || (stats.Workers.AttendedTokens == 0) != (c[0] == "0") && c[0] != "auto" {
				t.Errorf("stats: %+v", stats)
			}
		})
	}
}

func TestStatesOutliveAWorker(t *testing.T) {
	fixture := testmodel.Named(t, "qwen3.5")
	flag, _ := startWorkers(t, 1, 1<<20)
	const tiled = "../model/gguf/testdata/qwen3.5.gguf" // its heads are in another order than the fixture's
	e := startEngine(t, Config{Model: tiled, Device: anyDevice(), Workers: flag, OffloadRatio: "1", DeviceKVTokens: 256, MaxNumBatchedTokens: 48, MaxNumSeqs: 1})
	a := ask(t.Context(), t, e, fixture.Tokens[:60], 20, func(count int) {
		if count == 10 {
			e.workers.leases[0].End()
		}
	})
	if stats := verify(t, e, []*answer{a}); stats.LostTokens < 60 || len(a.samples) != 20 {
		t.Errorf("%d tokens, and %+v", len(a.samples), stats)
	}
}

func TestAScoredPromptLeavesSnapshotsUntilAReset(t *testing.T) {
	fixture := testmodel.Named(t, "qwen3.5-moe")
	e := startEngine(t, Config{Model: fixture.Dir, Workers: "none", MaxNumBatchedTokens: 48})
	for range 2 { // the second may not use the cache
		var scores []step.Sample
		a := &answer{done: make(chan struct{})}
		must(t, e.Submit(t.Context(), &step.Request{
			Prompt: fixture.Tokens, MaxTokens: 1, Sampling: step.Sampling{TopP: 1}, Sink: a, Score: func(s *step.Sample) { scores = append(scores, *s) },
		}))
		<-a.done
		for i := range fixture.Tokens[1:] {
			testmodel.CheckSample(t, &scores[i], fixture.Logits[i], testmodel.Float32Limit)
		}
	}
	for _, cached := range []int32{64, 0} {
		a := ask(t.Context(), t, e, fixture.Tokens, 1, nil)
		a.tokens()
		testmodel.CheckSample(t, &a.samples[0], fixture.Logits[len(fixture.Tokens)-1], testmodel.Float32Limit)
		if a.samples[0].Cached != cached {
			t.Errorf("%d tokens were cached, want %d", a.samples[0].Cached, cached)
		}
		e.ResetPrefixCache()
	}
}

// The first turn's prompt ends at a page's end, with two tokens that open its reasoning. A template that drops that leaves them out too.
func TestASecondTurnComputesATenthOfItsPromptAtMost(t *testing.T) {
	const opening, reasoning, reply, question = 2, 200, 100, 60
	fixture := testmodel.Named(t, "qwen3.5")
	e := startEngine(t, Config{Model: fixture.Dir, Workers: "none"})
	first := ask(t.Context(), t, e, randomTokens(1, 183*step.PageTokens, e.info.Vocab), reasoning+reply, nil)
	output, next := first.tokens(), randomTokens(2, question, e.info.Vocab)
	var warm []*answer
	for _, prompt := range [][]step.Token{
		slices.Concat(first.prompt, output, next),
		slices.Concat(first.prompt[:len(first.prompt)-opening], output[reasoning:], next),
	} {
		a := ask(t.Context(), t, e, prompt, 1, nil)
		a.tokens()
		computed := len(prompt) - int(a.samples[0].Cached)
		t.Logf("%d of %d tokens were computed", computed, len(prompt))
		if len(prompt) < 6000 || 10*computed > len(prompt) {
			t.Error("want at most 10% of at least 6,000")
		}
		warm = append(warm, a)
	}
	e.ResetPrefixCache()
	cold := ask(t.Context(), t, e, warm[1].prompt, 1, nil)
	cold.tokens()
	for i, want := range cold.samples[0].Top[:5] {
		if got := warm[1].samples[0].Top[i]; cold.samples[0].Cached != 0 || got.Token != want.Token || !(math.Abs(float64(got.Logprob-want.Logprob)) < 0.005) {
			t.Errorf("%+v from the cache, and %+v without", got, want)
		}
	}
}

func TestTheBudgetOfSnapshotsAndSequences(t *testing.T) {
	const each = 100
	for _, c := range []struct {
		config Config
		room   int64
		want   StateBudget
		advice string
	}{
		{Config{}, 1e6, StateBudget{1024, 256}, ""},
		{Config{NoEnablePrefixCaching: true, MaxNumSeqs: 8, SpeculativeConfig: "none"}, 1e6, StateBudget{8, 8}, ""},
		{Config{NoEnablePrefixCaching: true, MaxNumSeqs: 8}, 1e6, StateBudget{16, 8}, ""},
		{Config{}, 8000, StateBudget{40, 30}, ""},
		{Config{DeviceKVTokens: 64}, 8000, StateBudget{80, 60}, ""},
		{Config{}, 250, StateBudget{2, 1}, ""},
		{Config{DeviceKVTokens: 64}, 150, StateBudget{}, "lower --device-kv-tokens"},
	} {
		c.config.Model = "any"
		got, err := BudgetStates(c.config, each, c.room)
		if got != c.want || (err != nil) != (c.advice != "") || err != nil && !strings.Contains(err.Error(), c.advice) {
			t.Errorf("%+v: got %+v and %v", c, got, err)
		}
	}
}

// On simulated hardware.
func TestRecurrentMemoryLimitsSequencesAndIsPriced(t *testing.T) {
	m, err := shapes.Config("qwen3.5-27b")
	must(t, err)
	sink, logs := observer.New(zap.WarnLevel)
	v, err := Simulate(Config{Model: "qwen3.5-27b", Strategy: "serial", DeviceKVTokens: 65536, MaxModelLen: 256, MaxNumBatchedTokens: 2048, Log: zap.New(sink)}, m,
		&sim.Rig{Card: sim.H100, DType: step.Float16, Hosts: []sim.Host{{Processor: sim.Socket, KVBytes: 1 << 30}}, States: 80})
	must(t, err)
	for range 70 {
		must(t, v.Submit(&step.Request{Prompt: distinct(8), MaxTokens: 20, Sink: discard}))
	}
	var seconds float64
	for range 4 {
		start := v.Now()
		_, err = v.Step()
		must(t, err)
		seconds = (v.Now() - start).Seconds()
	}
	const weightBytes = 51.2e9
	least := (weightBytes + 60*2*float64(m.Delta.StateBytes())) / sim.H100.Bytes
	predicted := v.decision.Predicted[v.decision.Strategy]
	if v.Stats().Running != 60 || logs.FilterField(zap.Int("max_num_seqs", 60)).Len() != 1 || seconds < least || seconds > 1.3*least || !(math.Abs(predicted/seconds-1) < 0.15) {
		t.Errorf("%d run, in %.4f s a step; memory alone takes %.4f, and %.4f was predicted; the log has %v", v.Stats().Running, seconds, least, predicted, logs.All())
	}
}
