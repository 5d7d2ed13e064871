package scheduler

import (
	"fmt"
	"math/rand/v2"
	"runtime"
	"testing"
	"time"

	"github.com/nearkv/nearkv/device/sim"
	"github.com/nearkv/nearkv/internal/race"
	"github.com/nearkv/nearkv/internal/step"
	"github.com/nearkv/nearkv/model/shapes"
)

// crowd is a simulated engine that has many sequences running, with about 1,000 tokens each.
type crowd struct {
	*Simulation
	crowdLoad
	rng  *rand.Rand
	last *step.Plan

	deciding, executing   time.Duration
	steps, rows, away     int // the rows that decode, and those of them on workers
	ahead                 int // steps that were planned while one ran
	arrivals, allocations uint64
}

type crowdLoad struct {
	name, strategy string
	queued         int     // requests that are kept waiting; with any, sequences end and others start
	decoding       float64 // the least share of the sequences that decode in a step; auto has some take turns
}

var crowdLoads = []crowdLoad{
	{"gpu-only", "gpu-only", 0, 1}, {"auto", "auto", 0, 0.8},
	{"gpu-only-queue", "gpu-only", defaultMaxWaiting, 0.99}, {"auto-queue", "auto", defaultMaxWaiting, 0.95},
}

const (
	crowdSteps  = 256 // that are timed
	crowdOutput = 500 // tokens of a typical answer
)

func newCrowd(tb testing.TB, load crowdLoad, sequences int) *crowd {
	m, err := shapes.Config("llama-3-8b")
	must(tb, err)
	config := Config{
		Model: "llama-3-8b", Strategy: load.strategy, MaxNumSeqs: sequences, MaxNumBatchedTokens: 6 * sequences,
		MaxModelLen: 2048, DeviceKVTokens: 1600 * sequences,
	}
	rig := &sim.Rig{Card: sim.A10G, DType: step.Float16, Seed: 1}
	if load.strategy == "auto" {
		host := sim.Host{Processor: sim.Socket, KVBytes: int64(800*sequences) << 17, Latency: 2 * time.Microsecond}
		rig.Hosts = []sim.Host{host, host}
	}
	v, err := newSimulation(config, m, rig)
	must(tb, err)
	must(tb, v.calibrate())
	v.core.EOS = []step.Token{1, 2, 3}
	c := &crowd{Simulation: v, rng: rand.New(rand.NewPCG(1, 1)), crowdLoad: load}

	warmUp := crowdSteps / 2
	for range sequences {
		if c.queued == 0 {
			c.request(650, 1100)
		} else {
			c.request(750, 1+c.rng.IntN(crowdOutput))
			warmUp = 4 * crowdOutput // until the caches are full
		}
	}
	for c.queued == 0 && (c.core.Stats().Waiting > 0 || c.controller != nil && c.away == 0 && c.steps < crowdOutput) {
		c.step(tb)
	}
	for range warmUp {
		c.step(tb)
	}
	return &crowd{Simulation: v, rng: c.rng, crowdLoad: load}
}

// request submits one whose prompt's length is within a third of the given one.
func (c *crowd) request(prompt, output int) {
	prompt += c.rng.IntN(2*prompt/3) - prompt/3
	c.core.Submit(&step.Request{Prompt: distinct(prompt), Sink: discard}, prompt+output)
}

// step is loop.step, with its parts timed. Requests are submitted on other goroutines, while the device runs.
func (c *crowd) step(tb testing.TB) {
	for ; c.core.Stats().Waiting < c.queued; c.arrivals++ {
		c.request(750, crowdOutput/2+c.rng.IntN(crowdOutput))
	}
	if c.running {
		c.ahead++
	}
	start := time.Now()
	plan, decision, _ := c.plan()
	planned := time.Now()
	err := c.executor.Launch(plan)
	c.deciding, c.executing = c.deciding+planned.Sub(start), c.executing+time.Since(planned)
	if err != nil {
		tb.Fatal(err)
	}
	c.settle(tb)
	c.running, c.decision = true, decision
	if !c.mayPlanAhead() {
		c.settle(tb)
	}
	c.steps++
	c.last = plan
	for i := range plan.Chunks {
		if chunk := &plan.Chunks[i]; chunk.Decodes {
			c.rows++
			if chunk.Offloaded() && !chunk.Streamed {
				c.away++
			}
		}
	}
}

// settle is loop.settle, likewise.
func (c *crowd) settle(tb testing.TB) {
	if !c.running {
		return
	}
	start := time.Now()
	report, err := c.executor.Finish()
	finished := time.Now()
	if err != nil {
		tb.Fatal(err)
	}
	c.running = false
	c.conclude(c.decision, report)
	c.deciding, c.executing = c.deciding+time.Since(finished), c.executing+finished.Sub(start)
}

// run takes the steps that are timed, and checks that they were what they are meant to be.
func (c *crowd) run(tb testing.TB) {
	var before, after runtime.MemStats
	runtime.GC()
	runtime.ReadMemStats(&before)
	for range crowdSteps {
		c.step(tb)
	}
	runtime.ReadMemStats(&after)
	c.allocations = after.Mallocs - before.Mallocs
	var tokens int
	for _, chunk := range c.last.Chunks {
		tokens += chunk.Position + len(chunk.Tokens)
	}
	if context := tokens / len(c.last.Chunks); context < 900 || context > 1400 {
		tb.Errorf("contexts have come to %d tokens", context)
	}
	rows, away := float64(c.rows)/float64(c.steps*c.core.MaxSeqs), float64(c.away)/float64(c.rows)
	if rows < c.decoding || (away > 0.2) != (c.controller != nil) || c.queued > 0 && int(c.arrivals) < c.rows/crowdOutput/2 {
		tb.Errorf("%.3f of the sequences decoded in a step, %.3f of those on workers, and %d arrived", rows, away, c.arrivals)
	}
	// A few buffers grow, when a move is larger than any before it. More sequences have more moves at once.
	if c.queued == 0 && int(c.allocations) > crowdSteps/2*c.core.MaxSeqs/1024 {
		tb.Errorf("%d allocations in %d steps of steady decode", c.allocations, crowdSteps)
	}
}

func TestACrowdDecodesWithoutAllocating(t *testing.T) {
	if race.Enabled {
		t.Skip("the audit allocates")
	}
	for _, load := range crowdLoads[:2] {
		newCrowd(t, load, 1024).run(t)
	}
}

// Emptying and refilling the workers takes this crowd hundreds of steps, and every hiccup of a worker changes
// what is predicted best. The steps span one new timing of gpu-only.
func TestACrowdStaysOffloadedUnderAFullQueue(t *testing.T) {
	if race.Enabled {
		t.Skip("it runs on one goroutine, and the audit is slow")
	}
	const sequences, steps = 1024, 3000
	c := newCrowd(t, crowdLoads[3], sequences)
	moves, low := c.core.Stats().Moves, 0
	for range steps {
		before := c.away
		c.step(t)
		if c.away-before < sequences/3 {
			low++
		}
	}
	moves = c.core.Stats().Moves - moves
	if low > steps/10 || moves > 3*sequences/2 {
		t.Errorf("%d of %d steps had under a third of their rows on workers, and %d sequences moved", low, steps, moves)
	}
}

// BenchmarkStep times all that the engine's loop decides in a step: the plan, the controller's
// choices, the cost model's update, the accounts and the commit. Beside that it times the executor,
// over a device and workers that compute nothing.
func BenchmarkStep(b *testing.B) {
	for _, load := range crowdLoads {
		for _, sequences := range []int{1024, 4096, 10240} {
			b.Run(fmt.Sprintf("%s/%d", load.name, sequences), func(b *testing.B) {
				var sum crowd
				for b.Loop() {
					c := newCrowd(b, load, sequences)
					c.run(b)
					sum.deciding, sum.executing, sum.allocations = sum.deciding+c.deciding, sum.executing+c.executing, sum.allocations+c.allocations
					sum.steps, sum.rows, sum.away = sum.steps+c.steps, sum.rows+c.rows, sum.away+c.away
					sum.ahead += c.ahead
				}
				steps := float64(sum.steps)
				b.ReportMetric(0, "ns/op")
				b.ReportMetric(sum.deciding.Seconds()*1e6/steps, "us/step")
				b.ReportMetric(sum.deciding.Seconds()*1e9/steps/float64(sequences), "ns/sequence")
				b.ReportMetric(sum.executing.Seconds()*1e6/steps, "executor-us/step")
				b.ReportMetric(float64(sum.allocations)/steps, "allocs/step")
				b.ReportMetric(float64(sum.rows)/steps, "rows/step")
				b.ReportMetric(float64(sum.away)/steps, "offloaded/step")
				b.ReportMetric(float64(sum.ahead)/steps, "ahead/step")
			})
		}
	}
}
