package controller

import (
	"math"

	"github.com/nearkv/nearkv/internal/step"
)

// Requests that bypass the queue may cost the others bypassShare of the steps' time. They may draw on that
// ahead, by advanceSteps steps or by advanceSeconds, and by more the longer the queue has stood still.
const bypassShare, advanceSteps, advanceSeconds = 0.005, 2, 0.02

// Bypasses reports whether a request that the device has no room for should start on a worker, although the
// quota has no place for it, and what that costs. Otherwise it could wait for as long as the longest answer takes.
func (c *Controller) Bypasses(r step.Waiter) (seconds float64, ok bool) {
	if c.setup.Policy != nil || c.costs.stalls[r.Worker-1].perCall > 0 {
		return 0, false
	}
	device, layers, own := c.costs.device.costs, c.costs.layers(), max(1, float64(r.OnDevice))
	worker, context := int(r.Worker-1), c.setup.Layout.Visible(r.Prompt+r.Output/2)
	c.steadyLoad(&c.advice.Demand, own, 0, float64(r.OnWorkers), 0)
	without := c.costs.predict(c.draft, step.Asymmetric)
	sub := &c.draft.subBatches[0]
	sub.rows++
	sub.sampled++
	sub.workers[worker].join(&share{rows: 1, Reads: c.workerReads(r.Prompt+r.Output/2, 1)}, 1)
	with := c.costs.predict(c.draft, step.Asymmetric)
	if r.OnWorkers == 0 && c.setup.StreamPages > 0 { // its steps will stream a short context, if that is quicker
		sub.workers[worker] = share{}
		sub.Tokens += context
		c.draft.pages[worker], c.draft.streams = math.Ceil(context/step.PageTokens)+1, true
		with = min(with, c.costs.predict(c.draft, step.Stream))
	}

	// On the device, later, its tokens would have had their price too. It returns there when it can.
	later := (c.costs.dense(own)+c.costs.head(own))/own + layers*context*device[step.DeviceToken]
	cost := max(0, r.Output*(with-without-later)+2*c.crossing(worker, context/step.PageTokens))
	budget := max(advanceSteps*c.baseline.seconds, advanceSeconds) + bypassShare*float64(r.Standstill)*c.baseline.seconds - c.bypassed
	late := c.setup.TPOT > 0 && with > c.setup.TPOT.Seconds()
	return cost, cost <= max(0, budget) && !late
}
