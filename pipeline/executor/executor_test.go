package executor

import (
	"errors"
	"fmt"
	"math"
	"testing"
	"time"

	"github.com/nearkv/nearkv/device"
	"github.com/nearkv/nearkv/device/cpu"
	"github.com/nearkv/nearkv/internal/host"
	"github.com/nearkv/nearkv/internal/step"
	"github.com/nearkv/nearkv/kernels"
	"github.com/nearkv/nearkv/kernels/attend"
	"github.com/nearkv/nearkv/kvstore"
	"github.com/nearkv/nearkv/model"
	"github.com/nearkv/nearkv/model/testmodel"
)

const testRows = 400

// Each of up to six cache groups has groupPages of a pool.
const groupPages, testPages = 16, 6 * 16

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// localWorker is a worker in this process. It does a request only once that is waited
// for, or is eager, so a result that is used too soon, or a buffer that is reused too soon, shows.
type localWorker struct {
	layout     *step.Layout
	arena      *kvstore.Arena
	runners    [step.Tables]*attend.Runner
	area       []byte
	queue      [64]localRequest
	sent, done step.Ticket
	eager      bool
	rows       int
	failAt     int // layer
	err        error
}

type localRequest struct {
	table, layer  int
	qkv, partials []float32
	pages         []step.PageID
	read, write   []uint16
}

func (w *localWorker) Begin(table int, queries []step.Query) { w.runners[table].Plan(queries) }

func (w *localWorker) send(r localRequest) step.Ticket {
	w.sent++
	w.queue[w.sent%64] = r
	if w.eager {
		_ = w.Wait(w.sent)
	}
	return w.sent
}

func (w *localWorker) ReadWeights(int, []float32) step.Ticket { panic("no chunk has resident pages") }

func (w *localWorker) Attend(table, layer int, qkv, partials []float32) step.Ticket {
	w.rows += len(qkv) / w.layout.Shape(layer).QKVCols()
	return w.send(localRequest{table: table, layer: layer, qkv: qkv, partials: partials})
}

func (w *localWorker) ReadPages(layer int, pages []step.PageID, dst []uint16) step.Ticket {
	return w.send(localRequest{layer: layer, pages: pages, read: dst})
}

func (w *localWorker) WritePages(layer int, pages []step.PageID, src []uint16) step.Ticket {
	return w.send(localRequest{layer: layer, pages: pages, write: src})
}

func (w *localWorker) Wait(ticket step.Ticket) error {
	for ; w.done < ticket && w.err == nil; w.done++ {
		r := &w.queue[(w.done+1)%64]
		if r.layer >= w.failAt {
			w.err = errors.New("lost")
			break
		}
		for i, id := range r.pages {
			if page := w.arena.Page(r.layer, id); r.read != nil {
				copy(r.read[i*len(page):], page)
			} else {
				copy(page, r.write[i*len(page):])
			}
		}
		call := attend.Call{Layer: r.layer, QKV: step.Packed(r.qkv, w.layout.Shape(r.layer).QKVCols()), Out: step.Packed(r.partials, w.layout.Shape(r.layer).PartialCols())}
		for ; call.Phase < attend.Phases && r.qkv != nil; call.Phase++ {
			for task := range w.runners[r.table].Tasks(&call) {
				w.runners[r.table].Run(&call, task, 0)
			}
		}
	}
	return w.err
}

func (w *localWorker) Done(ticket step.Ticket) bool             { return w.done >= ticket || w.err != nil }
func (w *localWorker) Busy() (attending, copying time.Duration) { return 0, 0 }
func (w *localWorker) Hold(bool)                                {}
func (w *localWorker) SuspendSpin(bool)                         {}
func (w *localWorker) Area() []byte                             { return w.area }
func (w *localWorker) Pages() int                               { return testPages }
func (w *localWorker) Err() error                               { return w.err }

func newExecutor(t *testing.T, fixture testmodel.Fixture) (*Executor, []*localWorker) {
	config, err := model.ReadConfig(fixture.Dir)
	must(t, err)
	weights, err := model.Open(fixture.Dir, config)
	must(t, err)
	defer func() { must(t, weights.Close()) }()
	described, err := model.Describe(config, step.Float32, testRows, 4)
	must(t, err)
	dev, err := cpu.Open(described, host.ISAs()[0], make(host.CPUs, 2), false)
	must(t, err)
	t.Cleanup(func() { must(t, dev.Close()) })
	var loadOn device.Device = dev
	if config.Experts.Count > 0 { // those of the last layer stay on the device
		cores, err := cpu.OpenHost(described, host.ISAs()[0], host.AllowedCPUs().Cores()[:1])
		must(t, err)
		t.Cleanup(func() { must(t, cores.Close()) })
		loadOn, err = NewHostExperts(dev, described, cores, model.Splits(config, weights, step.Float32, false)[config.Layers-1], config.Hidden)
		must(t, err)
	}
	m, err := model.Load(t.Context(), loadOn, described, config, weights)
	must(t, err)
	const streamPages = 3
	if m.Delta.Layers > 0 {
		must(t, dev.NewStates(3))
	}
	must(t, dev.NewPages(testPages, streamPages))
	setup := &step.Setup{Layout: m.Layout, MaxRows: testRows, MaxSampled: 4, StreamPages: streamPages, DelayDepth: 1, ExpertsShareCores: true}
	e := New(setup, dev, m, func() time.Duration { return 0 })
	if x, ok := loadOn.(*HostExperts); ok {
		e.HandOffExperts(x)
	}
	var workers []*localWorker
	for range 2 {
		w := &localWorker{layout: m.Layout, failAt: math.MaxInt, area: make([]byte, e.AreaBytes())}
		w.arena, err = kvstore.NewArena(m.Layout, testPages)
		must(t, err)
		t.Cleanup(func() { must(t, w.arena.Close()) })
		for i := range w.runners {
			w.runners[i] = attend.NewRunner(kernels.For(host.ISAs()[0]), m.Layout, w.arena, 1)
		}
		_, _, err = e.AddWorker(w)
		must(t, err)
		workers = append(workers, w)
	}
	return e, workers
}

// threePlacements plans the same tokens three times: on the device, on the
// second worker, and with a page in each place in turn, which differs between cache groups.
func threePlacements(e *Executor, tokens []step.Token, from, to int) *step.Plan {
	plan := &step.Plan{}
	for i, places := range [][]step.Place{{0, 0, 0, 0}, {2, 2, 2, 2}, {1, 0, 2, 1}} {
		chunk := step.Chunk{Sequence: step.SequenceID(i), Position: from, Tokens: tokens[from:to]}
		chunk.States = step.States{From: step.StateID(min(from, 1) * (i + 1)), To: step.StateID(i + 1)}
		chunk.Sampling = &step.Sampling{TopP: 1, Logprobs: true, TopLogprobs: step.MaxTopLogprobs}
		for group := range int32(len(e.setup.Layout.Groups)) {
			for page, place := range places {
				if group == 1 && i == 2 && page == 3 {
					place = step.Device
				}
				id := step.PageID(int(group)*groupPages + 4*i + page)
				chunk.Spans = append(chunk.Spans, step.Span{Place: place, Group: group, First: page * step.PageTokens, Pages: []step.PageID{id}})
			}
		}
		plan.Chunks = append(plan.Chunks, chunk)
	}
	return plan
}

func checkResult(t *testing.T, result step.Result, logits []float32) {
	t.Helper()
	if result.Outcome != step.Done || result.Sample.TopCount == 0 {
		t.Fatalf("got %+v", result)
	}
	testmodel.CheckSample(t, result.Sample, logits, testmodel.Float32Limit)
}

// arrange has the offloaded chunks of threePlacements run under a strategy.
func arrange(plan *step.Plan, strategy step.Strategy) *step.Plan {
	plan.Strategy = strategy
	for i := range plan.Chunks[1:] {
		switch chunk := &plan.Chunks[i+1]; {
		case strategy == step.Stream:
			chunk.Streamed = true
		case len(chunk.Tokens) > 1:
		case strategy == step.Delayed, strategy == step.Symmetric && i == 0:
			chunk.SubBatch = 1
		}
	}
	return plan
}

func run(t *testing.T, e *Executor, plan *step.Plan) []step.Result {
	t.Helper()
	report, err := e.Run(plan)
	must(t, err)
	if (report.Experts > 0) != (e.experts != nil) {
		t.Errorf("the host spent %v on experts", report.Experts)
	}
	return report.Results
}

func TestPlacementAndStrategyDoNotChangeAnAnswer(t *testing.T) {
	for i, fixture := range testmodel.Fixtures(t) {
		for _, strategy := range []step.Strategy{step.Serial, step.Asymmetric, step.Symmetric, step.Delayed, step.Stream} {
			t.Run(fmt.Sprint(fixture.Name, "/", strategy), func(t *testing.T) {
				e, workers := newExecutor(t, fixture)
				workers[0].eager, workers[1].eager = i%2 == 0 || strategy == step.Delayed, strategy == step.Delayed
				from := 0
				for _, to := range []int{20, 21, 64, 65, 66, 95, 96, 97, 106, 107} {
					results := run(t, e, arrange(threePlacements(e, fixture.Tokens, from, to), strategy))
					if len(results) != 3 {
						t.Fatalf("results: %v", results)
					}
					for _, result := range results {
						checkResult(t, result, fixture.Logits[to-1])
					}
					from = to
				}
				// The second worker has all of one sequence, and the other from its third page on.
				layers := e.model.Layout.Layers()
				if strategy == step.Stream {
					layers = 0
				}
				if workers[0].rows != layers*107 || workers[1].rows != layers*(107+107-64) {
					t.Errorf("the workers attended for %d and %d rows", workers[0].rows, workers[1].rows)
				}
			})
		}
	}
}

// With one round a layer, the first layer that shares KV would fetch its pages before its source has stored them.
func TestAStreamedLayerSeesWhatItsSourceStoredInTheSameStep(t *testing.T) {
	fixture := testmodel.Named(t, "gemma4-e")
	e, _ := newExecutor(t, fixture)
	from := 0
	for _, to := range []int{20, 21, 50, 51} {
		plan := arrange(threePlacements(e, fixture.Tokens, from, to), step.Stream)
		plan.Chunks = plan.Chunks[1:2]
		checkResult(t, run(t, e, plan)[0], fixture.Logits[to-1])
		from = to
	}
}

// The workers here are never ready before they are waited for.
func TestDelayedRowsAdvanceALayerInSoManyPasses(t *testing.T) {
	for _, c := range []struct {
		fixture       string
		depth, passes int
		drains        bool
	}{{"qwen3", 1, 3, false}, {"qwen3", 3, 7, false}, {"qwen3", 3, 2, true}, {"gemma4-e", 1, 7, false}, {"gemma4-e", 1, 4, true}} {
		fixture := testmodel.Named(t, c.fixture)
		e, _ := newExecutor(t, fixture)
		e.setup.DelayDepth = c.depth
		run(t, e, threePlacements(e, fixture.Tokens, 0, 97))
		for pass := range c.passes {
			plan, last := arrange(threePlacements(e, fixture.Tokens, 97+pass, 98+pass), step.Delayed), pass == c.passes-1
			if pass > 0 {
				plan.Chunks = plan.Chunks[:1]
			}
			if last && c.drains {
				plan.Strategy = step.GPUOnly
			}
			results := run(t, e, plan)
			if len(results) != 3 || e.Parked() == last {
				t.Fatalf("%+v: pass %d gave %v", c, pass, results)
			}
			for _, result := range results {
				switch {
				case result.Sequence == 0:
					checkResult(t, result, fixture.Logits[97+pass])
				case last:
					checkResult(t, result, fixture.Logits[97])
				case result.Outcome != step.Parked:
					t.Fatalf("%+v: pass %d gave %v", c, pass, result)
				}
			}
		}
	}
}

func TestMovedPagesGiveTheSameAnswer(t *testing.T) {
	fixture := testmodel.Named(t, "mistral")
	e, _ := newExecutor(t, fixture)
	run(t, e, threePlacements(e, fixture.Tokens, 0, 100))
	// The first two sequences change sides while the third decodes.
	plan, after := threePlacements(e, fixture.Tokens, 100, 101), threePlacements(e, fixture.Tokens, 100, 101)
	for i, place := range []step.Place{1, step.Device} {
		from, to := step.Span{Place: plan.Chunks[i].Spans[0].Place}, step.Span{Place: place, Pages: []step.PageID{15, 12, 14, 13}}
		from.Pages = appendRange(from.Pages, 4*i, 4)
		plan.Moves, after.Chunks[i].Spans = append(plan.Moves, step.Move{Sequence: step.SequenceID(i), From: from, To: to}), []step.Span{to}
	}
	plan.Chunks, after.Chunks = plan.Chunks[2:], after.Chunks[:2]
	results := run(t, e, plan)
	checkResult(t, results[0], fixture.Logits[100])
	if len(results) != 3 || results[1].Outcome != step.Done || results[2].Outcome != step.Done {
		t.Fatalf("results: %v", results)
	}
	for _, result := range run(t, e, after) {
		checkResult(t, result, fixture.Logits[100])
	}
}

// A page that one group gives up is saved whole, although another group writes to it in the same step, and in an earlier layer.
func TestASavedPageIsNotOverwrittenByAnotherGroup(t *testing.T) {
	for _, name := range []string{"qwen2", "qwen3"} {
		fixture := testmodel.Named(t, name)
		e, _ := newExecutor(t, fixture)
		chunk := func(spans []step.Span, tokens []step.Token, position int) []step.Chunk {
			return []step.Chunk{{Position: position, Tokens: tokens, Spans: spans, Sampling: &step.Sampling{TopP: 1, Logprobs: true, TopLogprobs: 5}}}
		}
		spans, saved := e.Spans(step.Device, 0, 4), e.Spans(1, 0, 4)
		run(t, e, &step.Plan{Chunks: chunk(spans, fixture.Tokens[:100], 0)})
		swapped := []step.Span{{Pages: spans[1].Pages}, {Group: 1, Pages: spans[0].Pages}}
		run(t, e, &step.Plan{Chunks: chunk(swapped, fixture.Tokens[7:], 0), Saves: []step.Move{{From: spans[0], To: saved[0]}, {From: spans[1], To: saved[1]}}})
		checkResult(t, run(t, e, &step.Plan{Chunks: chunk(saved, fixture.Tokens[100:101], 100)})[0], fixture.Logits[100])
	}
}

func TestALostWorkerFailsOnlyItsOwnChunks(t *testing.T) {
	fixture := testmodel.Named(t, "llama")
	for _, strategy := range []step.Strategy{step.Serial, step.Stream} {
		e, workers := newExecutor(t, fixture)
		workers[0].failAt = 1
		results := run(t, e, arrange(threePlacements(e, fixture.Tokens, 0, 100), strategy))
		checkResult(t, results[0], fixture.Logits[99])
		checkResult(t, results[1], fixture.Logits[99])
		if results[2].Outcome != step.Failed || results[2].Sample != nil {
			t.Errorf("the chunk on the lost worker gave %+v", results[2])
		}
	}
}

func TestADecodeStepDoesNotAllocate(t *testing.T) {
	for _, name := range []string{"qwen3", "qwen3-moe", "qwen3.5-moe", "gemma4-e"} {
		t.Run(name, func(t *testing.T) { checkAllocations(t, testmodel.Named(t, name)) })
	}
}

func checkAllocations(t *testing.T, fixture testmodel.Fixture) {
	e, workers := newExecutor(t, fixture)
	workers[0].eager, workers[1].eager = true, true
	run(t, e, threePlacements(e, fixture.Tokens, 0, 100))
	for strategy := step.Serial; strategy < step.Strategies; strategy++ {
		plan := arrange(threePlacements(e, fixture.Tokens, 100, 101), strategy)
		plan.Chunks[0].Sampling = &step.Sampling{Temperature: 0.8, TopK: 30, TopP: 0.9}
		run(t, e, plan)
		if allocs := testing.AllocsPerRun(20, func() { run(t, e, plan) }); allocs != 0 {
			t.Errorf("%v: %v allocations a step", strategy, allocs)
		}
	}
}

// This device is not autonomous, so each launch waits for the last, and feeds its tokens on the host.
func TestAStepIsFedByTheOneBefore(t *testing.T) {
	fixture := testmodel.Named(t, "qwen3")
	e, _ := newExecutor(t, fixture)
	first := threePlacements(e, fixture.Tokens, 0, 100)
	for i := range first.Chunks { // each draws the fixture's next token, but the second another
		first.Chunks[i].Sampling.Edits = []step.Edit{{Token: fixture.Tokens[100] ^ step.Token(i%2), Penalty: 1, Bias: 1e3}}
	}
	second := arrange(threePlacements(e, make([]step.Token, 101), 100, 101), step.Symmetric)
	for i, source := range []int{2, 0, 2} {
		second.Chunks[i].Fed, second.Chunks[i].Source = true, source
	}
	must(t, e.Launch(first))
	must(t, e.Launch(second))
	for _, position := range []int{99, 100} {
		report, err := e.Finish()
		must(t, err)
		for _, result := range report.Results {
			checkResult(t, result, fixture.Logits[position])
		}
	}
}

// Rows with one token would choose the same experts, and make a batch seem as cheap as one row.
func TestCalibrationRowsHaveDifferentTokens(t *testing.T) {
	e, _ := newExecutor(t, testmodel.Named(t, "llama"))
	seen := map[step.Token]bool{}
	for _, chunk := range e.densePlan(64, 0).Chunks {
		if token := chunk.Tokens[0]; seen[token] || token < 0 || int(token) >= e.model.Vocab {
			t.Fatalf("token %d is repeated, or not in the vocabulary", token)
		}
		seen[chunk.Tokens[0]] = true
	}
}
