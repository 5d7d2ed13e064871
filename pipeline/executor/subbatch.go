package executor

import (
	"slices"

	"github.com/nearkv/nearkv/internal/step"
	"github.com/nearkv/nearkv/model"
	"github.com/nearkv/nearkv/model/network"
)

// subBatch is the chunks of a step that go through the stages together. Its slices keep their memory from step to step.
type subBatch struct {
	*model.SubBatch
	executor  *Executor
	index     int
	exchanges []*exchange // [place-1]

	chunks   []*step.Chunk
	sources  []int        // [chunk]: its index in the plan, unless it has outlived that
	kept     []step.Chunk // backs those once they outlive their plan
	streamed []int        // the indices of the streamed chunks
	batch    step.Batch
	spans    []step.Span // backs the spans of every query
	edits    []step.Edit // backs those of the rows that are scored
}

func (s *subBatch) empty() bool { return len(s.chunks) == 0 }

// layOut turns the sub-batch's chunks of a plan into the device's batch and each worker's queries.
func (s *subBatch) layOut(plan *step.Plan) {
	b := &s.batch
	b.Tokens, b.Positions, b.Queries, b.Runs = b.Tokens[:0], b.Positions[:0], b.Queries[:0], b.Runs[:0]
	b.Sampled, b.Sampling, b.Feeds, s.sources = b.Sampled[:0], b.Sampling[:0], b.Feeds[:0], s.sources[:0]
	s.chunks, s.streamed, s.spans, s.edits = s.chunks[:0], s.streamed[:0], s.spans[:0], s.edits[:0]
	for _, x := range s.exchanges {
		x.reset()
	}
	for i := range plan.Chunks {
		chunk, row := &plan.Chunks[i], len(b.Tokens)
		if chunk.SubBatch != s.index {
			continue
		}
		if chunk.Streamed {
			s.streamed = append(s.streamed, len(s.chunks))
		}
		s.chunks, s.sources = append(s.chunks, chunk), append(s.sources, i)
		for j, token := range chunk.Tokens {
			b.Tokens = append(b.Tokens, token)
			b.Positions = append(b.Positions, int32(chunk.Position+j))
		}
		if chunk.Fed {
			s.feed(row, chunk.Source)
		}
		b.Queries = s.addQuery(b.Queries, chunk, step.Device, row)
		if chunk.Draft != nil {
			b.Queries[len(b.Queries)-1].Resident = chunk.Draft.Resident
			b.Queries[len(b.Queries)-1].Guesses = chunk.Draft.Guess > 0
		}
		if s.executor.model.Delta.Layers > 0 {
			b.Runs = append(b.Runs, step.Run{Row: int32(row), Rows: int32(len(chunk.Tokens)), States: chunk.States})
		}
		for j := range chunk.Spans {
			span := &chunk.Spans[j]
			if span.Place == step.Device || chunk.Streamed || !chunk.Reaches(span) {
				continue
			}
			// A worker gets one query for all of its spans.
			if x := s.exchanges[span.Place-1]; len(x.rows) == 0 || int(x.rows[len(x.rows)-1]) < row {
				x.queries = s.addQuery(x.queries, chunk, span.Place, len(x.rows))
				x.count(row, chunk.Decodes)
				if query := &x.queries[len(x.queries)-1]; chunk.Draft != nil && chunk.Draft.Weights != nil {
					query.Weighs = true
					x.weighed = append(x.weighed, weighed{query.Spans, chunk.Draft.Weights})
				}
			}
		}
		for j, token := range chunk.Given {
			// A draw that is forced to be the token reports the model's own log-probability for it.
			s.edits = append(s.edits, step.Edit{Token: token, Penalty: 1, Bias: 1e30})
			s.sample(row+j, &step.Sampling{TopP: 1, Logprobs: true, TopLogprobs: chunk.ScoreTop, Edits: s.edits[len(s.edits)-1:]})
		}
		if chunk.Sampling != nil {
			s.sample(len(b.Tokens)-1-chunk.Drafted(), chunk.Sampling)
		}
		for j := range chunk.Drafted() {
			sampling := chunk.Sampling
			if len(chunk.Draft.Steered) > 0 {
				sampling = &chunk.Draft.Steered[j]
			}
			s.sample(len(b.Tokens)-chunk.Drafted()+j, sampling)
		}
	}
	for _, x := range s.exchanges {
		if len(x.rows) > 0 {
			x.Begin(s.index, x.queries)
		}
	}
}

// feed gives a row the token that the step before draws for one of its chunks.
func (s *subBatch) feed(row, source int) {
	b, before := &s.batch, s.executor.earlier
	if d := before.draws[source]; before.state == running {
		b.Feeds = append(b.Feeds, step.Feed{Row: int32(row), Batch: d.batch, Sampled: d.sampled})
	} else if !d.sample.NonFinite {
		b.Tokens[row] = d.sample.Token
	}
}

// keep copies the sub-batch's chunks out of their plan.
func (s *subBatch) keep() {
	s.sources = s.sources[:0]
	s.kept = resize(s.kept, len(s.chunks))
	for i, chunk := range s.chunks {
		s.kept[i], s.chunks[i] = *chunk, &s.kept[i]
	}
}

func (s *subBatch) sample(row int, sampling *step.Sampling) {
	b := &s.batch
	b.Sampled, b.Sampling = append(b.Sampled, int32(row)), append(b.Sampling, *sampling)
}

// addQuery appends a chunk as one place sees it.
func (s *subBatch) addQuery(queries []step.Query, chunk *step.Chunk, place step.Place, row int) []step.Query {
	first := len(s.spans)
	for i := range chunk.Spans {
		if span := &chunk.Spans[i]; span.Place == place && chunk.Reaches(span) {
			s.spans = append(s.spans, *span)
		}
	}
	queries = append(queries, step.Query{})
	q := &queries[len(queries)-1] // filling it in place saves a copy
	q.Row, q.Rows, q.Position, q.Spans = row, len(chunk.Tokens), chunk.Position, s.spans[first:]
	q.Decodes = chunk.Decodes
	return queries
}

func (s *subBatch) begin() { s.Begin(&s.batch) }

// end queues the sampling.
func (s *subBatch) end() {
	s.batch.Samples = s.executor.latest.newSamples(len(s.batch.Sampled))
	s.End(&s.batch)
}

// advance queues a stage, and starts what follows it: attention or, after the last, sampling.
func (s *subBatch) advance(stage network.Stage, serial bool) {
	s.Run(stage)
	if stage.Attention != nil {
		s.attend(serial)
	} else {
		s.end()
	}
}

// attend starts the hand-off's attention in every place. Unless serial is set, the
// workers start first, so that they attend while the device does.
func (s *subBatch) attend(serial bool) {
	queue := s.Use()
	if serial {
		queue.Attend(s.Attended, s.QKV, s.Layer)
	}
	for _, x := range s.exchanges {
		if len(x.rows) > 0 {
			queue.Export(x.qkv, s.QKV, x.rows)
			s.executor.then(x.send)
			x.awaitable = true
		}
	}
	if !serial {
		queue.Attend(s.Attended, s.QKV, s.Layer)
	}
}

// collect has the device wait for the workers' results, and merge them.
func (s *subBatch) collect() {
	queue := s.Use()
	for _, x := range s.exchanges {
		if len(x.rows) > 0 {
			x.await()
			queue.Merge(s.Attended, s.Layer, x.partials, x.rows)
		}
	}
}

// awaitWorkers has the device wait for results that a later collect will merge.
func (s *subBatch) awaitWorkers() {
	for _, x := range s.exchanges {
		x.await()
	}
}

// ready reports whether collect would not have to wait. The queue must be empty.
func (s *subBatch) ready() bool {
	for _, x := range s.exchanges {
		if len(x.rows) > 0 && !x.Done(x.sent.ticket) {
			return false
		}
	}
	return true
}

// resize returns n elements of any value, in the same memory if they fit.
func resize[T any](s []T, n int) []T { return slices.Grow(s[:0], n)[:n] }

func appendRange[T ~int32](s []T, first, n int) []T {
	for i := range n {
		s = append(s, T(first+i))
	}
	return s
}
