package core

import (
	"slices"

	"github.com/nearkv/nearkv/internal/step"
)

// This file is how an offloaded sequence drafts for itself.
//
// In each of a few steps it has one row, which attends only its resident pages and so needs no worker.
// That row's draw is a guess at the next token. One chunk then verifies all those guesses, in one pass over the worker's KV.

const (
	// selfPrior is the acceptance that is expected before any is measured.
	selfPrior = 0.85
	// While nothing is measured, one part in so many of an estimate is forgotten each step, so that drafting is tried again.
	sequencePatience, enginePatience = 512, 4096
)

// selfDrafter has sequences follow the controller's advice on drafting for themselves.
type selfDrafter struct {
	residents
	rate   acceptance      // of all sequences
	turns  float64         // verifications that are owed, if sequences take turns
	demand step.SelfDemand // summed over the last step's chunks
}

func (t *selfDrafter) acceptance(s *Sequence) float64 {
	own := &s.drafts.selfRate
	others := t.rate.without(own)
	return own.rate(others.rate(selfPrior))
}

// length returns how many tokens a sequence should draft. One that has had few trials goes on with one token, unless it is clearly too poor.
func (t *selfDrafter) length(s *Sequence) int {
	acceptance := t.acceptance(s)
	hoped := min(1, acceptance+s.drafts.selfRate.doubt())
	return max(t.advice().Length(acceptance), min(1, t.advice().Length(hoped)))
}

func (t *selfDrafter) advice() *step.SelfAdvice { return &t.placement.draft.advice.Self }

// describe returns the demand as of the last step.
func (t *selfDrafter) describe() step.SelfDemand {
	d := t.demand
	d.Others = max(0, t.placement.offloaded-d.Sequences)
	if d.Sequences == 0 {
		d.Acceptance = t.rate.rate(selfPrior)
		return d
	}
	d.Context /= float64(d.Sequences)
	d.OnDevice /= float64(d.Sequences)
	d.Acceptance /= float64(d.Sequences)
	return d
}

// beginStep says which drafts are due to be verified.
func (t *selfDrafter) beginStep() {
	t.demand = step.SelfDemand{}
	if len(t.holders) == 0 {
		t.rate.forget(enginePatience)
		return
	}
	for _, s := range t.holders {
		length := t.length(s)
		s.drafts.toGuess = length - s.drafts.guessed
		if length > 0 && !s.busy() {
			t.turns += 1 / float64(length+1)
		}
	}
	slices.SortStableFunc(t.holders, func(a, b *Sequence) int { return a.drafts.toGuess - b.drafts.toGuess })
	together := t.advice().Together
	for _, s := range t.holders {
		const rounding = 1e-9
		switch {
		case s.busy():
		case together && t.holders[0].drafts.toGuess <= 0:
			s.drafts.toGuess = 0
		case s.drafts.toGuess <= 0 || !together && t.turns+rounding >= 1:
			s.drafts.toGuess = 0
			t.turns = max(0, t.turns-1)
		}
	}
	if together {
		t.turns = 0
	}
}

// shapeSelf turns the chunk of a sequence that decodes into a guess, or has it verify at most so many.
func (c *Core) shapeSelf(s *Sequence, chunk *step.Chunk, spareRows func() int) {
	t, drafts := &c.self, s.drafts
	if !s.offloaded || c.Speculation.ResidentPages(len(s.tokens)) == 0 {
		t.release(s)
		return
	}
	acceptance := t.acceptance(s)
	t.demand.Sequences++
	t.demand.Context += float64(len(s.tokens))
	t.demand.OnDevice += c.shareOnDevice(s)
	t.demand.Acceptance += acceptance
	if drafts.guessed == 0 && (t.length(s) == 0 || len(t.holders) > t.advice().Sequences) {
		t.release(s)
	}
	switch {
	case !s.hasResident():
		drafts.selfRate.forget(sequencePatience)
		granted := c.grantResident(s)
		if !granted {
			return
		}
	case drafts.toGuess > 0 && (drafts.guessed > 0 || c.matchAcceptance(s) < acceptance):
		guesses := c.guess(s, chunk)
		if guesses {
			return
		}
	}
	t.grow(s, c.growingRoom())
	t.refresh(s)
	drafts.step = step.Draft{Resident: t.spansOf(s), Weights: drafts.resident.weights, Drafter: step.Self, Acceptance: acceptance}
	chunk.Spans, chunk.Draft = s.spans, &drafts.step
	if drafts.guessed > 0 {
		drafts.guessed = c.verify(s, chunk, min(drafts.guessed, spareRows()))
	}
}

// shareOnDevice returns the part of a sequence's next read that is in its own pages on the device.
func (c *Core) shareOnDevice(s *Sequence) float64 {
	var reads step.Reads
	for i := range s.spans {
		if span := &s.spans[i]; span.Place == step.Device {
			reads.Add(c.Layout, span, s.stored, 1, true)
		}
	}
	return min(1, reads.Tokens/c.Layout.Visible(float64(s.stored+1)))
}

// growingRoom returns the device's pages that speculation leaves for the sequences there to grow into.
func (c *Core) growingRoom() int { return c.balancer.onDevice() * len(c.Layout.Groups) }

// grantResident gives a sequence resident pages if it should have them, and can.
func (c *Core) grantResident(s *Sequence) bool {
	t, advice := &c.self, c.self.advice()
	if len(t.holders) >= advice.Sequences || t.acceptance(s) < advice.Worthy || t.fetching() >= stripePages {
		return false
	}
	if t.wanted(s) > c.pools.at[step.Device].Pages() || !c.Speculation.FixedLength && s.limit-len(s.tokens) < restSteps {
		return false
	}
	c.draft.awaited = true
	if c.draft.ahead {
		return false
	}
	granted := t.grow(s, c.growingRoom())
	if !granted { // it has the room that others free, before any newcomer
		c.balancer.returning = true
	}
	if !granted && s.holds(OnDevice) && c.placement.footprint(s) >= c.pools.at[step.Device].Pages() {
		t.cramped = s
	}
	return granted
}

// guess makes a chunk the row that guesses a sequence's next draft token, if it can.
func (c *Core) guess(s *Sequence, chunk *step.Chunk) bool {
	drafts := s.drafts
	n, position := drafts.guessed, len(s.tokens)-1+drafts.guessed
	if !c.states.mayGuess(s) || c.roomForDraft(s, n+1) <= n || !c.self.covers(s, position) || s.repeats > 0 && !c.self.covers(s, s.stored) {
		return false
	}
	if n > 0 && s.guide != nil {
		steered := s.steerDraft(n)
		if !steered {
			return false
		}
		chunk.Sampling = &drafts.steered[n-1]
	}
	drafts.step = step.Draft{Guess: n + 1, Drafter: step.Self, Acceptance: c.self.acceptance(s)}
	chunk.Spans, chunk.Draft = c.self.spansOf(s), &drafts.step
	if n > 0 {
		chunk.Position, chunk.Tokens, s.inFlight = position, drafts.tail[n:n+1], 1
	}
	c.states.startGuess(s, chunk)
	s.passed = int32(chunk.Passed) // or a draft that is cut and sits out would be guessed again and again, and never be overdue
	return true
}

// takeGuess adds a row's draw to its sequence's draft.
func (c *Core) takeGuess(s *Sequence, sample *step.Sample) {
	s.endChunk()
	if sample.NonFinite { // only the whole KV can tell whether the request fails
		c.self.count(s, false)
		c.self.release(s)
		return
	}
	s.drafts.guessed++
	s.drafts.tail[s.drafts.guessed] = sample.Token
}

func (t *selfDrafter) count(s *Sequence, hit bool) {
	s.drafts.selfRate.count(hit, sequenceTrials)
	t.rate.count(hit, engineTrials)
}
