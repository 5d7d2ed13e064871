package core

import (
	"slices"

	"github.com/nearkv/nearkv/internal/step"
)

// move takes what a sequence has in some places to another.
// It copies during one step, and then releases the originals.
type move struct {
	from    Tier
	first   int // the position before which pages stay
	to      step.Place
	copies  []step.PageID // of the pages that leave, in the order of their spans
	spans   []step.Span   // scratch
	pending int           // parts that have not been reported on
	frees   int           // originals that no other sequence holds
	failed  bool
}

// leaving returns the side that a place is not on.
func leaving(to step.Place) Tier { return Anywhere &^ tierOf(to) }

// mover starts and ends moves.
type mover struct {
	placement *placement
	moving    []*Sequence // those whose moves have ended stay until sweep
	spare     []*move     // that have ended, so that placement need not allocate while sequences decode
	started   uint64
}

func (v *mover) sweep() {
	v.moving = slices.DeleteFunc(v.moving, func(s *Sequence) bool { return s.moving == nil })
}

// freeing returns how many pages of a tier the moves under way will free.
func (v *mover) freeing(t Tier) (pages int) {
	for _, s := range v.moving {
		if s.moving != nil && s.moving.from&t != 0 {
			pages += s.moving.frees
		}
	}
	return pages
}

// duplicates reports whether a page that a sequence would have to copy to a tier is already on its way there.
// If it waits a step it shares that copy, and otherwise it would keep a duplicate for good.
func (v *mover) duplicates(s *Sequence, from, to Tier) bool {
	return slices.ContainsFunc(v.moving, func(r *Sequence) bool {
		if r.moving == nil || !to.has(r.moving.to) || r.private || s.private {
			return false
		}
		for held := range s.pagesOn(from) {
			if _, ok := v.placement.cache.findCopy(s, held.part, r.moving.to); !ok {
				_, leaves := r.placeOf(held.part)
				return leaves && held.index < min(s.named, r.named) && *s.key(held.index) == *r.key(held.index)
			}
		}
		return false
	})
}

func (v *mover) newMove(from Tier, to step.Place) *move {
	if len(v.spare) == 0 {
		v.spare = append(v.spare, &move{})
	}
	m := v.spare[len(v.spare)-1]
	v.spare = v.spare[:len(v.spare)-1]
	*m = move{from: from, to: to, copies: m.copies[:0], spans: m.spans}
	return m
}

// start schedules the copying of the pages that have KV, and of which the place has no copy yet.
// If there are none, the move is over at once.
func (v *mover) start(s *Sequence, from Tier, to step.Place) { v.startAt(s, 0, from, to) }

// startAt is start, for the pages from a position on.
func (v *mover) startAt(s *Sequence, first int, from Tier, to step.Place) {
	p, m := v.placement, v.newMove(from, to)
	m.first = first
	pool := p.pools.at[to]
	p.cache.releaseShared(s)
	p.residents.release(s)
	for held := range s.pagesOn(from) {
		if held.index < first/step.PageTokens {
			continue
		}
		page, ok := p.cache.findCopy(s, held.part, to)
		if ok {
			pool.Retain(page)
		}
		m.copies = append(m.copies, page)
		if p.pools.at[held.place].Refs(held.page) == 1 {
			m.frees++
		}
	}
	copies := m.copies
	for _, span := range s.spans {
		if _, leaves := span.Cut(first); from.has(span.Place) {
			v.copySpan(s, m, leaves, copies[:len(leaves.Pages)])
			copies = copies[len(leaves.Pages):]
		}
	}
	v.started++
	v.moving = append(v.moving, s)
	s.moving = m
	p.recount(s)
	if m.pending == 0 {
		v.end(s)
	}
}

// copySpan gives a page to each of a span's copies that has none, and adds a Move for each run of those.
func (v *mover) copySpan(s *Sequence, m *move, span step.Span, copies []step.PageID) {
	p, stored := v.placement, step.PagesFor(span.Held(0, s.stored))
	for first := 0; first < len(copies); {
		end := first
		for end < len(copies) && copies[end] == noPage {
			end++
		}
		p.pools.at[m.to].Extend(copies[first:first], end-first)
		if last := min(end, stored); last > first {
			from := step.Span{Place: span.Place, Group: span.Group, First: span.First + first*step.PageTokens, Pages: span.Pages[first:last]}
			to := step.Span{Place: m.to, Group: span.Group, First: from.First, Pages: copies[first:last]}
			p.draft.Moves = append(p.draft.Moves, step.Move{Sequence: s.id, From: from, To: to, Void: max(0, from.End()-s.stored)})
			m.pending++
		}
		first = end + 1
	}
}

// end releases the originals if every copy was made, and otherwise the copies.
func (v *mover) end(s *Sequence) {
	p, m := v.placement, s.moving
	v.spare = append(v.spare, m)
	s.moving = nil
	if m.failed || m.pending > 0 || p.pools.lost(m.to) {
		p.pools.releaseSpan(&step.Span{Place: m.to, Pages: m.copies}, 0)
		p.recount(s)
		return
	}
	// An original on a worker spares a save later. One on the device is only in the way.
	var rank step.Rank
	if m.to == step.Device {
		rank = p.cache.nextRank(s)
	}
	m.spans = append(m.spans[:0], s.spans...)
	s.spans = s.spans[:0]
	copies := m.copies
	for _, span := range m.spans {
		if stays, leaves := span.Cut(m.first); m.from.has(span.Place) && len(leaves.Pages) > 0 {
			if len(stays.Pages) > 0 {
				s.addPages(part{span.Group, span.First / step.PageTokens}, span.Place, stays.Pages...)
			}
			span = leaves
			p.pools.releaseSpan(&span, rank)
			span.Place, span.Pages, copies = m.to, copies[:len(span.Pages)], copies[len(span.Pages):]
		}
		s.addPages(part{span.Group, span.First / step.PageTokens}, span.Place, span.Pages...)
	}
	p.cache.publish(s, 0)
	p.settle(s)
}
