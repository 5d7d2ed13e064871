package rworker

import (
	"math"
	"testing"

	"github.com/nearkv/nearkv/internal/half"
	"github.com/nearkv/nearkv/internal/step"
)

func TestASparseRowFindsAWrittenKey(t *testing.T) {
	const pages, needle, position = 20, 9, 20*step.PageTokens - 1
	w, err := New(Config{Listen: "127.0.0.1:0", KVMemory: 33 * layout.PageBytes()})
	must(t, err)
	serve(t, w)
	eachRoute(t, func(t *testing.T, r route) {
		lease := terms(w.Addr())
		lease.Layout = layout.Sparse(step.MinSparseTokens)
		u := r.dial(t, lease)
		defer u.Close()
		if u.Pages() != 32 {
			t.Errorf("%d pages: their summaries should take the place of one", u.Pages())
		}
		ids, data := make([]step.PageID, pages), u.pages(pages)
		for i := range ids {
			ids[i] = step.PageID(i)
		}
		block := data[needle*shape.PageElems():]
		block[9*step.PageTokens+5], block[(step.PageTokens+5)*shape.HeadDim] = half.ToFloat16(100), half.ToFloat16(7)
		u.WritePages(0, ids, data)
		for decodes, tokens := range map[bool]float64{true: step.MinSparseTokens, false: position + 1} {
			qkv, out := u.floats(shape.QKVCols()), u.floats(shape.PartialCols())
			qkv[9] = 1 // the second head attends evenly, and so counts the tokens
			u.Begin(0, []step.Query{{Rows: 1, Position: position, Decodes: decodes, Spans: []step.Span{{Pages: ids}}}})
			must(t, u.Wait(u.Attend(0, 0, qkv, out)))
			if read := math.Round(math.Exp(float64(out[len(out)-1]))); !(math.Abs(float64(out[0])-7) < 1e-3) || read != tokens {
				t.Errorf("decodes is %v: got %v from %v tokens", decodes, out[0], read)
			}
		}
	})
}
