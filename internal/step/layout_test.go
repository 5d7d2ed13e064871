package step

import (
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
)

// everyNth returns layers of which every nth has the second shape.
func everyNth(layers, n int, usual, nth Shape) []Shape {
	shapes := slices.Repeat([]Shape{usual}, layers)
	for i := n - 1; i < layers; i += n {
		shapes[i] = nth
	}
	return shapes
}

// alternating returns layers that have a window, except for every nth.
func alternating(layers, n, window int, full Shape) []Shape {
	windowed := full
	windowed.Window = window
	return everyNth(layers, n, windowed, full)
}

func mustLayout(t *testing.T, layers []Shape) *Layout {
	t.Helper()
	l, err := NewLayout(layers)
	if err != nil {
		t.Fatal(err)
	}
	return l
}

func TestLayoutsOfPublishedModels(t *testing.T) {
	const tokens = 32768
	for _, c := range []struct {
		name   string
		layers []Shape
		groups string // each one's layers and window
		planes int
		most   float64 // of the memory that full attention in every layer takes
	}{
		{"Llama", slices.Repeat([]Shape{{Heads: 32, KVHeads: 8, HeadDim: 128}}, 32), "32/0", 32, 1},
		{"Mistral", slices.Repeat([]Shape{{Heads: 32, KVHeads: 8, HeadDim: 128, Window: 4096}}, 32), "32/4096", 32, 0.13},
		{"gpt-oss", alternating(24, 2, 128, Shape{Heads: 64, KVHeads: 8, HeadDim: 64}), "12/0 12/128", 12, 0.55},
		{"Gemma 3 1B", alternating(26, 6, 512, Shape{Heads: 4, KVHeads: 1, HeadDim: 256}), "4/0" + strings.Repeat(" 4/512", 5) + " 2/512", 4, 0.22},
		{"Gemma 3 4B", alternating(34, 6, 1024, Shape{Heads: 8, KVHeads: 4, HeadDim: 256}), "5/0" + strings.Repeat(" 5/1024", 5) + " 4/1024", 5, 0.22},
		{"Gemma 3 27B", alternating(62, 6, 1024, Shape{Heads: 32, KVHeads: 16, HeadDim: 128}), "10/0" + strings.Repeat(" 10/1024", 5) + " 2/1024", 10, 0.22},
		{
			"full layers of half the size", everyNth(60, 6, Shape{Heads: 32, KVHeads: 16, HeadDim: 256, Window: 1024}, Shape{Heads: 32, KVHeads: 4, HeadDim: 512}),
			"10/0" + strings.Repeat(" 5/1024", 10), 5, 0.13,
		},
	} {
		l := mustLayout(t, c.layers)
		var groups []string
		for _, g := range l.Groups {
			groups = append(groups, fmt.Sprintf("%d/%d", len(g.Layers), g.Window))
		}
		if got := strings.Join(groups, " "); got != c.groups || l.Planes != c.planes {
			t.Errorf("%s has groups %s and %d planes: want %s and %d", c.name, got, l.Planes, c.groups, c.planes)
		}
		var allFull float64
		for _, s := range c.layers {
			allFull += float64(tokens * 2 * s.KVHeads * s.HeadDim * 2)
		}
		share := float64(l.Footprint(tokens)) * float64(l.PageBytes()) / allFull
		t.Logf("%s: %.1f%%", c.name, 100*share)
		if !(share <= c.most) {
			t.Errorf("%s takes %.3f of the memory of full attention: the limit is %v", c.name, share, c.most)
		}
	}
}

func randomWindow(rng *rand.Rand) int { return rng.IntN(1 << rng.IntN(9)) }

func randomLayers(rng *rand.Rand) []Shape {
	kinds, layers := make([]Shape, 1+rng.IntN(4)), make([]Shape, 1+rng.IntN(40))
	for i := range kinds {
		kinds[i] = Shape{Heads: 4, KVHeads: 1 << rng.IntN(3), HeadDim: 8 * (1 + rng.IntN(3)), Window: randomWindow(rng)}
	}
	for i := range layers {
		layers[i] = kinds[rng.IntN(len(kinds))]
	}
	return layers
}

// sees defines a window, without the package's help.
func sees(row, token, window int) bool { return token <= row && (window == 0 || row-token < window) }

func pagesSeen(row, window int) (pages int) {
	for token := 0; token <= row; token++ {
		if sees(row, token, window) {
			pages++
			token |= PageTokens - 1
		}
	}
	return pages
}

func TestEveryLayerKeepsItsShapeAndTheWidestWindowIsFirst(t *testing.T) {
	rng := rand.New(rand.NewPCG(1, 1))
	for range 300 {
		layers := randomLayers(rng)
		l := mustLayout(t, layers)
		for layer, want := range layers {
			got := *l.Shape(layer)
			got.stride = 0
			if got != want || !slices.Contains(l.Groups[l.GroupOf(layer)].Layers, layer) {
				t.Fatalf("layer %d is %+v, and became %+v in group %d", layer, want, got, l.GroupOf(layer))
			}
			if first := l.Groups[0].Window; first != 0 && (want.Window == 0 || want.Window > first) {
				t.Fatalf("the first group has a window of %d, and layer %d one of %d", first, layer, want.Window)
			}
		}
	}
}

// The layers are those of Gemma 4 E2B.
func TestReadersTakeNoRoomAndFindTheLastLayerOfTheirShape(t *testing.T) {
	layers := everyNth(35, 5, Shape{Heads: 8, KVHeads: 1, HeadDim: 256, Window: 512}, Shape{Heads: 8, KVHeads: 1, HeadDim: 512})
	l, err := NewLayoutWithReaders(layers, 20)
	if err != nil {
		t.Fatal(err)
	}
	if got, want := l.TokenBytes(), int64(12*256+3*512)*4; got != want {
		t.Errorf("a token takes %d bytes, want %d", got, want)
	}
	for layer := range layers {
		want := min(layer, 13)
		if layers[layer].Window == 0 {
			want = min(layer, 14)
		}
		plane, before := l.Locate(layer)
		wantPlane, wantBefore := l.Locate(want)
		if l.Source(layer) != want || l.GroupOf(layer) != l.GroupOf(want) || plane != wantPlane || before != wantBefore {
			t.Errorf("layer %d reads layer %d, want %d and its place", layer, l.Source(layer), want)
		}
	}
	if _, err := NewLayoutWithReaders(layers, 31); err == nil {
		t.Error("layer 4 has nothing to read, but was taken")
	}
	if _, err := LayoutOf([]Group{{Shape: layers[0], Layers: []int{0}, Readers: 1}}, 1); err == nil {
		t.Error("a group of only readers was taken")
	}
}

func TestPageCountsAgreeWithCountingRowByRow(t *testing.T) {
	const limit = 300
	rng := rand.New(rand.NewPCG(1, 1))
	for range 60 {
		l := mustLayout(t, randomLayers(rng))
		most, footprints := make([]int, len(l.Groups)), []int{0} // [group], and [tokens]
		for row := range limit {
			var pages int
			for i, g := range l.Groups {
				seen := pagesSeen(row, g.Window)
				pages, most[i] = pages+seen, max(most[i], seen)
				if got := g.MostPages(row + 1); got != most[i] || g.FirstPage(row) != row/PageTokens+1-seen {
					t.Fatalf("a window of %d at position %d: %d pages from %d, want %d", g.Window, row, got, g.FirstPage(row), most[i])
				}
			}
			footprints = append(footprints, max(footprints[row], pages))
		}
		for tokens, want := range footprints {
			if got := l.Footprint(tokens); got != want {
				t.Fatalf("%+v: %d tokens take %d pages, want %d", l.Groups, tokens, got, want)
			}
		}
		for pages := range footprints[limit] + 2 {
			want := limit
			for footprints[want] > pages {
				want--
			}
			if got := l.Longest(pages, limit); got != want {
				t.Fatalf("%+v: %d pages reach %d tokens, want %d", l.Groups, pages, got, want)
			}
		}
	}
}

func randomSpan(rng *rand.Rand) Span {
	span := Span{Place: 2, Group: 3, First: PageTokens * rng.IntN(6)}
	for _, page := range rng.Perm(rng.IntN(8)) {
		span.Pages = append(span.Pages, PageID(page))
	}
	return span
}

func TestPairsAreWithinHalfATokenARow(t *testing.T) {
	rng := rand.New(rand.NewPCG(1, 1))
	for range 3000 {
		span, position, rows, window := randomSpan(rng), rng.IntN(400), 1+rng.IntN(1<<rng.IntN(9)), randomWindow(rng)
		var want float64
		for row := position; row < position+rows; row++ {
			for token := span.First; token < span.End(); token++ {
				if sees(row, token, window) {
					want++
				}
			}
		}
		if got := span.Pairs(position, rows, window); !(got >= 0 && math.Abs(got-want) <= float64(rows)/2) {
			t.Fatalf("tokens %d to %d, and %d rows from %d with a window of %d: got %v, want %v", span.First, span.End(), rows, position, window, got, want)
		}
	}
}

func TestCutKeepsEveryPageAtItsPosition(t *testing.T) {
	rng := rand.New(rand.NewPCG(1, 1))
	for range 500 {
		span, position := randomSpan(rng), PageTokens*rng.IntN(15)
		before, after := span.Cut(position)
		if !slices.Equal(slices.Concat(before.Pages, after.Pages), span.Pages) || before.First != span.First || after.First != before.End() ||
			after.First != min(max(position, span.First), span.End()) || after.Group != span.Group || before.Place != span.Place {
			t.Fatalf("%+v, cut at %d, gave %+v and %+v", span, position, before, after)
		}
	}
}
