package core

import (
	"encoding/binary"
	"slices"

	"github.com/nearkv/nearkv/internal/step"
)

// saver moves the cached pages that the device gives up to the workers. The step that
// reuses such a page first copies it, so the copy can be named as soon as it is planned.
type saver struct {
	pools   *pools
	evicted []step.Eviction // by the current step, coldest first
	seen    [1 << 16]bool   // by tagOf: it may be among those
	copied  pageCopies      // backs the step's saves
	ranks   []step.Rank     // of those pages
	last    location        // where the latest page went
	striped int             // pages that have gone to that worker in a row
	unsaved unsaved
}

// unsaved remembers pages that were not thought worth saving, until others take their entries.
type unsaved [1 << 16]uint32

func (u *unsaved) entry(key *step.Key) (entry *uint32, tag uint32) {
	return &u[binary.LittleEndian.Uint16(key[:])], binary.LittleEndian.Uint32(key[2:])
}

// takeMissed returns how many more tokens of a newcomer the cache would have held if it had saved all, and forgets them.
func (v *saver) takeMissed(s *Sequence) (tokens int) {
	for i := s.stored / step.PageTokens; i < s.reusablePages(); i++ {
		if entry, tag := v.unsaved.entry(s.key(i)); *entry == tag {
			*entry = 0
			tokens += step.PageTokens
		}
	}
	return tokens
}

// tagOf returns some bits of a key that are the same in every cache group.
func tagOf(key *step.Key) uint16 { return binary.LittleEndian.Uint16(key[2:]) }

func (v *saver) note(e step.Eviction) {
	if len(v.pools.at) > 1 {
		v.evicted = append(v.evicted, e)
		v.seen[tagOf(&e.Key)] = true
	}
}

// evicting reports whether this step has evicted the page after a newcomer's hit, which the next may find on a worker.
func (v *saver) evicting(s *Sequence, h *hit) bool {
	if h.pages == s.reusablePages() {
		return false
	}
	key := s.key(h.pages)
	return v.seen[tagOf(key)] && slices.ContainsFunc(v.evicted, func(e step.Eviction) bool { return e.Key == key.In(e.Key.Group()) })
}

// forget is for a worker that is lost: the next in its place may have fewer pages.
func (v *saver) forget(place step.Place) {
	if v.last.place == place {
		v.last = location{}
	}
}

// save adds a step's evictions to it, and returns how many pages it copies.
func (v *saver) save(d *draft) int {
	evicted := v.evicted
	v.evicted = v.evicted[:0]
	for i := range evicted {
		v.seen[tagOf(&evicted[i].Key)] = false
	}
	if len(evicted) == 0 || d.advisor == nil {
		return 0
	}
	v.copied.reset()
	v.ranks = v.ranks[:0]
	all := d.advisor.Saves(&d.Work)
	slices.SortStableFunc(evicted, func(a, b step.Eviction) int { return int(b.Key.Group() - a.Key.Group()) }) // a save has one group
	for i := range slices.Backward(evicted) {                                                                  // which is each prefix from its start
		e := &evicted[i]
		if twin, ok := v.pools.findOnWorkers(e.Key, v.last.place); ok {
			v.pools.at[twin.place].Retain(twin.page)
			v.pools.at[twin.place].Release([]step.PageID{twin.page}, e.Rank)
		} else if all || e.Rank&toolBit != 0 {
			d.Saves = v.savePage(d.Saves, e)
		} else {
			entry, tag := v.unsaved.entry(&e.Key)
			*entry = tag
		}
	}
	// They were held until now, so that no two would go to one page.
	ranks := v.ranks
	for _, save := range d.Saves {
		for i := range save.To.Pages {
			v.pools.at[save.To.Place].Release(save.To.Pages[i:i+1], ranks[0])
			ranks = ranks[1:]
		}
	}
	return len(v.copied.to)
}

// savePage adds a page to the saves, unless the workers hold nothing colder.
func (v *saver) savePage(saves []step.Move, e *step.Eviction) []step.Move {
	previous := append(make([]step.PageID, 0, 2), v.last.page)
	if v.last.place == step.Device || v.striped == stripePages || !v.pools.at[v.last.place].Takes(e.Rank) {
		place := v.idlestWorker()
		if !v.pools.at[place].Takes(e.Rank) {
			return saves
		}
		if place != v.last.place {
			previous = previous[:0]
		}
		v.last.place = place
		v.striped = 0
	}
	pool := v.pools.at[v.last.place]
	v.last.page = pool.Extend(previous, 1)[len(previous)]
	pool.Name(v.last.page, &e.Key)
	v.ranks = append(v.ranks, e.Rank)
	v.striped++
	return v.copied.add(saves, e.Key.Group(), location{step.Device, e.Page}, v.last)
}

// idlestWorker returns the worker with the most free pages, or else with the coldest cached one.
func (v *saver) idlestWorker() step.Place {
	best := step.Place(1)
	for i, pool := range v.pools.at[1:] {
		if other := v.pools.at[best]; pool.Free() > other.Free() || pool.Free() == other.Free() && pool.Coldest() < other.Coldest() {
			best = step.Place(i + 1)
		}
	}
	return best
}
