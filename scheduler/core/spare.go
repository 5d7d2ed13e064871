package core

import "github.com/nearkv/nearkv/internal/step"

// This file is how a sequence with a recurrent state speculates, although a state cannot be rewound.
//
// A chunk with a draft leaves the state after its known rows in a spare one, and that after all its rows in the sequence's own.
// If a draft token is rejected, the sequence goes on from the spare. The tokens that were accepted are then not stored,
// and are known rows at the start of its next chunk. Guesses go through the spare, and leave its own state as it is.

const (
	// A chunk can write a spare or a snapshot, and not both. Drafts give way to a snapshot once in so many tokens.
	draftedSnapshotTokens = 8 * step.PageTokens
	// Spares leave one state in snapshotShare to the prefix cache.
	snapshotShare = 8
)

// statesForDraft returns how many of some draft tokens a sequence's states allow.
func (c *Core) statesForDraft(s *Sequence, tokens int) int {
	if s.state == 0 {
		return tokens
	}
	if !s.private {
		tokens = min(tokens, (s.stored/draftedSnapshotTokens+1)*draftedSnapshotTokens-1-len(s.tokens))
	}
	if !c.canSpare(s) {
		return 0
	}
	return max(0, min(tokens, step.MaxDecodeRows-(len(s.tokens)-s.stored)))
}

// canSpare reports whether a sequence whose chunk is being scheduled has a spare state, or can have one that no newcomer needs.
func (c *Core) canSpare(s *Sequence) bool {
	h, needed := &c.states.holders[s.state], min(len(c.queue.waiting), c.MaxSeqs-c.queue.totals.sequences)
	if c.Caches {
		needed += c.States / snapshotShare
	}
	return h.spare != 0 || h.taking[0].state != 0 || c.states.pool.Room() > needed
}

// takeSpare returns the spare of a sequence that canSpare. Its chunk, the only one in flight, no longer takes a snapshot.
func (t *states) takeSpare(s *Sequence) step.StateID {
	h := &t.holders[s.state]
	t.give(h.taking[0].state, 0)
	h.taking[0] = snapshot{}
	if h.spare == 0 {
		h.spare = t.take()
	}
	return h.spare
}

// startDraft is for a chunk to which a draft is about to be added.
func (t *states) startDraft(s *Sequence, chunk *step.Chunk) {
	if s.state != 0 {
		chunk.States.Snapshot, chunk.States.SnapshotRows = t.takeSpare(s), int32(len(chunk.Tokens))
	}
}

// startGuess is for a chunk that guesses.
func (t *states) startGuess(s *Sequence, chunk *step.Chunk) {
	if s.state == 0 {
		return
	}
	chunk.States = step.States{From: chunk.States.From, To: t.takeSpare(s)}
	if s.drafts.guessed > 0 {
		chunk.States.From = chunk.States.To
	}
	t.holders[s.state].guesses = s.drafts.guessed + 1
}

// mayGuess reports whether a sequence's spare is where its draft ends. It is beyond that if the draft was cut, for a chunk that then sat out.
func (t *states) mayGuess(s *Sequence) bool {
	return s.state == 0 || s.drafts.guessed == 0 || s.drafts.guessed == t.holders[s.state].guesses
}

// reject has a sequence go on from its spare.
func (t *states) reject(s *Sequence) {
	h := t.holders[s.state]
	s.state, h.spare = h.spare, s.state
	t.holders[s.state] = h
}

func (t *states) giveSpare(s *Sequence) {
	h := &t.holders[s.state]
	t.give(h.spare, 0)
	h.spare = 0
}

// endDraft is for a sequence with a state, once so many tokens of its draft have been accepted.
func (c *Core) endDraft(s *Sequence, accepted int) {
	if accepted == s.drafted() {
		c.advanceStored(s, accepted)
	} else {
		c.states.reject(s)
		s.repeats = uint8(accepted)
	}
	c.states.giveSpare(s)
}
