package core

import "github.com/nearkv/nearkv/internal/step"

// This file offers the drafts of a step.Proposer.

// proposerPrior is the acceptance that is expected before any is measured.
const proposerPrior = 0.7

// proposals is what the core keeps for its Proposer.
type proposals struct {
	rate acceptance        // of all sequences
	gone []step.SequenceID // that it has yet to forget
}

// beginProposals tells the proposer what has happened since the last step. A request may end while the proposer runs, so it is not told at once.
func (c *Core) beginProposals() {
	for _, id := range c.proposals.gone {
		c.Proposer.Forget(id)
	}
	c.proposals.gone = c.proposals.gone[:0]
	c.proposals.rate.fade(enginePatience)
	c.draft.Proposer = c.Proposer.Costs()
}

// dropProposals is for a sequence that has lost its KV.
func (c *Core) dropProposals(s *Sequence) {
	if c.Proposer != nil && s.drafts != nil {
		c.proposals.gone = append(c.proposals.gone, s.id)
	}
}

// preferProposal changes an offer to the proposer's, if that has one which is more likely to be accepted.
func (c *Core) preferProposal(s *Sequence, offer *step.Offer) {
	drafts := s.drafts
	drafts.proposedRate.fade(sequencePatience)
	acceptance := drafts.proposedRate.rate(c.proposals.rate.rate(proposerPrior))
	tokens, unread := c.Proposer.Capacity(s.id, len(s.tokens))
	if tokens == 0 || acceptance <= offer.Acceptance {
		return
	}
	drafts.proposal = step.Proposal{
		Sequence: s.id, Tokens: s.tokens, Limit: s.limit, Sampling: &s.sampling, Draft: drafts.tail[1:], Guide: s.guide, Steered: drafts.steered,
		Unread: unread, Remaining: max(1, c.queue.likelyRest(s)),
	}
	offer.Tokens, offer.Acceptance, offer.Proposal = min(offer.Tokens, tokens), acceptance, &drafts.proposal
}

// Proposes reports whether the proposer has to run before Speculate takes these lengths.
func (c *Core) Proposes(lengths []int) bool {
	for i, offer := range c.draft.Offers {
		if offer.Proposal != nil && lengths[i] > 0 {
			c.draft.awaited = true // even if it only catches up
			return !c.draft.ahead
		}
	}
	return false
}

func (p *proposals) count(s *Sequence, hit bool) {
	s.drafts.proposedRate.count(hit, sequenceTrials)
	p.rate.count(hit, engineTrials)
}
