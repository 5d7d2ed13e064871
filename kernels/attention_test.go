package kernels

import (
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/nearkv/nearkv/internal/half"
	"github.com/nearkv/nearkv/internal/step"
)

// history is a sequence's QKV rows, stored in shuffled pages whose unwritten parts are NaN.
type history struct {
	shape *step.Shape
	qkv   step.Rows
	layer []uint16
	spans []step.Span
	exact bool    // qkv has the keys and values as they are stored
	slack float64 // more error, in an output of size one, than float32's rounding makes
}

func newHistory(t *testing.T, a *Attention, rng *rand.Rand, tokens int, scale float64) history {
	pages := step.PagesFor(tokens)
	h := history{
		shape: a.shape,
		qkv:   step.Packed(random(t, rng, tokens*a.shape.QKVCols(), scale), a.shape.QKVCols()),
		layer: guarded[uint16](t, pages*a.shape.PageElems()),
	}
	for i := range h.layer {
		h.layer[i] = 0x7f7f // in FP8 too
	}
	for i, page := range rng.Perm(pages) {
		if i%3 == 0 {
			h.spans = append(h.spans, step.Span{First: i * step.PageTokens})
		}
		h.spans[i/3].Pages = append(h.spans[i/3].Pages, step.PageID(page))
	}
	a.Append(h.layer, &step.Piece{Query: step.Query{Rows: tokens, Spans: h.spans}, KVHeads: a.shape.KVHeads}, h.qkv)
	return h
}

// check compares one head of a row with softmax attention in float64, over positions from to to-1.
func (h history) check(t *testing.T, got []float32, position, head, from, to int) {
	t.Helper()
	dim, kvHead := h.shape.HeadDim, head/h.shape.QueriesPerKV()
	stored := func(token, head, d int) float64 {
		if h.exact {
			return float64(h.qkv.Row(token)[head*dim+d])
		}
		if f := h.shape.Format.Float8(); f != nil {
			return float64(f.Widen(f.Round(h.qkv.Row(token)[head*dim+d])))
		}
		return float64(half.FromFloat16(half.ToFloat16(h.qkv.Row(token)[head*dim+d])))
	}
	var scores []float64
	top, sum, size := math.Inf(-1), 0.0, 1.0
	for token := from; token < to; token++ {
		var score float64
		for d, q := range h.qkv.Row(position)[head*dim:][:dim] {
			score += float64(q) * stored(token, h.shape.Heads+kvHead, d) / math.Sqrt(float64(dim))
		}
		scores, top, size = append(scores, score), max(top, score), max(size, math.Abs(score))
	}
	for i := range scores {
		scores[i] = math.Exp(scores[i] - top)
		sum += scores[i]
	}
	limit := 2e-5 * size // float32 rounding of the scores dominates
	if h.shape.Format == step.KVInt8 {
		limit *= 100 // queries are rounded to 14 bits, and weights to 15
	}
	limit += h.slack
	near(t, got[h.shape.Heads*dim+head], top+math.Log(sum), limit, *h.shape, "log-sum-exp", position, head)
	for d := range dim {
		var want float64
		for i, weight := range scores {
			want += weight / sum * stored(from+i, h.shape.Heads+h.shape.KVHeads+kvHead, d)
		}
		near(t, got[head*dim+d], want, limit, *h.shape, position, head, d, from, to)
	}
}

func TestAttendMatchesFloat64(t *testing.T) {
	eachISA(t, func(t *testing.T, set *Set, rng *rand.Rand) {
		for i := range 300 {
			group, kvHeads := 1+i%10, 1+rng.IntN(2)
			shape := &step.Shape{Heads: group * kvHeads, KVHeads: kvHeads, HeadDim: []int{16, 48, 64, 80, 128, 256, 10}[i%7], Format: step.KVFormat(i / 120)}
			if i%23 == 0 { // as in Gemma 4's global layers, at most
				shape.Heads, shape.HeadDim = 16*kvHeads, 512
			}
			if i >= 240 {
				shape.Format = float8Formats[i/10%2]
			}
			a := set.NewAttention(shape)
			tokens := 1 + rng.IntN(140)
			h := newHistory(t, a, rng, tokens, []float64{0.5, 2, 6}[rng.IntN(3)])

			if shape.Format == step.KVInt8 {
				h.widen(tokens)
			}

			piece := step.Piece{KVHead: rng.IntN(kvHeads), To: tokens}
			piece.KVHeads, piece.Rows, piece.Spans = kvHeads-piece.KVHead, 1, h.spans
			if rng.IntN(3) == 0 {
				piece.Rows += rng.IntN(min(tokens, 40, step.PieceVectors/shape.Heads))
			}
			piece.Row, piece.Position = tokens-piece.Rows, tokens-piece.Rows
			if rng.IntN(3) == 0 {
				piece.Window = 1 + rng.IntN(tokens)
			}
			if rng.IntN(3) == 0 {
				piece.From, piece.To = rng.IntN(tokens), 1+rng.IntN(tokens)
			}
			out := step.Packed(random(t, rng, piece.Rows*shape.PartialCols(), 1), shape.PartialCols())
			a.Attend(out, h.layer, &piece, h.qkv)

			for row := range piece.Rows {
				position, from := piece.Position+row, piece.From
				if piece.Window > 0 {
					from = max(from, position+1-piece.Window)
				}
				for head := piece.KVHead * shape.QueriesPerKV(); head < shape.Heads; head++ {
					h.check(t, out.Row(row), position, head, from, min(piece.To, position+1))
				}
			}
		}
	})
}

// Each number of query vectors is cut into tiles in its own way, and the last page has a mask.
func TestAttendDraftsOfEveryLength(t *testing.T) {
	eachISA(t, func(t *testing.T, set *Set, rng *rand.Rand) {
		const tokens = 2*step.PageTokens + 5
		for _, format := range append([]step.KVFormat{step.KVFloat16}, float8Formats[:]...) {
			for rows := 1; rows <= 24; rows++ {
				shape := &step.Shape{Heads: 2, KVHeads: 2, HeadDim: []int{32, 64, 96}[rows%3], Format: format}
				a := set.NewAttention(shape)
				a.scores = guarded[float32](t, len(a.scores))
				h := newHistory(t, a, rng, tokens, 2)
				piece := step.Piece{Query: step.Query{Row: tokens - rows, Rows: rows, Position: tokens - rows, Spans: h.spans}, KVHeads: 2, To: tokens}
				out := step.Packed(random(t, rng, rows*shape.PartialCols(), 1), shape.PartialCols())
				a.Attend(out, h.layer, &piece, h.qkv)
				for row := range rows {
					h.check(t, out.Row(row), piece.Position+row, row%2, 0, piece.Position+row+1)
				}
			}
		}
	})
}

// Queries, keys and values that bfloat16 holds exactly leave only the rounding of the weights.
func TestAttendRoundsToBFloat16(t *testing.T) {
	eachRoundingSet(t, func(t *testing.T, set *Set, rng *rand.Rand) {
		var rounded int
		for i := range 108 {
			group, dim := 1+i%9, []int{32, 96, 64, 128, 48}[i%5]
			shape := &step.Shape{Heads: 2 * group, KVHeads: 2, HeadDim: dim, BFloat16: true}
			if i >= 90 {
				shape.Format = float8Formats[i/9%2]
			}
			a, tokens := set.NewAttention(shape), 20+rng.IntN(100)
			h, scale := newHistory(t, a, rng, tokens, 1.5), float32(math.Log2E/math.Sqrt(float64(dim)))
			for j, x := range h.qkv.Data {
				h.qkv.Data[j] = half.FromBFloat16(half.ToBFloat16(x))
				if j%shape.QKVCols() < shape.Heads*dim {
					h.qkv.Data[j] = half.FromBFloat16(half.ToBFloat16(x*scale)) / scale
				}
			}
			piece := step.Piece{Query: step.Query{Rows: tokens, Spans: h.spans}, KVHeads: 2, To: tokens, Window: i % 3 * 27}
			a.Append(h.layer, &piece, h.qkv)
			piece.Rows = 1 + i%2*rng.IntN(min(tokens, step.PieceVectors/shape.Heads))
			piece.Row, piece.Position = tokens-piece.Rows, tokens-piece.Rows
			out := step.Packed(random(t, rng, piece.Rows*shape.PartialCols(), 1), shape.PartialCols())
			a.Attend(out, h.layer, &piece, h.qkv)
			if a.reader.logSumScale != 0 {
				h.slack, rounded = 0x1p-9*7, rounded+1 // no value is over 7
			}
			for row := range piece.Rows {
				position, from := piece.Position+row, 0
				if piece.Window > 0 {
					from = max(0, position+1-piece.Window)
				}
				for head := range shape.Heads {
					h.check(t, out.Row(row), position, head, from, position+1)
				}
			}
		}
		if (rounded > 10) != (set.rounded != nil) {
			t.Errorf("%d pieces were rounded, which only bfloat16 dot products reward", rounded)
		}
	})
}

func TestMergedPiecesEqualOnePass(t *testing.T) {
	eachISA(t, func(t *testing.T, set *Set, rng *rand.Rand) {
		const tokens = 150
		shape := &step.Shape{Heads: 6, KVHeads: 2, HeadDim: 32}
		a := set.NewAttention(shape)
		h := newHistory(t, a, rng, tokens, 1.5)
		merged, part := make([]float32, shape.PartialCols()), make([]float32, shape.PartialCols())
		piece := step.Piece{Query: step.Query{Row: tokens - 1, Rows: 1, Position: tokens - 1, Spans: h.spans}, KVHeads: 2}
		a.Attend(step.Packed(merged, len(merged)), h.layer, &piece, h.qkv) // over no token
		for _, bounds := range [][2]int{{0, 0}, {97, tokens}, {0, 32}, {50, 50}, {32, 97}} {
			piece.From, piece.To = bounds[0], bounds[1]
			a.Attend(step.Packed(part, len(part)), h.layer, &piece, h.qkv)
			set.Merge(shape, merged, part)
		}
		for head := range shape.Heads {
			h.check(t, merged, tokens-1, head, 0, tokens)
		}
	})
}

func TestABadKeyOrValueIsNotHidden(t *testing.T) {
	eachRoundingSet(t, func(t *testing.T, set *Set, rng *rand.Rand) {
		for i := range 4 * step.PageTokens {
			shape, token := &step.Shape{Heads: 4, KVHeads: 1, HeadDim: 32, BFloat16: i%2 == 1}, i/2
			a := set.NewAttention(shape)
			h := newHistory(t, a, rng, 70, 1)
			block := a.block(h.layer, h.spans[0].Pages[token/step.PageTokens], 0)
			if token%3 == 0 {
				block[(step.PageTokens+token%step.PageTokens)*shape.HeadDim] = 0xfc00 // a value that overflowed
			} else {
				block[token%step.PageTokens] = 0x7e00
			}
			out := make([]float32, shape.PartialCols())
			piece := step.Piece{Query: step.Query{Row: 69, Rows: 1, Position: 69, Spans: h.spans}, KVHeads: 1, To: 70}
			a.Attend(step.Packed(out, len(out)), h.layer, &piece, h.qkv)
			if !math.IsNaN(float64(out[0] - out[0])) {
				t.Fatalf("%+v: a bad token %d gave %v", shape, token, out[0])
			}
		}
	})
}

// Rounding scales its operands, which must leave room for the largest fp16 numbers over a long context.
func TestRoundingDoesNotOverflow(t *testing.T) {
	eachRoundingSet(t, func(t *testing.T, set *Set, _ *rand.Rand) {
		const tokens, large, small = 1 << 14, -65280, -0x1p-13
		shape := &step.Shape{Heads: 4, KVHeads: 1, HeadDim: 32, BFloat16: true}
		page, qkv := slices.Repeat([]uint16{half.ToFloat16(large)}, shape.PageElems()), slices.Repeat([]float32{small}, shape.QKVCols())
		spans := []step.Span{{Pages: make([]step.PageID, tokens/step.PageTokens)}}
		out := make([]float32, shape.PartialCols())
		piece := step.Piece{Query: step.Query{Rows: 1, Position: tokens - 1, Spans: spans}, KVHeads: 1, To: tokens}
		a := set.NewAttention(shape)
		a.Attend(step.Packed(out, len(out)), page, &piece, step.Packed(qkv, len(qkv)))
		wantRounded(t, a, true)
		near(t, out[0], large, -large/256, "the output")
		near(t, out[len(out)-1], large*small*math.Sqrt(32)+math.Log(tokens), 0.25, "its log-sum-exp")
	})
}
