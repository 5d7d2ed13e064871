package core

import (
	"fmt"
	"slices"

	"github.com/nearkv/nearkv/internal/step"
)

// audit panics unless every page's reference count equals the number of spans that hold it, and the totals are right.
func (c *Core) audit() {
	c.auditStates()
	holders, active := map[location]int{}, make([]int, len(c.pools.at))
	var running totals
	var offloaded, held int
	for _, s := range c.queue.index.all {
		for page := range s.pagesOn(Anywhere) {
			holders[page.location]++
			held++
		}
		for _, at := range s.shared.kept {
			holders[at]++
		}
		if s.hasResident() {
			s.drafts.resident.audit(holders)
		}
		if m := s.moving; m != nil {
			for _, page := range m.copies {
				holders[location{m.to, page}]++
			}
		}
		if s.runs && !s.ended {
			running.add(s, 1)
		}
		if s.ended && s.inFlight == 0 {
			panic(fmt.Sprintf("core: sequence %d has ended, and keeps its pages for no step", s.id))
		}
		if s.boundForWorkers() {
			offloaded++
		}
	}
	if p := &c.placement; running != c.queue.totals || offloaded != p.offloaded || held != p.heldPages {
		panic(fmt.Sprintf("core: counted %+v, %d offloaded and %d pages, but there are %+v, %d and %d", c.queue.totals, p.offloaded, p.heldPages, running, offloaded, held))
	}
	for at, count := range holders {
		if c.pools.lost(at.place) {
			continue
		}
		active[at.place]++
		if refs := c.pools.at[at.place].Refs(at.page); refs != count {
			panic(fmt.Sprintf("core: page %d on %v has %d references and %d holders", at.page, at.place, refs, count))
		}
	}
	for place, pool := range c.pools.at {
		if pool.Active() != active[place] {
			panic(fmt.Sprintf("core: %v has %d active pages, and sequences hold %d", step.Place(place), pool.Active(), active[place]))
		}
	}
}

// audit counts a reference to each resident page.
func (r *resident) audit(holders map[location]int) {
	pages := slices.DeleteFunc(append(slices.Concat(r.pages...), r.spare...), func(page step.PageID) bool { return page == noPage })
	if len(pages) != r.held {
		panic(fmt.Sprintf("core: counted %d resident pages, but there are %d", r.held, len(pages)))
	}
	for _, page := range pages {
		holders[location{step.Device, page}]++
	}
}

func (c *Core) auditStates() {
	holders := map[step.StateID]int{}
	for _, s := range c.queue.index.all {
		if (s.state != 0) != (s.runs && c.states.exist()) {
			panic(fmt.Sprintf("core: sequence %d has state %d, and runs is %v", s.id, s.state, s.runs))
		}
		for _, state := range c.states.heldBy(s) {
			holders[state]++
		}
	}
	delete(holders, 0)
	for state, count := range holders {
		if refs := c.states.pool.Refs(pageOf(state)); refs != count {
			panic(fmt.Sprintf("core: state %d has %d references and %d holders", state, refs, count))
		}
	}
	if active := c.states.pool.Active(); active != len(holders) {
		panic(fmt.Sprintf("core: %d states are active, and sequences hold %d", active, len(holders)))
	}
}
