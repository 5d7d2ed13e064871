package core

import (
	"github.com/nearkv/nearkv/internal/step"
	"github.com/nearkv/nearkv/kvstore"
)

// Core holds an engine's sequences and pages. It is not safe for concurrent use.
type Core struct {
	Config
	Advisor       Advisor       // nil if no worker is ever used
	Proposer      step.Proposer // nil unless Speculation has one
	AwaitsWorkers bool          // a sequence that the pools cannot hold waits for more, instead of failing

	pools     pools
	queue     queue
	cache     cache
	states    states
	placement placement
	mover     mover
	balancer  balancer
	admission admission

	self       selfDrafter
	matchRates matchRates // of all sequences
	proposals  proposals

	draft  draft
	counts step.Stats
}

// New returns a core whose places have the given numbers of pages.
func New(config Config, pages []int) *Core {
	c := &Core{Config: config, queue: newQueue(config.MaxSeqs)}
	for _, n := range pages {
		c.pools.add(n)
	}
	c.cache = cache{layout: config.Layout, pools: &c.pools, states: &c.states, saver: &saver{pools: &c.pools}}
	c.states = states{pool: kvstore.NewPool(step.PageID(config.States)), cache: &c.cache, queue: &c.queue, holders: make([]stateHolder, 1+config.States)}
	c.placement = placement{config: &c.Config, pools: &c.pools, cache: &c.cache, draft: &c.draft, slides: config.Layout.Slides()}
	c.self.placement, c.placement.residents = &c.placement, &c.self.residents
	c.mover = mover{placement: &c.placement}
	c.balancer = balancer{placement: &c.placement, queue: &c.queue, mover: &c.mover}
	c.pools.at[step.Device].OnEvict(c.cache.saver.note)
	return c
}

// Submit queues a valid request that may grow to limit tokens.
func (c *Core) Submit(request *step.Request, limit int) step.SequenceID {
	return c.Enqueue(c.NewSequence(request, limit))
}

// Enqueue is Submit, for a request that NewSequence has taken.
func (c *Core) Enqueue(s *Sequence) step.SequenceID { return c.queue.add(s) }

// Len returns the number of sequences that run or wait.
func (c *Core) Len() int { return c.queue.len() }

// Demand describes the load that placement has to serve. It is valid until the next call.
func (c *Core) Demand() step.Demand {
	d := c.queue.demand(c.MaxSeqs)
	d.DeviceTokens, d.WorkerTokens = c.pools.tokens(c.Layout)
	d.Self = c.self.describe()
	d.Self.Own = c.balancer.onDevice()
	if active, held := c.pools.active(), c.placement.heldPages; held > active {
		d.Shared = 1 - float64(active)/float64(held)
	}
	return d
}

// ResetCache makes all KV and every snapshot that exists now unfindable. Running sequences keep theirs.
func (c *Core) ResetCache() {
	for _, pool := range c.pools.at {
		pool.Forget()
	}
	c.states.pool.Forget()
	for _, s := range c.queue.running {
		s.private = true
	}
}

// Pools returns each place's pool, which the caller may only read.
func (c *Core) Pools() []*kvstore.Pool { return c.pools.at }

// Capacity returns the pages that a tier can hold in the long run, and those that it can give now.
func (c *Core) Capacity(t Tier) (pages, room int) { return c.pools.capacity(t) }

// Home returns the places that must be able to hold the longest sequence.
func (c *Core) Home() Tier {
	switch {
	case c.Mode == ByRatio && c.Ratio == 0 || len(c.pools.at) == 1:
		return OnDevice
	case c.Mode == ByRatio && c.Ratio == 1:
		return OnWorkers
	}
	return Anywhere
}

// Stats returns the counters that the core keeps.
func (c *Core) Stats() step.Stats {
	stats := c.counts
	stats.Waiting, stats.Running = len(c.queue.waiting), c.queue.totals.sequences
	stats.Moves = c.mover.started
	for place, pool := range c.pools.at {
		tier := &stats.Workers
		if step.Place(place) == step.Device {
			tier = &stats.Device
		}
		groups := len(c.Layout.Groups)
		all := (pool.Active() + pool.Cached() + pool.Free()) / groups
		active, used := min(all, (pool.Active()+groups-1)/groups), min(all, (pool.Active()+pool.Cached()+groups-1)/groups)
		tier.ActivePages += active
		tier.CachedPages += used - active
		tier.FreePages += all - used
	}
	return stats
}
