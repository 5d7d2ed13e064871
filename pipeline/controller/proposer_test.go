package controller

import (
	"testing"

	"github.com/nearkv/nearkv/internal/step"
)

func TestProposedDraftsAreTakenOnlyWhereTheyPay(t *testing.T) {
	const stepSeconds = 10e-3
	for name, c := range map[string]struct {
		acceptance, pass, remaining float64
		unread, least, most         int
	}{
		"cheap and good":          {acceptance: 0.9, pass: 0.05, remaining: 500, unread: 1, least: 7, most: 7},
		"dear and good":           {acceptance: 0.75, pass: 0.35, remaining: 500, unread: 1, least: 2, most: 3},
		"as dear as it is good":   {acceptance: 0.5, pass: 0.5, remaining: 500, unread: 1},
		"behind, with much to go": {acceptance: 0.9, pass: 0.05, remaining: 500, unread: 2000, least: 1, most: 7},
		"behind, and nearly done": {acceptance: 0.9, pass: 0.05, remaining: 20, unread: 2000},
		"behind, and dear":        {acceptance: 0.75, pass: 0.35, remaining: 60, unread: 2000},
	} {
		setup := &step.Setup{Layout: smallLayout(), MaxRows: 2048, DelayDepth: 1, Strategy: step.Auto}
		work := &step.Work{
			Chunks: []step.Chunk{{Position: 1999, Tokens: make([]step.Token, 1), Decodes: true, Sampling: &step.Sampling{}}},
			Offers: []step.Offer{{
				Tokens: 7, Acceptance: c.acceptance, Proposal: &step.Proposal{Tokens: make([]step.Token, 2000), Unread: c.unread, Remaining: c.remaining},
			}},
			SpareRows: 64, Proposer: step.ProposerCosts{Pass: c.pass * stepSeconds, ReadRow: stepSeconds / 80},
		}
		if got := New(setup, oneWorker(stepSeconds, 1e-5)).Speculate(work)[0]; got < c.least || got > c.most {
			t.Errorf("%s: a draft of %d, want %d to %d", name, got, c.least, c.most)
		}
	}
}
