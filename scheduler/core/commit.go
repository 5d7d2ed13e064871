package core

import (
	"cmp"
	"errors"
	"slices"

	"github.com/nearkv/nearkv/internal/race"
	"github.com/nearkv/nearkv/internal/step"
)

// This file is how sequences advance and end.

var errNonFinite = errors.New("the model produced logits that are not finite; its weights or activations may overflow the dtype, or its keys and values float16")

// nothing is what a result that does not count comes to.
var nothing step.Result

// Commit applies what the executor reports of the oldest uncommitted step, and of rows that an earlier one left parked.
func (c *Core) Commit(results []step.Result) {
	// Each sequence's tokens are on another page of memory. In so short a loop, the waits for those overlap.
	for i := range results {
		if result := &results[i]; result.Sample != nil {
			s := c.queue.index.find(result.Sequence)
			s.tokens[:len(s.tokens)+1][len(s.tokens)] = result.Sample.Token
		}
	}
	for i := range results {
		if results[i].Outcome != step.Parked {
			c.commit(&results[i])
		}
	}
	if race.Enabled {
		c.audit()
	}
}

func (c *Core) commit(result *step.Result) {
	s := c.queue.index.find(result.Sequence)
	first, streamed := s.stored, s.streamed
	switch m := s.moving; {
	case s.ended:
		c.release(s)
		return
	case m != nil:
		m.pending--
		m.failed = m.failed || result.Outcome != step.Done
		if m.pending > 0 {
			return
		}
		c.mover.end(s)
	case s.void || result.Outcome != step.Done:
		c.discard(s)
		result = &nothing
	case s.guesses():
		c.takeGuess(s, result.Sample)
		result = &nothing
	default:
		c.store(s)
	}
	if len(result.Draws) > 0 {
		s.markConfirming(result)
	}
	finite := s.cancelled || s.takeScores(first, result.Scores)
	switch {
	case s.cancelled:
		c.finish(s, step.FinishCancelled, nil)
	case !finite:
		c.finish(s, step.FinishError, errNonFinite)
	case result.Sample != nil:
		c.take(s, result.Sample)
	}
	if len(result.Draws) > 0 {
		c.accept(s, result.Draws, streamed)
	}
	if !s.ended && s.offloaded && s.inFlight == 0 {
		c.dropLostSpans(s)
	}
}

// discard drops a sequence's earliest rows in flight. They have overwritten its state, if it has one.
func (c *Core) discard(s *Sequence) {
	s.endChunk()
	s.void = s.inFlight > 0
	c.self.release(s)
	if s.state == 0 {
		return
	}
	c.states.endChunk(s, false)
	if !s.void {
		c.goBack(s, c.states.rewind(s, s.stored))
	}
}

// store takes a sequence's earliest rows in flight as done, but for those of a draft.
func (c *Core) store(s *Sequence) {
	rows, streamed := s.endChunk()
	if s.decoding() {
		c.counts.WorkerReadTokens += c.countReads(s, rows, streamed)
	}
	if s.state != 0 {
		c.states.endChunk(s, true)
		s.repeats -= uint8(min(rows, int(s.repeats)))
		if s.drafted() == 0 {
			c.states.giveSpare(s)
		}
	}
	if s.drafts != nil {
		s.drafts.guessed = 0
	}
	c.advanceStored(s, rows-s.drafted())
}

func (c *Core) advanceStored(s *Sequence, rows int) {
	s.stored += rows
	if s.stored/step.PageTokens > s.named {
		c.cache.publish(s, s.named)
	}
	if c.placement.slides {
		c.placement.slide(s)
	}
}

// countReads accounts for the context that a decoding sequence has just read, in a mean layer, and returns what workers
// did read of it. With sparse attention that is less than their part.
func (c *Core) countReads(s *Sequence, rows int, streamed bool) uint64 {
	all, onWorkers := c.Layout.Visible(float64(s.stored+1)), step.Reads{}
	var sparse step.Reads
	if s.offloaded && !streamed {
		for i := range s.spans {
			if span := &s.spans[i]; span.Place != step.Device {
				onWorkers.Add(c.Layout, span, s.stored, 1, true)
				if c.SparseLayout != nil {
					sparse.Add(c.SparseLayout, span, s.stored, rows, true)
				}
			}
		}
	}
	c.counts.Device.AttendedTokens += uint64(int(all - onWorkers.Tokens))
	c.counts.Workers.AttendedTokens += uint64(int(onWorkers.Tokens))
	c.placement.debt += c.Ratio*all - onWorkers.Tokens
	return uint64(int(cmp.Or(sparse.Tokens, onWorkers.Tokens)))
}

// take emits a draw, or fails its request if there was none.
func (c *Core) take(s *Sequence, sample *step.Sample) {
	if sample.NonFinite {
		c.finish(s, step.FinishError, errNonFinite)
	} else {
		c.emit(s, sample)
	}
}

func (c *Core) emit(s *Sequence, sample *step.Sample) {
	if s.generated() == 0 {
		c.counts.PromptTokens += uint64(s.prompt)
	}
	c.counts.GeneratedTokens++
	c.queue.totals.tokens++
	s.tokens = append(s.tokens, sample.Token)
	if s.mayCallTool && slices.Contains(s.toolCalls, sample.Token) {
		s.awaitsTool = true
	}
	sample.Offloaded = s.offloaded
	sample.Cached = s.cached
	eos := !s.ignoreEOS && slices.Contains(c.EOS, sample.Token)
	stop := s.sink.Emit(sample, eos)
	if stop || eos {
		c.finish(s, step.FinishStop, nil)
	} else if len(s.tokens) == s.limit {
		c.finish(s, step.FinishLength, nil)
	}
}

// Cancel ends a sequence. One that is in a step ends when that step reports on
// it; sooner, the step could write to pages that another request has by then.
func (c *Core) Cancel(id step.SequenceID) {
	switch s := c.queue.index.find(id); {
	case s == nil:
	case s.busy():
		s.cancelled = true
	default:
		c.finish(s, step.FinishCancelled, nil)
	}
}

// Abort fails every sequence. No step may be running.
func (c *Core) Abort(err error) {
	for _, s := range slices.Concat(c.queue.running, c.queue.waiting) {
		if !s.ended {
			c.finish(s, step.FinishError, err)
		}
	}
}

// finish ends a request at once. Its pages stay for any row in flight.
func (c *Core) finish(s *Sequence, reason step.Finish, err error) {
	if s.moving != nil {
		c.mover.end(s)
	}
	c.queue.end(s, reason)
	c.states.refresh(s)
	if s.inFlight > 0 {
		c.linger(s)
	} else {
		c.release(s)
	}
	s.sink.Finish(reason, err)
}

// release frees what is left of a sequence that has ended.
func (c *Core) release(s *Sequence) {
	s.inFlight = 0
	c.placement.release(s, 0)
	c.states.release(s)
	c.dropProposals(s)
	c.queue.forget(s)
}
