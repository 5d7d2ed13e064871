package attend

import (
	"math"
	"slices"

	"github.com/nearkv/nearkv/internal/step"
	"github.com/nearkv/nearkv/kernels"
)

// weighing is the part of a plan that finds the share of attention that each page gets, for queries with Weighs.
type weighing struct {
	weighed   []weighed // in order of row
	tallies   []tally
	traces    []kernels.Trace            // [tally]; Runner.Plan gives them their memory
	weighings []struct{ first, end int } // [task]: its tallies
	sums      int                        // that they take together
}

// weighed is a query with Weighs, in one cache group.
type weighed struct {
	row     int
	spans   []step.Span
	weights []float32 // [page of the spans]
}

// tally turns the running sums of one row, over one part of its context, into weights.
type tally struct {
	query    *weighed
	spans    []step.Span // those that the part reads, which other queries may share
	from, to int
	choices  []choice // as in its piece
	sums     int
}

// EnableWeights has the runner weigh the pages of queries with Weighs, as long as a step's weighed
// pages times heads stay within a limit. The weights of the queries beyond it stay zero.
func (r *Runner) EnableWeights(limit int) { r.weighLimit = limit }

// WeighedPages returns the number of pages in the queries with Weighs.
func (r *Runner) WeighedPages() int { return r.weighedPages }

// ReadWeights writes one for each of those pages, added up over heads and over the layers that have run since Plan.
func (r *Runner) ReadWeights(dst []float32) { clear(dst[copy(dst, r.weights):]) }

func countPages(spans []step.Span) (pages int) {
	for i := range spans {
		pages += len(spans[i].Pages)
	}
	return pages
}

// planWeights clears the weights, and tells each group where its own are.
func (r *Runner) planWeights(queries []step.Query) {
	if r.weighLimit == 0 {
		return
	}
	r.weighedPages = 0
	for i := range queries {
		if queries[i].Weighs {
			r.weighedPages += countPages(queries[i].Spans)
		}
	}
	pages := min(r.weighedPages, r.weighLimit)
	r.weights = sized(r.weights, pages)
	clear(r.weights)
	for i := range r.groups {
		r.groups[i].weighed = r.groups[i].weighed[:0]
	}
	rest, room := r.weights, r.weighLimit
	for _, query := range queries {
		if !query.Weighs {
			continue
		}
		for i := range r.groups {
			spans := step.InGroup(query.Spans, i)
			n := countPages(spans)
			room -= n * r.layout.Groups[i].Heads
			if n > 0 && room >= 0 {
				r.groups[i].weighed = append(r.groups[i].weighed, weighed{row: query.Row, spans: spans, weights: rest[:n]})
				rest = rest[n:]
			}
		}
	}
}

// find returns the weighed query that starts at a row, or nil.
func (w *weighing) find(row int) *weighed {
	i, found := slices.BinarySearchFunc(w.weighed, row, func(q weighed, row int) int { return q.row - row })
	if !found {
		return nil
	}
	return &w.weighed[i]
}

// addTallies adds one for each weighed row of a piece.
func (w *weighing) addTallies(shape *step.Shape, p *piece) {
	p.firstTrace = len(w.traces)
	for i := 0; i < p.Rows && len(w.weighed) > 0; i++ {
		query := w.find(p.row(i))
		if query == nil || step.Held(p.Spans, p.From, p.To) == 0 {
			continue
		}
		t := tally{query: query, spans: p.Spans, choices: p.choices, from: p.From / step.PageTokens * step.PageTokens, to: step.PagesFor(p.To) * step.PageTokens}
		t.sums = step.Held(t.spans, t.from, t.to) / step.PageTokens * shape.Heads
		w.sums += t.sums
		// The parts of a row that chooses are one task, since a page may be in one part for one head, and in another for the next.
		if n := len(w.tallies); t.choices == nil || n == 0 || w.tallies[n-1].query != query {
			w.weighings = append(w.weighings, struct{ first, end int }{n, n})
		}
		w.weighings[len(w.weighings)-1].end++
		w.tallies, w.traces = append(w.tallies, t), append(w.traces, kernels.Trace{Row: i})
	}
	p.endTrace = len(w.traces)
}

// placeSums gives the traces their memory. The groups share it, since one layer runs at a time.
func (r *Runner) placeSums() {
	for i := range r.groups {
		r.sums = slices.Grow(r.sums, r.groups[i].sums)
	}
	for i := range r.groups {
		g, rest := &r.groups[i], r.sums[:cap(r.sums)]
		for j, t := range g.tallies {
			g.traces[j].Sums, rest = rest[:t.sums], rest[t.sums:]
		}
	}
}

// shareFactor turns one head's running sums into shares of its softmax, while their reference stays.
type shareFactor struct{ reference, factor float32 }

// weigh runs a task: it adds the shares of some pages to their weights.
func (w *weighing) weigh(shape *step.Shape, task int, out step.Rows, factors []shareFactor) {
	for i := w.weighings[task].first; i < w.weighings[task].end; i++ {
		t := &w.tallies[i]
		all := shares{sums: w.traces[i].Sums, logSums: out.Row(t.query.row)[shape.Heads*shape.HeadDim:], factors: factors[:shape.Heads]}
		for head := range all.factors {
			factors[head].reference = float32(math.NaN())
		}
		if t.choices == nil {
			t.addHeld(all)
		}
		for kvHead := range t.choices {
			from, to := kvHead*shape.QueriesPerKV(), (kvHead+1)*shape.QueriesPerKV()
			group := shares{sums: all.sums[from:], logSums: all.logSums[from:to], factors: factors[from:to]}
			for n, index := range t.choices[kvHead].indices[t.from/step.PageTokens : t.to/step.PageTokens] {
				t.query.weights[index] += group.next(n * shape.Heads)
			}
		}
	}
}

// addHeld is for a row that reads all its pages.
func (t *tally) addHeld(s shares) {
	spans, weights, at := t.query.spans, t.query.weights, 0
	for _, span := range t.spans {
		for position := max(t.from, span.First); position < min(t.to, span.End()); position += step.PageTokens {
			for position >= spans[0].End() {
				spans, weights = spans[1:], weights[len(spans[0].Pages):]
			}
			weights[(position-spans[0].First)/step.PageTokens] += s.next(at)
			at += len(s.factors)
		}
	}
}

// shares goes through the running sums of some heads, page by page.
type shares struct {
	sums    []kernels.RunningSum
	logSums []float32 // of the row's merged result
	factors []shareFactor
	total   float64 // of the pages so far
}

// next returns the share of the page whose sums start at an index, added up over the heads.
func (s *shares) next(at int) float32 {
	var total float64
	for head, sum := range s.sums[at:][:len(s.factors)] {
		f := &s.factors[head]
		if sum.Reference != f.reference {
			*f = shareFactor{sum.Reference, share(sum.Reference, s.logSums[head])}
		}
		total += float64(sum.Sum * f.factor)
	}
	if !(total > s.total) { // neither rounding nor NaN spoils a weight
		return 0
	}
	page := total - s.total
	s.total = total
	return float32(page)
}

// share returns the part of a softmax that a score, in powers of two, has.
func share(score, logSum float32) float32 {
	if math.IsInf(float64(logSum), -1) {
		return 0
	}
	return float32(math.Exp(float64(score)*math.Ln2 - float64(logSum)))
}
