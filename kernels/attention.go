package kernels

import (
	"math"
	"math/bits"

	"github.com/nearkv/nearkv/internal/host"
	"github.com/nearkv/nearkv/internal/step"
)

// A query vector's state, in float32 elements. Scores are in powers of two.
const (
	stateSum    = 0  // sum of 2^(score - reference), spread over up to 16 lanes
	stateMax    = 16 // the reference: a score near the highest so far
	stateValues = 32 // [dim]: the values, weighted likewise

	noScore = -1e30 // the reference before any token; finite, so that differences are never NaN
)

// attendKernel advances the online softmax of a few query vectors over one
// block: a KV head's share of a page.
//
//	q       as reader.packQuery lays them out, scaled so that scores are in powers of two
//	state   [rows][stateValues+dim]
//	scores  scratch, of the size that blockFormat.exact asks for
//	masks   [rows]: a bit for each token that the row sees; nil if all see all
//	first, tokens: the range of tokens that any row sees
//	ahead, pace: prefetch from ahead, pace bytes for each cache line read
type attendKernel func(q, state, scores *float32, block *uint16, dim int, masks *uint32, first, tokens int, ahead *uint16, pace int)

// reader is a way of attending to blocks.
type reader struct {
	kernels []attendKernel // [rows-1]
	widened widenedKernels // may be empty
	// packQuery writes query*scale as one row of a tile, which takes height*dim elements.
	packQuery func(tile []float32, row, height int, query []float32, scale float32)
	// A state's values over its sum, times valueScale, are the output. The sum is too small by a factor of e^logSumScale.
	valueScale  float32
	logSumScale float64
}

// Attention is one thread's scratch for paged grouped-query attention.
type Attention struct {
	set    *Set
	shape  *step.Shape
	format blockFormat

	blockElems, pageStride int     // as the shape says
	scale                  float32 // gives scores in powers of two
	// reader is one of the other two, for the current piece.
	reader, exact, rounded reader

	q, state, scores []float32
	terms            []float32   // [dim]: a query times a key
	sums             []float32   // [query vector]: its output's factor, and its log-sum-exp
	masks            []uint32    // [query vector of one KV head]
	tiles            []queryTile // of the current piece
	next             *step.Piece // see Expect
	traces           []Trace     // see Trace
}

// NewAttention returns scratch for one thread.
func (s *Set) NewAttention(shape *step.Shape) *Attention {
	format := s.blockFormat(shape)
	exact, scratch := format.exact()
	vectors := max(step.PieceVectors, shape.Heads)
	return &Attention{
		set: s, shape: shape, format: format, exact: exact, rounded: s.roundedReader(shape),
		blockElems: shape.BlockElems(), pageStride: shape.PageStride(), scale: float32(math.Log2E * shape.ScoreScale()),
		q:      aligned(vectors * shape.HeadDim),
		state:  aligned(vectors * (stateValues + shape.HeadDim)),
		scores: aligned(scratch),
		terms:  aligned(shape.HeadDim),
		sums:   make([]float32, 2*vectors),
		masks:  make([]uint32, vectors),
		tiles:  make([]queryTile, 0, ceilDiv(vectors, 3)),
	}
}

// Append stores the keys and values of the piece's rows, for its KV heads, in
// the pages of one layer. Rows outside the piece's spans belong to another place.
func (a *Attention) Append(layer []uint16, piece *step.Piece, qkv step.Rows) {
	shape, dim := a.shape, a.shape.HeadDim
	for _, span := range piece.Spans {
		end := min(piece.Position+piece.Rows, span.End())
		for position := max(piece.Position, span.First); position < end; {
			page, token := span.Pages[(position-span.First)/step.PageTokens], position%step.PageTokens
			rows, tokens := qkv.From(piece.Row+position-piece.Position), min(end-position, step.PageTokens-token)
			for head := piece.KVHead; head < piece.KVHead+piece.KVHeads; head++ {
				if head+1 < piece.KVHead+piece.KVHeads { // even one key touches every line of the keys
					next := host.View[float32](a.block(layer, page, head+1))
					a.set.fetch(next[:len(next)/2])
				}
				a.format.store(a.block(layer, page, head), token, tokens, rows, (shape.Heads+head)*dim, (shape.Heads+shape.KVHeads+head)*dim)
			}
			position += tokens
		}
	}
}

func (a *Attention) block(layer []uint16, page step.PageID, head int) []uint16 {
	size := a.blockElems
	return layer[int(page)*a.pageStride+head*size:][:size]
}

// Expect names the piece that is likely to follow the next one, over the same pages and rows, so that
// its start can be fetched in time. That matters when contexts are short.
func (a *Attention) Expect(piece *step.Piece) { a.next = piece }

// pieceRows finds a piece's rows in a QKV matrix.
type pieceRows struct {
	step.Rows
	first  int
	listed []int // if set, they are these, and not consecutive
}

func (r pieceRows) row(i int) []float32 {
	if r.listed != nil {
		return r.Row(r.listed[i])
	}
	return r.Row(r.first + i)
}

// Attend computes a piece over the pages of one layer. It writes the piece's
// heads of the first piece.Rows rows of out, laid out as Shape.PartialCols says.
func (a *Attention) Attend(out step.Rows, layer []uint16, piece *step.Piece, qkv step.Rows) {
	a.AttendRows(out, layer, piece, qkv, nil)
}

// AttendRows is Attend for a piece whose rows are the listed ones of qkv, unless the list is nil.
func (a *Attention) AttendRows(out step.Rows, layer []uint16, piece *step.Piece, qkv step.Rows, listed []int) {
	rows := pieceRows{Rows: qkv, first: piece.Row, listed: listed}
	round := a.worthRounding(piece, rows)
	if round {
		a.reader = a.rounded
		a.pass(out, layer, piece, rows)
	}
	if !round || a.metOutlier(piece) {
		a.reader = a.exact
		a.pass(out, layer, piece, rows)
	}
	a.end(out, piece)
	a.next, a.traces = nil, nil
}

// pass computes the states of a piece's query vectors with the current reader. It only prefetches out.
func (a *Attention) pass(out step.Rows, layer []uint16, piece *step.Piece, qkv pieceRows) {
	vectors := piece.Rows * a.shape.QueriesPerKV()
	a.cut(vectors)
	if piece.Scattered {
		a.prefetchWithin()
	}
	a.begin(piece, qkv)
	last := piece.KVHead + piece.KVHeads - 1
	for n, pages := 0, walk(piece); pages.more(); n++ {
		page, masked := pages.page(), a.mask(piece, pages.start())
		pages.advance()
		for head := piece.KVHead; head <= last; head++ {
			ahead := a.block(layer, page, min(head+1, last))
			switch {
			case head == last && pages.more():
				ahead = a.block(layer, pages.page(), piece.KVHead)
			case head == last && a.next != nil:
				if next := walk(a.next); next.more() {
					ahead = a.block(layer, next.page(), a.next.KVHead)
				}
			}
			if !pages.more() && piece.Rows == 1 {
				a.fetchVectors(out, qkv.Rows, head)
			}
			a.attendBlock(a.block(layer, page, head), ahead, (head-piece.KVHead)*vectors, masked)
		}
		if len(a.traces) > 0 {
			a.trace(piece, n)
		}
	}
}

// fetchVectors fetches one KV head's share of a row of output, and of the next piece's queries.
func (a *Attention) fetchVectors(out, qkv step.Rows, head int) {
	size := a.shape.QueriesPerKV() * a.shape.HeadDim
	a.set.fetch(out.Row(0)[head*size:][:size])
	if a.next != nil {
		row, dim := qkv.Row(a.next.Row), a.shape.HeadDim
		a.set.fetch(row[head*size:][:size])
		if a.rounded.kernels != nil {
			a.set.fetch(row[(a.shape.Heads+head)*dim:][:dim]) // the key that worthRounding reads
		}
	}
}

// begin lays out the query vectors, [KV head][row][head in group], in tiles.
func (a *Attention) begin(piece *step.Piece, qkv pieceRows) {
	dim, group := a.shape.HeadDim, a.shape.QueriesPerKV()
	vectors := piece.Rows * group
	clear(a.state[:piece.KVHeads*vectors*(stateValues+dim)])
	for head := range piece.KVHeads {
		for _, t := range a.tiles {
			first, height := t.first, t.height
			for v := first; v < first+height; v++ {
				query := qkv.row(v / group)[((piece.KVHead+head)*group+v%group)*dim:][:dim]
				a.reader.packQuery(a.q[(head*vectors+first)*dim:], v-first, height, query, a.scale)
				a.state[(head*vectors+v)*(stateValues+dim)+stateMax] = noScore
			}
		}
	}
}

// mask fills a.masks for the page that starts at a position, and reports false
// instead if every row sees the whole page.
func (a *Attention) mask(piece *step.Piece, start int) bool {
	sees := func(row int) uint32 {
		position := piece.Position + row
		from, to := max(piece.From, step.FirstVisible(position, piece.Window)), min(piece.To, position+1)
		return uint32(1<<max(0, to-start)-1) &^ (1<<max(0, from-start) - 1)
	}
	if sees(0)&sees(piece.Rows-1) == math.MaxUint32 {
		return false
	}
	group := a.shape.QueriesPerKV()
	for row := range piece.Rows {
		mask := sees(row)
		for v := range group {
			a.masks[row*group+v] = mask
		}
	}
	return true
}

// attendBlock reads one block for the query vectors from first on. Its tiles share the work of prefetching the block ahead.
func (a *Attention) attendBlock(block, ahead []uint16, first int, masked bool) {
	dim := a.shape.HeadDim
	for i := range a.tiles {
		t := &a.tiles[i]
		var masks *uint32
		kernel, token, tokens := t.whole, 0, step.PageTokens
		if masked {
			kernel, masks = t.masked, &a.masks[t.first]
			token, tokens = seen(a.masks[t.first:][:t.height])
			if tokens <= 0 {
				continue
			}
		}
		v := first + t.first
		kernel(&a.q[v*dim], &a.state[v*(stateValues+dim)], &a.scores[0], &block[0], dim, masks, token, tokens, &ahead[t.ahead], t.pace)
	}
}

// seen returns the range of tokens that any of the masks includes.
func seen(masks []uint32) (first, tokens int) {
	var union uint32
	for _, mask := range masks {
		union |= mask
	}
	first = bits.TrailingZeros32(union)
	return first, bits.Len32(union) - first
}

// end normalises the states into out. Each stage is a loop of its own, in which the vectors hide each other's latency.
func (a *Attention) end(out step.Rows, piece *step.Piece) {
	dim, group := a.shape.HeadDim, a.shape.QueriesPerKV()
	size, vectors := stateValues+dim, piece.KVHeads*piece.Rows*group
	sums := a.sums[:2*vectors]
	for v := range vectors {
		sums[2*v], _ = a.set.moments(a.state[v*size:][stateSum:stateMax], 0)
	}
	for v := range vectors {
		sum := sums[2*v]
		sums[2*v+1] = negativeInfinity
		if sum != 0 {
			sums[2*v], sums[2*v+1] = a.reader.valueScale/sum, float32(float64(a.state[v*size+stateMax])*math.Ln2+math.Log(float64(sum))+a.reader.logSumScale)
		}
	}
	values := a.state[stateValues:]
	for kvHead := piece.KVHead; kvHead < piece.KVHead+piece.KVHeads; kvHead++ {
		for row := range piece.Rows {
			dst := out.Row(row)
			for head := kvHead * group; head < (kvHead+1)*group; head++ {
				a.set.Blend(dst[head*dim:][:dim], values, values, sums[0], 0)
				dst[a.shape.Heads*dim+head] = sums[1]
				sums = sums[2:]
				values = values[min(size, len(values)):]
			}
		}
	}
}
