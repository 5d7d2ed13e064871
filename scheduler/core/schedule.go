package core

import (
	"math/bits"

	"github.com/nearkv/nearkv/internal/step"
)

// draft is the step that is being scheduled: what the controller has said of it, and its work so far.
type draft struct {
	number  uint64 // of steps, from 1
	advice  step.Advice
	advisor Advisor
	ahead   bool // the step before it is still running
	awaited bool // the step after it needs what it frees or caches, or has to move or preempt, and so is not to be planned ahead
	short   bool // it is ahead, and a running sequence has found no room

	step.Work
	rows, sampled int // in its chunks, and those of them that decode or whose logits are needed
	plan          step.Plan
	spans         []step.Span // backs those of the chunks that leave out some of their sequence's pages
	inPlan        []int32     // [chunk of the work that was planned last]: its index in the plan; empty if they are the same
}

// Schedule spends one budget of rows, first on running sequences and then on new ones.
// The work that it returns is only to be read, and Plan must come next.
//
// ahead says that the last plan has not been committed. MayPlanAhead must allow that, the plan must leave
// no row parked, and it must be committed before the next Schedule.
func (c *Core) Schedule(advice step.Advice, ahead bool) *step.Work {
	d := &c.draft
	*d = draft{
		number: d.number + 1, advice: advice, advisor: c.Advisor, ahead: ahead, spans: d.spans[:0], inPlan: d.inPlan,
		Work: step.Work{Chunks: d.Chunks[:0], Moves: d.Moves[:0], Saves: d.Saves[:0], Fetches: d.Fetches[:0], Offers: d.Offers[:0]},
	}
	c.queue.sweep()
	c.mover.sweep()
	c.balancer.balance()
	c.self.beginStep()
	if c.Proposer != nil {
		c.beginProposals()
	}
	preemptions := c.counts.Preemptions
	budget := c.advance(c.MaxRows)
	// After a preemption, a newcomer would only take the room that was just made.
	if c.counts.Preemptions == preemptions && !d.short {
		c.admit(budget)
	}
	d.awaited = d.awaited || len(c.self.holders) > 0
	d.SpareRows = min(c.MaxRows-d.rows, c.MaxSampled()-d.sampled)
	c.counts.SavedPages += uint64(c.cache.saver.save(d))
	return &d.Work
}

// Plan builds the step from the scheduled work, and from the decision on how that runs. It is valid until the next Schedule.
func (c *Core) Plan(decision *step.Decision) *step.Plan {
	d := &c.draft
	kept := len(d.Chunks)
	inPlan := d.inPlan[:0]
	for i, assignment := range decision.Assignments {
		chunk := &d.Chunks[i]
		inPlan = append(inPlan, int32(i-len(d.Chunks)+kept))
		switch assignment {
		case step.RunsSecond:
			chunk.SubBatch = 1
		case step.RunsStreamed:
			chunk.Streamed = true
			c.queue.index.find(chunk.Sequence).stream()
		case step.SitsOut:
			s := c.queue.index.find(chunk.Sequence)
			s.withdrawChunk(chunk)
			c.states.withdrawChunk(s)
			d.rows -= len(chunk.Tokens)
			kept--
			continue
		}
		if gone := len(d.Chunks) - kept; gone > 0 {
			d.Chunks[i-gone] = *chunk
		}
	}
	d.inPlan = inPlan
	if kept > 0 {
		c.counts.Steps[decision.Strategy]++
		c.counts.StepRows[bits.Len(uint(d.rows-1))]++
		c.counts.Rows += uint64(d.rows)
	}
	d.plan = step.Plan{
		Strategy: decision.Strategy, Chunks: d.Chunks[:kept], Moves: d.Moves, Saves: d.Saves, Fetches: d.Fetches,
		Probe: decision.Probe, Stalled: decision.Stalled,
	}
	return &d.plan
}

// advance gives the running sequences their rows, in order, and returns what is left of the budget.
func (c *Core) advance(budget int) int {
	q := &c.queue
	c.cache.leaders = c.cache.leaders[:0]
	for i := 0; i < len(q.running) && budget > 0; i++ {
		s := q.running[i]
		ready := c.draft.takes(s)
		if ready && s.guide != nil {
			ready = c.steer(s)
		}
		if ready && s.length() > s.room {
			ready = c.grow(i)
		}
		if ready {
			budget = c.addChunk(i, budget)
		}
		if !s.runs { // it was preempted
			i--
		} else if c.Caches && len(q.waiting) > 0 {
			c.cache.mayLead(s)
		}
	}
	return budget
}

// addChunk schedules a chunk of running[i], and returns what is left of the budget.
// A long prompt, or a recomputation, leaves a row for each later sequence that decodes.
func (c *Core) addChunk(i, budget int) int {
	d, s := &c.draft, c.queue.running[i]
	rows := 1
	if !s.decodesNext() || s.repeats > 0 {
		room := budget
		if s.unscored > 0 || s.repeats > 0 { // every row needs logits, or room in the second sub-batch
			room = min(room, c.MaxSampled()-d.sampled)
		}
		room -= c.queue.decodingAfter(i, d)
		if room <= 0 && len(d.Chunks) > 0 && !s.decodesNext() {
			return budget
		}
		rows = c.states.chunkRows(s, min(s.backlog(), s.room-s.next(), max(1, room)))
	}
	d.Chunks = append(d.Chunks, step.Chunk{})
	chunk := &d.Chunks[len(d.Chunks)-1] // filling it in place saves a copy
	if s.state != 0 {
		chunk.States = c.states.startChunk(s, rows)
	}
	s.startChunk(chunk, rows)
	if s.ahead > 0 {
		chunk.Source = d.source(s)
		if c.placement.slides {
			chunk.Spans = c.seenFrom(s, chunk.Position)
		}
	}
	if s.drafts != nil && chunk.Decodes && chunk.Sampling != nil {
		c.speculate(i, chunk, budget)
		rows = len(chunk.Tokens)
	}
	s.plannedIn, s.chunk = uint32(d.number), int32(len(d.Chunks)-1)
	d.rows += rows
	if chunk.Decodes {
		d.sampled += rows
	} else {
		d.sampled += chunk.Sampled()
	}
	if d.sampled == c.MaxSampled() {
		return 0
	}
	return budget - rows
}

// steer reports whether a sequence's sampling is ready for its next token.
func (c *Core) steer(s *Sequence) bool {
	if s.guide == nil {
		return true
	}
	ready, err := s.guide.Steer(&s.sampling)
	if err != nil {
		c.finish(s, step.FinishError, err)
	}
	return ready && err == nil
}

// grow reserves pages for running[i], and reports whether it could. The sequences after it give way,
// last first, so the first always advances. If that is not enough, it has to give way itself.
func (c *Core) grow(i int) bool {
	s := c.queue.running[i]
	if d := &c.draft; d.ahead { // nobody can give way yet
		reserved := c.placement.reserve(s, c.MaxRows)
		d.short = d.short || !reserved
		return reserved
	}
	fits := c.makeFit(s)
	if !fits {
		if !s.ended { // its pages are of more use to others meanwhile
			c.preempt(i)
		}
		return false
	}
	for j := len(c.queue.running) - 1; ; {
		reserved := c.placement.reserve(s, c.MaxRows)
		if reserved {
			return true
		}
		if s.tier == OnDevice && c.balancer.freeing > 0 { // room is on its way
			c.balancer.freeing -= len(c.Layout.Groups)
			return false
		}
		released := c.cache.releaseShared(c.queue.running[j])
		if victim := c.queue.running[j]; !released && s.tier.has(step.Device) && !victim.busy() {
			released = c.self.release(victim)
		}
		if released { // that may be enough
			continue
		}
		if j == i {
			c.evict(i)
			return false
		}
		if victim := c.queue.running[j]; !victim.busy() && victim.holds(s.tier) {
			c.evict(j)
		}
		j--
	}
}

// makeFit lets a sequence that its tier could never hold use every place, and reports whether those can.
// If not, which takes the loss of a worker, the sequence has to wait or is failed.
func (c *Core) makeFit(s *Sequence) bool {
	if s.tier == nowhere || c.placement.canHold(s, s.tier) {
		return true
	}
	s.tier = Anywhere
	if c.placement.canHold(s, Anywhere) {
		return true
	}
	if !c.AwaitsWorkers {
		pages, _ := c.pools.capacity(Anywhere)
		c.finish(s, step.FinishError, Outgrown(len(s.tokens), c.Layout.Longest(pages, len(s.tokens))))
	}
	return false
}

// Outgrown is the error for a request that the pools cannot hold since a worker was lost.
func Outgrown(tokens, fit int) error {
	return step.Refuse(step.RefusedUnavailable, "the request needs KV for %d tokens, but until a lost worker returns only %d fit", tokens, fit)
}

// evict takes the pages of running[i]: they move to a worker, or else it is preempted.
func (c *Core) evict(i int) {
	c.queue.changed(i)
	swapped := c.balancer.swapOut(c.queue.running[i])
	if !swapped {
		c.preempt(i)
	}
}

// preempt releases the KV and the state of running[i], which waits to recompute whatever the cache has not kept.
func (c *Core) preempt(i int) {
	s := c.queue.running[i]
	c.placement.release(s, 0)
	c.states.refresh(s)
	c.states.release(s)
	c.dropProposals(s)
	c.queue.preempt(i)
	c.counts.Preemptions++
}
