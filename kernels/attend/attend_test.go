package attend

import (
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/nearkv/nearkv/internal/half"
	"github.com/nearkv/nearkv/internal/host"
	"github.com/nearkv/nearkv/internal/step"
	"github.com/nearkv/nearkv/kernels"
	"github.com/nearkv/nearkv/kvstore"
)

var shape = &step.Shape{Heads: 6, KVHeads: 2, HeadDim: 16}

// withWindow returns two layers of a shape, in two cache groups: one sees everything, and one has the window.
func withWindow(t testing.TB, shape step.Shape, window int) *step.Layout {
	windowed := shape
	windowed.Window = window
	layout, err := step.NewLayout([]step.Shape{shape, windowed})
	if err != nil {
		t.Fatal(err)
	}
	return layout
}

// inBothGroups gives each query's spans to the second group too, in pages that are so much later.
func inBothGroups(queries []step.Query, later step.PageID) []step.Query {
	queries = slices.Clone(queries)
	for i, q := range queries {
		queries[i].Spans = slices.Clone(q.Spans)
		for _, span := range q.Spans {
			span.Group, span.Pages = 1, slices.Clone(span.Pages)
			for j := range span.Pages {
				span.Pages[j] += later
			}
			queries[i].Spans = append(queries[i].Spans, span)
		}
	}
	return queries
}

// query holds every other stretch of 20 pages, as if the rest were in other places.
func query(pool *kvstore.Pool, row, rows, position int) step.Query {
	q := step.Query{Row: row, Rows: rows, Position: position}
	for first := 0; first < position+rows; first += 40 * step.PageTokens {
		q.Spans = append(q.Spans, step.Span{First: first, Pages: pool.Extend(nil, 20)})
	}
	return q
}

func TestSplittingDoesNotChangeTheResult(t *testing.T) {
	const pages, rows = 400, 77
	rng, set, pool := rand.New(rand.NewPCG(1, 1)), kernels.For(host.ISAs()[0]), kvstore.NewPool(pages)
	layout := withWindow(t, *shape, 700)
	arena := newArena(t, layout, 2*pages)
	queries := []step.Query{query(pool, 0, 1, 5700), query(pool, 1, 3, 1900), query(pool, 4, 70, 1850), query(pool, 74, 1, 0), {Row: 75, Rows: 2, Position: 9}}
	queries = inBothGroups(queries, pages)
	qkv := step.Packed(make([]float32, rows*shape.QKVCols()), shape.QKVCols())
	for i := range qkv.Data {
		qkv.Data[i] = float32(2 * rng.NormFloat64())
	}
	for layer := range layout.Layers() {
		for i := range arena.Layer(layer) {
			arena.Layer(layer)[i] = half.ToFloat16(float32(rng.NormFloat64()))
		}
		runner := NewRunner(set, layout, arena, 64)
		runner.Plan(queries)
		call := Call{Layer: layer, QKV: qkv, Out: step.Packed(make([]float32, rows*shape.PartialCols()), shape.PartialCols())}
		for call.Phase = range Phases {
			if runner.Tasks(&call) == 0 && slices.Contains([]Phase{Append, Attend, Merge}, call.Phase) {
				t.Fatalf("phase %d has no task", call.Phase)
			}
			for _, task := range rng.Perm(runner.Tasks(&call)) {
				runner.Run(&call, task, task%64)
			}
		}

		whole, want := set.NewAttention(layout.Shape(layer)), make([]float32, shape.PartialCols())
		for _, q := range queries {
			for i := range q.Rows {
				row := step.Query{Row: q.Row + i, Rows: 1, Position: q.Position + i, Spans: step.InGroup(q.Spans, layer)}
				piece := step.Piece{Query: row, KVHeads: shape.KVHeads, To: math.MaxInt32, Window: layout.Shape(layer).Window}
				whole.Append(arena.Layer(layer), &piece, qkv)
				whole.Attend(step.Packed(want, len(want)), arena.Layer(layer), &piece, qkv)
				for j, got := range call.Out.Row(row.Row) {
					if got != want[j] && !(math.Abs(float64(got-want[j])) <= 2e-5) {
						t.Fatalf("layer %d, row %d, element %d: got %v, want %v", layer, row.Row, j, got, want[j])
					}
				}
			}
		}
	}
}

func TestPiecesBalanceByContextTokens(t *testing.T) {
	const threads = 8
	pool := kvstore.NewPool(4000)
	queries := []step.Query{query(pool, 0, 1, 100_000)}
	for row := 1; row <= 20; row++ {
		queries = append(queries, query(pool, row, 1, 50*row))
	}
	var p plan
	p.build(shape, queries, threads)
	checkBalance(t, &p, threads)
}

func checkBalance(t *testing.T, p *plan, threads int) {
	t.Helper()
	loads := make([]int, threads)
	var total int
	for _, piece := range p.pieces { // the thread that is free first takes the next piece
		idlest := 0
		for thread, load := range loads {
			if load < loads[idlest] {
				idlest = thread
			}
		}
		loads[idlest] += piece.cost
		total += piece.cost
	}
	for _, load := range loads {
		if fair := total / threads; load > fair*11/10 || load < fair*8/10 {
			t.Fatalf("loads are %v, a fair one is %d", loads, fair)
		}
	}
}

func TestADraftIsOneReadOfAsManyHeadsAsFit(t *testing.T) {
	for _, c := range []struct{ heads, kvHeads, rows, wantRows, wantKVHeads int }{
		{128, 8, 1, 1, 8}, {9, 3, 8, 8, 3}, {9, 3, 12, 12, 1}, {16, 8, 8, 8, 4}, {32, 8, 4, 4, 4}, {32, 8, 8, 8, 2}, {32, 8, 512, 24, 1}, {128, 1, 2, 1, 1},
	} {
		rows, kvHeads := blocking(&step.Shape{Heads: c.heads, KVHeads: c.kvHeads}, c.rows)
		if rows != c.wantRows || kvHeads != c.wantKVHeads {
			t.Errorf("%+v: got %d rows of %d KV heads", c, rows, kvHeads)
		}
	}
}
