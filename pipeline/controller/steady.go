package controller

import (
	"math"
	"slices"

	"github.com/nearkv/nearkv/internal/step"
)

// Of two steady states that are within tie of each other, the one that leaves fewer requests waiting is
// better: more rows then ride along in the steps that read prompts.
const tie = 1.01

// With more than manyRows sequences, the steady state is searched for once in so many steps:
// no one sequence changes the demand much, and only a few can move in a step.
const searchEvery = 8

// movedPerStep is about how many sequences a step the core moves, when it empties or fills the workers.
const movedPerStep = 4

// streamingFactor is what a prompt's earlier pages cost when they are streamed back, over their crossing alone.
// Each round of them also leaves a partial for every row of the chunk, to be folded in. The simulator gives 2 to 4, and the cost cannot be taken back.
const streamingFactor = 3

// steadyState is a number of sequences on workers, and what is predicted of it. The zero value is gpu-only.
type steadyState struct {
	step.Quota
	gain   float64 // seconds less than gpu-only, for the work of each of its steps
	moving float64 // seconds to move its sequences to the workers and back
}

// interruption returns what it costs to empty the workers and to fill them again: the moves, and half the gain meanwhile.
// By the end of a typical answer, newcomers have done either without a move.
func (s steadyState) interruption(outputTokens float64) float64 {
	return s.moving + max(0, s.gain)*min(float64(s.Sequences)/movedPerStep, outputTokens)
}

// forecast is what the last search for a steady state found.
type forecast struct {
	steadyState             // the one that is followed
	best        steadyState // the fastest
	missed      float64     // seconds that the best would have saved, since it was last the one followed
	goodFor     int         // steps until the next search
}

// advance changes to the best steady state once that would have paid for the moves there and back,
// since a worker's every hiccup, and any drift of the device's speed, changes the best.
func (f *forecast) advance() {
	f.missed = max(0, f.missed+f.best.gain-f.gain)
	if f.missed >= math.Abs(f.best.moving-f.moving) {
		f.steadyState, f.missed = f.best, 0
	}
}

// Advice returns the answer to the demand that was last expected.
func (c *Controller) Advice() step.Advice { return c.advice }

// Expect takes the demand before each step, and moves the baseline and the trial on by that step.
func (c *Controller) Expect(demand step.Demand) {
	c.credit.size(&demand, c.prefillTime())

	// A worker that waits for its cores is as good as none.
	tokens, stalled := append(c.advice.Demand.WorkerTokens[:0], demand.WorkerTokens...), c.advice.Avoid[:0]
	for w := range tokens {
		if c.costs.stalls[w].perCall > 0 {
			tokens[w] = 0
			stalled = append(stalled, step.Place(w+1))
		}
	}
	demand.WorkerTokens = tokens
	c.advice = step.Advice{Demand: demand, Avoid: stalled, FillsSteps: c.setup.StreamsExperts(c.setup.MaxRows)}
	d := &c.advice.Demand

	rows := min(float64(d.Sequences), max(1, math.Floor(float64(d.DeviceTokens)/c.footprint(d))))
	c.steadyLoad(d, rows, 0, 0, 0)
	c.baseline.rows, c.baseline.seconds = rows, c.costs.predict(c.draft, step.GPUOnly)
	if c.baseline.outdated(c.forecast.interruption(d.Output)) {
		c.baseline.forget()
		c.trial.pause()
	}
	switch {
	case c.setup.Policy != nil:
		c.advice.Quota.Sequences = max(0, min(c.setup.Policy.Offload(*d), d.Sequences))
	case c.setup.Strategy == step.Auto:
		c.advice.Quota = c.nextQuota(d)
	default:
		c.advice.Quota.Sequences = d.Sequences - int(rows)
	}
	if c.setup.Speculation.Drafters.Has(step.Self) {
		c.advice.Self = c.adviseSelf(d)
	}
	if c.advice.Quota.Sequences == 0 || slices.Max(tokens) == 0 { // no other worker takes them
		c.advice.Avoid = stalled[:0]
	}
}

// nextQuota moves the forecast and the trial on by a step, and returns the forecast's quota if the trial is open.
func (c *Controller) nextQuota(d *step.Demand) step.Quota {
	f := &c.forecast
	f.goodFor--
	switch {
	case c.costs.stalled() && slices.Max(d.WorkerTokens) == 0:
		*f = forecast{}
	case !c.baseline.timed():
		return step.Quota{}
	case f.goodFor <= 0 || d.Sequences <= manyRows || c.costs.stalled():
		f.best, f.steadyState = c.search(d)
		f.goodFor = searchEvery
	}
	f.advance()
	c.trial.advance(f.steadyState, c.baseline.seconds, c.workerTime())
	if !c.trial.open {
		c.baseline.checkEvery = firstCheck
		return step.Quota{}
	}
	return f.Quota
}

// search returns the fastest steady state with offload, or none if gpu-only is about as fast. It also returns
// the one to follow for now: an open trial's own, unless that no longer fits or offload has to end.
func (c *Controller) search(d *step.Demand) (found, followed steadyState) {
	n, fit := float64(d.Sequences), c.baseline.rows
	var room, pagesPerSecond float64
	for w, tokens := range d.WorkerTokens {
		room += c.roomFor(d, float64(tokens))
		if tokens > 0 {
			pagesPerSecond += 1 / c.costs.copying(w, 1)
		}
	}

	// Every token also owes its share of a prompt, and on a worker, of that prompt's way there.
	prompt, limit := d.Prompt/max(1, d.Output)*c.prefillTime(), c.latencyLimit(c.baseline.seconds)
	crossing, copying := c.costs.crossing(1, 0)/step.PageTokens, c.costs.crossing(0, 1) // of a token, and of a sequence beside its tokens
	// A prompt's KV crosses while the device computes, but moves hold up their step, so slow links count for them.
	moving := max(crossing, 1/pagesPerSecond/step.PageTokens)
	transfer, gpuOnly := (crossing*d.Prompt+copying)/max(1, d.Output), c.baseline.tokenTime()+prompt
	if rows := float64(c.setup.MaxRows); c.overflows(d) && d.Prompt > rows { // each chunk streams back those before it
		transfer += streamingFactor * crossing * c.setup.Layout.Visible((d.Prompt-rows)/2) * d.Prompt / rows / max(1, d.Output)
	}
	bar := gpuOnly / startGain
	if c.trial.open {
		bar = gpuOnly / keepGain
	}
	best := bar
	consider := func(quota step.Quota, own float64) {
		away := float64(quota.Sequences)
		transferred := transfer * away / (own + away)
		perToken := c.selfTokenTime(d, own, away, limit) + transferred
		if !quota.KeepsRoom {
			perToken = min(perToken, c.steadyTokenTime(d, own, away, limit, transferred, quota.FlexOnly))
		}
		perToken = perToken*c.smallerBatchGain(d, own) + prompt
		shortensQueue := own == fit && !quota.FlexOnly && perToken < min(bar, best*tie)
		state := steadyState{
			Quota:  quota,
			gain:   (gpuOnly - perToken) * fit,
			moving: c.baseline.seconds + 2*(fit-own)*c.setup.Layout.StoredShare()*(c.visible(d)*moving+copying),
		}
		if perToken < best || shortensQueue {
			best = min(best, perToken)
			found = state
		}
		if c.trial.open && quota == c.forecast.Quota {
			followed = state
		}
	}
	try := func(most float64, flex bool) {
		for away, rung := 0.0, 0.0; away < most; {
			// They grow by a fifth. Between those come the fewest that leave no request waiting, and the number that is followed.
			if away == rung {
				rung = min(most, math.Ceil(rung*1.2+0.5))
			}
			away = leastAbove(away, rung, n-fit, float64(c.forecast.Sequences))
			quota, own := step.Quota{Sequences: int(away), FlexOnly: flex}, min(n-away, fit)
			consider(quota, own)
			if fewer := c.fitBeside(d, away); fewer < own && c.residentTokens(d.Context) > 0 {
				quota.KeepsRoom = true
				consider(quota, fewer)
			}
		}
	}
	room = math.Floor(room + 1e-6)
	try(min(n, room), false)
	if !math.IsInf(limit, 1) {
		try(min(float64(d.Flex), room), true)
	}
	if found.Sequences == 0 || followed.Sequences == 0 {
		return found, found
	}
	return found, followed
}

// leastAbove returns the least of some numbers that is above a floor.
func leastAbove(floor float64, numbers ...float64) float64 {
	least := math.Inf(1)
	for _, x := range numbers {
		if x > floor {
			least = min(least, x)
		}
	}
	return least
}

// smallerBatchGain returns how much faster, if at all, the device alone is predicted to be with only own
// rows. That is mostly error in the costs, and offload gets no credit for it: the other rows could as well wait.
func (c *Controller) smallerBatchGain(d *step.Demand, own float64) float64 {
	if own == 0 {
		return 1
	}
	c.steadyLoad(d, own, 0, 0, 0)
	return max(1, c.baseline.tokenTime()*own/c.costs.predict(c.draft, step.GPUOnly))
}

// steadyTokenTime returns the least time for a token when so many sequences decode on the device, and on workers.
// If the latter are flex, the limit applies only to the former.
func (c *Controller) steadyTokenTime(d *step.Demand, own, away, limit, transfer float64, flex bool) float64 {
	best := math.Inf(1)
	try := func(strategy step.Strategy, tokens, passes, crossings float64) {
		if seconds := c.costs.predict(c.draft, strategy); seconds*passes <= limit || flex && seconds <= limit {
			best = min(best, seconds/tokens+crossings*transfer)
		}
	}
	for _, second := range [...]float64{0, 0.5, 0.6, 0.75, 0.9, 1} {
		c.steadyLoad(d, own, 0, away-math.Round(away*second), math.Round(away*second))
		try(step.Asymmetric, own+away, 1, 1)
	}
	if passes := c.costs.layers() + 1; own > 0 {
		try(step.Delayed, own+away/passes, passes, 2) // they are so slow there that most come back
	}
	c.steadyLoad(d, own/2, own/2, away/2, away/2)
	try(step.Symmetric, own+away, 1, 1)
	return best
}

// steadyLoad sets c.draft to a decode step with so many typical rows in each sub-batch, on the device and on workers.
func (c *Controller) steadyLoad(d *step.Demand, own0, own1, away0, away1 float64) {
	c.draft.reset()
	for i, rows := range [step.SubBatches][2]float64{{own0, away0}, {own1, away1}} {
		sub := &c.draft.subBatches[i]
		sub.rows = rows[0] + rows[1]
		sub.sampled = sub.rows
		sub.Tokens = rows[0] * c.visible(d)
		if rows[1] == 0 {
			continue
		}
		for w, each := range c.divide(d, rows[1], rows[1]/(away0+away1)) {
			stripes := math.Ceil(each*c.stripes(d) - 1e-6)
			each = stripes / c.stripes(d)
			sub.workers[w] = share{rows: min(stripes, math.Ceil(rows[1])), Reads: c.workerReads(d.Context, each)}
		}
	}
}

// divide shares typical rows among the workers so that all finish together, but for those that have no more
// room, and those that would finish later with a single stripe. The rows may use the given part of each pool.
func (c *Controller) divide(d *step.Demand, rows, part float64) []float64 {
	const open = -1
	sharers := 0
	for w, tokens := range d.WorkerTokens {
		c.rows[w] = 0
		if tokens > 0 {
			c.rows[w] = open
			sharers++
		}
		one := c.Attending(step.Place(w+1), 1, c.workerReads(d.Context, 1).Tokens)
		perRow := c.Attending(step.Place(w+1), 2, c.workerReads(d.Context, 2).Tokens) - one
		c.lines[w] = [2]float64{one - perRow, perRow}
	}
	line := func(w int) (fixed, perRow float64) { return c.lines[w][0], c.lines[w][1] }
	for ; sharers > 1; sharers-- {
		var speed, headStart float64
		for w := range c.rows {
			if fixed, perRow := line(w); c.rows[w] == open {
				speed += 1 / perRow
				headStart += fixed / perRow
			}
		}
		finish, least, full, slowest := (rows+headStart)/speed, 1/c.stripes(d), -1, -1
		for w := range c.rows {
			fixed, perRow := line(w)
			switch each := (finish - fixed) / perRow; {
			case c.rows[w] != open:
			case each > part*float64(d.WorkerTokens[w])/c.footprint(d):
				full = w
			case each < least:
				least, slowest = each, w
			}
		}
		switch {
		case full >= 0:
			c.rows[full] = c.roomFor(d, part*float64(d.WorkerTokens[full]))
			rows -= c.rows[full]
		case slowest >= 0:
			c.rows[slowest] = 0
		default:
			for w := range c.rows {
				if fixed, perRow := line(w); c.rows[w] == open {
					c.rows[w] = (finish - fixed) / perRow
				}
			}
			return c.rows
		}
	}
	if last := slices.Index(c.rows, open); last >= 0 {
		c.rows[last] = rows
	}
	return c.rows
}

// overflows reports whether some sequences can run only if they start on workers.
func (c *Controller) overflows(d *step.Demand) bool {
	return float64(d.Sequences)*c.footprint(d) > float64(d.DeviceTokens)
}

// stripes returns the parts of a typical sequence that can be on different workers. Only one that starts
// there is divided, as those do that the device has no room for. One that moves goes to one worker.
func (c *Controller) stripes(d *step.Demand) float64 {
	if len(d.WorkerTokens) < 2 || !c.overflows(d) {
		return 1
	}
	return max(1, math.Floor(d.Context/(step.StripePages*step.PageTokens)))
}

// roomFor returns how many typical sequences fit in so many tokens of a worker, in whole stripes.
func (c *Controller) roomFor(d *step.Demand, tokens float64) float64 {
	return math.Floor(tokens/c.footprint(d)*c.stripes(d)) / c.stripes(d)
}

// footprint returns the memory of a typical sequence, in tokens.
func (c *Controller) footprint(d *step.Demand) float64 {
	return max(1, c.setup.Layout.Held(d.Context)*(1-d.Shared))
}

// visible returns the tokens that a typical row reads, in a mean layer.
func (c *Controller) visible(d *step.Demand) float64 { return c.setup.Layout.Visible(d.Context) }

// workerReads returns what some rows of one context read on a worker, in a mean layer.
func (c *Controller) workerReads(context, rows float64) step.Reads {
	skipped := c.workerLayout.Skipped(context)
	return step.Reads{Tokens: rows * (c.setup.Layout.Visible(context) - skipped), Skipped: rows * skipped}
}

// Attending returns the time that a worker and its link take, over all layers, for rows that decode.
func (c *Controller) Attending(worker step.Place, rows, tokens float64) float64 {
	busy, link := c.costs.attention(int(worker-1), &share{rows: rows, Reads: step.Reads{Tokens: tokens}})
	return busy + link
}
