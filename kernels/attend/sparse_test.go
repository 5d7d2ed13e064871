package attend

import (
	"cmp"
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

const sparseTokens = 16 * step.PageTokens

// sparseRig is one layer with sparse attention, and no page of it written.
type sparseRig struct {
	*Runner
	rng   *rand.Rand
	shape *step.Shape
}

func newSparseRig(t *testing.T, isa host.ISA, shape step.Shape, threads int) *sparseRig {
	layout := step.Uniform(shape, 1).Sparse(sparseTokens)
	r := NewRunner(kernels.For(isa), layout, newArena(t, layout, 200), threads)
	r.EnableWeights(math.MaxInt)
	return &sparseRig{Runner: r, rng: rand.New(rand.NewPCG(5, 5)), shape: layout.Shape(0)}
}

// write fills pages as WritePages does, with keys whose mean and spread differ from page to page.
func (r *sparseRig) write(spans []step.Span) {
	halves := make([]uint16, r.shape.As(step.KVFloat16).PageElems())
	for _, span := range spans {
		for _, page := range span.Pages {
			for channel := range slices.Chunk(halves, step.PageTokens) {
				mean, spread := r.rng.Float64()-0.5, 3*r.rng.Float64()
				for i := range channel {
					channel[i] = half.ToFloat16(float32(mean + spread*(r.rng.Float64()-0.5)))
				}
			}
			r.set.ImportPage(r.shape, r.arena.Page(0, page), halves)
			r.Summarise(0, page, 0)
		}
	}
}

func (r *sparseRig) run(qkv step.Rows, queries ...step.Query) step.Rows {
	r.Plan(queries)
	call := Call{QKV: qkv, Out: normal(r.rng, len(qkv.Data)/qkv.Cols, r.shape.PartialCols())}
	runLayer(r.rng, r.Runner, call)
	return call.Out
}

// estimates returns each head's estimate for each candidate, in float64 from the keys.
func estimates(shape *step.Shape, kv []uint16, candidates []step.PageID, row []float32) [][]float64 {
	dim := shape.HeadDim
	key := func(head int, page step.PageID, d, token int) float64 {
		return float64(half.FromFloat16(kv[((int(page)*shape.KVHeads+head/shape.QueriesPerKV())*2*dim+d)*step.PageTokens+token]))
	}
	summary := func(head int, page step.PageID, d int) (mean, deviation float64) {
		var squares float64
		for token := range step.PageTokens {
			k := key(head, page, d, token)
			mean, squares = mean+k/step.PageTokens, squares+k*k/step.PageTokens
		}
		return mean, float64(half.FromFloat16(half.ToFloat16(float32(math.Sqrt(max(0, squares-mean*mean))))))
	}
	among := func(x []float64, i, greatest int) bool {
		return x[i] >= slices.Sorted(slices.Values(x))[len(x)-greatest]
	}
	parts, variances, all := make([][]float64, shape.Heads), make([]float64, shape.Heads), make([][]float64, shape.Heads)
	for head := range parts {
		parts[head] = make([]float64, dim)
		for i := 0; i < 8*dim && len(candidates) > 0; i++ {
			_, deviation := summary(head, candidates[(2*(i/dim)+1)*len(candidates)/16], i%dim)
			part := math.Pow(float64(row[head*dim+i%dim])*deviation, 2) / 8
			parts[head][i%dim] += part
			variances[head] += part
		}
	}
	heads, channels := shape.SharpReads()
	for head := range all {
		sharp, read := among(variances, head, heads), make([]bool, dim)
		for d := range read {
			read[d] = sharp && among(parts[head], d, channels)
		}
		for _, page := range candidates {
			sum, tokens := 0.0, make([]float64, step.PageTokens)
			for d, x := range row[head*dim:][:dim] {
				switch mean, deviation := summary(head, page, d); {
				case read[d]:
					for token := range tokens {
						tokens[token] += float64(x) * key(head, page, d, token)
					}
				case sharp:
					sum += float64(x) * mean
				default:
					sum += float64(x)*mean + math.Abs(float64(x))*deviation/2
				}
			}
			all[head] = append(all[head], (sum+slices.Max(tokens))*min(shape.ScoreScale(), 4/math.Sqrt(variances[head])))
		}
	}
	return all
}

// checkChoice checks the pages that a row chose for a KV head against float64, and returns them as spans.
func (r *sparseRig) checkChoice(t *testing.T, kv []uint16, q step.Query, row []float32, c *choice) (chosen []step.Span) {
	t.Helper()
	group, own := r.shape.QueriesPerKV(), (q.Position+c.row)/step.PageTokens
	var candidates []step.PageID
	for _, span := range q.Spans {
		for i, page := range span.Pages {
			n, taken := span.First/step.PageTokens+i, slices.Contains(c.chosen, page)
			if n > 0 && n <= own-4 {
				candidates = append(candidates, page)
			} else if taken != (n <= own) {
				t.Fatalf("a row in page %d takes page %d: %v", own, n, taken)
			}
			if taken {
				chosen = append(chosen, step.Span{First: n * step.PageTokens, Pages: []step.PageID{page}})
			}
		}
	}
	worth, scores := map[step.PageID]float64{}, estimates(r.shape, kv, candidates, row)
	for head := c.kvHead * group; head < (c.kvHead+1)*group; head++ {
		weights, sum := make([]float64, len(candidates)), 0.0
		for i := range candidates {
			weights[i] = math.Exp(scores[head][i])
			sum += weights[i]
		}
		for i, page := range candidates {
			worth[page] += weights[i] / sum
		}
	}
	slices.SortFunc(candidates, func(a, b step.PageID) int { return cmp.Compare(worth[b], worth[a]) })
	want := min(len(candidates), int(math.Ceil(float64(len(candidates)*(16-5))/float64(own+1-5))))
	taken := slices.DeleteFunc(slices.Clone(candidates), func(page step.PageID) bool { return !slices.Contains(c.chosen, page) })
	if len(taken) != want {
		t.Fatalf("a row in page %d takes %d of %d candidates, want %d", own, len(taken), len(candidates), want)
	}
	for i, page := range taken {
		if !(worth[page] > 0.99*worth[candidates[i]]) { // a summary is rounded to fp16
			t.Fatalf("%+v: the page of rank %d is worth %v, but it took one worth %v", *r.shape, i, worth[candidates[i]], worth[page])
		}
	}
	return chosen
}

// check runs queries that decode, and compares their choices, results and weights with float64.
func (r *sparseRig) check(t *testing.T, queries ...step.Query) {
	t.Helper()
	last, shape := queries[len(queries)-1], r.shape
	qkv := normal(r.rng, last.Row+last.Rows, shape.QKVCols())
	out, kv, weights := r.run(qkv, queries...), asHalves(r.Runner, 0), weightsOf(r.Runner)
	limit := 1e-4
	if shape.Format == step.KVInt8 || shape.BFloat16 {
		limit = 0.03
	}
	for i, q := range queries {
		want := map[step.PageID]float64{}
		for _, c := range r.groups[0].choosers[i].choices {
			row, got := qkv.Row(q.Row+c.row), out.Row(q.Row+c.row)
			chosen := r.checkChoice(t, kv, q, row, &c)
			for head := c.kvHead * shape.QueriesPerKV(); head < (c.kvHead+1)*shape.QueriesPerKV(); head++ {
				exact := oracle(shape, kv, chosen, row, head, 0, q.Position+c.row+1)
				for d, x := range append(slices.Clone(got[head*shape.HeadDim:][:shape.HeadDim]), got[shape.Heads*shape.HeadDim+head]) {
					if float64(x) != exact[d] && !(math.Abs(float64(x)-exact[d]) <= limit) {
						t.Fatalf("%+v: query %d, row %d, head %d, element %d: got %v, want %v", *shape, i, c.row, head, d, x, exact[d])
					}
				}
				for j := 0; j < len(chosen) && c.row == 0; j++ {
					want[chosen[j].Pages[0]] += math.Exp(oracle(shape, kv, chosen[j:j+1], row, head, 0, q.Position+1)[shape.HeadDim] - exact[shape.HeadDim])
				}
			}
		}
		for _, span := range q.Spans {
			for j, got := range take(&weights, len(span.Pages)) {
				if !(math.Abs(float64(got)-want[span.Pages[j]]) <= limit) {
					t.Fatalf("%+v: query %d has a weight of %v, want %v", *shape, i, got, want[span.Pages[j]])
				}
			}
		}
	}
}

func TestSparseRowsReadTheirBestPages(t *testing.T) {
	for _, isa := range host.ISAs() {
		for threads, shape := range map[int]step.Shape{
			1:  {Heads: 2, KVHeads: 2, HeadDim: 16},
			2:  {Heads: 3, KVHeads: 1, HeadDim: 10},
			3:  {Heads: 2, KVHeads: 1, HeadDim: 16, Format: step.KVInt8},
			4:  {Heads: 2, KVHeads: 1, HeadDim: 16, Format: step.KVE4M3},
			5:  {Heads: 1, KVHeads: 1, HeadDim: 16, Format: step.KVE5M2},
			6:  {Heads: 3, KVHeads: 1, HeadDim: 32, BFloat16: true},
			64: {Heads: 4, KVHeads: 2, HeadDim: 16},
			7:  {Heads: 6, KVHeads: 3, HeadDim: 16, Scale: 2},
		} {
			r, pool := newSparseRig(t, isa, shape, threads), kvstore.NewPool(200)
			whole, striped := []step.Span{{Pages: pool.Extend(nil, 78)}}, query(pool, 0, 1, 1900).Spans
			r.write(slices.Concat(whole, striped))
			var queries []step.Query
			var rows int
			for _, q := range []step.Query{
				{Rows: 3, Position: 76*32 - 2, Spans: whole},
				{Rows: 1, Position: 1850, Spans: striped[1:]},
				{Rows: 2, Position: 4000, Spans: striped[:1]},
				{Rows: 1, Position: 4000},
				{Rows: 2, Position: sparseTokens - 1, Spans: []step.Span{{Pages: slices.Concat(whole[0].Pages[:15], pool.Extend(nil, 2))}}},
			} {
				q.Row, q.Decodes, q.Weighs = rows, true, true
				queries, rows = append(queries, q), rows+q.Rows
			}
			r.write([]step.Span{{Pages: queries[4].Spans[0].Pages[15:]}})
			r.check(t, queries...)
		}
	}
}

func TestSummariesFollowPromptsAndRejectedDrafts(t *testing.T) {
	for _, format := range []step.KVFormat{step.KVFloat16, step.KVInt8, step.KVE4M3} {
		r := newSparseRig(t, host.ISAs()[0], step.Shape{Heads: 4, KVHeads: 2, HeadDim: 16, Format: format}, 2)
		spans, position := []step.Span{{Pages: kvstore.NewPool(200).Extend(nil, 50)}}, 300
		r.run(normal(r.rng, position, r.shape.QKVCols()), step.Query{Rows: position, Spans: spans})
		for position < 1400 {
			rows := 1 + r.rng.IntN(step.MaxDecodeRows)
			qkv, accepted := normal(r.rng, rows, r.shape.QKVCols()), 1+r.rng.IntN(rows)
			for i := range qkv.From(accepted).Data {
				qkv.From(accepted).Data[i] += 2
			}
			r.run(qkv, step.Query{Rows: rows, Position: position, Spans: spans, Decodes: true})
			position += accepted
		}
		r.check(t, step.Query{Rows: 8, Position: position, Spans: spans, Decodes: true, Weighs: true})
	}
}

func TestADraftGivesTheRowsOfSingleSteps(t *testing.T) {
	r := newSparseRig(t, host.ISAs()[0], *shape, 1)
	spans := []step.Span{{Pages: kvstore.NewPool(200).Extend(nil, 70)}}
	for _, position := range []int{sparseTokens - 9, 2040} {
		r.write(spans)
		qkv := normal(r.rng, step.MaxDecodeRows, shape.QKVCols())
		together := r.run(qkv, step.Query{Rows: step.MaxDecodeRows, Position: position, Spans: spans, Decodes: true})
		for row := range step.MaxDecodeRows {
			alone := r.run(step.Packed(qkv.Row(row), qkv.Cols), step.Query{Rows: 1, Position: position + row, Spans: spans, Decodes: true})
			if !slices.Equal(alone.Data, together.Row(row)) {
				t.Fatalf("the row at %d differs", position+row)
			}
		}
	}
}

func TestPromptsAndQueriesBeyondTheLimitAreExact(t *testing.T) {
	r := newSparseRig(t, host.ISAs()[0], *shape, 2)
	r.LimitChoosing(60)
	pool := kvstore.NewPool(200)
	queries := decodes(pool.Extend(nil, 40), pool.Extend(nil, 40), pool.Extend(nil, 40))
	queries[1].Decodes, queries[2].Decodes = true, true
	for _, q := range queries {
		r.write(q.Spans)
	}
	call := Call{QKV: normal(r.rng, 3, shape.QKVCols())}
	call.Out = r.run(call.QKV, queries...)
	checkLayer(t, r.Runner, []step.Query{queries[0], queries[2]}, &call)
	if got := len(r.groups[0].choosers); got != 1 {
		t.Errorf("%d queries chose", got)
	}
}

func TestEqualPagesAreChosenInOrder(t *testing.T) {
	for _, score := range []float32{0, -1e20, float32(math.NaN())} {
		chosen, scores := make([]int32, 4), step.Packed(slices.Repeat([]float32{score}, 21), 21)
		(&kernels.Chooser{Set: kernels.For(host.PlainGo)}).Choose(chosen, scores, 1)
		if !slices.Equal(chosen, []int32{0, 1, 2, 3}) {
			t.Errorf("of scores %v it chose %v", score, chosen)
		}
	}
}

func TestCountedReadsAreThoseOfThePlan(t *testing.T) {
	r, pool := newSparseRig(t, host.PlainGo, step.Shape{Heads: 8, KVHeads: 4, HeadDim: 8}, 1), kvstore.NewPool(200)
	for _, q := range []step.Query{{Rows: 5, Position: 2494, Spans: []step.Span{{Pages: pool.Extend(nil, 79)}}}, query(pool, 0, 1, 3000)} {
		q.Decodes = true
		r.Plan([]step.Query{q})
		var counted step.Reads
		for i := range q.Spans {
			counted.Add(r.layout, &q.Spans[i], q.Position, q.Rows, true)
		}
		var read float64
		for _, p := range r.groups[0].pieces {
			read += (float64(step.Held(p.Spans, p.From, p.To)) + 3*float64(p.choices[0].candidates)) / 4
		}
		if !(math.Abs(counted.Tokens-read) <= float64(q.Rows*step.PageTokens)) || counted.Tokens+counted.Skipped != float64(step.Held(q.Spans, 0, q.Position+q.Rows)) {
			t.Errorf("counted %+v, and the plan reads %v", counted, read)
		}
	}
}
