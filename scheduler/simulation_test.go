package scheduler

import (
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nearkv/nearkv/device/sim"
	"github.com/nearkv/nearkv/internal/race"
	"github.com/nearkv/nearkv/internal/step"
	"github.com/nearkv/nearkv/model/shapes"
	"github.com/nearkv/nearkv/pipeline/executor"
)

// finishFunc is a sink that ignores tokens.
type finishFunc func(step.Finish, error)

func (finishFunc) Emit(*step.Sample, bool) bool           { return false }
func (f finishFunc) Finish(reason step.Finish, err error) { f(reason, err) }

var discard = finishFunc(func(step.Finish, error) {})

var prompts atomic.Int32

// distinct returns a prompt that shares nothing with earlier ones.
func distinct(tokens int) []step.Token { return slices.Repeat([]step.Token{prompts.Add(1)}, tokens) }

// world is a simulation with one worker.
type world struct {
	*Simulation
	clock  *sim.Clock
	worker *sim.Worker
}

type scenario struct {
	card       sim.Card
	poolTokens int
	slowdown   float64 // of the worker
	strategy   step.Strategy
	tpot       time.Duration
}

func newWorld(t *testing.T, s scenario, seed uint64) *world {
	m, err := shapes.Config("llama-3-8b")
	must(t, err)
	truth := sim.Socket
	truth.Bytes, truth.FLOPs = truth.Bytes/s.slowdown, truth.FLOPs/s.slowdown
	v, err := newSimulation(
		Config{Model: "llama-3-8b", Strategy: s.strategy.String(), DeviceKVTokens: s.poolTokens, MaxModelLen: 8192, MaxNumBatchedTokens: 2048}, m,
		&sim.Rig{Card: s.card, DType: step.Float16, Hosts: []sim.Host{{Processor: truth, KVBytes: 128 << 30, Latency: 2 * time.Microsecond}}, Seed: seed})
	must(t, err)
	w := &world{v, v.Clock, v.workers[0]}
	// Each speed is up to twice or half the truth while the controller calibrates.
	rng := rand.New(rand.NewPCG(seed, 1))
	for _, speed := range []*float64{&v.device.Bytes, &v.device.FLOPs, &v.device.Bus, &w.worker.Bytes, &w.worker.FLOPs} {
		*speed *= math.Exp2(2*rng.Float64() - 1)
	}
	v.setup.TPOT = s.tpot
	must(t, v.calibrate())
	v.device.Card, w.worker.Processor = s.card, truth
	return w
}

func (w *world) step(t *testing.T) {
	_, err := w.Step()
	must(t, err)
}

// load submits requests of 1,000 tokens in, with lengths within 10%.
func (w *world) load(requests, output int, sink step.Sink) {
	rng := rand.New(rand.NewPCG(7, 7))
	about := func(n int) int { return int(float64(n) * (0.9 + 0.2*rng.Float64())) }
	for range requests {
		prompt := about(1000)
		w.core.Submit(&step.Request{Prompt: distinct(prompt), Sink: sink}, prompt+about(output))
	}
}

func (w *world) throughput(t *testing.T, requests, output int) float64 {
	w.load(requests, output, discard)
	start := w.clock.Now()
	for w.core.Len() > 0 {
		w.step(t)
	}
	return float64(w.core.Stats().GeneratedTokens) / (w.clock.Now() - start).Seconds()
}

func TestAutoNeverLosesInVirtualTime(t *testing.T) {
	if race.Enabled {
		t.Skip("it runs on one goroutine, and the audit is slow")
	}
	for i, card := range []sim.Card{sim.T4, sim.A10G, sim.H100} {
		t.Run(card.Name, func(t *testing.T) {
			t.Parallel()
			autoNeverLoses(t, card, uint64(18*i))
		})
	}
}

func autoNeverLoses(t *testing.T, card sim.Card, seed uint64) {
	for _, pool := range []int{6_000, 26_400, 400_000} {
		for _, output := range []int{16, 128, 512} {
			for _, slowdown := range []float64{1, 10} {
				seed++
				var rates [step.Auto + 1]float64
				var w *world
				for strategy := range step.Auto + 1 {
					w = newWorld(t, scenario{card, pool, slowdown, strategy, step.NoTPOT}, seed)
					rates[strategy] = w.throughput(t, 300, output)
				}
				line, best := "", 0.0
				for strategy := range step.Auto + 1 {
					line += fmt.Sprintf(" %v %.2f", strategy, rates[strategy]/rates[step.GPUOnly])
					if strategy != step.Auto {
						best = max(best, rates[strategy])
					}
				}
				predictionError := w.ledger.snapshot().PredictionError
				line = fmt.Sprintf("predicted for %s, pool %d, %d out, worker at 1/%v:%s; of the best %.2f; error %.2f", card.Name, pool, output, slowdown, line, rates[step.Auto]/best, predictionError)
				if times := w.ledger.times; times.Offloaded > 0 {
					line += fmt.Sprintf("; idle for %.1f%% of auto's offloaded steps", 100*times.OffloadedIdle/times.Offloaded)
				}
				if rates[step.Auto] < 0.97*rates[step.GPUOnly] || rates[step.Auto] < 0.93*best || predictionError > 0.1 {
					t.Error(line)
				} else {
					t.Log(line)
				}
			}
		}
	}
}

// share returns the workers' share of attention over the next stretch of virtual time.
func (w *world) share(t *testing.T, span time.Duration) float64 {
	before := w.core.Stats()
	for end := w.clock.Now() + span; w.clock.Now() < end; {
		w.step(t)
	}
	workers := float64(w.core.Stats().Workers.AttendedTokens - before.Workers.AttendedTokens)
	return workers / (workers + float64(w.core.Stats().Device.AttendedTokens-before.Device.AttendedTokens))
}

func TestAutoFallsBackAndReturns(t *testing.T) {
	for name, hinder := range map[string]func(*sim.Worker){
		"slow":                 func(w *sim.Worker) { w.Bytes, w.FLOPs = w.Bytes/10, w.FLOPs/10 },
		"waiting for its core": func(w *sim.Worker) { w.Latency = 5 * time.Millisecond },
	} {
		w := newWorld(t, scenario{sim.A10G, 400_000, 1, step.Auto, 0}, 1)
		w.load(128, 2000, discard)
		w.share(t, 2*time.Minute)
		before, latency := w.share(t, time.Second), w.worker.Latency
		hinder(w.worker)
		w.share(t, 2*time.Second)
		during := w.share(t, time.Second)
		w.worker.Processor, w.worker.Latency = sim.Socket, latency
		w.share(t, 5*time.Second)
		if after := w.share(t, time.Second); before < 0.1 || during > before/4 || after < 0.1 {
			t.Errorf("workers attended %.2f, then %.2f while %s, then %.2f", before, during, name, after)
		}
	}
}

// gaps is a sink that keeps the longest time between two tokens.
type gaps struct {
	clock         *sim.Clock
	last, longest time.Duration
}

func (g *gaps) Emit(*step.Sample, bool) bool {
	if g.last > 0 {
		g.longest = max(g.longest, g.clock.Now()-g.last)
	}
	g.last = g.clock.Now()
	return false
}

func (*gaps) Finish(step.Finish, error) {}

// Beside one worker that takes next to no time, an offloaded step of an H100 is little but hand-offs.
func TestIdleTimeIsNeverBusyTime(t *testing.T) {
	m, err := shapes.Config("llama-3-8b")
	must(t, err)
	perStep := func(ratio string, throughHost bool, change func(*sim.Overheads)) (busy, waiting, idle, predictionError float64) {
		card, overheads := sim.H100, sim.Published
		change(&overheads)
		card.Overheads = &overheads
		v, err := Simulate(Config{Model: "llama-3-8b", Strategy: "serial", OffloadRatio: ratio, DeviceKVTokens: 8192, MaxModelLen: 256, MaxNumBatchedTokens: 64}, m,
			&sim.Rig{Card: card, DType: step.Float16, Hosts: []sim.Host{{Processor: scaled(sim.Socket, 100), KVBytes: 1 << 30}}, ThroughHost: throughHost})
		must(t, err)
		const steps = 600 // beside which the prompt's step, which may or may not stream, is little
		v.core.Submit(&step.Request{Prompt: distinct(1), Sink: discard}, 1+steps)
		start := v.Now()
		for ran := true; ran; {
			ran, err = v.Step()
			must(t, err)
		}
		times := v.ledger.snapshot()
		if sum, all := times.DeviceBusy+times.DeviceWaiting+times.DeviceIdle, (v.Now() - start).Seconds(); !(math.Abs(sum/all-1) < 0.005) {
			t.Errorf("the accounts have %.4f s of %.4f", sum, all)
		}
		return 1e6 * times.DeviceBusy / steps, 1e6 * times.DeviceWaiting / steps, 1e6 * times.DeviceIdle / steps, times.PredictionError
	}
	const slower = 100 // microseconds, for each wait of the host and for its planning
	for _, c := range []struct {
		name, ratio   string
		throughHost   bool
		waiting, idle float64 // that a slower host adds to a step
	}{
		{"alone", "0", false, 0, 0}, {"ringing", "1", false, 0, 0}, {"through the host", "1", true, 32 * slower, 2 * slower},
	} {
		busy, waiting, idle, _ := perStep(c.ratio, c.throughHost, func(*sim.Overheads) {})
		slowBusy, slowWaiting, slowIdle, predictionError := perStep(c.ratio, c.throughHost, func(o *sim.Overheads) {
			o.Wake += slower * time.Microsecond
			o.Step += slower * time.Microsecond
		})
		t.Logf("%s, predicted: %.0f us busy, %.0f waiting and %.0f idle", c.name, busy, waiting, idle)
		if !(math.Abs(slowBusy-busy) < 10 && math.Abs(slowWaiting-waiting-c.waiting) < 30 && math.Abs(slowIdle-idle-c.idle) < 10 && predictionError < 0.03) {
			t.Errorf("%s: a slower host adds %.0f us busy, %.0f waiting and %.0f idle, and the controller errs by %.3f", c.name, slowBusy-busy, slowWaiting-waiting, slowIdle-idle, predictionError)
		}
	}
}

func TestCalibrationFindsWhatAHandOffCosts(t *testing.T) {
	m, err := shapes.Config("llama-3-8b")
	must(t, err)
	card, o := sim.A10G, sim.Published
	kernel, socket := card.Start+o.GraphGap, sim.Host{Processor: sim.Socket, KVBytes: 1 << 30, Latency: 2 * time.Microsecond}
	for throughHost, want := range map[bool]struct{ handOff, link time.Duration }{
		// Export, ring, await and merge, of which the last two read the host's memory.
		false: {4*kernel + 2*o.BusRead, 2*socket.Latency + o.BusRead*3/2},
		// Export, two readings of the clock and merge. The third's launch comes after the answer.
		true: {4*kernel + o.BusRead, 2*socket.Latency + 2*kernel + o.Wake + o.GraphLaunch},
	} {
		v, err := newSimulation(Config{Model: "llama-3-8b", DeviceKVTokens: 8192, MaxModelLen: 2048, MaxNumBatchedTokens: 256}, m,
			&sim.Rig{Card: card, DType: step.Float16, Hosts: []sim.Host{socket}, ThroughHost: throughHost})
		must(t, err)
		costs, err := v.executor.Calibrate(step.PageID(v.devicePages()))
		must(t, err)
		for name, c := range map[string][2]float64{
			"a hand-off": {costs.Device[step.DeviceHandOff], want.handOff.Seconds()},
			"its byte":   {costs.Device[step.DeviceHandOffByte], 1 / card.Bus},
			"its link":   {costs.Links[0][step.LinkCall], want.link.Seconds()},
		} {
			if !(math.Abs(c[0]/c[1]-1) < 0.3) {
				t.Errorf("through the host: %t: %s takes %.3g s, and is calibrated at %.3g", throughHost, name, c[1], c[0])
			}
		}
	}
}

func TestTheLatencyTargetLimitsOffload(t *testing.T) {
	var running [2]int
	for i, tpot := range []time.Duration{step.NoTPOT, 90 * time.Millisecond} {
		w := newWorld(t, scenario{sim.T4, 6_000, 1, step.Auto, tpot}, 1)
		sinks := make([]gaps, 256)
		for j := range sinks {
			sinks[j].clock = w.clock
			w.core.Submit(&step.Request{Prompt: distinct(500), Sink: &sinks[j]}, 1500)
		}
		for w.core.Stats().GeneratedTokens < 20_000 {
			w.step(t)
		}
		for j := range sinks { // the prompts have been read by now
			sinks[j].longest = 0
		}
		w.share(t, 3*time.Second)
		for j := range sinks {
			if longest := sinks[j].longest; tpot > 0 && longest > tpot*5/2 {
				t.Fatalf("request %d waited %v for a token", j, longest)
			}
		}
		running[i] = w.core.Stats().Running
	}
	if running[1] <= 12 || running[1] >= running[0] {
		t.Errorf("%d sequences run for throughput, and %d within the target; the device holds about 10", running[0], running[1])
	}
}

func TestProbingAVerySlowWorkerIsCheap(t *testing.T) {
	rate := func(strategy step.Strategy) float64 {
		return newWorld(t, scenario{sim.A10G, 400_000, 400, strategy, step.NoTPOT}, 1).throughput(t, 64, 512)
	}
	if ratio := rate(step.Auto) / rate(step.GPUOnly); !(ratio >= 0.97) {
		t.Errorf("auto is predicted to give %.2f of gpu-only", ratio)
	}
}

func TestOnlyFlexRowsAreDelayedWithinALatencyTarget(t *testing.T) {
	if race.Enabled {
		t.Skip("it runs on one goroutine, and the audit is slow")
	}
	rate := func(flex bool) float64 {
		w := newWorld(t, scenario{sim.A10G, 6_000, 10, step.Auto, 0}, 1)
		for i := range 256 {
			w.core.Submit(&step.Request{Prompt: distinct(300), Sink: discard, Flex: flex && i%4 != 0}, 900)
		}
		start := w.clock.Now()
		for w.core.Len() > 0 {
			plan, decision, _ := w.plan()
			report, err := w.executor.Run(plan)
			must(t, err)
			w.conclude(decision, report)
			for _, chunk := range plan.Chunks {
				if plan.Strategy == step.Delayed && chunk.SubBatch == 1 && !chunk.Flex {
					t.Fatalf("request %d was delayed", chunk.Sequence)
				}
			}
		}
		if delayed := w.core.Stats().Steps[step.Delayed] > 0; delayed != flex {
			t.Errorf("flex is %v, and the steps were %v", flex, w.core.Stats().Steps)
		}
		return float64(w.core.Stats().GeneratedTokens) / (w.clock.Now() - start).Seconds()
	}
	if gain := rate(true) / rate(false); !(gain > 1.1) {
		t.Errorf("flex is predicted to give %.2f of the throughput", gain)
	}
}

// Beside a worker at full speed, another is a third as fast, or far away, or small.
func TestPlacementFollowsUnequalWorkers(t *testing.T) {
	if race.Enabled {
		t.Skip("it runs on one goroutine, and the audit is slow")
	}
	for name, c := range map[string]struct {
		slowdown    float64
		latency     time.Duration
		pages       int
		least, most float64 // its share of the workers' pages
	}{
		"equal": {1, 0, 1 << 15, 0.45, 0.55}, "slow": {3, 0, 1 << 15, 0.2, 0.3},
		"distant": {1, 500 * time.Microsecond, 1 << 15, 0.05, 0.35}, "small": {1, 0, 300, 0.1, 0.16},
	} {
		w := newWorld(t, scenario{sim.A10G, 6_000, 1, step.Asymmetric, step.NoTPOT}, 1)
		speed := sim.Socket
		speed.Bytes, speed.FLOPs = speed.Bytes/c.slowdown, speed.FLOPs/c.slowdown
		other := sim.NewWorker(speed, w.clock, w.setup.Layout, c.pages, w.executor.AreaBytes())
		other.Latency += c.latency
		costs, err := executor.MeasureWorker(w.setup, other, w.clock.Now)
		must(t, err)
		place, _, err := w.executor.AddWorker(other)
		must(t, err)
		w.core.Join(place, c.pages)
		w.controller.Join(place, costs)
		w.core.MaxSeqs = 64
		w.load(300, 100, discard)
		var its, all int // summed over the steps, since they swing as answers end together
		for w.core.Stats().Waiting > 0 {
			w.step(t)
			its += w.core.Pools()[2].Active()
			all += w.core.Pools()[1].Active() + w.core.Pools()[2].Active()
		}
		if share := float64(its) / float64(all); !(share >= c.least && share <= c.most) {
			t.Errorf("the %s worker has %.2f of the pages", name, share)
		}
	}
}

// The pool holds every running request, and moving most of them takes as long as a dozen steps. So neither
// waiting for newcomers nor timing gpu-only again and again may use up the gain.
func TestASmallGainSurvivesItsChecks(t *testing.T) {
	if race.Enabled {
		t.Skip("it runs on one goroutine, and the audit is slow")
	}
	rate := func(strategy step.Strategy) float64 {
		return newWorld(t, scenario{sim.A10G, 1_600_000, 0.5, strategy, 0}, 1).throughput(t, 768, 2000)
	}
	if gain := rate(step.Auto) / rate(step.GPUOnly); !(gain >= 1.1) {
		t.Errorf("auto is predicted to give %.3f of gpu-only", gain)
	}
}
