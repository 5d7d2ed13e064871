package controller

import "github.com/nearkv/nearkv/internal/step"

// This file prices the drafts that a step.Proposer has to compute.

// proposing returns the seconds that drafts of some lengths take. Catching up on a sequence is spread over the tokens that it has left.
func proposing(work *step.Work, lengths []int) (seconds float64) {
	var passes int
	for i := range work.Offers {
		offer := &work.Offers[i]
		if p := offer.Proposal; p != nil && lengths[i] > 0 {
			passes = max(passes, lengths[i])
			seconds += work.Proposer.Drafting(p, lengths[i]) + work.Proposer.Reading(p)*min(1, step.Yield(offer.Acceptance, lengths[i])/p.Remaining)
		}
	}
	return seconds + float64(passes)*work.Proposer.Pass
}

// tooFarBehind reports whether catching up on a sequence would take longer than even free drafts could save it.
// It is then left out, so that it does not spoil a length that pays for the others.
func tooFarBehind(work *step.Work, offer *step.Offer, tokenSeconds float64) bool {
	p := offer.Proposal
	return p != nil && work.Proposer.Reading(p) > p.Remaining*tokenSeconds*(1-1/step.Yield(offer.Acceptance, offer.Tokens))
}
