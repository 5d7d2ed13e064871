package core

import "github.com/nearkv/nearkv/internal/step"

// This file is what all drafters share: offering a draft, verifying it, and committing what is accepted.
//
// A draft's rows are stored like any others, but the stored count moves only past those that are accepted. The rest are overwritten later.
// A step with a draft in it is not planned ahead, and nor is the one after it.

// leastAcceptance is below what pays even for a row that is nearly free.
const leastAcceptance = 0.1

// drafts is a sequence's part in speculation.
type drafts struct {
	step    step.Draft      // of its last chunk
	tail    []step.Token    // [place in the draft, from 1]
	rows    []step.Token    // backs its chunk's tokens
	steered []step.Sampling // [draft token], if it has a guide

	ngram    *ngram    // may be nil
	resident *resident // may be nil
	selfRate acceptance
	guessed  int // tokens that it has drafted for itself, and that are not verified yet
	toGuess  int // more, before they are

	proposal     step.Proposal
	proposedRate acceptance
}

// prepareDrafts is prepare, for speculation.
func (c *Config) prepareDrafts(s *Sequence) {
	config := &c.Speculation
	if config.Drafters == 0 || s.drafts != nil || s.limit-s.prompt < 3 {
		return
	}
	s.drafts = &drafts{tail: make([]step.Token, 1+config.MaxTokens), rows: make([]step.Token, 0, step.MaxDecodeRows)}
	if s.guide != nil {
		s.drafts.steered = make([]step.Sampling, config.MaxTokens)
	}
	if config.Drafters.Has(step.NGram) {
		s.drafts.ngram = newNGram(s.prompt, s.limit)
	}
	if config.Drafters.Has(step.Self) && config.ResidentPages(s.limit) > 0 {
		s.drafts.resident = newResident(c, s.limit)
	}
}

// drafted returns the draft tokens in a sequence's chunk.
func (s *Sequence) drafted() int {
	if s.drafts == nil {
		return 0
	}
	return s.drafts.step.Tokens
}

// guesses reports whether a sequence's chunk guesses a draft token.
func (s *Sequence) guesses() bool { return s.drafts != nil && s.drafts.step.Guess > 0 }

// speculate is for the chunk of running[i], which decodes. It may add rows to it, within a budget, or offer to.
func (c *Core) speculate(i int, chunk *step.Chunk, budget int) {
	d, s := &c.draft, c.queue.running[i]
	if s.drafts.resident != nil {
		c.shapeSelf(s, chunk, func() int { return max(0, c.spareRows(i, budget)-len(chunk.Tokens)) })
	}
	if c.queue.totals.sequences >= draftRows || s.guesses() || s.drafted() > 0 {
		return
	}
	offer := step.Offer{Chunk: len(d.Chunks) - 1, Tokens: c.Speculation.MaxTokens, Acceptance: c.matchAcceptance(s)}
	if c.Proposer != nil {
		c.preferProposal(s, &offer)
	}
	if offer.Acceptance == 0 || offer.Acceptance < leastAcceptance && !c.Speculation.FixedLength {
		return
	}
	if !d.ahead {
		offer.Tokens = c.roomForDraft(s, offer.Tokens)
		chunk.Spans = s.spans
		if s.hasResident() {
			chunk.Draft.Resident = c.self.spansOf(s)
		}
	}
	if offer.Tokens > 0 {
		d.Offers = append(d.Offers, offer)
	}
}

// spareRows returns how many rows of a budget running[i] may have with a draft. It leaves one for each later sequence
// that decodes, and one for any others, since a step whose sampled rows are used up takes no prompt either.
func (c *Core) spareRows(i, budget int) int {
	q := &c.queue
	left := q.decodingAfter(i, &c.draft)
	if others := len(q.running) - 1 - i - left + len(q.waiting); others > 0 {
		left++
	}
	return min(budget, c.MaxSampled()-c.draft.sampled) - left
}

// matchAcceptance returns that of the draft which a sequence's own tokens suggest, or 0 if they suggest none.
func (c *Core) matchAcceptance(s *Sequence) float64 {
	n := s.drafts.ngram
	if n == nil {
		return 0
	}
	if c.AssumedMatch != nil {
		return c.AssumedMatch.Acceptance
	}
	n.follow(s, &c.Speculation, &c.matchRates)
	if n.matched == 0 {
		return 0
	}
	return n.acceptance(&c.matchRates)
}

// copyMatch fills in the draft that a sequence's own tokens suggest.
func (c *Core) copyMatch(s *Sequence, draft []step.Token) {
	if c.AssumedMatch == nil {
		s.drafts.ngram.draft(draft, s.tokens)
		return
	}
	for i := range draft {
		draft[i] = c.AssumedMatch.Token
	}
}

// roomForDraft returns how many of some draft tokens a sequence has use, pages and states for. It takes only pages that nobody needs.
func (c *Core) roomForDraft(s *Sequence, tokens int) int {
	tokens = c.statesForDraft(s, min(tokens, s.limit-len(s.tokens)-1))
	if len(s.tokens)+tokens > s.room {
		c.placement.reserveSpare(s, len(s.tokens)+tokens, c.queue.totals.sequences*len(c.Layout.Groups))
	}
	return min(tokens, s.room-len(s.tokens))
}

// Speculate takes up each of the scheduled work's offers, for so many tokens. If there are any, it comes between Schedule and Plan.
func (c *Core) Speculate(lengths []int) {
	d := &c.draft
	for i, offer := range d.Offers {
		if lengths[i] == 0 {
			continue
		}
		d.awaited = true
		if d.ahead { // the next step will know the token that the draft has to follow
			return
		}
		chunk := &d.Chunks[offer.Chunk]
		s := c.queue.index.find(chunk.Sequence)
		s.drafts.step.Drafter, s.drafts.step.Acceptance = c.Speculation.Drafters&step.Proposed, offer.Acceptance
		if offer.Proposal == nil {
			s.drafts.step.Drafter = step.NGram
			c.copyMatch(s, s.drafts.tail[1:1+lengths[i]])
		}
		tokens := c.verify(s, chunk, lengths[i])
		d.rows += tokens
		d.sampled += tokens
	}
}

// verify adds a sequence's first draft tokens to its chunk, as far as its guide allows them, and returns how many.
func (c *Core) verify(s *Sequence, chunk *step.Chunk, tokens int) int {
	drafts := s.drafts
	tokens = c.statesForDraft(s, tokens) // an earlier draft may have taken the last spare
	for n := 1; s.guide != nil && n <= tokens; n++ {
		steered := s.steerDraft(n)
		if !steered {
			tokens = n - 1
		}
	}
	if tokens > 0 {
		c.states.startDraft(s, chunk)
	}
	drafts.rows = append(append(drafts.rows[:0], chunk.Tokens...), drafts.tail[1:1+tokens]...)
	drafts.step.Tokens = tokens
	drafts.step.Steered = drafts.steered[:min(tokens, len(drafts.steered))]
	chunk.Tokens, chunk.Spans, chunk.Draft = drafts.rows, s.spans, &drafts.step
	s.inFlight += tokens
	return tokens
}

// steerDraft has a sequence's guide say how the token after its first n draft tokens is drawn, and reports whether it could.
func (s *Sequence) steerDraft(n int) bool {
	s.drafts.steered[n-1] = s.sampling
	return s.guide.SteerDraft(s.drafts.tail[1:1+n], &s.drafts.steered[n-1])
}

// markConfirming sets More in each of a result's draws that equals the draft token after its row.
func (s *Sequence) markConfirming(result *step.Result) {
	draw := result.Sample
	for i := range result.Draws {
		draw.More = draw.Token == s.drafts.tail[1+i]
		draw = &result.Draws[i]
	}
}

// accept goes through a draft whose sequence has just emitted the draw before it. While the last draw equals the next draft
// token, that token's row counts as stored, unless the sequence has a state, and its draw is emitted.
func (c *Core) accept(s *Sequence, draws []step.Sample, streamed bool) {
	counts, drafts := &c.counts.Drafts, s.drafts
	counts.Drafts++
	counts.Tokens += uint64(len(draws))
	var i int
	for ; i < len(draws) && !s.ended; i++ {
		hit := drafts.tail[1+i] == s.tokens[len(s.tokens)-1]
		if drafts.step.Drafter == step.Self {
			c.self.count(s, hit)
		} else if drafts.step.Drafter.Has(step.Proposed) {
			c.proposals.count(s, hit)
		}
		if !hit {
			break
		}
		counts.Accepted[i]++
		c.countReads(s, 1, streamed)
		if s.state == 0 {
			c.advanceStored(s, 1)
		}
		c.take(s, &draws[i])
	}
	if s.state != 0 {
		c.endDraft(s, i)
	}
}
