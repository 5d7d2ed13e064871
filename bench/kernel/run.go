package kernel

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"

	"github.com/nearkv/nearkv/internal/host"
	"github.com/nearkv/nearkv/internal/step"
	"github.com/nearkv/nearkv/kernels"
	"github.com/nearkv/nearkv/kvstore"
)

const (
	readTaskElems = 1 << 20
	maxSequences  = 1 << 16
	maxContext    = 1 << 20
	maxPositions  = 64
)

// readDistances are the prefetch distances, in bytes, that the plain read tries. The fastest counts.
var readDistances = [...]int{0, 768, 4 << 10}

// Row is one measurement. Rates are medians over the rounds, in 10^9 bytes or operations a second.
type Row struct {
	Setting
	Context   int `json:"context_tokens"`
	Positions int `json:"positions"`
	// OverOne is a pass's time over that of a pass with one position, from the same rounds.
	OverOne  float64 `json:"time_over_one_position"`
	KVBytes  int64   `json:"kv_bytes"`
	KVRate   float64 `json:"kv_gb_per_s"`
	ReadRate float64 `json:"read_gb_per_s"`
	Rate     float64 `json:"gflop_per_s"`
	PeakRate float64 `json:"fma_peak_gflop_per_s"`
	// TokenRate counts context tokens of one layer. An 8-bit row also has it for fp16, from the same rounds.
	TokenRate        float64 `json:"tokens_per_s"`
	Float16TokenRate float64 `json:"fp16_tokens_per_s,omitempty"`
	Float16KVBytes   int64   `json:"fp16_kv_bytes,omitempty"` // of the same tokens
}

// measureRows measures every row of a configuration, and reports each as it ends.
func measureRows(ctx context.Context, cfg Config, report func(Row) error) error {
	g, err := newGrid(cfg.Grid)
	err = errors.Join(err, within("--context", maxContext, cfg.Context), checkKVBytes(cfg.KVBytes))
	if err == nil {
		err = within("--positions", min(maxPositions, cfg.Context), cfg.Positions...)
	}
	if err != nil {
		return err
	}
	for _, headDim := range cfg.HeadDims {
		if err := g.runHeadDim(ctx, cfg, headDim, report); err != nil {
			return err
		}
	}
	return nil
}

func checkKVBytes(size int64) error {
	if size < 1 {
		return errors.New("--kv-memory must be above 0")
	}
	return fits(size, "--kv-memory")
}

func (g *grid) runHeadDim(ctx context.Context, cfg Config, headDim int, report func(Row) error) (err error) {
	rng, shape := rand.New(rand.NewPCG(1, 1)), g.shape(headDim)
	shape.Format, err = step.ParseKVFormat(cfg.KVCacheDType)
	if err != nil {
		return err
	}
	sequenceBytes := tokenBytes(shape) * int64(cfg.Context)
	sequences := int((cfg.KVBytes + sequenceBytes - 1) / sequenceBytes)
	if sequences > maxSequences {
		return fmt.Errorf("this takes %d sequences, and the limit is %d: raise --context or lower --kv-memory", sequences, maxSequences)
	}
	pages, float16 := poolPages(sequences, cfg.Context), shape.As(step.KVFloat16)
	size := int64(pages) * pageBytes(shape)
	if shape.Format != step.KVFloat16 {
		size += int64(pages) * pageBytes(float16)
	}
	if err := fits(size, "--context or --kv-memory"); err != nil {
		return err
	}
	b := bench{shape: shape, context: cfg.Context, queries: churn(rng, sequences, cfg.Context)}
	b.arena, err = filledArena(rng, float16, 1, pages)
	if err != nil {
		return err
	}
	defer func(arena *kvstore.Arena) { err = errors.Join(err, arena.Close()) }(b.arena)
	if shape.Format != step.KVFloat16 {
		b.float16 = b.arena
		b.arena, err = kvstore.NewArena(step.Uniform(*shape, 1), pages)
		if err != nil {
			return err
		}
		defer func() { err = errors.Join(err, b.arena.Close()) }()
		for page := range step.PageID(pages) {
			g.set.ImportPage(shape, b.arena.Page(0, page), b.float16.Page(0, page))
		}
	}
	return g.each(headDim, func(r *rig) error {
		shape.Heads = r.Group * r.KVHeads
		for _, positions := range cfg.Positions {
			// The rows, and the outputs of two passes.
			err := fits(12*int64(sequences*positions)*int64(shape.QKVCols()), "--positions or --kv-memory")
			if err != nil {
				return err
			}
			row, err := b.measure(ctx, r, positions, randomRows(rng, sequences*positions, shape.QKVCols()))
			if err == nil {
				err = report(row)
			}
			if err != nil {
				return err
			}
		}
		return nil
	})
}

type bench struct {
	shape   *step.Shape
	arena   *kvstore.Arena
	float16 *kvstore.Arena // the same pages, if the arena has another format
	context int
	queries []step.Query
}

func (b *bench) measure(ctx context.Context, r *rig, positions int, qkv step.Rows) (Row, error) {
	tokens, queries := len(b.queries)*b.context, lastRows(b.queries, positions)
	row := Row{Setting: r.Setting, Context: b.context, Positions: positions, OverOne: 1, KVBytes: int64(tokens) * tokenBytes(b.shape)}
	own, out := r.attention(b.shape, b.arena, queries, qkv)
	work := operations(b.shape, positions*tokens-len(queries)*positions*(positions-1)/2) // no row sees a later one
	peak, done := r.multiplyAdds(work)
	float16, one := func() {}, func() {}
	if positions > 1 {
		one, _ = r.attention(b.shape, b.arena, b.queries, qkv)
	}
	if shape := b.shape.As(step.KVFloat16); b.float16 != nil {
		float16, _ = r.attention(shape, b.float16, queries, qkv)
		row.KVDType, row.Float16KVBytes = b.shape.Format.String(), int64(tokens)*tokenBytes(shape)
	}
	passes, memory := []func(){own, peak, float16, one}, host.View[float32](b.arena.Layer(0))[:row.KVBytes/4]
	for _, distance := range readDistances {
		passes = append(passes, func() {
			r.team.Submit(func(task, _ int) {
				r.set.Read(memory[task*readTaskElems:min(len(memory), (task+1)*readTaskElems)], distance)
			}, (len(memory)+readTaskElems-1)/readTaskElems)
		})
	}
	seconds, err := r.alternate(ctx, passes...)
	if err != nil {
		return row, err
	}
	row.KVRate, row.ReadRate = giga(row.KVBytes, seconds[0]), giga(row.KVBytes, slices.Min(seconds[4:]))
	row.Rate, row.PeakRate = giga(work, seconds[0]), giga(done.Load(), seconds[1])
	row.TokenRate = float64(tokens) / seconds[0]
	if b.float16 != nil {
		row.Float16TokenRate = float64(tokens) / seconds[2]
	}
	if positions > 1 {
		row.OverOne = seconds[0] / seconds[3]
	}
	return row, b.check(r, queries, out, qkv)
}

// lastRows returns queries for the last so many positions of the sequences that some queries decode.
func lastRows(decodes []step.Query, rows int) []step.Query {
	queries := make([]step.Query, len(decodes))
	for i, q := range decodes {
		queries[i] = step.Query{Row: i * rows, Rows: rows, Position: q.Position + 1 - rows, Spans: q.Spans}
	}
	return queries
}

// check recomputes one KV head of one row of each sequence, whole and without rounding: the last one's in plain Go.
func (b *bench) check(r *rig, queries []step.Query, out, qkv step.Rows) error {
	exact := *b.shape
	exact.BFloat16 = false
	attention, want := r.set.NewAttention(&exact), make([]float32, exact.PartialCols())
	for i, query := range queries {
		row := i % query.Rows
		query.Row, query.Rows, query.Position = query.Row+row, 1, query.Position+row
		if i == len(b.queries)-1 {
			attention = kernels.For(host.PlainGo).NewAttention(&exact)
		}
		copy(want, out.Row(query.Row))
		piece := step.Piece{Query: query, KVHead: i % r.KVHeads, KVHeads: 1, To: query.Position + 1}
		attention.Attend(step.Packed(want, len(want)), b.arena.Layer(0), &piece, qkv)
		if err := agree("the "+r.ISA+" kernel", b.shape, out.Row(query.Row), want); err != nil {
			return err
		}
	}
	return nil
}

func giga(n int64, seconds float64) float64 { return float64(n) / seconds / 1e9 }
