package attend

import (
	"slices"

	"github.com/nearkv/nearkv/internal/step"
	"github.com/nearkv/nearkv/kernels"
)

// minScoredPages keeps small the part of a task that nothing has prefetched.
const minScoredPages = 32

// choosing is the part of a plan in which rows that decode choose their pages, if the shape has SparseTokens.
// What a row chooses depends only on its own query and position, and on the pages before it.
type choosing struct {
	limit int // see LimitChoosing

	choosers []chooser        // in order of row
	scorers  []kernels.Scorer // [row of those]
	scorings []scoring
	choices  []choice

	// These back the slices of all the above.
	held, chosen []step.PageID
	indices      []int32
	scores       []float32
	spans        []step.Span
}

// chooser is a query whose rows choose.
type chooser struct {
	step.Query
	pages      []step.PageID    // of all its spans
	first, end int              // its last row's candidates among those
	scores     step.Rows        // [row][head], with a column for each candidate
	scorers    []kernels.Scorer // [row]
	choices    []choice         // [row][KV head]
	spans      []step.Span      // likewise: the chosen pages, as if they followed each other
}

// scoring is a task that scores some of a query's candidates, for all of its rows.
type scoring struct {
	*chooser
	from, to int
}

// choice is a task that chooses for one row and KV head.
type choice struct {
	*chooser
	row, kvHead int
	rowPages
	chosen  []step.PageID
	indices []int32 // of those, in the query's pages
}

// rowPages counts one row's pages: the candidates, how many of them it takes, and the pages after them.
type rowPages struct{ candidates, taken, recent int }

// LimitChoosing bounds the rows times pages of a step's queries that choose, for page tables
// that come from another process. The queries beyond it read all their pages.
func (r *Runner) LimitChoosing(limit int) {
	for i := range r.groups {
		r.groups[i].limit = limit
	}
}

// Summarise follows a write to one layer of a page that was not an Append.
func (r *Runner) Summarise(layer int, page step.PageID, thread int) {
	if g := &r.groups[r.layout.GroupOf(layer)]; g.summaries != nil {
		g.summaries[thread].Write(r.arena.Layer(layer), page, 0, r.layout.Shape(layer).KVHeads)
	}
}

func pagesHeld(spans []step.Span, from, to int) int { return step.PagesFor(step.Held(spans, from, to)) }

func (c *chooser) rowPages(shape *step.Shape, row int) rowPages {
	from, to := step.Candidates(c.Position + row)
	candidates := pagesHeld(c.Spans, from, to)
	chosen, all := shape.ChosenShare(c.Position + row)
	return rowPages{candidates, (candidates*chosen + all - 1) / all, pagesHeld(c.Spans, to, c.Position+row+1)}
}

// sized returns n elements of any value, in the same memory if they fit.
func sized[T any](s []T, n int) []T { return slices.Grow(s[:0], n)[:n] }

// take cuts n elements off the front of rest.
func take[T any](rest *[]T, n int) []T {
	front := (*rest)[:n:n]
	*rest = (*rest)[n:]
	return front
}

// findChoosers plans the queries that choose, and takes their spans away, so that they share no pages.
func (p *choosing) findChoosers(shape *step.Shape, queries []step.Query, threads int) {
	p.choosers, p.scorings = p.choosers[:0], p.scorings[:0]
	var held, chosen, scores, rows, rowsTimesPages int
	for i := range queries {
		q := &queries[i]
		if !q.Decodes || !shape.Chooses(q.Position+q.Rows-1) {
			continue
		}
		c := chooser{Query: *q, first: pagesHeld(q.Spans, 0, step.PageTokens)}
		candidates := c.rowPages(shape, q.Rows-1).candidates
		columns := (candidates + kernels.ScoredTogether - 1) / kernels.ScoredTogether * kernels.ScoredTogether
		rowsTimesPages += q.Rows * max(columns, countPages(q.Spans))
		if exceeds(rowsTimesPages, p.limit) {
			break
		}
		c.end, c.scores = c.first+candidates, step.Rows{Stride: columns}
		held, scores, rows = held+countPages(q.Spans), scores+q.Rows*shape.Heads*columns, rows+q.Rows
		for row := range q.Rows {
			n := c.rowPages(shape, row)
			chosen += shape.KVHeads * (c.first + n.taken + n.recent)
		}
		p.choosers = append(p.choosers, c)
		q.Spans = nil
	}
	p.held, p.chosen, p.indices, p.scores = sized(p.held, held), sized(p.chosen, chosen), sized(p.indices, chosen), sized(p.scores, scores)
	p.choices, p.spans = sized(p.choices, rows*shape.KVHeads), sized(p.spans, rows*shape.KVHeads)
	p.scorers = slices.Grow(p.scorers[:cap(p.scorers)], max(0, rows-cap(p.scorers)))[:rows] // keeping their memory
	scored := held
	if threads > 1 {
		scored = max(minScoredPages, held/(threads*piecesPerThread)/kernels.ScoredTogether*kernels.ScoredTogether)
	}
	rest := *p
	for i := range p.choosers {
		c := &p.choosers[i]
		c.layOut(shape, &rest)
		for from := 0; from < c.end-c.first; from += scored {
			p.scorings = append(p.scorings, scoring{c, from, min(from+scored, c.end-c.first)})
		}
	}
}

// layOut takes the chooser's memory from rest.
func (c *chooser) layOut(shape *step.Shape, rest *choosing) {
	c.pages = take(&rest.held, countPages(c.Spans))[:0]
	for i := range c.Spans {
		c.pages = append(c.pages, c.Spans[i].Pages...)
	}
	c.scores.Data = take(&rest.scores, c.Rows*shape.Heads*c.scores.Stride)
	c.choices, c.spans = take(&rest.choices, c.Rows*shape.KVHeads), take(&rest.spans, c.Rows*shape.KVHeads)
	c.scorers = take(&rest.scorers, c.Rows)
	for row := range c.Rows {
		c.scorers[row].Reserve(shape)
		n := c.rowPages(shape, row)
		pages := c.first + n.taken + n.recent
		for kvHead := range shape.KVHeads {
			i, chosen := row*shape.KVHeads+kvHead, take(&rest.chosen, pages)
			c.choices[i] = choice{chooser: c, row: row, kvHead: kvHead, rowPages: n, chosen: chosen, indices: take(&rest.indices, pages)}
			c.spans[i] = step.Span{Pages: chosen}
		}
	}
}

// block returns a row as a piece over its chosen pages. Only the last of them can have tokens that the row does not see.
func (c *chooser) block(shape *step.Shape, row int) piece {
	spans, position := c.spans[row*shape.KVHeads:][:shape.KVHeads], c.Position+row
	last := spans[0].End() - 1
	if step.Held(c.Spans, position, position+1) > 0 {
		last -= step.PageTokens - 1 - position%step.PageTokens
	}
	return piece{
		Piece:   step.Piece{Query: step.Query{Row: c.Row + row, Rows: 1, Position: max(0, last), Spans: spans[:1]}, KVHeads: 1, Scattered: true},
		choices: c.choices[row*shape.KVHeads:][:shape.KVHeads],
	}
}

// span returns the chosen pages as a piece takes them.
func (c *choice) span(shape *step.Shape) []step.Span {
	return c.spans[c.row*shape.KVHeads+c.kvHead:][:1]
}

// prepare sets the scorer of the choice's row.
func (c *choice) prepare(summaries *kernels.Summaries, pages []uint16, qkv step.Rows) {
	if c.candidates > 0 {
		summaries.Prepare(&c.scorers[c.row], pages, c.pages[c.first:][:c.candidates], qkv.Row(c.Row+c.row))
	}
}

func (s *scoring) run(summaries *kernels.Summaries, pages []uint16) {
	scores := step.Rows{Data: s.scores.Data[s.from:], Stride: s.scores.Stride}
	summaries.Score(scores, pages, s.pages[s.first+s.from:s.first+s.to], s.scorers)
}

func (c *choice) run(shape *step.Shape, chooser *kernels.Chooser) {
	if c.taken > 0 {
		scores := c.scores.From(c.row*shape.Heads + c.kvHead*shape.QueriesPerKV())
		scores.Cols = c.candidates
		chooser.Choose(c.indices[c.first:][:c.taken], scores, shape.QueriesPerKV())
	}
	for i := range c.indices {
		switch {
		case i < c.first:
			c.indices[i] = 0
		case i < c.first+c.taken:
			c.indices[i] += int32(c.first)
		default:
			c.indices[i] = int32(i + c.candidates - c.taken)
		}
		c.chosen[i] = c.pages[c.indices[i]]
	}
}
