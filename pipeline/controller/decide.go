package controller

import (
	"math"
	"slices"

	"github.com/nearkv/nearkv/internal/step"
)

const (
	// maxPassed is how many steps may pass over a row when there is no latency target.
	maxPassed = 64
	// A delayed row cannot move for many passes. One in heldBack, and at most that many,
	// are not delayed with the rest, so that some can return whenever the device has room.
	heldBack = 8
	// Beyond manyRows candidates, they are tried in rowGroups groups: one more row changes next to nothing.
	manyRows, rowGroups = 256, 64
)

// option is one way to run a step.
type option struct {
	strategy  step.Strategy
	rows      int     // the first so many candidates run
	time, gap float64 // of the step, and between two tokens of a candidate
	rate      float64 // tokens a second
	late      bool    // it misses the latency target
	exempt    bool    // it would, but its candidates are all flex
	load      *load   // in the workspace, so valid only until the next option is built
}

// beats prefers an option within the latency target, then the faster, or of two late ones the less late. The zero option loses to any other.
func (o option) beats(other option) bool {
	switch {
	case other.time == 0 || o.time == 0:
		return o.time > 0
	case o.late && other.late:
		return o.gap < other.gap
	case o.late != other.late:
		return other.late
	}
	return o.rate > other.rate
}

// terms is what all of a step's options share. Its candidates are the rows that decode with KV on a worker, and its base is all the rest.
type terms struct {
	forced      int     // candidates that must run
	limit       float64 // on its time
	allRowsTime float64 // the least time of a step with every candidate, if the latency target applies to some
	baseTokens  float64 // what its base is worth, in decoded tokens
	strict      bool    // the latency target applies to some candidate
}

// Decide returns a step's strategy, and says of each chunk how it runs, or that it does not.
// The decision is valid until the one after the next.
func (c *Controller) Decide(work *step.Work) *Decision {
	c.decision, c.earlier = c.earlier, c.decision
	d := c.decision
	assignments := resize(d.Assignments, len(work.Chunks))
	clear(assignments)
	*d = Decision{Decision: step.Decision{Assignments: assignments}, load: d.load}

	best := c.choose(c.classify(work))
	c.assign(best)
	if best.strategy == step.Delayed && c.delayed.parked {
		d.load.joinSubBatch(1, c.delayed.load, 1, 1)
	}
	d.Strategy = best.strategy
	d.Predicted[d.Strategy] = c.costs.predict(d.load, d.Strategy)
	d.Stalled = c.costs.stalled()
	d.Probe = c.setup.Strategy == step.Auto && !c.setup.DeviceOnly && c.sinceTimed > step.ProbeEvery && !c.delayed.parked
	d.Awaited = d.Awaited || d.Probe || c.delayed.parked

	for i := 0; d.drafts && i < len(c.chunks); i++ {
		if c.chunks[i].Draft != nil && assignments[i] != step.SitsOut {
			d.speculated.add(c.setup.Layout, &c.chunks[i])
		}
	}
	d.exempt = best.exempt
	d.hasCandidates = len(c.candidates) > 0
	d.offloads = d.transfers || best.rows > 0 || c.delayed.parked
	d.bypassSeconds = work.BypassSeconds
	d.earnedSeconds = c.earned(work)
	if len(work.Saves) > 0 {
		c.draft.set(d.load)
		c.draft.addMoves(work.Saves, -1)
		d.saveSeconds = d.Predicted[d.Strategy] - c.costs.predict(c.draft, d.Strategy)
	}
	return d
}

// assign says how each row that decodes runs under an option.
func (c *Controller) assign(o option) {
	assignments := c.decision.Assignments
	for i, chunk := range c.candidates {
		switch {
		case i >= o.rows:
			assignments[chunk] = step.SitsOut
		case o.strategy == step.Stream:
			assignments[chunk] = step.RunsStreamed
		case o.strategy == step.Delayed, o.load == c.bestTwo && c.dealt[i] == 1:
			assignments[chunk] = step.RunsSecond
		}
	}
	if o.strategy != step.Symmetric {
		return
	}
	// They alternate as in c.halves, those on workers and the others apart.
	turns := [...]step.Assignment{step.RunsFirst, step.RunsSecond}
	own, offloaded := 0, 1
	for i := range c.chunks {
		switch chunk := &c.chunks[i]; {
		case !chunk.Decodes:
		case chunk.Offloaded():
			assignments[i] = turns[offloaded%2]
			offloaded++
		default:
			assignments[i] = turns[own%2]
			own++
		}
	}
}

// classify sorts the chunks into the base and the candidates, and sums their loads.
func (c *Controller) classify(work *step.Work) (t terms) {
	d := c.decision
	c.chunks = work.Chunks
	c.candidates = c.candidates[:0]
	c.away.reset()
	c.halves.reset()
	c.halves.addMoves(work.Moves, 1)
	var own int
	for i := range c.chunks {
		chunk := &c.chunks[i]
		if chunk.Draft != nil {
			d.drafts, d.Guesses = true, d.Guesses || chunk.Draft.Guess > 0
		}
		switch {
		case !chunk.Decodes:
			streamed := chunk.Offloaded() && c.streamsPrefill(chunk)
			if streamed {
				d.Assignments[i] = step.RunsStreamed
			}
			c.halves.add(chunk, 0, streamed)
			d.prefillRows += float64(len(chunk.Tokens))
		case chunk.Offloaded():
			c.candidates = append(c.candidates, i)
			c.away.add(chunk, len(c.candidates)%2, false)
			t.strict = t.strict || !chunk.Flex
		default:
			c.halves.add(chunk, own%2, false)
			t.baseTokens += yield(chunk)
			own++
		}
	}
	d.transfers = c.halves.usesWorkers()
	c.halves.addMoves(work.Saves, 1)
	c.halves.addMoves(work.Fetches, 1)
	c.base.setMerged(c.halves)
	for i := range step.SubBatches {
		c.halves.joinSubBatch(i, c.away, i, 1)
	}
	d.decodeRows = float64(own + len(c.candidates))
	d.fewOnDevice = float64(own) < fewShare*d.decodeRows
	if c.baseline.seconds > 0 {
		t.baseTokens += d.prefillRows * c.prefillTime() / c.baseline.tokenTime()
	}

	// Without its candidates a step may be far shorter than gpu-only's, which would have some of them.
	alone := max(c.costs.predict(c.base, step.Serial), c.costs.dense(1)+c.costs.head(1))
	t.limit = c.latencyLimit(max(alone, c.baseline.seconds))
	if t.strict {
		c.draft.setMerged(c.halves)
		t.allRowsTime = min(c.costs.predict(c.draft, step.Asymmetric), c.costs.predict(c.halves, step.Symmetric))
	}
	patience := int(min(maxPassed, t.limit/alone-1))
	c.keys = resize(c.keys, len(c.candidates))
	for i, chunk := range c.candidates {
		c.keys[i] = overdue(&c.chunks[chunk], patience)
		if c.keys[i] >= 0 || c.setup.FixedPlacement {
			t.forced++
		}
	}
	c.sortCandidates()
	c.yields = append(c.yields[:0], 0)
	for i, chunk := range c.candidates {
		c.yields = append(c.yields, c.yields[i]+yield(&c.chunks[chunk]))
	}
	return t
}

// overdue returns for how many steps a row has been passed over, beyond those that it may be.
func overdue(chunk *step.Chunk, patience int) int {
	if chunk.Flex {
		return chunk.Passed - maxPassed
	}
	return chunk.Passed - patience
}

// sortCandidates is a stable sort, highest key first. Keys are numbers of steps, so it can count them.
func (c *Controller) sortCandidates() {
	low, high := math.MaxInt, math.MinInt
	for _, k := range c.keys {
		low, high = min(low, k), max(high, k)
	}
	if low >= high {
		return
	}
	c.unsorted = append(c.unsorted[:0], c.candidates...)
	c.ranks = resize(c.ranks, high-low+2)
	clear(c.ranks)
	for _, k := range c.keys {
		c.ranks[high-k+1]++
	}
	for i := range high - low {
		c.ranks[i+1] += c.ranks[i]
	}
	for i, k := range c.keys {
		c.candidates[c.ranks[high-k]] = c.unsorted[i]
		c.ranks[high-k]++
	}
}

// streamsPrefill reports whether a prompt's chunk is better attended on the device than on its workers.
func (c *Controller) streamsPrefill(chunk *step.Chunk) bool {
	if c.setup.StreamPages == 0 || c.setup.Strategy == step.Stream {
		return c.setup.StreamPages > 0
	}
	var times [2]float64
	for i := range times {
		c.draft.reset()
		c.draft.add(chunk, 0, i == 1)
		times[i] = c.costs.predict(c.draft, step.Serial)
	}
	return times[1] < times[0]
}

// choose returns the best option, and sets the decision's load, predictions and reason.
func (c *Controller) choose(t terms) (best option) {
	consider := func(o option) {
		if c.decision.Rows[o.strategy] == 0 || o.beats(best) {
			c.decision.Predicted[o.strategy], c.decision.Rows[o.strategy] = o.time, o.rate*o.time
		}
		if o.beats(best) {
			best = o
			c.decision.load.set(o.load)
		}
	}
	c.decision.load.set(c.base)
	switch {
	case c.delayed.parked && c.base.subBatches[0].rows > 0 && (!c.delayed.exempt || !t.strict):
		c.decision.Reason = "delayed rows are under way"
		return option{strategy: step.Delayed}
	case len(c.candidates) == 0:
		c.decision.Reason = "no row that decodes is on a worker"
		return option{strategy: c.withoutCandidates()}
	case c.checkDue():
		c.decision.Reason = "the device is timed alone, to check that offload pays"
		c.decision.Awaited = true
		return option{strategy: step.GPUOnly}
	}
	fixed := c.setup.Strategy
	if c.setup.Policy != nil {
		fixed = c.setup.Policy.Strategy(c.mix())
	}
	allMaySitOut := t.forced == 0 && c.base.subBatches[0].rows > 0
	if allMaySitOut && (fixed == step.GPUOnly || fixed == step.Asymmetric || fixed == step.Auto) {
		consider(c.evaluate(t, c.base, c.withoutCandidates(), 0))
	}
	switch fixed {
	case step.GPUOnly:
		if !allMaySitOut {
			consider(c.runAll(t, step.Serial))
		}
	case step.Asymmetric:
		consider(c.bestAsymmetric(t))
	case step.Auto:
		consider(c.runAll(t, step.Serial))
		if !c.setup.SharedCores {
			consider(c.bestAsymmetric(t))
			consider(c.runAll(t, step.Symmetric))
		}
		if !c.setup.FixedPlacement {
			// Parked rows could not return, or have the sub-batch. Drafts hide a worker's time better.
			if !c.costs.waitsForStall(c.away) && !c.delayed.parked && !c.decision.drafts {
				consider(c.runAll(t, step.Delayed))
			}
			consider(c.runAll(t, step.Stream))
		}
	default:
		consider(c.runAll(t, fixed))
	}
	c.decision.Reason = c.reason(fixed, best)
	return best
}

// reason says, for the log, why an option was chosen when a strategy was asked for.
func (c *Controller) reason(asked step.Strategy, chosen option) string {
	switch {
	case asked != c.setup.Strategy:
		return "the policy"
	case asked != step.Auto:
		return "--strategy"
	case c.costs.waitsForStall(c.away):
		return "a worker is waiting for its cores"
	case chosen.late:
		return "nothing meets the latency target, and this comes closest"
	}
	return "most tokens a second within the latency target"
}

// mix sums up the classified work.
func (c *Controller) mix() step.Mix {
	d := c.decision
	m := step.Mix{PrefillRows: int(d.prefillRows), DeviceRows: int(d.decodeRows) - len(c.candidates), WorkerRows: len(c.candidates)}
	for _, sub := range c.halves.subBatches {
		m.DeviceTokens += int(sub.Tokens)
		for _, w := range sub.workers {
			m.WorkerTokens += int(w.Tokens)
		}
	}
	return m
}

// withoutCandidates names a step in which at most prompts use workers.
func (c *Controller) withoutCandidates() step.Strategy {
	switch {
	case !slices.ContainsFunc(c.base.subBatches[0].workers, func(s share) bool { return s.rows > 0 }):
		return step.GPUOnly
	case c.setup.Strategy == step.Serial || c.setup.SharedCores:
		return step.Serial
	}
	return step.Asymmetric
}

// evaluate returns the option of running a load that has the first rows candidates in it.
func (c *Controller) evaluate(t terms, l *load, strategy step.Strategy, rows int) option {
	return c.evaluateAt(t, l, strategy, rows, c.costs.predict(l, strategy))
}

// evaluateAt is evaluate, for a load whose time has been predicted.
func (c *Controller) evaluateAt(t terms, l *load, strategy step.Strategy, rows int, seconds float64) option {
	o := option{strategy: strategy, rows: rows, time: seconds, load: l}
	// If a step with every candidate misses the target, shorter ones only make the rows that sit them out wait longer.
	tokens, gap, limit := c.yields[rows], o.time, max(t.limit, t.allRowsTime*tie)
	if strategy == step.Delayed {
		limit = t.limit
		passes := c.costs.layers() + 1
		tokens /= passes
		if t.strict {
			gap *= passes
		} else {
			o.exempt = c.setup.Strategy == step.Auto && c.setup.Policy == nil && gap*passes > t.limit
		}
	}
	o.gap = gap
	o.rate = (t.baseTokens + tokens) / o.time
	o.late = gap > limit
	return o
}

// runAll is a strategy that runs every candidate. It gives way to serial where it cannot apply.
func (c *Controller) runAll(t terms, strategy step.Strategy) option {
	if strategy == step.Stream && c.setup.StreamPages == 0 || strategy == step.Delayed && c.base.subBatches[0].rows == 0 {
		strategy = step.Serial
	}
	rows := len(c.candidates)
	c.draft.set(c.base)
	switch strategy {
	case step.Symmetric:
		c.draft.set(c.halves)
	case step.Stream:
		c.draft.joinStreamed(c.away)
	case step.Delayed:
		rows = max(t.forced, rows-min(rows/heldBack, heldBack))
		c.scratch.reset()
		for _, chunk := range c.candidates[rows:] {
			c.scratch.add(&c.chunks[chunk], 1, false)
		}
		c.draft.join(1, c.away, 1)
		c.draft.join(1, c.scratch, -1)
	default:
		c.draft.join(0, c.away, 1)
	}
	return c.evaluate(t, c.draft, strategy, rows)
}

// bestAsymmetric tries adding the candidates one by one, as NEO does: all to the one batch, where
// they hide under the device's own attention, or each to the sub-batch with more slack.
func (c *Controller) bestAsymmetric(t terms) option {
	group := 1
	if len(c.candidates) > manyRows {
		group = len(c.candidates) / rowGroups
	}
	var one, two option
	c.dealt = resize(c.dealt, len(c.candidates))
	c.draft.set(c.base)
	p := c.costs.split(c.draft)
	for rows := 0; rows < len(c.candidates); {
		sub := 0
		if p.dense[1]+p.away[1] <= p.dense[0]+p.away[0] {
			sub = 1
		}
		for end := min(rows+group, len(c.candidates)); rows < end; rows++ {
			c.dealt[rows] = sub
			c.draft.add(&c.chunks[c.candidates[rows]], sub, false)
		}
		p = c.costs.split(c.draft)
		if rows < t.forced {
			continue
		}
		c.scratch.setMerged(c.draft)
		if o := c.evaluate(t, c.scratch, step.Asymmetric, rows); o.beats(one) {
			one = o
			c.bestOne, c.scratch = c.scratch, c.bestOne
		}
		if o := c.evaluateAt(t, c.bestTwo, step.Asymmetric, rows, c.costs.combine(c.draft, &p, step.Asymmetric)); o.beats(two) {
			two = o
			c.bestTwo.set(c.draft)
		}
	}
	if two.beats(one) {
		return two
	}
	return one
}
