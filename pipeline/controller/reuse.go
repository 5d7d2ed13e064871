package controller

import (
	"math"

	"github.com/nearkv/nearkv/internal/step"
)

// This file is the controller's part in the prefix cache: whether idle KV is worth
// saving to the workers, and what to do when a prefix is found there.

// Saving KV that nobody comes back for may take saveShare of the steps' time, beside
// a starting credit of grantShare of the time that the device's whole pool takes to compute.
// At most keptShare of the time that the workers' pools take to compute is kept for later.
const saveShare, grantShare, keptShare = 0.005, 0.02, 0.1

// saveCredit keeps saving from costing more than it gives. Saves draw on a credit, and
// hits on workers add the time that they spare. Once it has run out, saving waits for
// the starting credit again, since parts of a prefix are of little use.
type saveCredit struct {
	balance      float64 // seconds, beside the starting credit
	grant, limit float64 // that credit, and the most that is kept
	exhausted    bool
}

func (s saveCredit) plus(seconds float64) saveCredit {
	s.balance = min(s.balance+seconds, s.limit)
	s.exhausted = s.balance < -s.grant || s.exhausted && s.balance < 0
	return s
}

// size sets the credit's bounds from the pools, and the time to compute a token.
func (s *saveCredit) size(d *step.Demand, perToken float64) {
	s.grant = grantShare * perToken * float64(d.DeviceTokens)
	s.limit = 0
	for _, tokens := range d.WorkerTokens {
		s.limit += keptShare * perToken * float64(tokens)
	}
}

// earned returns what a step's newcomers add to the credit. Tokens that were not saved
// earn what a hit would have, so saving starts as soon as conversations come back.
func (c *Controller) earned(work *step.Work) float64 {
	return work.SparedSeconds + float64(work.MissedTokens)*c.prefillTime()
}

// crossing returns the time to move pages between the device and a worker.
func (c *Controller) crossing(worker int, pages float64) float64 {
	return c.setup.Layout.StoredShare() * max(c.costs.copying(worker, pages), c.costs.crossing(pages, 1))
}

// Saves reports whether the cached pages that some work evicts from the device should go to the workers.
func (c *Controller) Saves(work *step.Work) bool { return !c.credit.plus(c.earned(work)).exhausted }

// Swaps reports whether moving pages to a worker and back is predicted to be quicker than recomputing them.
func (c *Controller) Swaps(pages int, worker step.Place) bool {
	return 2*c.crossing(int(worker-1), float64(pages)) < float64(pages)*step.PageTokens*c.prefillTime()
}

// Reuse chooses the quickest way to the end of a request that has cached pages on workers,
// and returns the time that this spares over computing them again.
func (c *Controller) Reuse(h step.Hit) (best step.Reuse, sparedSeconds float64) {
	var pages, copying, prefill, decode float64
	device, layers, rows := c.costs.device.costs, c.costs.layers(), float64(h.New)
	for w, n := range h.WorkerPages {
		if n == 0 {
			continue
		}
		tokens := float64(n * step.PageTokens)
		pages += float64(n)
		copying = max(copying, c.costs.copying(w, float64(n)))
		busy, link := c.costs.attention(w, &share{rows: rows, Reads: step.Reads{Pairs: rows * tokens}})
		prefill = max(prefill, busy+link)
		busy, link = c.costs.attention(w, &share{rows: 1, Reads: step.Reads{Tokens: tokens}})
		decode = max(decode, busy+link+c.costs.handOff(1))
	}
	copying = max(copying, c.costs.crossing(pages, 1))
	ownPrefill, ownDecode := layers*pages*step.PageTokens*rows*device[step.DevicePair], layers*pages*step.PageTokens*device[step.DeviceToken]
	if c.setup.StreamPages > 0 {
		prefill = min(prefill, math.Ceil(rows/float64(c.setup.MaxRows))*copying+ownPrefill)
	}
	lost, decodes := float64(h.Tokens-h.Local), max(0, h.Output-1)
	times := [...]float64{
		step.Stay:      prefill + decodes*decode,
		step.Fetch:     c.setup.Layout.StoredShare()*copying + ownPrefill + decodes*ownDecode,
		step.Recompute: lost*(c.prefillTime()+layers*c.setup.Layout.Visible(float64(h.Local)+lost/2)*device[step.DevicePair]) + ownPrefill + decodes*ownDecode,
	}
	if !h.MayFetch { // it decodes on the workers whatever it does about its prompt
		return step.Stay, max(0, times[step.Recompute]-decodes*ownDecode-prefill)
	}
	best = step.Fetch
	if times[step.Recompute] < times[best] {
		best = step.Recompute
	}
	if h.MayStay && c.setup.Strategy != step.Stream && times[step.Stay] < times[best] {
		best = step.Stay
	}
	return best, times[step.Recompute] - times[best]
}
