package executor

import (
	"slices"
	"time"

	"github.com/nearkv/nearkv/internal/host"
	"github.com/nearkv/nearkv/internal/step"
	"github.com/nearkv/nearkv/model"
)

// MeasureWorker returns the costs of a worker that has no place yet, and of its link. It needs no
// device, so it can run beside an executor's steps. It overwrites the worker's pages.
func MeasureWorker(setup *step.Setup, w worker, now func() time.Duration) (step.Costs, error) {
	r := &remote{worker: w}
	noModel := &model.Model{Vocab: 1} // a worker never sees tokens
	(&Executor{model: noModel, setup: setup, workerLayout: setup.WorkerLayout(), now: now, latest: &flight{}}).attach(r, host.View[float32](w.Area()))
	costs, link := r.measure()
	return step.Costs{Workers: [][]float64{costs}, Links: [][]float64{link}}, w.Err()
}

func (r *remote) measure() (w, link []float64) {
	e, place := r.executor, step.Place(r.index+1)
	layers := float64(e.setup.Layout.Layers())
	w, link = make([]float64, step.WorkerUnits), make([]float64, step.LinkUnits)
	report := r.attendBest([]step.Chunk{{Tokens: []step.Token{0}, Spans: e.Spans(place, 0, 1)}})
	w[step.WorkerCall] = max(report.Attending.Seconds()/layers, 1e-7)
	link[step.LinkCall] = max(report.Link.Seconds()/layers, 1e-7)

	// Unwritten memory all maps to one page of zeros, which reads too fast.
	plan, work := e.attention(place, r.Pages(), false)
	clear(r.out[0])
	for _, chunk := range plan.Chunks {
		r.copyLayers(chunk.Spans, true)
	}
	spans := plan.Chunks[0].Spans
	w[step.WorkerPage] = r.fastest(func() { r.copyLayers(spans, false) }).Copying.Seconds() / layers / float64(len(spans[0].Pages))
	w[step.WorkerToken] = r.attendBest(plan.Chunks).Attending.Seconds() / layers / work.Tokens

	plan, work = e.attention(place, r.Pages(), true)
	report = r.attendBest(plan.Chunks)
	w[step.WorkerPair] = report.Attending.Seconds() / layers / work.Pairs
	link[step.LinkByte] = max(report.Link.Seconds()/layers-link[step.LinkCall], negligible*link[step.LinkCall]) / (float64(len(plan.Chunks[0].Tokens)) * e.setup.Layout.Mean((*step.Shape).RowBytes))
	return positive(w), positive(link)
}

// fastest returns the report of the fastest of a few runs, of which the first may fault memory in.
func (r *remote) fastest(run func()) (best step.WorkerReport) {
	e := r.executor
	var least time.Duration
	for i, began := 0, e.now(); i < 2 || i == 2 && e.now()-began < slowStep/2; i++ {
		*r.report() = step.WorkerReport{}
		start := e.now()
		run()
		if i == 0 || e.now()-start < least {
			least = e.now() - start
			best = *r.report()
		}
	}
	return best
}

func (r *remote) attendBest(chunks []step.Chunk) step.WorkerReport {
	x, layout := r.executor.subBatches[0].exchanges[r.index], r.executor.setup.Layout
	return r.fastest(func() {
		x.reset()
		for _, chunk := range chunks {
			x.add(step.Query{Row: len(x.rows), Rows: len(chunk.Tokens), Position: chunk.Position, Spans: chunk.Spans}, len(x.rows), chunk.Decodes)
		}
		clear(x.qkv[:len(x.rows)*layout.Max((*step.Shape).QKVCols)])
		x.Begin(x.table, x.queries)
		for range layout.Layers() {
			x.sendLayer()
			x.receiveLayer()
		}
	})
}

// copyLayers writes every layer of a span in each group, or reads them.
func (r *remote) copyLayers(spans []step.Span, write bool) {
	e, copyPages := r.executor, r.ReadPages
	if write {
		copyPages = r.WritePages
	}
	layout := e.setup.Layout
	for layer := range layout.Layers() {
		for pages := range slices.Chunk(spans[layout.GroupOf(layer)].Pages, e.RoundPages()) {
			data, start := r.out[0][:len(pages)*layout.Shape(layer).PageElems()], e.now()
			r.wait(call{request: r.release(copyPages(layer, pages, data), start), bytes: 2 * len(data)})
		}
	}
}
