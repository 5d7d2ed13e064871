package step

import (
	"fmt"
	"slices"
)

// Sparse attention always reads a sequence's first page, and its RecentPages up to the row's own.
// It chooses among the pages between, which are full, by a summary of each one's keys.
const (
	RecentPages     = 4
	fixedPages      = 1 + RecentPages
	MinSparseTokens = 8 * PageTokens
	maxSparseTokens = 1 << 30
)

// CheckSparseTokens takes the flag --sparse-attention-tokens, of which 0 is off.
func CheckSparseTokens(tokens int) error {
	if tokens != 0 && (tokens < MinSparseTokens || tokens > maxSparseTokens || tokens%PageTokens != 0) {
		return fmt.Errorf("--sparse-attention-tokens %d: use a multiple of %d from %d to %d, such as 4096", tokens, PageTokens, MinSparseTokens, maxSparseTokens)
	}
	return nil
}

// Sparse returns the layout of workers on which a row that decodes reads so many tokens, or all of them for 0.
// Layers with a window read all of that.
func (l Layout) Sparse(tokens int) *Layout {
	l.Groups = slices.Clone(l.Groups)
	for i := range l.Groups {
		if l.Groups[i].Window == 0 {
			l.Groups[i].SparseTokens = tokens
		}
	}
	return l.As(l.Format())
}

// SparseTokens returns what Sparse was given, or 0 if it applies to no layer.
func (l *Layout) SparseTokens() int { return l.Max(func(s *Shape) int { return s.SparseTokens }) }

// SummaryElems returns the 16-bit elements that follow the blocks in one layer of a page. They are fp16, and
// [KV head][2][dim]: the mean of each channel of the keys, and then its standard deviation.
func (s *Shape) SummaryElems() int {
	if s.SparseTokens == 0 {
		return 0
	}
	return s.KVHeads * 2 * s.HeadDim
}

// StoredElems returns the 16-bit elements that one layer of a page takes in an arena.
func (s *Shape) StoredElems() int { return s.PageElems() + s.SummaryElems() }

// Chooses reports whether a row that decodes at a position has more pages than it may read.
func (s *Shape) Chooses(position int) bool { return s.SparseTokens > 0 && position >= s.SparseTokens }

// Candidates returns the range of positions among whose pages a row that decodes chooses.
func Candidates(position int) (from, to int) {
	return PageTokens, max(1, position/PageTokens+1-RecentPages) * PageTokens
}

// ChosenShare returns how many of its candidates a row reads, out of how many. Each place that holds some reads that share of its own.
func (s *Shape) ChosenShare(position int) (chosen, candidates int) {
	if !s.Chooses(position) {
		return 1, 1
	}
	return s.SparseTokens/PageTokens - fixedPages, position/PageTokens + 1 - fixedPages
}

// SharpReads returns how many heads, those whose scores spread most, read how many channels of each candidate's keys.
func (s *Shape) SharpReads() (heads, channels int) { return s.KVHeads, (s.HeadDim + 7) / 8 }

// SparseReads returns the tokens that some rows which choose read of a span, to within a page each. Every row reads for itself.
// What it reads of a candidate in order to choose counts by its size in fp16: a token for the summary, and two for the channels.
func (s *Shape) SparseReads(span *Span, position, rows int) (tokens int) {
	for p := position; p < position+rows; p++ {
		tokens += s.sparseReads(span.Held(0, p+1), span.Held(Candidates(p)), p)
	}
	return tokens
}

// sparseReads is for one row, in a place that holds so many of its tokens, and of its candidates' tokens.
func (s *Shape) sparseReads(visible, held, position int) int {
	heads, channels := s.SharpReads()
	chosen, candidates := s.ChosenShare(position)
	token := 2 * s.KVHeads * s.HeadDim
	return visible - held + held*chosen/candidates + held/PageTokens*(token+heads*channels*PageTokens)/token
}

// Skipped returns how many fewer tokens than Visible the last row of a context reads on one worker, in a mean layer.
func (l *Layout) Skipped(context float64) (tokens float64) {
	for i := range l.Groups {
		if g, position := &l.Groups[i], int(context)-1; g.Chooses(position) {
			from, to := Candidates(position)
			tokens += g.Share * float64(position+1-g.sparseReads(position+1, to-from, position))
		}
	}
	return tokens
}

// DescribeSparse names sparse attention in a result, or returns "" for 0 tokens.
func DescribeSparse(tokens int) string {
	if tokens == 0 {
		return ""
	}
	return fmt.Sprintf("sparse attention to %d tokens (lossy)", tokens)
}
