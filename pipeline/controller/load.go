package controller

import (
	"slices"

	"github.com/nearkv/nearkv/internal/step"
)

// share is one sub-batch's work in one place, in a mean layer.
type share struct {
	rows float64
	step.Reads
	streamPages float64 // on a worker: the pages that would cross if the rows were streamed instead
}

func (s *share) join(other *share, times float64) {
	s.rows += times * other.rows
	s.Tokens += times * other.Tokens
	s.Pairs += times * other.Pairs
	s.Skipped += times * other.Skipped
	s.streamPages += times * other.streamPages
}

// load is all that a step's time depends on.
type load struct {
	layout, workerLayout *step.Layout
	subBatches           [step.SubBatches]struct {
		share
		sampled float64
		workers []share
	}
	pages []float64 // [worker]: that cross in a mean layer
	copies
}

// copies counts the pieces in which a load's pages cross, each of which has a cost of its own.
type copies struct {
	moves   float64 // in a mean layer
	streams bool
}

// copyCount takes streamed rows for one fetch and one store, since their pages are packed together.
func (c copies) copyCount() float64 {
	if c.streams {
		return c.moves + 2
	}
	return c.moves
}

func newLoad(layout *step.Layout, workers int) *load {
	l := &load{layout: layout, workerLayout: layout, pages: make([]float64, workers)}
	for i := range l.subBatches {
		l.subBatches[i].workers = make([]share, workers)
	}
	return l
}

func (l *load) reset() {
	clear(l.pages)
	l.copies = copies{}
	for i := range l.subBatches {
		l.subBatches[i].share, l.subBatches[i].sampled = share{}, 0
		clear(l.subBatches[i].workers)
	}
}

func (l *load) set(other *load) {
	copy(l.pages, other.pages)
	l.copies = other.copies
	for i := range l.subBatches {
		l.subBatches[i].share, l.subBatches[i].sampled = other.subBatches[i].share, other.subBatches[i].sampled
		copy(l.subBatches[i].workers, other.subBatches[i].workers)
	}
}

// join adds all of another load's rows, but not its pages, to one sub-batch. Counts have few
// binary digits, so sums are exact, and joining them -1 times takes them away.
func (l *load) join(number int, other *load, times float64) {
	for i := range other.subBatches {
		l.joinSubBatch(number, other, i, times)
	}
}

func (l *load) joinSubBatch(number int, other *load, from int, times float64) {
	sub := &l.subBatches[number]
	sub.join(&other.subBatches[from].share, times)
	sub.sampled += times * other.subBatches[from].sampled
	for w := range sub.workers {
		sub.workers[w].join(&other.subBatches[from].workers[w], times)
	}
}

// setMerged is set, with all rows in the first sub-batch.
func (l *load) setMerged(other *load) {
	l.reset()
	copy(l.pages, other.pages)
	l.copies = other.copies
	l.join(0, other, 1)
}

// joinStreamed adds all of another load's rows to the first sub-batch, to be attended on the device.
func (l *load) joinStreamed(other *load) {
	sub := &l.subBatches[0]
	for i := range other.subBatches {
		from := &other.subBatches[i]
		sub.join(&from.share, 1)
		sub.sampled += from.sampled
		for w, s := range from.workers {
			sub.Tokens += s.Tokens + s.Skipped
			sub.Pairs += s.Pairs
			l.pages[w] += s.streamPages
			l.streams = l.streams || s.rows > 0
		}
	}
}

// add counts a chunk as if it were in the given sub-batch.
func (l *load) add(chunk *step.Chunk, number int, streamed bool) {
	sub, rows := &l.subBatches[number], len(chunk.Tokens)-chunk.Drafted()
	sub.rows += float64(rows)
	sub.sampled += float64(chunk.Sampled() - chunk.Drafted())
	if chunk.Draft != nil {
		l.addDraft(chunk, number, float64(chunk.Draft.Tokens), streamed)
	} else if len(chunk.Spans) == 1 && rows == 1 && chunk.Decodes && !streamed && !l.workerLayout.Groups[0].Chooses(chunk.Position) { // as nearly all are, unless a model has several groups
		tokens := chunk.Position + 1 - step.FirstVisible(chunk.Position, l.layout.Groups[0].Window)
		if place := chunk.Spans[0].Place; place == step.Device {
			sub.Tokens += float64(tokens)
		} else {
			s := &sub.workers[place-1]
			s.rows++
			s.Tokens += float64(tokens)
			s.streamPages += float64(step.PagesFor(tokens) + 1)
		}
		return
	}
	for i := range chunk.Spans {
		span := &chunk.Spans[i]
		s, pages := &sub.share, l.layout.Groups[span.Group].Share*float64(step.PagesFor(span.Held(0, chunk.Position+rows))+1)
		switch {
		case !chunk.Reaches(span):
			continue
		case span.Place == step.Device:
		case streamed:
			l.pages[span.Place-1] += pages
			l.streams = true
		default:
			s = &sub.workers[span.Place-1]
			s.streamPages += pages
			if firstInPlace(chunk, i) {
				s.rows += float64(rows)
			}
		}
		s.Add(l.layoutOf(span, streamed), span, chunk.Position, rows, chunk.Decodes)
	}
}

// layoutOf returns the layout of the place that attends to a span.
func (l *load) layoutOf(span *step.Span, streamed bool) *step.Layout {
	if span.Place == step.Device || streamed {
		return l.layout
	}
	return l.workerLayout
}

// firstInPlace reports whether none of a chunk's earlier spans is where one is. A worker gets each row once, however many spans it holds.
func firstInPlace(chunk *step.Chunk, span int) bool {
	return !slices.ContainsFunc(chunk.Spans[:span], func(earlier step.Span) bool {
		return earlier.Place == chunk.Spans[span].Place && chunk.Reaches(&earlier)
	})
}

// addDraft counts so many rows of a draft, for a chunk that is counted too.
func (l *load) addDraft(chunk *step.Chunk, number int, rows float64, streamed bool) {
	sub := &l.subBatches[number]
	sub.rows += rows
	sub.sampled += rows
	for i := 0; rows > 0 && i < len(chunk.Spans); i++ {
		span, s := &chunk.Spans[i], &sub.share
		if span.Place != step.Device && !streamed && chunk.Reaches(span) {
			s = &sub.workers[span.Place-1]
			if firstInPlace(chunk, i) {
				s.rows += rows
			}
		}
		var each step.Reads
		each.Add(l.layoutOf(span, streamed), span, chunk.Position, 1, true)
		s.AddDraft(each, rows)
	}
}

// uses reports whether a worker attends, or copies pages.
func (l *load) uses(worker int) bool {
	return l.pages[worker] > 0 || l.subBatches[0].workers[worker].rows > 0 || l.subBatches[1].workers[worker].rows > 0
}

func (l *load) usesWorkers() bool {
	for w := range l.pages {
		if l.uses(w) {
			return true
		}
	}
	return false
}

func (l *load) addMoves(moves []step.Move, times float64) {
	for _, move := range moves {
		for _, place := range [...]step.Place{move.From.Place, move.To.Place} {
			if place != step.Device {
				share := times * l.layout.Groups[move.From.Group].StoredShare
				l.pages[place-1] += share * float64(len(move.From.Pages))
				l.moves += share
			}
		}
	}
}
