package scheduler

import (
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"

	"github.com/nearkv/nearkv/device"
	"github.com/nearkv/nearkv/internal/race"
	"github.com/nearkv/nearkv/internal/step"
	"github.com/nearkv/nearkv/model/testmodel"
	"github.com/nearkv/nearkv/scheduler/fleet"
)

// deferredHardware is an engine's, with its CPU device deferred.
type deferredHardware struct {
	*Engine
	cannotRing error
	seed       uint64
	device     *deferred
}

func (h *deferredHardware) openDevice(config device.Config, weightBytes int64) (device.Device, error) {
	cpu, err := h.Engine.openDevice(config, weightBytes)
	h.device = newDeferred(cpu, h.cannotRing, h.seed)
	return h.device, err
}

// startDeferred is startEngine, for one that plans ahead. With an odd seed, its workers are reached over gRPC.
func startDeferred(t *testing.T, config Config, cannotRing error, seed uint64) (service, *deferred) {
	config.Device, config.DType = "cpu", "float32"
	s, err := config.parse()
	must(t, err)
	s.noSharedMemory = seed%2 == 1
	e := &Engine{stopped: make(chan struct{})}
	e.work.L, e.release = &e.mu, sync.OnceValue(e.free)
	must(t, e.chooseBackend(s))
	dir, model, err := findModel(t.Context(), s)
	must(t, err)
	h := &deferredHardware{Engine: e, cannotRing: cannotRing, seed: seed}
	must(t, e.setUp(t.Context(), s, dir, model, h, stopwatch()))
	must(t, e.fitContext(s))
	must(t, e.calibrate(t.Context(), s, model))
	e.superviseWorkers()
	go e.run()
	t.Cleanup(func() { must(t, e.Close()) })
	return service{e}, h.device
}

// errand is a request, and what its caller does to it.
type errand struct {
	prompt    []step.Token
	maxTokens int
	stopAt    int  // tokens after which its sink stops it, as a stop string would
	cancelAt  int  // likewise, after which its caller leaves
	guided    bool // each token rules out some for the next
	scored    bool
}

// outcome is an errand's sink and guide.
type outcome struct {
	answer
	errand
	scores  []step.Token
	allowed []uint32
}

func (o *outcome) Emit(sample *step.Sample, eos bool) bool {
	o.answer.Emit(sample, eos)
	return len(o.samples) == o.stopAt
}

func (o *outcome) Steer(sampling *step.Sampling) (bool, error) {
	if n := len(o.samples); n > 0 {
		for i := range o.allowed {
			o.allowed[i] = 0x11111111 << (o.samples[n-1].Token % 4)
		}
		sampling.Allowed = o.allowed
	}
	return true, nil
}

func (o *outcome) SteerDraft([]step.Token, *step.Sampling) bool { return false }

// runErrands submits some errands at once and the rest as those end, and waits for all. onToken may be nil.
func runErrands(t *testing.T, e service, errands []errand, atOnce int, onToken func()) (outcomes []*outcome) {
	for i, errand := range errands {
		if i >= atOnce {
			<-outcomes[i-atOnce].done
		}
		ctx, cancel := context.WithCancel(t.Context())
		defer cancel()
		o := &outcome{errand: errand, allowed: make([]uint32, (e.info.Vocab+31)/32)}
		o.answer = answer{done: make(chan struct{}), onToken: func(count int) {
			if count == errand.cancelAt {
				cancel()
			}
			if onToken != nil {
				onToken()
			}
		}}
		request := step.Request{Prompt: errand.prompt, MaxTokens: errand.maxTokens, Sampling: step.Sampling{Temperature: 1, TopP: 1, Seed: uint64(i)}, Sink: o}
		if errand.guided {
			request.Guide = o
		}
		if errand.scored {
			request.Score = func(s *step.Sample) { o.scores = append(o.scores, s.Token) }
		}
		must(t, e.Submit(ctx, &request))
		outcomes = append(outcomes, o)
	}
	for _, o := range outcomes {
		<-o.done
		must(t, o.err)
	}
	return outcomes
}

// mixedErrands returns some requests, then the next turns of their conversations, and what a plain engine makes of them.
func mixedErrands(t *testing.T, dir string, seed uint64) ([]errand, []*outcome) {
	const conversations = 10
	e, rng := startEngine(t, Config{Model: dir, Workers: "none", NoEnablePrefixCaching: true}), rand.New(rand.NewPCG(seed, 0))
	var errands []errand
	add := func(prompt []step.Token) {
		next := errand{prompt: prompt, maxTokens: 1 + rng.IntN(50), scored: rng.IntN(6) == 0}
		switch len(errands) % 7 {
		case 0: // the row that is dropped would fill a page
			next.stopAt, next.maxTokens = step.PageTokens-len(prompt)%step.PageTokens, 50
		case 1, 2:
			next.stopAt = 1 + rng.IntN(next.maxTokens)
		case 3:
			next.cancelAt = 1 + rng.IntN(next.maxTokens)
		case 4:
			next.guided, next.maxTokens = true, 6
		}
		errands = append(errands, next)
	}
	for range conversations {
		add(randomTokens(rng.Uint64(), 1+rng.IntN(80), e.info.Vocab))
	}
	plain := func() []*outcome {
		whole := slices.Clone(errands)
		for i := range whole {
			whole[i].cancelAt = 0
		}
		return runErrands(t, e, whole, 1, nil)
	}
	for _, o := range plain() {
		add(slices.Concat(o.errand.prompt, o.tokens(), randomTokens(rng.Uint64(), 1+rng.IntN(8), e.info.Vocab)))
	}
	return errands, plain()
}

func TestPlanningAheadChangesNoToken(t *testing.T) {
	placements := []struct {
		ratio, strategy string
		losesWorkers    bool
		cannotRing      error
	}{
		{"0", "auto", false, nil}, {"1", "serial", false, nil}, {"0.5", "symmetric", true, nil}, {"auto", "stream", true, nil},
		{"auto", "asymmetric", true, nil}, {"auto", "delayed", false, nil}, {"auto", "auto", true, nil}, {"0.5", "asymmetric", true, errNoRing},
	}
	for seed, name := range []string{"llama", "mistral", "qwen3"} { // no window, all layers with one, and some
		dir := testmodel.Named(t, name).Dir
		errands, want := mixedErrands(t, dir, uint64(seed))
		for i, p := range placements {
			if race.Enabled && i%3 != seed {
				continue
			}
			t.Run(fmt.Sprintf("%s, %s at ratio %s", name, p.strategy, p.ratio), func(t *testing.T) {
				flag, _ := startWorkers(t, 2, 1<<20)
				config := Config{Model: dir, Workers: flag, OffloadRatio: p.ratio, Strategy: p.strategy, DeviceKVTokens: 288, MaxNumBatchedTokens: 48}
				ample := i < 2
				if ample {
					config.DeviceKVTokens = 4096
				}
				e, dev := startDeferred(t, config, p.cannotRing, uint64(i+seed))
				var tokens int
				var leases []*fleet.Lease
				e.change(func() { leases = []*fleet.Lease{e.workers.leases[0].Lease, e.workers.leases[1].Lease} })
				got := runErrands(t, e, errands, 6, func() {
					tokens++
					if p.losesWorkers && (tokens == 60 || tokens == 180) {
						leases[tokens/180].End()
					}
				})
				for j, o := range got {
					checkOutcome(t, j, o, want[j])
				}
				e.untilNoPageIsActive(t)
				stats := e.Stats()
				must(t, e.Close())
				if int(stats.GeneratedTokens) != tokens || dev.fed == 0 || ample && stats.CacheHits == 0 || p.losesWorkers != (stats.WorkerLosses > 0) {
					t.Errorf("%d tokens were emitted and %d fed, with %+v", tokens, dev.fed, stats)
				}
			})
		}
	}
}

func checkOutcome(t *testing.T, request int, got, want *outcome) {
	tokens := want.tokens()
	if got.cancelAt > 0 && got.reason == step.FinishCancelled {
		tokens = tokens[:min(len(tokens), len(got.samples))]
	} else if got.reason != want.reason {
		t.Errorf("request %d ended with %v, and without planning ahead with %v", request, got.reason, want.reason)
	}
	if !slices.Equal(got.tokens(), tokens) || !slices.Equal(got.scores, want.scores) {
		t.Errorf("request %d got %v, and without planning ahead %v; %d and %d tokens were scored", request, got.tokens(), tokens, len(got.scores), len(want.scores))
	}
}

func TestALoneRequestIsFedOnTheDeviceAndWastesNoRow(t *testing.T) {
	fixture := testmodel.Named(t, "llama")
	for _, ratio := range []string{"0", "1"} {
		flag, _ := startWorkers(t, 1, 256<<10)
		e, dev := startDeferred(t, Config{Model: fixture.Dir, Workers: flag, OffloadRatio: ratio, Strategy: "serial"}, nil, 0)
		stats := verify(t, e, []*answer{ask(t.Context(), t, e, fixture.Tokens[:20], 50, nil)})
		must(t, e.Close())
		if dev.fed != 49 || stats.Rows != 20+49 {
			t.Errorf("ratio %s: %d rows ran, and %d were fed", ratio, stats.Rows, dev.fed)
		}
	}
}
