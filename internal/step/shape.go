package step

import (
	"fmt"
	"math"
)

// PageTokens is the number of tokens in a page, in every place.
const PageTokens = 32

// Limits on a Shape, far above any published model.
const (
	MaxHeads   = 1024
	MaxHeadDim = 1024
)

// PageID numbers a page within its place. One id names that page in every layer of its cache group.
type PageID int32

// PagesFor returns the number of pages that hold the given number of tokens.
func PagesFor(tokens int) int { return (tokens + PageTokens - 1) / PageTokens }

// Shape is all that attention needs to know of a layer.
//
// In host memory, one layer of one page holds a block for each KV head in turn:
// keys as [dim][token], so that scores need no horizontal sums, then values as
// [token][dim]. Each is an fp16 number, or a byte in an FP8 Format. Only a worker's
// own arena may be int8, which has another layout.
type Shape struct {
	Heads, KVHeads, HeadDim int
	// Window is the number of positions that a row sees, its own included, or 0 for all of them.
	Window int
	Scale  float32 // of scores; 0 is 1/sqrt(HeadDim)
	Format KVFormat
	// BFloat16 says that the model computes in that format, so attention may round its operands to it too.
	BFloat16 bool
	// SparseTokens is the most that a row which decodes reads, or 0 for no limit. Only a worker's Layout sets it.
	SparseTokens int
	stride       int // see PageStride; a Layout sets it
}

// Validate reports a shape that the kernels cannot take.
func (s *Shape) Validate() error {
	switch {
	case s.Heads < 1 || s.Heads > MaxHeads:
		return fmt.Errorf("%d heads: want 1 to %d", s.Heads, MaxHeads)
	case s.KVHeads < 1 || s.Heads%s.KVHeads != 0:
		return fmt.Errorf("%d KV heads do not divide %d heads", s.KVHeads, s.Heads)
	case s.HeadDim < 1 || s.HeadDim > MaxHeadDim:
		return fmt.Errorf("head size %d: want 1 to %d", s.HeadDim, MaxHeadDim)
	case s.Window < 0:
		return fmt.Errorf("a window of %d tokens", s.Window)
	case !(s.Scale >= 0 && s.Scale <= math.MaxFloat32):
		return fmt.Errorf("an attention scale of %v", s.Scale)
	}
	return nil
}

// QueriesPerKV returns the number of query heads that share a KV head.
func (s *Shape) QueriesPerKV() int { return s.Heads / s.KVHeads }

// ScoreScale returns the factor of a query times a key.
func (s *Shape) ScoreScale() float64 {
	if s.Scale == 0 {
		return 1 / math.Sqrt(float64(s.HeadDim))
	}
	return float64(s.Scale)
}

// FirstVisible returns the first position that a row sees through a window. Whatever
// depends on how many tokens a row attends to follows from this.
func FirstVisible(position, window int) int {
	if window == 0 {
		return 0
	}
	return max(0, position+1-window)
}

// FirstPage returns the first of a sequence's pages that the row at a position, or any later one, reads.
func (s *Shape) FirstPage(position int) int { return FirstVisible(position, s.Window) / PageTokens }

// MostPages returns the most pages that one row reads, in a sequence of so many tokens.
func (s *Shape) MostPages(tokens int) int {
	visible := tokens - FirstVisible(tokens-1, s.Window)
	return min(PagesFor(tokens), 1+PagesFor(visible-1))
}

// BlockElems returns the 16-bit elements of one KV head in one layer of a page.
func (s *Shape) BlockElems() int {
	switch s.Format {
	case KVInt8:
		return s.int8BlockElems()
	case KVE4M3, KVE5M2:
		return PageTokens * s.HeadDim
	default:
		return 2 * PageTokens * s.HeadDim
	}
}

// PageElems returns the 16-bit elements in one layer of a page.
func (s *Shape) PageElems() int { return s.KVHeads * s.BlockElems() }

// PageStride returns the 16-bit elements from one page to the next, in one layer of an arena.
func (s *Shape) PageStride() int { return max(s.stride, s.StoredElems()) }

// QKVCols returns the width of attention's input: a row is its queries, keys
// and values, each [head][dim].
func (s *Shape) QKVCols() int { return (s.Heads + 2*s.KVHeads) * s.HeadDim }

// PartialCols returns the width of attention's output: a row is [head][dim],
// then the natural log-sum-exp of each head's scores. A head that saw no token
// has zeros and -Inf, which merging ignores.
func (s *Shape) PartialCols() int { return s.Heads * (s.HeadDim + 1) }

// Rope is a rotary embedding of queries and keys.
type Rope struct {
	InvFreq []float32 // one for each pair that turns; element i pairs with element i+len(InvFreq), and the rest of a head stays
	Scale   float32   // multiplies cos and sin: YaRN's attention factor, else 1
	// Unless QueryGrowth is 0, queries grow with their position, a step every QueryPeriod: see QueryScale.
	QueryGrowth float32
	QueryPeriod int
}

// QueryScale returns the factor of the queries at a position.
func (r *Rope) QueryScale(position int) float32 {
	if r.QueryGrowth == 0 {
		return 1
	}
	return 1 + r.QueryGrowth*float32(math.Log(float64(1+position/r.QueryPeriod)))
}

// Rows is a float32 matrix in host memory.
type Rows struct {
	Data         []float32 // [row][Stride]
	Cols, Stride int
}

// Packed views data as rows of cols elements, without padding.
func Packed(data []float32, cols int) Rows { return Rows{Data: data, Cols: cols, Stride: cols} }

// Row returns one row.
func (r Rows) Row(i int) []float32 { return r.Data[i*r.Stride:][:r.Cols] }

// From returns the rows from i on.
func (r Rows) From(i int) Rows {
	r.Data = r.Data[i*r.Stride:]
	return r
}
