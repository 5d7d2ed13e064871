package core

import (
	"math"
	"slices"

	"github.com/nearkv/nearkv/internal/step"
)

// repaySteps is the number of steps over which placement makes up for the reads
// by which it has missed the ratio. It is about a long answer's length: with
// much less, placement would swing faster than sequences end.
const repaySteps = 512

const stripePages = step.StripePages

// placement gives sequences their pages, in the places that suit them best, and takes them back.
type placement struct {
	config *Config
	pools  *pools
	cache  *cache
	draft  *draft
	slides bool // some group has a window

	residents *residents

	debt      float64 // with ByRatio, the context tokens by which the workers' reads fall short of it
	offloaded int     // sequences that have KV on a worker, or are moving to one
	heldPages int     // by sequences, so a shared one counts several times
}

// recount brings the totals up to date, after any change to a sequence's pages or to its move.
func (p *placement) recount(s *Sequence) {
	if s.offloaded {
		p.offloaded--
	}
	s.offloaded = s.boundForWorkers()
	if s.offloaded {
		p.offloaded++
	}
	p.heldPages -= int(s.heldPages)
	s.heldPages = 0
	for i := range s.spans {
		s.heldPages += int32(len(s.spans[i].Pages))
	}
	p.heldPages += int(s.heldPages)
	if s.hasResident() {
		s.drafts.resident.spans = s.drafts.resident.spans[:0]
	}
	s.room = math.MaxInt
	for group := range p.config.Layout.Groups {
		last := s.lastSpan(p.config.Layout, group)
		s.room = min(s.room, last.End())
	}
}

// settle keeps a sequence on the side where it now is, unless a ratio has chosen its side.
func (p *placement) settle(s *Sequence) {
	p.recount(s)
	if p.config.Mode == ByRatio {
		return
	}
	s.movedAt = p.draft.number
	s.tier = nowhere
	for _, span := range s.spans {
		s.tier |= tierOf(span.Place)
	}
}

// empties reports whether a place is to be emptied: it drains, or the controller would have it avoided.
func (p *placement) empties(place step.Place) bool {
	return p.pools.at[place].Closed() || slices.Contains(p.draft.advice.Avoid, place)
}

// tierByRatio places a sequence as a whole, so that the others need not wait for
// a worker. It takes the side that brings the reads closest to the ratio. A sequence
// that is moving has pages on both sides, and counts only where it is going. Resident pages count nowhere.
func (p *placement) tierByRatio(s *Sequence, moves *mover) Tier {
	ratio := p.config.Ratio
	switch ratio {
	case 0:
		return OnDevice
	case 1:
		return OnWorkers
	}
	pages, room := p.pools.capacity(Anywhere)
	workerPages, workerRoom := p.pools.capacity(OnWorkers)
	held, onWorkers := pages-room-moves.freeing(Anywhere)-p.residents.held(), workerPages-workerRoom-moves.freeing(OnWorkers)
	shortfall := p.tokensIn(ratio*float64(held)-float64(onWorkers)) + p.debt/repaySteps
	if shortfall+(ratio-0.5)*p.config.Layout.Visible(float64(len(s.tokens))) >= 0 {
		return OnWorkers
	}
	return OnDevice
}

// tokensIn returns the tokens that so many pages hold in all groups.
func (p *placement) tokensIn(pages float64) float64 {
	return pages * step.PageTokens / float64(len(p.config.Layout.Groups))
}

// footprint returns the fewest pages with which a sequence can store its known tokens.
func (p *placement) footprint(s *Sequence) int { return p.config.Layout.Footprint(len(s.tokens)) }

// canHold reports whether a tier is large enough for a sequence, if others make room.
func (p *placement) canHold(s *Sequence, t Tier) bool {
	need := p.footprint(s)
	for _, span := range s.spans {
		if p.pools.at[span.Place].Closed() { // it keeps those until they can move
			need -= len(span.Pages)
		}
	}
	pages, _ := p.pools.capacity(t)
	return need <= pages
}

// hasRoom reports whether a tier can take a newcomer now. A page that is in use there already costs
// nothing, and nor does one that may stay on the device, unless the prompt slides past it.
func (p *placement) hasRoom(s *Sequence, h *hit, t Tier) bool {
	need := p.footprint(s)
	for i := range h.parts {
		at := h.parts[i].copyFor(t)
		inUse := t.has(at.place) && p.pools.at[at.place].Refs(at.page) > 0
		stays := !t.has(at.place) && t == OnWorkers && p.config.Mode != ByRatio
		slidesOut := h.parts[i].index < p.config.Layout.Groups[h.parts[i].group].FirstPage(len(s.tokens)-1)
		if (inUse || stays) && !slidesOut {
			need--
		}
	}
	_, room := p.pools.capacity(t)
	return need <= room
}

// missing returns how many more pages a group needs for a chunk of so many rows. Without a window it needs them for
// all known tokens, and with one for at least a whole window, so that a sequence which starts can go on.
func (p *placement) missing(s *Sequence, group, rows int) int {
	shape, last := &p.config.Layout.Groups[group].Shape, s.lastSpan(p.config.Layout, group)
	end := max(step.PagesFor(s.next()+rows), shape.FirstPage(s.stored)+shape.MostPages(s.length()))
	return max(0, min(end, step.PagesFor(s.length()))-last.End()/step.PageTokens)
}

func (p *placement) missingInAll(s *Sequence, rows int) (pages int) {
	for group := range p.config.Layout.Groups {
		pages += p.missing(s, group, rows)
	}
	return pages
}

// reserve gives a sequence the pages for a chunk of so many rows, or of fewer, or reports that
// its tier has too few even for one. It reserves nothing for tokens that may never be generated.
func (p *placement) reserve(s *Sequence, rows int) bool {
	_, room := p.pools.capacity(s.tier)
	need := p.missingInAll(s, rows)
	for need > room {
		p.draft.awaited = true
		if rows == 1 || !p.slides {
			return false
		}
		rows /= 2
		need = p.missingInAll(s, rows)
	}
	for group := range p.config.Layout.Groups {
		for left := p.missing(s, group, rows); left > 0; {
			added := p.extend(s, group, left, need)
			left -= added
			need -= added
		}
	}
	p.recount(s)
	return true
}

// reserveSpare gives a sequence the pages for so many tokens, if its tier then still has some room.
func (p *placement) reserveSpare(s *Sequence, tokens, room int) {
	missing := func(group int) int {
		last := s.lastSpan(p.config.Layout, group)
		return max(0, step.PagesFor(tokens)-last.End()/step.PageTokens)
	}
	var need int
	for group := range p.config.Layout.Groups {
		need += missing(group)
	}
	if _, free := p.pools.capacity(s.tier); need+room > free {
		return
	}
	for group := range p.config.Layout.Groups {
		for missing(group) > 0 {
			need -= p.extend(s, group, missing(group), need)
		}
	}
	p.recount(s)
}

// extend adds up to n pages of one place to a group, of the need that all groups have together. It returns how many.
func (p *placement) extend(s *Sequence, group, n, need int) int {
	last := s.lastSpan(p.config.Layout, group)
	next, place := part{last.Group, last.End() / step.PageTokens}, p.choosePlace(s, group, need)
	n = min(n, p.pools.at[place].Room())
	if place != step.Device {
		n = min(n, stripePages-next.index%stripePages)
	}
	run := s.pages[group][next.index:next.index]
	if len(last.Pages) > 0 && last.Place == place {
		run = last.Pages[len(last.Pages)-1:]
	}
	s.addPages(next, place, p.pools.at[place].Extend(run, n)[len(run):]...)
	return n
}

// slide gives up the pages that have left their groups' windows. Each ranks above the one before,
// since it is the last pages of a prefix that a hit needs.
func (p *placement) slide(s *Sequence) {
	var dropped bool
	for i := range s.spans {
		span := &s.spans[i]
		for first := p.config.Layout.Groups[span.Group].FirstPage(s.stored) * step.PageTokens; span.Held(0, first) > 0; {
			p.cache.keepShared(s, part{span.Group, span.First / step.PageTokens}, span.Place)
			var oldest step.Span
			oldest, *span = span.Cut(span.First + step.PageTokens)
			p.pools.releaseSpan(&oldest, p.cache.nextRank(s))
			dropped = true
		}
	}
	if dropped {
		s.dropEmptySpans()
		p.recount(s)
	}
}

// release gives up a sequence's pages from a position on. If going on from there would
// take pages that have left a window, it gives up all of them.
func (p *placement) release(s *Sequence, position int) {
	p.residents.release(s)
	for i := range p.config.Layout.Groups {
		if g := &p.config.Layout.Groups[i]; g.FirstPage(position) < g.FirstPage(s.stored) {
			position = 0
		}
	}
	if len(s.spans) > 0 {
		p.cache.publish(s, 0) // a page whose twin had the name may have it now
		rank := p.cache.nextRank(s)
		for i := range s.spans {
			var after step.Span
			s.spans[i], after = s.spans[i].Cut(position)
			p.pools.releaseSpan(&after, rank)
		}
		s.dropEmptySpans()
	}
	p.cache.releaseShared(s)
	s.stored = min(s.stored, position)
	s.named = min(s.named, position/step.PageTokens)
	p.recount(s)
}
