package attend

import (
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/nearkv/nearkv/internal/host"
	"github.com/nearkv/nearkv/internal/step"
	"github.com/nearkv/nearkv/kernels"
	"github.com/nearkv/nearkv/kvstore"
)

// wantWeights adds one layer's shares to weights, in float64.
func wantWeights(weights []float64, r *Runner, queries []step.Query, call *Call) {
	shape, group, kv := r.layout.Shape(call.Layer), r.layout.GroupOf(call.Layer), asHalves(r, call.Layer)
	for _, q := range queries {
		from, to := step.FirstVisible(q.Position, shape.Window), q.Position+1
		for head := 0; head < shape.Heads && q.Weighs; head++ {
			logSum := func(from, to int) float64 {
				return oracle(shape, kv, step.InGroup(q.Spans, group), call.QKV.Row(q.Row), head, from, to)[shape.HeadDim]
			}
			all, rest := logSum(from, to), weights
			for _, span := range q.Spans {
				for i := range span.Pages {
					if start := span.First + i*step.PageTokens; int(span.Group) == group && !math.IsInf(all, -1) {
						rest[i] += math.Exp(logSum(max(from, start), min(to, start+step.PageTokens)) - all)
					}
				}
				rest = rest[len(span.Pages):]
			}
		}
		if q.Weighs {
			weights = weights[countPages(q.Spans):]
		}
	}
}

func weightsOf(r *Runner) []float32 {
	weights := slices.Repeat([]float32{9}, r.WeighedPages())
	r.ReadWeights(weights)
	return weights
}

func TestWeightsMatchTheOracle(t *testing.T) {
	const pages = 200
	for _, isa := range host.ISAs() {
		rng := rand.New(rand.NewPCG(3, 3))
		for _, c := range []struct {
			shape   step.Shape
			threads int
			limit   float64
		}{
			{step.Shape{Heads: 2, KVHeads: 2, HeadDim: 16}, 1, 1e-5},
			{step.Shape{Heads: 8, KVHeads: 2, HeadDim: 16}, 16, 2e-5},
			{step.Shape{Heads: 4, KVHeads: 2, HeadDim: 16, Format: step.KVInt8}, 3, 2e-3},
			{step.Shape{Heads: 4, KVHeads: 1, HeadDim: 32, BFloat16: true}, 3, 0.02},
		} {
			layout := withWindow(t, c.shape, 300)
			runner := NewRunner(kernels.For(isa), layout, newArena(t, layout, 2*pages), c.threads)
			runner.EnableWeights(math.MaxInt)
			for range 2 { // a plan starts from zero
				queries, rows := family(rng, kvstore.NewPool(pages), 8)
				for i := range queries {
					queries[i].Weighs = i%4 != 1
				}
				queries = inBothGroups(queries, pages)
				runner.Plan(queries)
				want := make([]float64, runner.WeighedPages())
				for _, layer := range []int{0, 1, 0} {
					fill(rng, runner, layer)
					call := Call{Layer: layer, QKV: normal(rng, rows, c.shape.QKVCols()), Out: normal(rng, rows, c.shape.PartialCols())}
					runLayer(rng, runner, call)
					wantWeights(want, runner, queries, &call)
				}
				for i, got := range weightsOf(runner) {
					if !(math.Abs(float64(got)-want[i]) <= c.limit) {
						t.Fatalf("%v, %+v: weight %d is %v, want %v", isa, c, i, got, want[i])
					}
				}
			}
		}
	}
}

func TestQueriesBeyondTheLimitAreNotWeighed(t *testing.T) {
	rng, layout := rand.New(rand.NewPCG(4, 4)), step.Uniform(*shape, 1)
	runner := NewRunner(kernels.For(host.ISAs()[0]), layout, newArena(t, layout, 6), 1)
	runner.EnableWeights(5 * shape.Heads)
	queries := decodes([]step.PageID{0, 1, 2}, []step.PageID{3, 4, 5})
	queries[0].Weighs, queries[1].Weighs = true, true
	runner.Plan(queries)
	fill(rng, runner, 0)
	runLayer(rng, runner, Call{QKV: normal(rng, 2, shape.QKVCols()), Out: normal(rng, 2, shape.PartialCols())})
	if w := weightsOf(runner); len(w) != 6 || !(slices.Min(w[:3]) > 0) || slices.Max(w[3:]) != 0 {
		t.Errorf("weights %v", w)
	}
}
