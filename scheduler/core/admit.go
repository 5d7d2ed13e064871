package core

import (
	"github.com/nearkv/nearkv/internal/step"
)

// This file starts waiting sequences, each from as much of it as the prefix cache holds.

const (
	// A request may bypass a queue that has stood still for as many steps as it is likely to run, or for maxStandstill.
	maxStandstill = 64
	// bypassEvery is the steps between two searches of the queue.
	bypassEvery = 16
)

// admission is what one step's admissions leave for the next.
type admission struct {
	stagger    stagger
	admittedAt uint64 // the last step in which a request started in its turn
	bypassAt   uint64 // the next step in which a request may bypass the queue
}

// admit spends what is left of a step's rows on the waiting, in their order.
// On the device, only one that is waiting for its prefix, its guide or a lost worker is ever overtaken.
func (c *Core) admit(budget int) {
	q := &c.queue
	q.changed(len(q.running))
	pages, _ := c.pools.capacity(Anywhere)
	for i, reach := 0, c.MaxSeqs; budget > 0 && i < min(len(q.waiting), reach) && len(q.running) < c.MaxSeqs; {
		s := q.waiting[i]
		if c.AwaitsWorkers && c.placement.footprint(s) > pages {
			i++
			reach++
			continue
		}
		h, ready := c.lookUp(s)
		if !ready {
			i++
			continue
		}
		s.tier = c.chooseTier(s, h)
		fits := c.makeFit(s)
		if !fits {
			if !s.ended {
				i++
			}
			continue
		}
		if s.tier == nowhere {
			c.bypass(budget)
			return
		}
		if stagger := &c.admission.stagger; c.Staggers && stagger.applies(s, q, c.MaxSeqs) {
			stagger.renew(s, c.MaxSeqs, c.draft.number)
			if stagger.allowance < 1 && len(q.running) > 0 {
				return
			}
		}
		if c.spreadsPrefill(s, c.MaxRows-budget) || !c.placement.hasRoom(s, h, s.tier) {
			return
		}
		started := c.start(s, h)
		if !started {
			return
		}
		budget = c.run(i, budget)
		c.admission.admittedAt = c.draft.number
	}
}

// lookUp returns what the cache holds of a newcomer, unless that has to wait for its guide, or for more of its prefix.
func (c *Core) lookUp(s *Sequence) (h *hit, ready bool) {
	if s.follows.pending() {
		c.draft.awaited = true
		return nil, false
	}
	steered := c.steer(s)
	if !steered {
		return nil, false
	}
	if !c.Caches {
		return c.cache.find(s, 0), true
	}
	h = c.cache.find(s, c.cache.longest(s, Anywhere))
	s.follows = c.cache.leaderOf(s, h, c.Mode)
	if s.follows.leader != nil {
		c.draft.awaited = true
	}
	return h, s.follows.leader == nil && !c.cache.saver.evicting(s, h)
}

func (c *Core) chooseTier(s *Sequence, h *hit) Tier {
	if c.Mode == ByRatio {
		return c.placement.tierByRatio(s, &c.mover)
	}
	return c.balancer.tierFor(s, h)
}

// spreadsPrefill reports whether a newcomer that is bound for a worker should wait for the next step.
// Rows that decode ride almost free in a step that reads a prompt, so prompts that
// are in no hurry are best spread over many steps.
func (c *Core) spreadsPrefill(s *Sequence, rows int) bool {
	return c.Mode == ByQuota && !c.draft.advice.FillsSteps && s.tier == OnWorkers && rows-c.queue.totals.sequences >= max(1, c.MaxRows/4)
}

// bypass starts the shortest waiting request on a worker, if the controller agrees. The first in
// the queue is waiting for the device, and loses nothing by that but some of the steps' time.
func (c *Core) bypass(budget int) {
	q, now := &c.queue, c.draft.number
	if now < c.admission.bypassAt {
		return
	}
	c.admission.bypassAt = now + bypassEvery
	i, ok := q.shortestWaiting()
	if !ok {
		return
	}
	s, standstill := q.waiting[i], int(now-c.admission.admittedAt)
	if float64(standstill) < min(q.likelyRest(s), maxStandstill) {
		return
	}
	h, ready := c.lookUp(s)
	if !ready || !c.placement.hasRoom(s, h, OnWorkers) {
		return
	}
	s.tier = OnWorkers
	worker := c.placement.choosePlace(s, 0, c.placement.footprint(s))
	if worker == step.Device {
		return
	}
	seconds, ok := c.Advisor.Bypasses(step.Waiter{
		Prompt: float64(len(s.tokens)), Output: q.likelyRest(s), Worker: worker,
		OnDevice: c.balancer.onDevice(), OnWorkers: c.placement.offloaded, Standstill: standstill,
	})
	if !ok {
		return
	}
	started := c.start(s, h)
	if started {
		c.draft.BypassSeconds += seconds
		c.run(i, budget)
	}
}

// start gives a newcomer its cached pages and room for the rest, and starts to move them if they belong elsewhere.
func (c *Core) start(s *Sequence, h *hit) bool {
	reuse, spared := c.chooseReuse(s, h)
	if reuse == step.Recompute {
		h = c.cache.find(s, c.cache.longest(s, OnDevice))
	}
	if !c.states.hasRoom(s, h) {
		return false
	}
	s.prepare(len(c.Layout.Groups))
	c.prepareDrafts(s)
	s.private = !c.Caches
	c.cache.take(s, h)
	if c.Caches && c.placement.slides {
		c.findShared(s)
	}
	if c.states.exist() {
		c.states.start(s, c.branchOf(s))
	}
	misplaced := reuse == step.Fetch || c.Mode == ByRatio && s.tier == OnWorkers && s.holds(OnDevice)
	rows := c.MaxRows
	if misplaced { // the room is for the move
		rows = 1
	}
	reserved := c.placement.reserve(s, rows)
	if !reserved { // it passed over pages that would have cost no room
		c.placement.release(s, 0)
		c.states.release(s)
		return false
	}
	c.draft.SparedSeconds += spared
	if !s.admitted {
		c.countAdmission(s)
	}
	to := s.spans[len(s.spans)-1].Place
	if misplaced && c.placement.roomToMove(s, leaving(to), to) >= 0 {
		c.mover.start(s, leaving(to), to)
	}
	c.placement.settle(s)
	return true
}

// branchOf returns the leading pages of a newcomer that other requests have had, or are about to.
func (c *Core) branchOf(s *Sequence) int {
	if !c.Caches {
		return 0
	}
	return max(c.cache.longestKV(s, Anywhere), c.sharedWithNeighbours(s))
}

func (c *Core) countAdmission(s *Sequence) {
	s.admitted = true
	s.cached = int32(s.stored)
	if c.Caches && s.score == nil {
		c.counts.CacheQueries += uint64(s.prompt)
		c.counts.CacheHits += uint64(s.cached)
	}
	if c.Caches && c.Advisor != nil {
		c.draft.MissedTokens += c.cache.saver.takeMissed(s)
	}
	if s.onAdmission != nil {
		s.onAdmission()
	}
}

// chooseReuse returns what a newcomer does about the pages of its hit that only workers have.
func (c *Core) chooseReuse(s *Sequence, h *hit) (reuse step.Reuse, sparedSeconds float64) {
	if h.firstMissing(OnDevice) == h.pages || c.Advisor == nil {
		return step.Stay, 0
	}
	tokens := h.pages * step.PageTokens
	return c.Advisor.Reuse(step.Hit{
		Tokens: tokens, Local: c.cache.longest(s, OnDevice) * step.PageTokens, WorkerPages: h.workerPages,
		New: len(s.tokens) - tokens, Output: c.queue.likelyOutput(s) - float64(s.generated()),
		MayFetch: s.tier == OnDevice, MayStay: c.Mode != ByRatio || s.tier != OnDevice,
	})
}

// run makes waiting[i], which has its pages, a running sequence. It returns what is left of the budget.
func (c *Core) run(i, budget int) int {
	s := c.queue.waiting[i]
	at := c.queue.run(i)
	c.cache.mayLead(s)
	c.admission.stagger.started(&c.queue)
	if s.moving != nil {
		return budget - s.backlog()
	}
	return c.addChunk(at, budget)
}
