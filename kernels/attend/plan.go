package attend

import (
	"cmp"
	"math"
	"slices"

	"github.com/nearkv/nearkv/internal/step"
)

const (
	// piecesPerThread bounds the imbalance: the last piece to start is at most
	// this share of one thread's work.
	piecesPerThread = 4
	// minPieceTokens keeps the cost of setting up and merging a piece small.
	minPieceTokens = 256
	// readVectors is about how many query vectors' arithmetic takes as long as reading a token from memory.
	readVectors = 4
)

// plan is a step's tasks for the layers of one cache group.
type plan struct {
	weighing
	choosing
	sharing  sharing
	appends  []step.Piece
	pieces   []piece // most costly first
	folds    []fold
	merges   [][]fold // each has all the folds of one row
	partials int      // rows of scratch that split and shared pieces write
}

type piece struct {
	step.Piece
	gather  []int // if set, the rows of several queries, which Row and Rows then index
	partial int   // first row of scratch, or direct
	cost    int
	choices []choice // [KV head]; if set, its spans are the pages that its one row chooses

	firstTrace, endTrace int // its part of the plan's traces
}

// row returns the place of the piece's row i in the step.
func (p *piece) row(i int) int {
	if p.gather != nil {
		return p.gather[i]
	}
	return p.Row + i
}

// direct marks a piece that writes the output itself.
const direct = -1

// fold merges a row of scratch into a row of the output.
type fold struct{ row, partial int }

// advance returns the first page boundary at which the spans hold the given
// number of tokens, counted from a position.
func advance(spans []step.Span, from, tokens int) int {
	for i := range spans {
		from = max(from, spans[i].First)
		if here := max(0, spans[i].End()-from); here < tokens {
			tokens -= here
			continue
		}
		return step.PagesFor(from+tokens) * step.PageTokens
	}
	return spans[len(spans)-1].End()
}

// build may change the queries.
func (p *plan) build(shape *step.Shape, queries []step.Query, threads int) {
	p.appends = p.appends[:0]
	p.pieces = p.pieces[:0]
	p.folds = p.folds[:0]
	p.merges = p.merges[:0]
	p.partials = 0
	p.tallies, p.traces, p.weighings, p.sums = p.tallies[:0], p.traces[:0], p.weighings[:0], 0
	for _, query := range queries {
		_, kvHeads := blocking(shape, query.Rows)
		stored := step.Query{Row: query.Row, Rows: query.Rows, Position: query.Position, Spans: query.Stores()}
		for head := 0; head < shape.KVHeads && len(stored.Spans) > 0; head += kvHeads {
			p.appends = append(p.appends, step.Piece{Query: stored, KVHead: head, KVHeads: kvHeads})
		}
	}
	p.findChoosers(shape, queries, threads)
	p.sharing.find(shape, queries)
	total := len(p.chosen) * step.PageTokens * tokenCost(shape, 1, 1)
	for _, query := range p.sharing.own {
		from, to := query.Visible(shape.Window)
		total += step.Held(query.Spans, from, to) * tokenCost(shape, query.Rows, shape.KVHeads)
	}
	for _, c := range p.sharing.commons {
		total += step.Held(c.spans, 0, math.MaxInt) * tokenCost(shape, len(c.rows), shape.KVHeads)
	}
	limit := total + 1
	if threads > 1 {
		limit = total/(threads*piecesPerThread) + 1
	}
	choosers := p.choosers
	for i, query := range queries {
		if len(choosers) > 0 && choosers[0].Row == query.Row {
			for row := range query.Rows {
				p.split(shape, choosers[0].block(shape, row), limit)
			}
			choosers = choosers[1:]
			continue
		}
		rows, kvHeads := blocking(shape, query.Rows)
		for row := 0; row < query.Rows; row += rows {
			block := step.Query{Row: query.Row + row, Rows: min(rows, query.Rows-row), Position: query.Position + row, Spans: p.sharing.own[i].Spans}
			p.split(shape, piece{Piece: step.Piece{Query: block, KVHeads: kvHeads, Window: shape.Window}}, limit)
		}
	}
	for _, c := range p.sharing.commons {
		most, kvHeads := blocking(shape, len(c.rows))
		blocks := (len(c.rows) + most - 1) / most
		for i := range blocks {
			// Rows that stand after the last page, with no window, see all of every page.
			rows := c.rows[i*len(c.rows)/blocks : (i+1)*len(c.rows)/blocks]
			block := step.Query{Rows: len(rows), Position: c.spans[len(c.spans)-1].End(), Spans: c.spans}
			p.split(shape, piece{Piece: step.Piece{Query: block, KVHeads: kvHeads}, gather: rows}, limit)
		}
	}
	slices.SortFunc(p.pieces, func(a, b piece) int { return cmp.Compare(b.cost, a.cost) })
	slices.SortFunc(p.folds, func(a, b fold) int { return cmp.Or(a.row-b.row, a.partial-b.partial) })
	for from, to := 0, 1; to <= len(p.folds); to++ {
		if to == len(p.folds) || p.folds[to].row != p.folds[from].row {
			p.merges = append(p.merges, p.folds[from:to])
			from = to
		}
	}
}

// blocking returns how many of some rows, and how many KV heads, a piece takes.
// Its state must fit the cache. Within that it takes all the rows that it can, so that KV is read once,
// and then all the KV heads, so that it reads long runs of each page. kvHeads divides the shape's.
func blocking(shape *step.Shape, rows int) (blockRows, kvHeads int) {
	if rows <= 1 {
		return rows, shape.KVHeads
	}
	blockRows = min(rows, max(1, step.PieceVectors/shape.QueriesPerKV()))
	kvHeads = min(shape.KVHeads, max(1, step.PieceVectors/(blockRows*shape.QueriesPerKV())))
	for shape.KVHeads%kvHeads != 0 {
		kvHeads--
	}
	return blockRows, kvHeads
}

// tokenCost returns the cost of one context token, in units of one query vector's arithmetic.
func tokenCost(shape *step.Shape, rows, kvHeads int) int {
	return max(rows*shape.QueriesPerKV(), readVectors) * kvHeads
}

// split adds the pieces of a block of rows, cut along the context until none costs much over limit.
func (p *plan) split(shape *step.Shape, block piece, limit int) {
	from, end := block.Visible(block.Window)
	tokens, cost := step.Held(block.Spans, from, end), tokenCost(shape, block.Rows, block.KVHeads)
	parts := max(1, min((tokens*cost+limit-1)/limit, tokens/minPieceTokens))
	for part := range parts {
		block.From = from
		block.To = end
		block.partial = direct
		if part < parts-1 {
			block.To = advance(block.Spans, from, step.Held(block.Spans, from, end)/(parts-part))
		}
		if part < parts-1 || block.gather != nil {
			block.partial = p.partials
			for i := range block.Rows {
				p.folds = append(p.folds, fold{row: block.row(i), partial: p.partials + i})
			}
			p.partials += block.Rows
		}
		p.addTallies(shape, &block)
		block.cost = step.Held(block.Spans, from, block.To) * cost
		for block.KVHead = 0; block.KVHead < shape.KVHeads; block.KVHead += block.KVHeads {
			if block.choices != nil {
				block.Spans = block.choices[block.KVHead].span(shape)
			}
			p.pieces = append(p.pieces, block)
		}
		from = block.To
	}
}
