package step

import (
	"fmt"
	"math"
	"slices"
	"sort"
)

// Limits on a Layout, far above any published model.
const (
	MaxLayers = 1024
	MaxGroups = 16
)

// Group is a cache group: layers of one Shape that share a page table.
type Group struct {
	Shape
	Layers []int
	// Readers is how many of those layers, the last, store no KV. They attend to that of the last one that does.
	Readers int
	// Share is its part of what attention reads of one token. It is a multiple of 1/1024, so that sums of counts times shares are exact.
	Share float64
	// StoredShare is that share without its readers, which is what a move of its pages copies.
	StoredShare float64
}

// Storing returns the layers that have KV of their own.
func (g *Group) Storing() []int { return g.Layers[:len(g.Layers)-g.Readers] }

// Layout is how a model's KV is divided into pages.
//
// A page holds PageTokens tokens in the layers of one group. All pages have one size, so the groups
// share a place's pool, and what one frees another can take. A pool's memory is [plane][page], so that
// a layer of consecutive pages is consecutive. A plane has one layer of a group, or several small ones.
type Layout struct {
	Groups []Group
	Planes int
	layers []struct{ group, index int } // [layer]: its group, and its source's index in that
}

// NewLayout divides layers into groups. The first has the widest window. Where a shape has many more
// layers than another it becomes several groups, since a page that a group cannot fill is partly wasted.
func NewLayout(layers []Shape) (*Layout, error) { return NewLayoutWithReaders(layers, 0) }

// NewLayoutWithReaders is NewLayout for a model whose last layers store no KV. Each reads that of the last layer of its shape that does.
func NewLayoutWithReaders(layers []Shape, readers int) (*Layout, error) {
	if len(layers) < 1 || len(layers) > MaxLayers {
		return nil, fmt.Errorf("%d layers: want 1 to %d", len(layers), MaxLayers)
	}
	var alike []Group
	for layer, shape := range layers {
		if err := shape.Validate(); err != nil {
			return nil, fmt.Errorf("layer %d: %w", layer, err)
		}
		i := slices.IndexFunc(alike, func(g Group) bool { return g.Shape == shape })
		if i < 0 {
			i = len(alike)
			alike = append(alike, Group{Shape: shape})
		}
		alike[i].Layers = append(alike[i].Layers, layer)
		if layer >= len(layers)-readers {
			alike[i].Readers++
		}
		if len(alike[i].Storing()) == 0 {
			return nil, fmt.Errorf("layer %d stores no KV, and neither does any earlier layer of its shape", layer)
		}
	}
	slices.SortStableFunc(alike, func(a, b Group) int {
		return FirstVisible(math.MaxInt32, a.Window) - FirstVisible(math.MaxInt32, b.Window)
	})
	best := Layout{Groups: alike, Planes: len(layers)}
	for planes := len(layers) - 1; planes > 0; planes-- {
		if l := divide(alike, planes); len(l.Groups) <= MaxGroups && l.cost() < best.cost() {
			best = l
		}
	}
	return LayoutOf(best.Groups, best.Planes)
}

// divide cuts groups until each fits a page of so many planes.
func divide(alike []Group, planes int) Layout {
	l, largest := Layout{Planes: planes}, (&Layout{Groups: alike}).Max((*Shape).PageElems)
	for _, g := range alike {
		for layers := range slices.Chunk(g.Storing(), planes*(largest/g.PageElems())) {
			l.Groups = append(l.Groups, Group{Shape: g.Shape, Layers: layers})
		}
		last := &l.Groups[len(l.Groups)-1]
		last.Layers, last.Readers = slices.Concat(last.Layers, g.Layers[len(g.Storing()):]), g.Readers
	}
	return l
}

// cost is the memory of a typical sequence, and 1% more for each page table.
func (l *Layout) cost() int64 {
	const typicalTokens = 8192
	return int64(l.Footprint(typicalTokens)) * l.PageBytes() * int64(100+len(l.Groups))
}

// LayoutOf checks that each layer is in exactly one of some groups, and lays them out.
func LayoutOf(groups []Group, planes int) (*Layout, error) {
	var layers, elems int
	for i := range groups {
		if err := groups[i].Validate(); err != nil {
			return nil, err
		}
		if len(groups[i].Layers) == 0 {
			return nil, fmt.Errorf("cache group %d has no layer", i)
		}
		if readers := groups[i].Readers; readers < 0 || readers >= len(groups[i].Layers) {
			return nil, fmt.Errorf("cache group %d has %d readers among %d layers, but one must store KV", i, readers, len(groups[i].Layers))
		}
		layers += len(groups[i].Layers)
		elems += len(groups[i].Layers) * groups[i].KVHeads * groups[i].HeadDim
	}
	switch {
	case layers < 1 || layers > MaxLayers:
		return nil, fmt.Errorf("%d layers: want 1 to %d", layers, MaxLayers)
	case len(groups) > MaxGroups:
		return nil, fmt.Errorf("the layers differ in window or shape in %d ways, and the limit is %d", len(groups), MaxGroups)
	case planes < 1 || planes > layers:
		return nil, fmt.Errorf("pages of %d planes: want 1 to %d", planes, layers)
	}
	l := &Layout{Groups: slices.Clone(groups), Planes: planes, layers: make([]struct{ group, index int }, layers)}
	seen := make([]bool, layers)
	for i := range l.Groups {
		g := &l.Groups[i]
		shareOf := func(layers []int) float64 {
			return math.Ceil(1024*float64(len(layers)*g.KVHeads*g.HeadDim)/float64(elems)) / 1024
		}
		g.Share, g.StoredShare = shareOf(g.Layers), shareOf(g.Storing())
		for index, layer := range g.Layers {
			if layer < 0 || layer >= layers || seen[layer] {
				return nil, fmt.Errorf("cache group %d has layer %d, but each of the layers 0 to %d must be in one group", i, layer, layers-1)
			}
			seen[layer] = true
			l.layers[layer].group, l.layers[layer].index = i, min(index, len(g.Storing())-1)
		}
	}
	return l.As(groups[0].Format), nil
}

// Uniform returns the layout of layers that all have one valid shape.
func Uniform(shape Shape, layers int) *Layout {
	l, err := NewLayout(slices.Repeat([]Shape{shape}, layers))
	if err != nil {
		panic(err)
	}
	return l
}

// As returns the layout in another format.
func (l Layout) As(format KVFormat) *Layout {
	l.Groups = slices.Clone(l.Groups)
	for i := range l.Groups {
		l.Groups[i].Format = format
	}
	stride := l.Stride((*Shape).StoredElems)
	for i := range l.Groups {
		l.Groups[i].stride = stride
	}
	return &l
}

// Format returns the format of every group.
func (l *Layout) Format() KVFormat { return l.Groups[0].Format }

// Layers returns the number of layers.
func (l *Layout) Layers() int { return len(l.layers) }

// GroupOf returns the index of a layer's group.
func (l *Layout) GroupOf(layer int) int { return l.layers[layer].group }

// Shape returns a layer's shape.
func (l *Layout) Shape(layer int) *Shape { return &l.Groups[l.GroupOf(layer)].Shape }

// Source returns the layer whose KV a layer attends to: itself, unless it is among its group's Readers.
func (l *Layout) Source(layer int) int {
	return l.Groups[l.GroupOf(layer)].Layers[l.layers[layer].index]
}

// Stores reports whether a layer has KV of its own.
func (l *Layout) Stores(layer int) bool { return l.Source(layer) == layer }

// StoredShare returns the KV that a token has, over what all layers read of it. It is 1 unless there are readers.
func (l *Layout) StoredShare() float64 {
	var stored, read float64
	for i := range l.Groups {
		stored += l.Groups[i].StoredShare
		read += l.Groups[i].Share
	}
	return stored / read
}

// Locate returns a layer's plane, and how many of its group's layers come before it in each page there.
func (l *Layout) Locate(layer int) (plane, before int) {
	return l.layers[layer].index % l.Planes, l.layers[layer].index / l.Planes
}

// Stride returns the size of a page in one plane, for a place that gives one layer of a page some size.
func (l *Layout) Stride(size func(*Shape) int) (stride int) {
	for i := range l.Groups {
		g := &l.Groups[i]
		stride = max(stride, (len(g.Storing())+l.Planes-1)/l.Planes*size(&g.Shape))
	}
	return stride
}

// PageBytes returns the size of a page in host memory.
func (l *Layout) PageBytes() int64 {
	return 2 * int64(l.Stride((*Shape).StoredElems)) * int64(l.Planes)
}

// Max returns the largest size that any layer has.
func (l *Layout) Max(size func(*Shape) int) (most int) {
	for i := range l.Groups {
		most = max(most, size(&l.Groups[i].Shape))
	}
	return most
}

// Mean returns a size's mean over the layers.
func (l *Layout) Mean(size func(*Shape) int) float64 {
	var sum int
	for i := range l.Groups {
		sum += len(l.Groups[i].Layers) * size(&l.Groups[i].Shape)
	}
	return float64(sum) / float64(l.Layers())
}

// Slides reports whether any layer has a window.
func (l *Layout) Slides() bool { return l.Max(func(s *Shape) int { return s.Window }) > 0 }

// A pool's size in tokens counts each token in every layer, as if no layer had a window.

// PoolPages returns the pages of a pool of so many tokens.
func (l *Layout) PoolPages(tokens int) int { return tokens / PageTokens * len(l.Groups) }

// PoolTokens returns the tokens of a pool of so many pages.
func (l *Layout) PoolTokens(pages int) int { return pages / len(l.Groups) * PageTokens }

// TokenBytes returns the bytes of host memory for each token of a pool.
func (l *Layout) TokenBytes() int64 { return l.PageBytes() * int64(len(l.Groups)) / PageTokens }

// Footprint returns the fewest pages with which a sequence can reach so many tokens.
func (l *Layout) Footprint(tokens int) (pages int) {
	for i := range l.Groups {
		pages += l.Groups[i].MostPages(tokens)
	}
	return pages
}

// Longest returns the most tokens, up to a limit, that one sequence can reach with so many pages.
func (l *Layout) Longest(pages, limit int) int {
	return sort.Search(limit, func(tokens int) bool { return l.Footprint(tokens+1) > pages })
}

// Held returns how many of a pool's tokens a sequence takes on average, at some length.
func (l *Layout) Held(context float64) (tokens float64) {
	for i := range l.Groups {
		tokens += context - float64(FirstVisible(int(context)-PageTokens, l.Groups[i].Window))
	}
	return tokens / float64(len(l.Groups))
}

// Visible returns the tokens that the last row of a context reads, in a mean layer.
func (l *Layout) Visible(context float64) (tokens float64) {
	for i := range l.Groups {
		tokens += l.Groups[i].Share * (context - float64(FirstVisible(int(context)-1, l.Groups[i].Window)))
	}
	return tokens
}
