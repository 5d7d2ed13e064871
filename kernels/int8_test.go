package kernels

import (
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/nearkv/nearkv/internal/half"
	"github.com/nearkv/nearkv/internal/host"
	"github.com/nearkv/nearkv/internal/step"
)

var int8Dims = []int{16, 48, 64, 80, 128, 256, 10, 7}

// int8Page is one page of one KV head, with the rows that fill it.
type int8Page struct {
	*Attention
	qkv   step.Rows
	block []uint16
}

// newInt8Page gives each channel a size and an offset of its own, and leaves random bits in the block.
func newInt8Page(t *testing.T, set *Set, rng *rand.Rand, dim int) int8Page {
	shape := &step.Shape{Heads: 1, KVHeads: 1, HeadDim: dim, Format: step.KVInt8}
	p := int8Page{set.NewAttention(shape), step.Packed(random(t, rng, step.PageTokens*3*dim, 1), 3*dim), guarded[uint16](t, shape.BlockElems())}
	for col := dim; col < 3*dim; col++ {
		size, offset := math.Exp2(float64(rng.IntN(38)-26)), []float64{0, 0, 3, -300, 60000}[rng.IntN(5)]
		if col >= 2*dim {
			size, offset = 1, 0
		}
		for token := range step.PageTokens {
			p.qkv.Row(token)[col] = float32(min(offset+size*float64(p.qkv.Row(token)[col]), 65504))
		}
	}
	for i := range p.block {
		p.block[i] = uint16(rng.Uint32())
	}
	return p
}

func (p int8Page) piece(first, tokens int) *step.Piece {
	query := step.Query{Row: first, Rows: tokens, Position: first, Spans: []step.Span{{Pages: []step.PageID{0}}}}
	return &step.Piece{Query: query, KVHeads: 1, To: step.PageTokens}
}

func (p int8Page) append(first, tokens int) { p.Append(p.block, p.piece(first, tokens), p.qkv) }

func (p int8Page) read(t *testing.T) []uint16 {
	whole := guarded[uint16](t, p.shape.As(step.KVFloat16).BlockElems())
	p.set.ReadPage(p.shape, whole, p.block)
	return whole
}

func TestInt8HoldsNearlyTwiceTheTokens(t *testing.T) {
	for _, dim := range []int{64, 80, 96, 128, 256, 512} {
		shape := step.Shape{KVHeads: 1, HeadDim: dim}
		if ratio := float64(shape.PageElems()) / float64(shape.As(step.KVInt8).PageElems()); ratio < 1.85 {
			t.Errorf("head size %d: %.3fx", dim, ratio)
		}
	}
}

func TestInt8ErrorDependsOnAChannelsOwnRange(t *testing.T) {
	eachISA(t, func(t *testing.T, set *Set, rng *rand.Rand) {
		for _, dim := range int8Dims {
			p := newInt8Page(t, set, rng, dim)
			p.append(0, step.PageTokens)
			whole := p.read(t)
			stored := func(token, col int) float64 { return float64(half.FromFloat16(half.ToFloat16(p.qkv.Row(token)[col]))) }
			for d := range dim {
				var keys []float64
				for token := range step.PageTokens {
					keys = append(keys, stored(token, dim+d))
				}
				for token, key := range keys {
					// Half a cell, which is at most twice as wide as 255 cells require.
					near(t, half.FromFloat16(whole[d*step.PageTokens+token]), key, (slices.Max(keys)-slices.Min(keys))/254, "key", dim, d, token)
				}
			}
			for token := range step.PageTokens {
				var peak float64
				for d := range dim {
					peak = max(peak, math.Abs(stored(token, 2*dim+d)))
				}
				for d := range dim {
					near(t, half.FromFloat16(whole[(step.PageTokens+token)*dim+d]), stored(token, 2*dim+d), peak*(0.5/peakCode+0x1p-11), "value", dim, d, token)
				}
			}
		}
	})
}

func TestInt8PageIsTheSameHoweverItWasFilled(t *testing.T) {
	eachISA(t, func(t *testing.T, set *Set, rng *rand.Rand) {
		for i := range 40 {
			p := newInt8Page(t, set, rng, int8Dims[i%len(int8Dims)])
			stale := slices.Clone(p.block)
			inPlainGo := int8Page{plain.NewAttention(p.shape), p.qkv, slices.Clone(stale)}
			inPlainGo.append(0, step.PageTokens)
			want := inPlainGo.read(t)
			check := func(how string) {
				t.Helper()
				if !slices.Equal(p.read(t), want) {
					t.Fatalf("head size %d: a page that was filled %s differs from plain Go's", p.shape.HeadDim, how)
				}
				copy(p.block, stale)
			}
			p.append(0, step.PageTokens)
			check("at once")
			for token := range step.PageTokens {
				p.append(token, 1)
			}
			check("token by token")

			first := 1 + rng.IntN(step.PageTokens-1)
			float16 := p.shape.As(step.KVFloat16)
			onDevice := slices.Repeat([]uint16{0x7e00}, float16.BlockElems())
			set.NewAttention(float16).Append(onDevice, p.piece(0, first), p.qkv)
			float16.Pad(onDevice, first)
			set.WritePage(p.shape, p.block, onDevice)
			p.append(first, step.PageTokens-first)
			check("in part on a device")
		}
	})
}

// A rejected draft's keys can leave a channel on a coarser grid, as a neighbour in the page would. Its values leave nothing.
func TestInt8RowsCanBeStoredAgain(t *testing.T) {
	eachISA(t, func(t *testing.T, set *Set, rng *rand.Rand) {
		for i := range 20 {
			dim := int8Dims[i%len(int8Dims)]
			p := newInt8Page(t, set, rng, dim)
			p.append(0, step.PageTokens)
			want, kept := p.read(t), slices.Clone(p.qkv.Data)
			rounded := func(token, d int) float64 { return float64(half.FromFloat16(half.ToFloat16(p.qkv.Row(token)[dim+d]))) }
			low, high := slices.Repeat([]float64{math.Inf(1)}, dim), slices.Repeat([]float64{math.Inf(-1)}, dim)
			for first := 0; first < step.PageTokens; {
				rows := min(1+rng.IntN(40), step.PageTokens-first)
				accepted := 1 + rng.IntN(min(rows, 4))
				for token := first; token < first+rows; token++ {
					for col := dim; token >= first+accepted && col < 3*dim; col++ {
						other := kept[rng.IntN(step.PageTokens)*3*dim+col]
						p.qkv.Row(token)[col] = min(2*p.qkv.Row(token)[col]-other, 65504)
					}
					for d := range dim {
						low[d], high[d] = min(low[d], rounded(token, d)), max(high[d], rounded(token, d))
					}
				}
				p.append(first, rows)
				copy(p.qkv.Data, kept)
				first += accepted
			}
			got := p.read(t)
			if !slices.Equal(got[step.PageTokens*dim:], want[step.PageTokens*dim:]) {
				t.Fatalf("head size %d: rejected rows changed the values", dim)
			}
			for d := range dim {
				for token := range step.PageTokens {
					near(t, half.FromFloat16(got[d*step.PageTokens+token]), rounded(token, d), (high[d]-low[d])/254, "key", dim, d, token)
				}
			}
		}
	})
}

func TestMovingAnInt8PageAgainLosesNothing(t *testing.T) {
	eachISA(t, func(t *testing.T, set *Set, rng *rand.Rand) {
		for i := range 40 {
			p := newInt8Page(t, set, rng, int8Dims[i%len(int8Dims)])
			p.append(0, step.PageTokens)
			want := p.read(t)
			for range 5 {
				set.WritePage(p.shape, p.block, p.read(t))
			}
			if !slices.Equal(p.read(t), want) {
				t.Fatalf("head size %d: the page has drifted", p.shape.HeadDim)
			}
		}
	})
}

// A streamed sequence has its last page read, extended and written at every step.
func TestStreamingAnInt8PageBuildsUpNoError(t *testing.T) {
	eachISA(t, func(t *testing.T, set *Set, rng *rand.Rand) {
		for _, dim := range int8Dims {
			p := newInt8Page(t, set, rng, dim)
			float16 := set.NewAttention(p.shape.As(step.KVFloat16))
			for token := range step.PageTokens {
				streamed := p.read(t)
				float16.Append(streamed, p.piece(token, 1), p.qkv)
				float16.shape.Pad(streamed, token+1)
				set.WritePage(p.shape, p.block, streamed)
			}
			got := p.read(t)
			p.append(0, step.PageTokens)
			if !slices.Equal(got, p.read(t)) {
				t.Fatalf("head size %d: the page differs from one that was filled at once", dim)
			}
		}
	})
}

// widen replaces a history's keys and values with what its int8 pages hold.
func (h *history) widen(tokens int) {
	h.exact = true
	dim, size := h.shape.HeadDim, h.shape.BlockElems()
	for position := range tokens {
		span, token := h.spans[position/step.PageTokens/3], position%step.PageTokens
		for head := range h.shape.KVHeads {
			b := viewInt8(h.layer[(int(span.Pages[position/step.PageTokens%3])*h.shape.KVHeads+head)*size:], dim)
			row := h.qkv.Row(position)[(h.shape.Heads+head)*dim:]
			for d, g := range b.grids {
				row[d] = (float32(b.channel(d)[2*token]) + grid(g).centre()) * grid(g).width()
				row[h.shape.KVHeads*dim+d] = float32(b.pair(token)[2*d+token%2]) * half.FromFloat16(b.peaks[token]) / peakCode
			}
		}
	}
}

func TestInt8IgnoresAnOutlierChannel(t *testing.T) {
	eachISA(t, func(t *testing.T, set *Set, rng *rand.Rand) {
		const tokens, dim = 200, 64
		shape := &step.Shape{Heads: 4, KVHeads: 1, HeadDim: dim}
		// worst returns how far int8 is from fp16 when channel 5 of the keys is offset+size*x, and of the queries is x*query.
		worst := func(offset, size, query float32) (worst float64) {
			h := newHistory(t, set.NewAttention(shape), rand.New(rand.NewPCG(3, 4)), tokens, 1.5)
			for token := range tokens {
				row := h.qkv.Row(token)
				row[4*dim+5] = offset + size*row[4*dim+5]
				for head := range 4 {
					row[head*dim+5] *= query
				}
			}
			var outs [2][]float32
			for i, format := range []step.KVFormat{step.KVFloat16, step.KVInt8} {
				a := set.NewAttention(shape.As(format))
				outs[i] = make([]float32, tokens*shape.PartialCols())
				for token := range tokens {
					piece := step.Piece{Query: step.Query{Row: token, Rows: 1, Position: token, Spans: h.spans}, KVHeads: 1, To: tokens}
					a.Append(h.layer, &piece, h.qkv)
					a.Attend(step.Packed(outs[i], shape.PartialCols()).From(token), h.layer, &piece, h.qkv)
				}
			}
			for i := range outs[0] {
				worst = max(worst, math.Abs(float64(outs[0][i]-outs[1][i])))
			}
			return worst
		}
		without := worst(0, 1, 1)
		if !(without > 0 && without < 0.1) {
			t.Fatalf("without an outlier, outputs of size 1.5 are off by %v", without)
		}
		for _, c := range [][3]float32{{0, 300, 1.0 / 300}, {200, 1, 1}, {-400, 30, 1.0 / 30}, {0, 1.0 / 300, 300}} {
			if with := worst(c[0], c[1], c[2]); !(with < 1.5*without) {
				t.Errorf("a channel at %v, of size %v, raises the worst error from %v to %v", c[0], c[1], without, with)
			}
		}
	})
}

func TestInt8HidesNoBadKeyOrValue(t *testing.T) {
	eachISA(t, func(t *testing.T, set *Set, rng *rand.Rand) {
		const dim = 32
		for i := range 64 {
			p, token := newInt8Page(t, set, rng, dim), i%step.PageTokens
			p.qkv.Row(token)[dim+rng.IntN(2*dim)] = []float32{float32(math.NaN()), 1e5, -1e5}[i%3]
			for first, chunk := 0, []int{1, step.PageTokens}[i/step.PageTokens]; first < step.PageTokens; first += chunk {
				p.append(first, chunk)
			}
			out := make([]float32, p.shape.PartialCols())
			p.Attend(step.Packed(out, len(out)), p.block, p.piece(step.PageTokens-1, 1), p.qkv)
			if math.Abs(float64(out[0])) <= math.MaxFloat32 || !slices.ContainsFunc(p.read(t), func(h uint16) bool { return !finite(h) }) {
				t.Fatalf("case %d gave %v, or reads back as finite", i, out[0])
			}
		}
	})
}

func TestInt8SumsDoNotOverflow(t *testing.T) {
	eachISA(t, func(t *testing.T, set *Set, rng *rand.Rand) {
		const dim = step.MaxHeadDim
		p := newInt8Page(t, set, rng, dim)
		for token := range step.PageTokens {
			for d := range dim {
				// The query rounds to the top of its range, and every key to an end of its grid.
				row := p.qkv.Row(token)
				row[d], row[dim+d], row[2*dim+d] = -0.99999*math.Ln2*32/1024, float32(token%2*255)+0.5, float32(1-token%2)
			}
		}
		p.append(0, step.PageTokens)
		out := make([]float32, p.shape.PartialCols())
		p.Attend(step.Packed(out, len(out)), p.block, p.piece(step.PageTokens-1, 1), p.qkv)
		near(t, out[0], 1, 1e-3, "the even tokens' value")
	})
}

func TestVNNIChangesNoBit(t *testing.T) {
	if !slices.Contains(host.ISAs(), host.AVX512VNNI) {
		t.Skip("this CPU has no AVX-512 VNNI")
	}
	rng := rand.New(rand.NewPCG(1, 2))
	for i := range 24 {
		shape := &step.Shape{Heads: 1 + i%8, KVHeads: 1, HeadDim: []int{64, 80, 128}[i%3], Format: step.KVInt8}
		h := newHistory(t, For(host.AVX512).NewAttention(shape), rng, 70, 2)
		piece := step.Piece{Query: step.Query{Row: 69, Rows: 1, Position: 69, Spans: h.spans}, KVHeads: 1, To: 70}
		var outs [2][]float32
		for j, isa := range []host.ISA{host.AVX512, host.AVX512VNNI} {
			outs[j] = make([]float32, shape.PartialCols())
			For(isa).NewAttention(shape).Attend(step.Packed(outs[j], len(outs[j])), h.layer, &piece, h.qkv)
		}
		if !slices.Equal(outs[0], outs[1]) {
			t.Fatalf("%+v: %v, and with VNNI %v", *shape, outs[0], outs[1])
		}
	}
}
