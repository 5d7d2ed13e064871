package executor

import "github.com/nearkv/nearkv/internal/step"

// exchange is one sub-batch's traffic with one worker: a call for each layer in turn.
type exchange struct {
	*remote
	table         int
	qkv, partials []float32
	send, receive func() // tasks, bound once so that queueing them allocates nothing

	queries   []step.Query
	rows      []int32      // the sub-batch's row for each of the worker's
	reads     []step.Reads // [cache group]
	layer     int          // the next to send
	sent      request
	awaitable bool // a send has been queued, and no wait for its answer

	weighed []weighed // whose weights have not been read yet
	weights []float32
}

func (x *exchange) reset() {
	x.queries = x.queries[:0]
	x.rows = x.rows[:0]
	x.weighed = x.weighed[:0]
	clear(x.reads)
	x.layer = 0
}

func (x *exchange) add(query step.Query, row int, decodes bool) {
	x.queries = append(x.queries, query)
	x.count(row, decodes)
}

// count takes the last query, whose rows start at that row of the sub-batch.
func (x *exchange) count(row int, decodes bool) {
	query := &x.queries[len(x.queries)-1]
	x.rows = appendRange(x.rows, row, query.Rows)
	layout := x.executor.setup.Layout
	if query.Decodes { // a probe does not, and reads all its pages
		layout = x.executor.workerLayout
	}
	for i := range query.Spans {
		span := &query.Spans[i]
		x.reads[span.Group].Add(layout, span, query.Position, query.Rows, decodes)
	}
}

func (x *exchange) sendLayer() {
	shape, at := x.executor.setup.Layout.Shape(x.layer), x.executor.now()
	x.sent = x.release(x.Attend(x.table, x.layer, x.qkv[:len(x.rows)*shape.QKVCols()], x.partials[:len(x.rows)*shape.PartialCols()]), at)
	x.layer++
}

// await has the device wait for the last layer's answer, unless it has been told to.
func (x *exchange) await() {
	if x.awaitable {
		x.awaitable = false
		x.executor.await(x.receive)
	}
}

func (x *exchange) receiveLayer() {
	layout, layer := x.executor.setup.Layout, x.layer-1
	x.wait(call{request: x.sent, rows: len(x.rows), bytes: len(x.rows) * layout.Shape(layer).RowBytes()})
	report := x.report()
	report.Calls++
	// The reads are a mean over all layers, and the group's own have all of them.
	group := layout.GroupOf(layer)
	times := float64(layout.Layers()) / float64(len(layout.Groups[group].Layers))
	report.Tokens += times * x.reads[group].Tokens
	report.Pairs += times * x.reads[group].Pairs
}
