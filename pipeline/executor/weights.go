package executor

import "github.com/nearkv/nearkv/internal/step"

// This file reads back the attention that pages drew, for the sequences that keep the most attended on the device.

// weighs reports whether any worker weighs pages for the sub-batch.
func (s *subBatch) weighs() bool {
	for _, x := range s.exchanges {
		if len(x.weighed) > 0 {
			return true
		}
	}
	return false
}

// readWeights adds each worker's weights to their chunks'. The sub-batch must have attended in every layer.
func (s *subBatch) readWeights() {
	for _, x := range s.exchanges {
		if len(x.weighed) > 0 {
			x.askWeights()
		}
	}
	for _, x := range s.exchanges {
		if len(x.weighed) > 0 {
			x.addWeights()
		}
	}
}

// weighed is a query with Weighs, and where its sequence's weights go.
type weighed struct {
	spans   []step.Span
	weights []float32 // [page of the sequence]
}

func (x *exchange) askWeights() {
	var pages int
	for _, w := range x.weighed {
		for i := range w.spans {
			pages += len(w.spans[i].Pages)
		}
	}
	x.weights = resize(x.weights, pages)
	x.sent.ticket = x.ReadWeights(x.table, x.weights)
}

func (x *exchange) addWeights() {
	all, weights := x.weighed, x.weights
	x.weighed = x.weighed[:0]
	if err := x.Wait(x.sent.ticket); err != nil { // errors are sticky, so the end of the step finds it
		return
	}
	for _, w := range all {
		for _, span := range w.spans {
			for i := range span.Pages {
				w.weights[span.First/step.PageTokens+i] += weights[i]
			}
			weights = weights[len(span.Pages):]
		}
	}
}
