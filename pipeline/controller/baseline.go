package controller

import "github.com/nearkv/nearkv/internal/step"

const (
	// Offload starts only after gpu-only has been timed for baselineSteps, on at least baselineShare of the rows that it would run.
	baselineSteps, baselineShare = 3, 0.75
	// In a check, the rows on workers sit one step out, so that the device is timed alone. The first
	// comes after firstCheck steps, and the gaps then double up to lastCheck.
	firstCheck, lastCheck = 8, 256
	// With under fewShare of the rows on the device, checks say little of contention.
	fewShare = 0.2
	// A check on fewer rows than gpu-only's leaves the rest to the cost model. After partialChecks of those, or if no
	// check has been possible for checkGrace steps, sequences return to the device, and gpu-only is timed anew.
	partialChecks, checkGrace = 2, 96
	// That waits until the moves, and the gain that is lost meanwhile, come to no more than retimingShare of the steps since the last timing.
	retimingShare = 0.01
)

// baseline is gpu-only, which offload has to beat, and how well it has been timed.
type baseline struct {
	rows, seconds float64 // of its decode step, for the present demand

	timedRows    float64 // rows, when it was last timed
	timedSteps   float64 // each counts less, the more of it was not decode
	partial, age int     // partial checks since then, and steps

	sinceCheck, checkEvery int // steps in a row that have offloaded, and how many may
}

// tokenTime returns what a token takes in gpu-only's steady state.
func (b *baseline) tokenTime() float64 { return b.seconds / max(1, b.rows) }

func (b *baseline) timed() bool { return b.timedSteps >= baselineSteps }

// outdated reports whether gpu-only should be timed anew, given the seconds that interrupting offload would cost.
func (b *baseline) outdated(interruption float64) bool {
	grown := b.timedRows < baselineShare*baselineShare*b.rows
	stale := b.partial >= partialChecks && b.sinceCheck >= b.checkEvery || b.sinceCheck >= b.checkEvery+checkGrace
	affordable := interruption <= retimingShare*float64(b.age)*b.seconds
	return b.timed() && (grown || stale && affordable)
}

// forget drops the timing, and leaves at least checkGrace steps for a new one.
func (b *baseline) forget() {
	b.timedSteps = 0
	b.sinceCheck = min(b.sinceCheck, b.checkEvery+checkGrace)
}

// observe takes a step that has run.
func (b *baseline) observe(d *Decision) {
	b.age++
	if d.offloads {
		b.sinceCheck++
		if !b.timed() && b.sinceCheck >= b.checkEvery+2*checkGrace { // some sequence cannot return, so the model has to do
			*b = baseline{rows: b.rows, seconds: b.seconds, timedRows: b.rows, timedSteps: baselineSteps, checkEvery: b.checkEvery}
		}
		return
	}
	if b.sinceCheck >= b.checkEvery {
		b.checkEvery = min(lastCheck, 2*b.checkEvery)
		b.partial++
	}
	b.sinceCheck = 0

	sub := &d.load.subBatches[0]
	allThatCanRun := d.prefillRows == 0 && !d.hasCandidates
	if sub.rows > 0 && (sub.sampled >= baselineShare*b.rows || allThatCanRun) {
		decodeShare := min(1, b.seconds/d.Predicted[d.Strategy]) // a step that is mostly prefill says little about decode
		b.timedRows = b.rows
		b.timedSteps += decodeShare * decodeShare
		b.partial, b.age = 0, 0
	}
}

// checkDue reports whether this step should be a check.
func (c *Controller) checkDue() bool {
	b, own := &c.baseline, &c.base.subBatches[0]
	switch {
	case c.setup.Strategy != step.Auto || c.setup.Policy != nil || c.setup.FixedPlacement || c.delayed.parked || own.rows == 0 || c.decision.transfers:
		return false
	case !b.timed():
		return b.sinceCheck > 0 && own.sampled >= baselineShare*b.rows
	}
	return c.trial.open && b.sinceCheck >= b.checkEvery
}

// baselineTime returns what gpu-only would have needed for the work of a step.
func (c *Controller) baselineTime(d *Decision) float64 {
	done, extraRows := d.speculated.share, d.prefillRows+d.speculated.offered
	for i := range d.load.subBatches {
		sub, part := &d.load.subBatches[i], 1.0
		if i > 0 && d.Strategy == step.Delayed {
			part = 1 / (c.costs.layers() + 1)
		}
		done.join(&sub.share, part)
		for _, w := range sub.workers {
			done.join(&share{Reads: step.Reads{Tokens: w.Tokens + w.Skipped, Pairs: w.Pairs}}, part)
		}
	}
	decoded, batch := done.rows-extraRows, min(c.baseline.rows, d.decodeRows)
	alone := func(prefillRows, pairs float64) float64 {
		c.draft.reset()
		sub := &c.draft.subBatches[0]
		sub.rows = prefillRows + batch
		sub.sampled = batch
		sub.Pairs = pairs
		if decoded > 0 {
			sub.Tokens = batch * done.Tokens / decoded
		}
		return c.costs.predict(c.draft, step.GPUOnly)
	}
	// Tokens beyond its batch, or short of it, count at its price for one.
	return alone(extraRows, max(0, done.Pairs)) + (decoded-batch)*alone(0, 0)/max(1, batch)
}
