package attend

import (
	"math"
	"math/rand/v2"
	"runtime"
	"slices"
	"testing"

	"github.com/nearkv/nearkv/internal/half"
	"github.com/nearkv/nearkv/internal/host"
	"github.com/nearkv/nearkv/internal/step"
	"github.com/nearkv/nearkv/kernels"
	"github.com/nearkv/nearkv/kvstore"
)

// family returns queries that each continue a prefix of an earlier one, of any
// length. This place lacks some stretches of each, and spans end anywhere.
func family(rng *rand.Rand, pool *kvstore.Pool, count int) (queries []step.Query, rows int) {
	var tables [][]step.PageID // of full pages
	for range count {
		var table []step.PageID
		if len(tables) > 0 && rng.IntN(8) > 0 {
			table = tables[rng.IntN(len(tables))]
			if rng.IntN(3) == 0 {
				table = table[:rng.IntN(len(table)+1)]
			}
		}
		q := step.Query{Row: rows, Rows: []int{1, 1, 1, 1, 1, 2, 5, 35}[rng.IntN(8)], Position: len(table)*step.PageTokens + []int{0, 31, rng.IntN(200)}[rng.IntN(3)]}
		if len(table) == 0 {
			q.Position += 600
		}
		table = slices.Concat(table, pool.Extend(nil, step.PagesFor(q.Position+q.Rows)-len(table)))
		for from := 0; from < len(table); {
			to := min(len(table), from+1+rng.IntN(12))
			if rng.IntN(12) > 0 {
				q.Spans = append(q.Spans, step.Span{First: from * step.PageTokens, Pages: table[from:to]})
			}
			from = to
		}
		tables, queries, rows = append(tables, table[:q.Position/step.PageTokens]), append(queries, q), rows+q.Rows
	}
	return queries, rows
}

func normal(rng *rand.Rand, rows, cols int) step.Rows {
	x := step.Packed(make([]float32, rows*cols), cols)
	for i := range x.Data {
		x.Data[i] = float32(1.5 * rng.NormFloat64())
	}
	return x
}

// oracle returns one head's output and then its log-sum-exp, in float64, over fp16 pages.
func oracle(shape *step.Shape, layer []uint16, spans []step.Span, q []float32, head, from, to int) []float64 {
	dim := shape.HeadDim
	out := make([]float64, dim+1)
	for _, span := range spans {
		for position := max(from, span.First); position < min(to, span.End()); position++ {
			page, token := int(span.Pages[(position-span.First)/step.PageTokens]), position%step.PageTokens
			block := layer[(page*shape.KVHeads+head/shape.QueriesPerKV())*2*step.PageTokens*dim:]
			var score float64
			for d, x := range q[head*dim:][:dim] {
				score += float64(x) * float64(half.FromFloat16(block[d*step.PageTokens+token]))
			}
			weight := math.Exp(score * shape.ScoreScale())
			for d, value := range block[(step.PageTokens+token)*dim:][:dim] {
				out[d] += weight * float64(half.FromFloat16(value))
			}
			out[dim] += weight
		}
	}
	for d := 0; d < dim && out[dim] > 0; d++ {
		out[d] /= out[dim]
	}
	out[dim] = math.Log(out[dim])
	return out
}

// runLayer runs each phase's tasks in a random order.
func runLayer(rng *rand.Rand, runner *Runner, call Call) {
	for call.Phase = range Phases {
		for _, task := range rng.Perm(runner.Tasks(&call)) {
			runner.Run(&call, task, task%len(runner.groups[0].scratch))
		}
	}
}

func newArena(t testing.TB, layout *step.Layout, pages int) *kvstore.Arena {
	arena, err := kvstore.NewArena(layout, pages)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = arena.Close() })
	return arena
}

// fill writes random KV to every page of a layer.
func fill(rng *rand.Rand, r *Runner, layer int) {
	shape := r.layout.Shape(layer)
	size := shape.As(step.KVFloat16).PageElems()
	halves := make([]uint16, size+10_000)
	for i, x := range normal(rng, 1, len(halves)).Data {
		halves[i] = half.ToFloat16(x)
	}
	for page := range r.arena.Pages() {
		r.set.WritePage(shape, r.arena.Page(layer, step.PageID(page)), halves[rng.IntN(10_000):][:size])
	}
}

func TestSharedPagesMatchTheOracle(t *testing.T) {
	const pages = 400
	for _, isa := range host.ISAs() {
		t.Run(isa.String(), func(t *testing.T) {
			rng := rand.New(rand.NewPCG(2, 2))
			for i, c := range []struct {
				group, kvHeads, dim, queries, threads int
				format                                step.KVFormat
			}{
				{1, 2, 16, 12, 1, step.KVFloat16}, {1, 9, 16, 14, 3, step.KVFloat16}, {3, 2, 32, 10, 16, step.KVFloat16},
				{8, 1, 16, 24, 2, step.KVFloat16}, {4, 3, 10, 8, 5, step.KVFloat16},
				{1, 2, 32, 12, 1, step.KVInt8}, {4, 2, 16, 14, 3, step.KVInt8},
				{1, 2, 64, 12, 2, step.KVFloat16}, {4, 2, 32, 10, 3, step.KVFloat16}, // these two in bfloat16
			} {
				shape := step.Shape{Heads: c.group * c.kvHeads, KVHeads: c.kvHeads, HeadDim: c.dim, Format: c.format, BFloat16: i >= 7}
				layout := withWindow(t, shape, 400+rng.IntN(100))
				runner := NewRunner(kernels.For(isa), layout, newArena(t, layout, 2*pages), c.threads)
				stale, _ := family(rng, kvstore.NewPool(pages), c.queries)
				runner.Plan(inBothGroups(stale, pages))
				queries, rows := family(rng, kvstore.NewPool(pages), c.queries)
				queries = inBothGroups(queries, pages)
				runner.Plan(queries)
				for layer := range layout.Layers() {
					if len(runner.groups[layer].sharing.commons) == 0 {
						t.Fatalf("%+v: layer %d shares nothing", c, layer)
					}
					fill(rng, runner, layer)
					call := Call{Layer: layer, QKV: normal(rng, rows, shape.QKVCols()), Out: normal(rng, rows, shape.PartialCols())}
					runLayer(rng, runner, call)
					checkLayer(t, runner, queries, &call)
				}
			}
		})
	}
}

// asHalves returns a layer's pages in fp16.
func asHalves(r *Runner, layer int) []uint16 {
	shape := r.layout.Shape(layer)
	size := shape.As(step.KVFloat16).PageElems()
	kv := make([]uint16, r.arena.Pages()*size)
	for page := range r.arena.Pages() {
		dst, stored := kv[page*size:][:size], r.arena.Page(layer, step.PageID(page))
		r.set.ReadPage(shape, dst, stored)
		if number := shape.Format.Float8(); number != nil {
			for i, code := range host.View[byte](stored) {
				dst[i] = half.ToFloat16(number.Widen(code))
			}
		}
	}
	return kv
}

// checkLayer compares the first and last row of every query with the oracle.
func checkLayer(t *testing.T, r *Runner, queries []step.Query, call *Call) {
	t.Helper()
	shape := r.layout.Shape(call.Layer)
	kv, limit := asHalves(r, call.Layer), 5e-5
	if shape.Format == step.KVInt8 {
		limit = 5e-3 // the oracle reads values rounded to fp16, and the kernel rounds queries to 16 bits
	} else if shape.BFloat16 {
		limit = 0.03
	}
	for _, q := range queries {
		for _, i := range slices.Compact([]int{0, q.Rows - 1}) {
			row := step.Query{Rows: 1, Position: q.Position + i}
			from, to := row.Visible(shape.Window)
			out := call.Out.Row(q.Row + i)
			for head := range shape.Heads {
				got := append(slices.Clone(out[head*shape.HeadDim:][:shape.HeadDim]), out[shape.Heads*shape.HeadDim+head])
				for d, want := range oracle(shape, kv, step.InGroup(q.Spans, r.layout.GroupOf(call.Layer)), call.QKV.Row(q.Row+i), head, from, to) {
					if float64(got[d]) != want && !(math.Abs(float64(got[d])-want) <= limit) {
						t.Fatalf("%+v: layer %d, row %d, head %d, element %d: got %v, want %v", *shape, call.Layer, q.Row+i, head, d, got[d], want)
					}
				}
			}
		}
	}
}

// decodes returns a decode query at the end of each page table.
func decodes(tables ...[]step.PageID) (queries []step.Query) {
	for row, table := range tables {
		queries = append(queries, step.Query{Row: row, Rows: 1, Position: len(table)*step.PageTokens - 2, Spans: []step.Span{{Pages: table}}})
	}
	return queries
}

func TestSharedPagesAreReadOnce(t *testing.T) {
	pool := kvstore.NewPool(200)
	with := func(prefix []step.PageID, pages int) []step.PageID {
		return slices.Concat(prefix, pool.Extend(nil, pages))
	}
	system := with(nil, 10)
	left, right := with(system, 6), with(system, 8)
	for _, c := range []struct {
		name          string
		window, pages int
		queries       []step.Query
	}{
		{"nothing shared", 0, 5 + 7, decodes(with(nil, 5), with(nil, 7))},
		{"one prefix", 0, 10 + 1 + 2 + 3, decodes(with(system, 1), with(system, 2), with(system, 3))},
		{"nested", 0, 10 + 6 + 8 + 4*1 + 2, decodes(with(left, 1), with(right, 1), with(system, 2), with(left, 1), with(right, 1))},
		{"a prefix of a prefix", 0, 10 + 3*1, decodes(with(system, 1), with(system[:5], 1), with(system, 1))},
		{"too short", 0, 2 * (3 + 1), decodes(with(system[:3], 1), with(system[:3], 1))},
		{"at other positions", 0, 11 + 12, decodes(with(system, 1), with(slices.Concat(with(nil, 1), system), 1))},
		// They see pages 2 to 10 and 3 to 11, the first in part. Pages 4 to 9 are read once.
		{"a window", 8 * step.PageTokens, 9 + 9 - 6, decodes(with(system, 1), with(system, 2))},
	} {
		var p plan
		p.build(withWindow(t, *shape, c.window).Shape(1), c.queries, 1)
		var pages int
		for _, piece := range p.pieces {
			pages += step.Held(piece.Spans, piece.From/step.PageTokens*step.PageTokens, step.PagesFor(piece.To)*step.PageTokens) / step.PageTokens
		}
		if pages != c.pages {
			t.Errorf("%s: %d pages are read, want %d", c.name, pages, c.pages)
		}
	}
}

// batch returns 16 decodes that each have shared pages in common, and own more.
func batch(pool *kvstore.Pool, shared, own int) []step.Query {
	prefix, tables := pool.Extend(nil, shared), make([][]step.PageID, 16)
	for i := range tables {
		tables[i] = slices.Concat(prefix, pool.Extend(nil, own))
	}
	return decodes(tables...)
}

func TestABadQuerySpoilsNoOtherSequence(t *testing.T) {
	const pages = 30
	shape := step.Shape{Heads: 1, KVHeads: 1, HeadDim: 16}
	layout := step.Uniform(shape, 1)
	for _, isa := range host.ISAs() {
		rng, queries := rand.New(rand.NewPCG(4, 4)), batch(kvstore.NewPool(pages), minSharedPages, 1)
		runner := NewRunner(kernels.For(isa), layout, newArena(t, layout, pages), 1)
		fill(rng, runner, 0)
		runner.Plan(queries)
		for bad := range queries {
			call := Call{QKV: normal(rng, len(queries), shape.QKVCols()), Out: normal(rng, len(queries), shape.PartialCols())}
			call.QKV.Row(bad)[0] = float32(math.NaN())
			runLayer(rng, runner, call)
			checkLayer(t, runner, slices.Delete(slices.Clone(queries), bad, bad+1), &call)
		}
	}
}

func TestSharedPiecesBalance(t *testing.T) {
	const threads = 8
	var p plan
	p.build(shape, batch(kvstore.NewPool(2000), 1000, 8), threads)
	checkBalance(t, &p, threads)
}

func TestSharingDoesNotAllocate(t *testing.T) {
	const pages = 100
	rng, queries := rand.New(rand.NewPCG(3, 3)), inBothGroups(batch(kvstore.NewPool(pages), 20, 2), pages)
	layout := withWindow(t, *shape, 700)
	runner := NewRunner(kernels.For(host.ISAs()[0]), layout, newArena(t, layout, 2*pages), 2)
	call := Call{QKV: normal(rng, len(queries), shape.QKVCols()), Out: normal(rng, len(queries), shape.PartialCols())}
	allocations := testing.AllocsPerRun(3, func() {
		runner.Plan(queries)
		for call.Phase = range Phases {
			for task := range runner.Tasks(&call) {
				runner.Run(&call, task, 0)
			}
		}
	})
	if allocations != 0 {
		t.Errorf("a step allocates %v times", allocations)
	}
}

func BenchmarkPlan(b *testing.B) {
	const pages = 16 * 264
	for name, shared := range map[string]int{"distinct": 0, "shared": 256} {
		b.Run(name, func(b *testing.B) {
			var p plan
			queries := batch(kvstore.NewPool(pages), shared, 264-shared)
			for b.Loop() {
				p.build(shape, queries, 8)
			}
			b.ReportMetric(float64(b.Elapsed().Nanoseconds())/float64(b.N)/pages, "ns/page")
		})
	}
}

func TestNestedPrefixesTakeBoundedMemory(t *testing.T) {
	layout := step.Uniform(step.Shape{Heads: 64, KVHeads: 8, HeadDim: 128}, 1)
	pages := kvstore.NewPool(256*minSharedPages).Extend(nil, 256*minSharedPages)
	arena := newArena(t, layout, len(pages))
	var queries []step.Query
	for i := range 256 {
		span := step.Span{Pages: pages[:(i+1)*minSharedPages]}
		queries = append(queries, step.Query{Row: i, Rows: 1, Position: span.End(), Spans: []step.Span{span}})
	}
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	NewRunner(kernels.For(host.PlainGo), layout, arena, 2).Plan(queries)
	runtime.ReadMemStats(&after)
	if after.TotalAlloc-before.TotalAlloc > 300<<20 {
		t.Errorf("the plan took %d MiB", (after.TotalAlloc-before.TotalAlloc)>>20)
	}
}
