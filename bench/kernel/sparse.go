package kernel

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"

	"github.com/nearkv/nearkv/internal/step"
	"github.com/nearkv/nearkv/kernels/attend"
	"github.com/nearkv/nearkv/kvstore"
)

// SparseRow is one measurement of sparse attention. Times are medians over the rounds, for one layer of every sequence.
type SparseRow struct {
	Setting
	Sequences    int     `json:"sequences"`
	Context      int     `json:"context_tokens"`
	SparseTokens int     `json:"sparse_attention_tokens"`
	FullMs       float64 `json:"full_ms"`
	WeighedMs    float64 `json:"full_weighed_ms"`
	SparseMs     float64 `json:"sparse_ms"`
}

// measureSparse measures every row of a configuration, and reports each as it ends.
func measureSparse(ctx context.Context, cfg SparseConfig, report func(SparseRow) error) error {
	g, err := newGrid(cfg.Grid)
	err = errors.Join(err, within("--context", maxContext, cfg.Context), checkKVBytes(cfg.KVBytes),
		within("--sparse-attention-tokens", cfg.Context-1, cfg.SparseTokens), step.CheckSparseTokens(cfg.SparseTokens))
	for i := 0; i < len(cfg.HeadDims) && err == nil; i++ {
		err = g.runSparse(ctx, cfg, cfg.HeadDims[i], report)
	}
	return err
}

func (g *grid) runSparse(ctx context.Context, cfg SparseConfig, headDim int, report func(SparseRow) error) (err error) {
	rng, shape := rand.New(rand.NewPCG(1, 1)), g.shape(headDim)
	shape.SparseTokens = cfg.SparseTokens
	sequenceBytes := tokenBytes(shape) * int64(cfg.Context)
	sequences := int((cfg.KVBytes + sequenceBytes - 1) / sequenceBytes)
	if sequences > maxSequences {
		return fmt.Errorf("this takes %d sequences, and the limit is %d: raise --context or lower --kv-memory", sequences, maxSequences)
	}
	pages := poolPages(sequences, cfg.Context)
	if err := fits(int64(pages)*pageBytes(shape), "--context or --kv-memory"); err != nil {
		return err
	}
	arena, err := filledArena(rng, shape, 1, pages)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, arena.Close()) }()
	summaries := g.set.NewSummaries(shape)
	for page := range step.PageID(pages) {
		summaries.Write(arena.Layer(0), page, 0, shape.KVHeads)
	}
	queries := churn(rng, sequences, cfg.Context)
	return g.each(headDim, func(r *rig) error {
		shape.Heads = r.Group * r.KVHeads
		qkv := randomRows(rng, sequences, shape.QKVCols())
		// Each pass drives the last one's pages from the caches.
		seconds, err := r.alternate(ctx,
			r.layer(shape, arena, queries, qkv, step.Query{}),
			r.layer(shape, arena, queries, qkv, step.Query{Weighs: true}),
			r.layer(shape, arena, queries, qkv, step.Query{Decodes: true}))
		if err != nil {
			return err
		}
		return report(SparseRow{
			Setting: r.Setting, Sequences: sequences, Context: cfg.Context, SparseTokens: cfg.SparseTokens,
			FullMs: 1e3 * seconds[0], WeighedMs: 1e3 * seconds[1], SparseMs: 1e3 * seconds[2],
		})
	})
}

// layer returns a pass of all that a worker does for one layer, for queries that ask for what the given one does.
func (r *rig) layer(shape *step.Shape, arena *kvstore.Arena, queries []step.Query, qkv step.Rows, like step.Query) func() {
	queries = slices.Clone(queries)
	for i := range queries {
		queries[i].Weighs, queries[i].Decodes = like.Weighs, like.Decodes
	}
	runner := attend.NewRunner(r.set, step.Uniform(*shape, 1), arena, r.Threads)
	runner.EnableWeights(arena.Pages() * shape.Heads)
	runner.Plan(queries)
	out := step.Packed(make([]float32, len(queries)*shape.PartialCols()), shape.PartialCols())
	return func() {
		for phase := range attend.Phases {
			r.submit(runner, attend.Call{Phase: phase, QKV: qkv, Out: out})
		}
	}
}
