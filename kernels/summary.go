package kernels

import (
	"math"
	"unsafe"

	"github.com/nearkv/nearkv/internal/half"
	"github.com/nearkv/nearkv/internal/host"
	"github.com/nearkv/nearkv/internal/step"
)

// ScoredTogether is the number of pages that Score takes at a time.
const ScoredTogether = 4

// summaryKernels work on the summaries of step.Shape.SummaryElems. Assembly takes head sizes that are a multiple of summaryChunk.
type summaryKernels struct {
	// dots writes the products of a, and of b, with the n fp16 numbers at each of the first
	// four offsets from base. It prefetches those at the other four.
	dots func(dstA, dstB, a, b *float32, n int, base *uint16, offsets *[2 * ScoredTogether]int)
	// addPeak adds to dst the greatest, over a page's tokens, of a weighted sum of some channels of its
	// fp16 keys, which start at the given elements. It prefetches the same channels from ahead.
	addPeak func(dst *float32, keys, ahead *uint16, starts []int32, weights *float32)
	// keyMoments writes, for each channel, the sum of its keys' differences from its first key, and that of their squares.
	keyMoments func(sums, squares []float32, keys []uint16)
}

const summaryChunk = 16

var plainSummary = summaryKernels{
	dots: func(dstA, dstB, a, b *float32, n int, base *uint16, offsets *[2 * ScoredTogether]int) {
		x, y := unsafe.Slice(a, n), unsafe.Slice(b, n)
		for page, offset := range offsets[:ScoredTogether] {
			var sumA, sumB float32
			for i, bits := range unsafe.Slice(base, offset+n)[offset:] {
				number := half.FromFloat16(bits)
				sumA += x[i] * number
				sumB += y[i] * number
			}
			unsafe.Slice(dstA, ScoredTogether)[page], unsafe.Slice(dstB, ScoredTogether)[page] = sumA, sumB
		}
	},
	addPeak: func(dst *float32, keys, _ *uint16, starts []int32, weights *float32) {
		var sums [step.PageTokens]float32
		for i, weight := range unsafe.Slice(weights, len(starts)) {
			for token, key := range unsafe.Slice(keys, starts[i]+step.PageTokens)[starts[i]:] {
				sums[token] += weight * half.FromFloat16(key)
			}
		}
		*dst += plainVector.max(sums[:], negativeInfinity)
	},
	keyMoments: func(sums, squares []float32, keys []uint16) {
		for d := range sums {
			channel := keys[d*step.PageTokens:][:step.PageTokens]
			var sum, square float32
			first := half.FromFloat16(channel[0])
			for _, key := range channel {
				x := half.FromFloat16(key) - first
				sum += x
				square += x * x
			}
			sums[d], squares[d] = sum, square
		}
	},
}

// Summaries is one thread's scratch for writing the summaries of pages, and for scoring pages by them.
type Summaries struct {
	*summaryKernels
	set     *Set
	shape   *step.Shape
	numbers [256]float32 // [FP8 code]
	widened [256]uint16  // likewise, in fp16

	keys      []uint16  // of one block, in fp16
	summary   []float32 // of one block
	spreads   []float32 // [KV head][dim]
	sharpness []float32 // [head]
	sums      [step.PageTokens]float32
	offsets   [2 * ScoredTogether]int
}

// NewSummaries returns scratch for one thread, for a shape with SparseTokens.
func (s *Set) NewSummaries(shape *step.Shape) *Summaries {
	dim := shape.HeadDim
	m := &Summaries{
		summaryKernels: &s.summary, set: s, shape: shape,
		keys: make([]uint16, step.PageTokens*dim), summary: aligned(2 * dim), spreads: make([]float32, shape.KVHeads*dim), sharpness: make([]float32, shape.Heads),
	}
	if dim%summaryChunk != 0 {
		m.summaryKernels = &plainSummary
	}
	if number := shape.Format.Float8(); number != nil {
		for code := range m.widened {
			m.numbers[code] = number.Widen(byte(code))
			m.widened[code] = half.ToFloat16(m.numbers[code])
		}
	}
	return m
}

// Update summarises those of a piece's pages whose last token it has appended. A page in which a rejected draft
// lay is filled again, and so summarised again, before any row can choose it.
func (m *Summaries) Update(layer []uint16, piece *step.Piece) {
	for i := range piece.Spans {
		span := &piece.Spans[i]
		for _, page := range span.Pages[span.Held(0, piece.Position)/step.PageTokens : span.Held(0, piece.Position+piece.Rows)/step.PageTokens] {
			m.Write(layer, page, piece.KVHead, piece.KVHeads)
		}
	}
}

// Write summarises some KV heads of a page, from the keys as they are stored.
func (m *Summaries) Write(layer []uint16, page step.PageID, kvHead, kvHeads int) {
	shape, dim := m.shape, m.shape.HeadDim
	stored := layer[int(page)*shape.PageStride():][:shape.StoredElems()]
	means, deviations := m.summary[:dim], m.summary[dim:]
	for head := kvHead; head < kvHead+kvHeads; head++ {
		keys := m.keysOf(stored[head*shape.BlockElems():][:shape.BlockElems()])
		m.keyMoments(means, deviations, keys)
		for d := range dim {
			offset, meanSquare := means[d]/step.PageTokens, deviations[d]/step.PageTokens
			means[d] = half.FromFloat16(keys[d*step.PageTokens]) + offset
			deviations[d] = float32(math.Sqrt(float64(max(0, meanSquare-offset*offset))))
		}
		dst, n := stored[shape.PageElems()+head*2*dim:][:2*dim], m.set.whole(2*dim)
		m.set.toFloat16(dst[:n], m.summary)
		plainVector.toFloat16(dst[n:], m.summary[n:])
	}
}

// keysOf returns a block's keys in fp16.
func (m *Summaries) keysOf(block []uint16) []uint16 {
	switch dim := m.shape.HeadDim; m.shape.Format {
	case step.KVFloat16:
		return block[:len(m.keys)]
	case step.KVInt8:
		b := viewInt8(block, dim)
		m.set.int8For(dim).decodeKeys(b.grids, b.keys, m.keys)
	default:
		for i, code := range host.View[byte](block)[:len(m.keys)] {
			m.keys[i] = m.widened[code]
		}
	}
	return m.keys
}
