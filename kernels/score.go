package kernels

import (
	"math"
	"slices"

	"github.com/nearkv/nearkv/internal/half"
	"github.com/nearkv/nearkv/internal/host"
	"github.com/nearkv/nearkv/internal/step"
)

// This file estimates the highest score that a head has in a page.
//
// For most heads, that is the query times the mean key, plus a multiple of its magnitudes times the deviations. But a
// head that retrieves one token has scores that spread widely, and that token is lost in a summary of 32. So the heads
// whose scores spread most also read the few channels of the keys that add most to that spread. A channel is a cache line.

const (
	deviations = 0.5

	// sampledPages is how many summaries give the usual spread of each channel.
	sampledPages = 8
	// maxSpread bounds the standard deviation of a head's estimates, in powers of two, so that its softmax still ranks the lesser pages.
	maxSpread = 4 * math.Log2E
)

// Scorer is what one row multiplies summaries and keys by. It keeps its memory for the next row.
type Scorer struct {
	vectors []float32 // [head][2*dim]
	sharp   []int32   // heads
	starts  []int32   // [sharp head][channel]: its first element, in an fp16 block
	weights []float32 // likewise
}

// Reserve gives a scorer the memory for a shape.
func (s *Scorer) Reserve(shape *step.Shape) {
	if s.vectors == nil {
		heads, channels := shape.SharpReads()
		*s = Scorer{aligned(shape.Heads * 2 * shape.HeadDim), make([]int32, heads), make([]int32, heads*channels), make([]float32, heads*channels)}
	}
}

// Prepare sets a scorer for a row, which has at least one candidate.
func (m *Summaries) Prepare(s *Scorer, layer []uint16, candidates []step.PageID, row []float32) {
	shape, dim := m.shape, m.shape.HeadDim
	m.sampleSpreads(layer, candidates)
	spreads := func(head int) []float32 { return m.spreads[head/shape.QueriesPerKV()*dim:][:dim] }
	for head := range shape.Heads {
		query, vector := row[head*dim:][:dim], s.vectors[head*2*dim:][:2*dim]
		var variance float32
		for d, spread := range spreads(head) {
			variance += query[d] * query[d] * spread
		}
		m.sharpness[head] = variance
		scale := float32(min(math.Log2E*shape.ScoreScale(), maxSpread/math.Sqrt(float64(variance))))
		for d, x := range query {
			vector[d], vector[dim+d] = scale*x, deviations*scale*math.Float32frombits(math.Float32bits(x)&^(1<<31))
		}
	}
	takeGreatest(s.sharp, m.sharpness)
	_, channels := shape.SharpReads()
	for i, head := range s.sharp {
		vector, parts, starts := s.vectors[int(head)*2*dim:][:2*dim], m.summary[:dim], s.starts[i*channels:][:channels]
		for d, spread := range spreads(int(head)) {
			parts[d] = vector[d] * vector[d] * spread
		}
		takeGreatest(starts, parts)
		for j, d := range starts {
			starts[j], s.weights[i*channels+j], vector[d] = d*step.PageTokens, vector[d], 0
		}
		clear(vector[dim:])
	}
}

// sampleSpreads sets each channel's mean variance within a page, over some evenly spaced pages.
func (m *Summaries) sampleSpreads(layer []uint16, pages []step.PageID) {
	shape, dim := m.shape, m.shape.HeadDim
	summary := func(i int) []uint16 {
		return layer[int(pages[(2*i+1)*len(pages)/(2*sampledPages)])*shape.PageStride()+shape.PageElems():][:shape.SummaryElems()]
	}
	for i := range sampledPages {
		m.set.fetch(host.View[float32](summary(i)))
	}
	clear(m.spreads)
	for i := range sampledPages {
		for kvHead := range shape.KVHeads {
			spreads := m.spreads[kvHead*dim:][:dim]
			for d, bits := range summary(i)[(2*kvHead+1)*dim:][:dim] {
				deviation := half.FromFloat16(bits)
				spreads[d] += deviation * deviation / sampledPages
			}
		}
	}
}

// takeGreatest fills indices with those of the greatest of x, in order. x is not negative, and is overwritten.
func takeGreatest(indices []int32, x []float32) {
	keys := host.View[int32](x)
	for i := range keys {
		keys[i] &= math.MaxInt32 // a NaN may have a sign
	}
	for i := range indices {
		best := slices.Index(keys, slices.Max(keys))
		indices[i], keys[best] = int32(best), -1
	}
	slices.Sort(indices)
}

// Score writes each row's estimates for some pages, in powers of two.
// scores is [row][head] and has a column for each page, rounded up to ScoredTogether.
func (m *Summaries) Score(scores step.Rows, layer []uint16, pages []step.PageID, rows []Scorer) {
	shape, group, size := m.shape, m.shape.QueriesPerKV(), 2*m.shape.HeadDim
	summaries, stride, elems := layer[shape.PageElems():], shape.PageStride(), shape.SummaryElems()
	for first := 0; first < len(pages); first += ScoredTogether {
		for i := range m.offsets {
			m.offsets[i] = int(pages[min(first+i, len(pages)-1)]) * stride
			_ = summaries[m.offsets[i]+elems-1]
		}
		for row := range rows {
			s := &rows[row]
			columns := func(head int) *[ScoredTogether]float32 {
				return (*[ScoredTogether]float32)(scores.Data[(row*shape.Heads+head)*scores.Stride+first:])
			}
			for kvHead := range shape.KVHeads {
				for a, end := kvHead*group, (kvHead+1)*group; a < end; a += 2 {
					b := min(a+1, end-1)
					m.dots(&columns(a)[0], &columns(b)[0], &s.vectors[a*size], &s.vectors[b*size], size, &summaries[kvHead*size], &m.offsets)
				}
			}
			channels := len(s.starts) / len(s.sharp)
			for i, head := range s.sharp {
				m.addPeaks(columns(int(head)), layer[int(head)/group*shape.BlockElems():], s.starts[i*channels:][:channels], s.weights[i*channels:][:channels])
			}
		}
	}
}

// addPeaks is addPeak for one block of each of the pages at m.offsets, in any format.
func (m *Summaries) addPeaks(dst *[ScoredTogether]float32, blocks []uint16, starts []int32, weights []float32) {
	for page := range dst {
		block, ahead := blocks[m.offsets[page]:][:m.shape.BlockElems()], blocks[m.offsets[ScoredTogether+page]:]
		if m.shape.Format == step.KVFloat16 {
			m.addPeak(&dst[page], &block[0], &ahead[0], starts, &weights[0])
			continue
		}
		clear(m.sums[:])
		for i, start := range starts {
			m.addChannel(block, ahead, int(start)/step.PageTokens, weights[i])
		}
		dst[page] += m.set.max(m.sums[:], negativeInfinity)
	}
}

// addChannel adds a multiple of one channel of 8-bit keys to m.sums, and prefetches it from ahead.
func (m *Summaries) addChannel(block, ahead []uint16, d int, weight float32) {
	sums := &m.sums
	if m.shape.Format != step.KVInt8 {
		m.set.fetch(host.View[float32](ahead[d*step.PageTokens/2:][:2]))
		for token, code := range host.View[byte](block)[d*step.PageTokens:][:step.PageTokens] {
			sums[token] += weight * m.numbers[code]
		}
		return
	}
	b := viewInt8(block, m.shape.HeadDim)
	m.set.fetch(host.View[float32](ahead[2*d:][:2]))
	m.set.fetch(host.View[float32](ahead[2*m.shape.HeadDim+d/2*step.PageTokens:][:2]))
	g, codes := grid(b.grids[d]), b.channel(d)
	centre, factor := g.centre(), weight*g.width()
	for token := range sums {
		sums[token] += (float32(codes[2*token]) + centre) * factor
	}
}
