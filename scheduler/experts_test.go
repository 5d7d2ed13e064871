package scheduler

import (
	"fmt"
	"math"
	"strings"
	"testing"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/nearkv/nearkv/device/sim"
	"github.com/nearkv/nearkv/internal/host"
	"github.com/nearkv/nearkv/internal/race"
	"github.com/nearkv/nearkv/internal/step"
	"github.com/nearkv/nearkv/model"
	"github.com/nearkv/nearkv/model/reference"
	"github.com/nearkv/nearkv/model/shapes"
	"github.com/nearkv/nearkv/model/testmodel"
)

// The second round of each run hits the prefix cache.
func TestHostExpertsMeetTheAccuracyBar(t *testing.T) {
	if len(host.AllowedCPUs()) < 2 {
		t.Skip("the device would have every core")
	}
	granite, awq := testmodel.Named(t, "granite-moe"), testmodel.NamedQuantised(t, "moe-awq")
	tokens := map[string][]step.Token{granite.Dir: granite.Tokens, awq.Dir: awq.Tokens}
	for _, c := range []Config{
		{Model: granite.Dir, NCPUMoE: "1", OffloadRatio: "0"}, {Model: granite.Dir, CPUMoE: true, OffloadRatio: "0.5"},
		{Model: awq.Dir, CPUMoE: true, OffloadRatio: "1"}, {Model: awq.Dir, CPUMoE: true, OffloadRatio: "0", Device: "cpu", DType: "bfloat16"},
	} {
		c.DeviceCPUs, c.DeviceKVTokens, c.MaxNumBatchedTokens = fmt.Sprint(host.AllowedCPUs()[0]), 2048, 64
		c.Workers, _ = startWorkers(t, 1, 1<<20)
		e := startEngine(t, c)
		var answers []*answer
		for range 2 {
			for i := range 16 {
				answers = append(answers, ask(t.Context(), t, e, tokens[c.Model][:9+2*i], 32, nil))
			}
			<-answers[len(answers)-1].done
		}
		mean, worst := errorsFrom(t, c.Model, answers, reference.Logits)
		meanLimit, worstLimit := 0.005, 0.05
		if e.dtype != step.Float32 {
			meanLimit, worstLimit = awq.Errors[e.dtype.String()], math.Inf(1)
		}
		stats := e.Stats()
		t.Logf("%v at ratio %s: mean %.5f (limit %.5f), worst %.4f", e.dtype, c.OffloadRatio, mean, meanLimit, worst)
		if !(mean <= meanLimit && worst <= worstLimit) || stats.Times.Experts == 0 || (stats.Workers.AttendedTokens > 0) != (c.OffloadRatio != "0") {
			t.Errorf("that misses the bar, or did not run where it should: %+v", stats)
		}
	}
}

func TestFlagsForExperts(t *testing.T) {
	dense, mixtral := testmodel.Named(t, "llama").Dir, testmodel.Named(t, "mixtral").Dir
	for want, c := range map[string]Config{
		"has no experts":           {Model: dense, CPUMoE: true},
		"drop one of them":         {Model: mixtral, CPUMoE: true, NCPUMoE: "1"},
		`--n-cpu-moe "-1"`:         {Model: mixtral, NCPUMoE: "-1"},
		`--stream-experts "0"`:     {Model: mixtral, StreamExperts: "0"},
		"and the device is the CP": {Model: mixtral, CPUMoE: true, StreamExperts: "64"},
		"puts none there":          {Model: mixtral, NCPUMoE: "0", StreamExperts: "64"},
		"would never stream":       {Model: mixtral, CPUMoE: true, StreamExperts: "65", MaxNumBatchedTokens: 64},
	} {
		c.Device, c.Workers = "cpu", "none"
		if _, err := NewEngine(t.Context(), c); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
	core, logs := observer.New(zap.InfoLevel)
	e := startEngine(t, Config{Model: mixtral, CPUMoE: true, Workers: "none", DeviceKVTokens: 64, Log: zap.New(core)})
	if e.split.Mixtures != 0 || logs.FilterMessageSnippet("on the host already").Len() != 1 {
		t.Errorf("a CPU device on every core has %+v, and logs %v", e.split, logs.All())
	}
}

func TestOnlyTheExpertsThatHaveToGoToTheHost(t *testing.T) {
	m, err := shapes.Config("mixtral-8x7b")
	must(t, err)
	const (
		gib, layer = 1 << 30, 8 * 3 * 4096 * 14336 * 2
		all        = 46_702_526_464 * 2 // its matrices
	)
	working := model.WorkingBytes(m, 2048, 256, all)
	for _, c := range []struct {
		config    Config
		gpu, host int64
		want      model.Split
	}{
		{Config{}, all + gib, 0, model.Split{DeviceBytes: all}},
		// A layer makes room for streaming, and one for 2 GiB of KV.
		{Config{}, all - layer, 100 * gib, model.Split{Layers: 3, Mixtures: 3, HostBytes: 3 * layer, DeviceBytes: all - 2*layer, Streamed: true}},
		{Config{}, all - layer, 5 * layer, model.Split{Layers: 2, Mixtures: 2, HostBytes: 2 * layer, DeviceBytes: all - 2*layer}},
		{Config{DeviceKVTokens: 32768, StreamExperts: "none"}, all + gib, 100 * gib, model.Split{Layers: 2, Mixtures: 2, HostBytes: 2 * layer, DeviceBytes: all - 2*layer}},
		{Config{}, all - 32*layer + gib, 1000 * gib, model.Split{Layers: 32, Mixtures: 32, HostBytes: 32 * layer, DeviceBytes: all - 32*layer}},
		{Config{NCPUMoE: "0"}, gib, 1000 * gib, model.Split{DeviceBytes: all}},
	} {
		c.config.Model, c.config.MaxNumBatchedTokens = "mixtral", 2048
		got, err := SplitExperts(c.config, m, c.gpu+working, c.host)
		if err != nil || got != c.want {
			t.Errorf("with %s and %s, got %+v (%v): want %+v", host.FormatBytes(c.gpu), host.FormatBytes(c.host), got, err, c.want)
		}
	}
	m, err = shapes.Config("llama-3-8b")
	must(t, err)
	if got, err := SplitExperts(Config{Model: "llama", MaxNumBatchedTokens: 2048}, m, gib, 100*gib); err != nil || got.Layers != 0 {
		t.Errorf("a dense model that does not fit got %+v (%v)", got, err)
	}
}

// withHostExperts returns an A10G beside one socket, which has all the experts of a small model.
func withHostExperts(t *testing.T, config Config) *world {
	config.Model, config.CPUMoE = "granite-3.1-1b-a400m", true
	return besideOneSocket(t, sim.A10G, config)
}

// besideOneSocket returns a card whose worker shares its cores with the experts on the host.
func besideOneSocket(t *testing.T, card sim.Card, config Config) *world {
	m, err := shapes.Config(config.Model)
	must(t, err)
	config.DeviceKVTokens, config.MaxModelLen, config.MaxNumBatchedTokens = 26_400, 2048, 2048
	v, err := Simulate(config, m, &sim.Rig{
		Card: card, DType: step.Float16, Experts: sim.Socket, Hosts: []sim.Host{{Processor: sim.Socket, KVBytes: 128 << 30, Latency: 2 * time.Microsecond}},
	})
	must(t, err)
	v.setup.TPOT = step.NoTPOT
	return &world{v, v.Clock, v.workers[0]}
}

// Serial and asymmetric are the best fixed strategies at these loads.
func TestAutoKeepsUpWithExpertsOnTheHost(t *testing.T) {
	if race.Enabled {
		t.Skip("it runs on one goroutine, and the audit is slow")
	}
	for name, c := range map[string]struct {
		card             sim.Card
		layers           string
		requests, output int
	}{
		"each step with a prompt copies the experts": {sim.A10G, "36", 150, 32},
		"the last few requests must not start late":  {sim.A10G, "36", 150, 200},
		"only some layers can hide attention":        {sim.H100, "8", 500, 200},
	} {
		rates := map[string]float64{}
		for _, strategy := range []string{"serial", "asymmetric", "auto"} {
			w := besideOneSocket(t, c.card, Config{Model: "qwen3-30b-a3b", NCPUMoE: c.layers, Strategy: strategy})
			rates[strategy] = w.throughput(t, c.requests, c.output)
		}
		if share := rates["auto"] / max(rates["serial"], rates["asymmetric"]); !(share >= 0.97) {
			t.Errorf("%s: auto is predicted to give %.3f of the best: %v", name, share, rates)
		}
	}
}

// A controller that let attention hide under the other sub-batch's experts would err by a fifth with symmetric.
func TestTheControllerPricesExpertsBesideAttention(t *testing.T) {
	if race.Enabled {
		t.Skip("it runs on one goroutine, and the audit is slow")
	}
	rates := map[string]float64{}
	for _, strategy := range []string{"gpu-only", "symmetric", "delayed", "auto"} {
		w := withHostExperts(t, Config{Strategy: strategy})
		rates[strategy] = w.throughput(t, 150, 150)
		if predictionError := w.ledger.snapshot().PredictionError; !(predictionError < 0.05) {
			t.Errorf("with %s, predictions err by %.2f", strategy, predictionError)
		}
	}
	if !(rates["auto"] > 1.1*rates["gpu-only"]) {
		t.Errorf("predicted tokens/s: %v", rates)
	}
}

func TestExpertsAreStreamedFromWhereThatIsQuicker(t *testing.T) {
	from := withHostExperts(t, Config{Strategy: "gpu-only"}).setup.StreamExpertsFrom
	for _, rows := range []int{from / 2, 2 * from} {
		took := map[string]time.Duration{}
		for _, flag := range []string{"1", "none", "auto"} {
			w := withHostExperts(t, Config{Strategy: "gpu-only", StreamExperts: flag})
			start := w.Now()
			w.core.Submit(&step.Request{Prompt: distinct(rows), Sink: discard}, rows+1)
			for w.core.Len() > 0 {
				w.step(t)
			}
			took[flag] = w.Now() - start
		}
		if best := min(took["1"], took["none"]); (best == took["1"]) != (rows > from) || took["auto"] > best*11/10 {
			t.Errorf("streaming starts at %d rows, and %d take %v", from, rows, took)
		}
	}
}
