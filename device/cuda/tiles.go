package cuda

import (
	"github.com/nearkv/nearkv/internal/step"
)

const (
	// warpsPerSM is two or three times what a multiprocessor runs at once, so that
	// the last round of warps is a small part of the work.
	warpsPerSM = 24
	// minPartPages keeps a part's result small beside the KV that it reads.
	minPartPages = 2
)

// splitter cuts a batch's queries, in one cache group, into tiles for the attention kernel, and splits
// tiles along the context until there are enough to fill the GPU.
//
// A block of the kernel copies its pages once for all of its warps if their tiles list the same
// ones. So a query's tiles form such teams while there are enough of them, and teams come first,
// where each fills a block.
type splitter struct {
	cacheGroup, window int
	queriesPerKV       int
	wanted             int // tiles; each is a warp for every KV head

	teams, singles  []tile // before splitting
	attend, combine []tile
	pages           []pageRef
	widest          int // the most vectors that a tile may have in this batch
}

func newSplitter(layout *step.Layout, cacheGroup, multiprocessors int) splitter {
	shape := &layout.Groups[cacheGroup].Shape
	return splitter{cacheGroup: cacheGroup, window: shape.Window, queriesPerKV: shape.QueriesPerKV(), wanted: ceilDiv(multiprocessors*warpsPerSM, shape.KVHeads)}
}

// maxParts bounds the parts of all split tiles together. A tile that is split has
// more than one part's worth of pages, so rounding up less than doubles its parts.
func (s *splitter) maxParts() int { return 2 * s.wanted }

// bounds returns the most tiles that a batch of rows can have, to attend and to combine.
func (s *splitter) bounds(rows int) (attend, combine int) {
	whole := rows * ceilDiv(s.queriesPerKV, tileVectors)
	return whole + s.wanted, min(whole, s.wanted)
}

func (s *splitter) build(queries []step.Query) {
	s.teams, s.singles, s.attend, s.combine, s.pages, s.widest = s.teams[:0], s.singles[:0], s.attend[:0], s.combine[:0], s.pages[:0], 0
	var total int
	for i := range queries {
		total += s.addQuery(&queries[i])
	}
	limit, parts := max(minPartPages, ceilDiv(total, s.wanted)), 0
	for end := len(s.teams); end > 0; end -= attentionWarps { // a prompt's last rows cost the most, so they start first
		parts += s.split(s.teams[end-attentionWarps:end], limit, parts)
	}
	for end := len(s.singles); end > 0; end-- {
		parts += s.split(s.singles[end-1:end], limit, parts)
	}
}

// split adds tiles that have the same pages, in parts of at most limit pages. It numbers
// the parts from firstPart, and returns how many there are, or 0 if the tiles stay whole.
func (s *splitter) split(tiles []tile, limit, firstPart int) int {
	pages := int(tiles[0].Count)
	if pages <= limit {
		s.attend = append(s.attend, tiles...)
		return 0
	}
	n := ceilDiv(pages, limit)
	for i := range n {
		from, to := pages*i/n, pages*(i+1)/n
		for j, part := range tiles {
			part.First += int32(from)
			part.Count = int32(to - from)
			part.Part = int32(firstPart + j*n + i)
			s.attend = append(s.attend, part)
		}
	}
	for j, t := range tiles {
		t.First, t.Count = int32(firstPart+j*n), int32(n)
		s.combine = append(s.combine, t)
	}
	return n * len(tiles)
}

// addQuery adds a query's pages and unsplit tiles, and returns the pages that the tiles read in all.
func (s *splitter) addQuery(q *step.Query) (total int) {
	first := len(s.pages)
	for _, span := range step.InGroup(q.Spans, s.cacheGroup) {
		for i, page := range span.Pages[:min(len(span.Pages), step.PagesFor(max(0, q.Position+q.Rows-span.First)))] {
			s.pages = append(s.pages, pageRef{ID: int32(page), First: int32(span.First + i*step.PageTokens)})
		}
	}
	vectors, end := q.Rows*s.queriesPerKV, first
	s.widest = max(s.widest, min(vectors, tileVectors))
	if q.Rows > 1 { // so that one graph serves drafts of any length
		s.widest = tileVectors
	}
	for vector := 0; vector < vectors; {
		list, stop := &s.singles, min(vector+tileVectors, vectors)
		if ceilDiv(vectors-vector, tileVectors) >= attentionWarps {
			list, stop = &s.teams, min(vector+attentionWarps*tileVectors, vectors)
		}
		for last := q.Position + (stop-1)/s.queriesPerKV; end < len(s.pages) && int(s.pages[end].First) <= last; {
			end++
		}
		for seen := step.FirstVisible(q.Position+vector/s.queriesPerKV, s.window); first < end && int(s.pages[first].First)+step.PageTokens <= seen; {
			first++
		}
		for ; vector < stop; vector += tileVectors {
			*list = append(*list, tile{
				Row: int32(q.Row), Position: int32(q.Position), Vector: int32(vector), Vectors: int32(min(tileVectors, vectors-vector)),
				First: int32(first), Count: int32(end - first), Part: -1,
			})
			total += end - first
		}
	}
	return total
}
