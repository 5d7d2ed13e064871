package rworker

import (
	"math"
	"slices"
	"testing"

	"github.com/nearkv/nearkv/internal/step"
)

func TestWeightsAddUpUntilTheTableIsSet(t *testing.T) {
	eachRoute(t, func(t *testing.T, r route) {
		address, _ := start(t, "127.0.0.1:0")
		u := r.dial(t, terms(address))
		// Queries of zero attend evenly: the first row sees 32 tokens of one page, and 8 of the next.
		queries := []step.Query{
			{Rows: 1, Spans: []step.Span{{Pages: []step.PageID{0}}}},
			{Row: 1, Rows: 2, Position: 103, Weighs: true, Decodes: true, Spans: []step.Span{
				{Pages: []step.PageID{1}}, {First: 96, Pages: []step.PageID{2, 3}}, {Group: 1, First: 96, Pages: []step.PageID{4}},
			}},
		}
		check := func(table int, want ...float32) {
			t.Helper()
			got := slices.Repeat([]float32{9}, len(want))
			u.Hold(true)
			must(t, u.Wait(u.ReadWeights(table, got)))
			u.Hold(false)
			if !slices.EqualFunc(got, want, func(a, b float32) bool { return math.Abs(float64(a-b)) < 1e-4 }) {
				t.Errorf("weights %v, want %v", got, want)
			}
		}
		u.floats(step.SignalBytes / 4)
		u.Begin(1, queries)
		for _, layer := range []int{0, 1, 0} {
			u.Attend(1, layer, u.floats(3*shape.QKVCols()), u.floats(3*shape.PartialCols()))
		}
		check(1, 4*0.8, 4*0.2, 0, 2)
		check(0)
		u.Begin(1, queries)
		check(1, 0, 0, 0, 0)
	})
}
