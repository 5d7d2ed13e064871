package core

import (
	"cmp"
	"slices"

	"github.com/nearkv/nearkv/internal/step"
)

// This file is the resident pages of an offloaded sequence: copies, on the device, of the few from which it drafts.
//
// They are its first page, its recent ones, and those that drew most attention when it was last verified. Every row that
// it stores is also stored in them, so only older pages are ever fetched. They are not cached, and nothing but drafts reads them.

const (
	// recentShare of the resident pages are the most recent.
	recentShare = 0.5
	// A page gets nextShare of the attention that the one before it drew, since quoting moves forward.
	nextShare = 0.5
	// A page has to draw displacing times the attention of a resident one to take its place.
	displacing = 2
	// keptWeight is how much of the attention that a page has drawn counts one verification later.
	keptWeight = 0.5
)

type resident struct {
	pages   [][]step.PageID // [group][page of the sequence]: its copy, or noPage
	spare   []step.PageID   // that the sequence holds, and that have no copy yet
	held    int             // with those
	weights []float32       // [page of the sequence]
	spans   []step.Span     // of the copies and the sequence's own pages on the device; empty if they are to be listed anew
}

func newResident(config *Config, limit int) *resident {
	pages, groups := step.PagesFor(limit), len(config.Layout.Groups)
	most := groups * min(pages, config.Speculation.ResidentPages(limit))
	r := &resident{weights: make([]float32, pages), spare: make([]step.PageID, 0, most), spans: make([]step.Span, 0, 2*most)}
	for range groups {
		r.pages = append(r.pages, slices.Repeat([]step.PageID{noPage}, pages))
	}
	return r
}

// residents gives out resident pages, and chooses what they hold.
type residents struct {
	placement *placement
	holders   []*Sequence
	cramped   *Sequence    // one that the last step could give none, since its own pages fill the device
	ranked    []rankedPage // scratch
	copied    pageCopies   // backs the step's fetches
}

type rankedPage struct {
	index int
	place step.Place // the device, if none of its tokens is stored yet
	score float32
}

// hasResident reports whether a sequence has resident pages.
func (s *Sequence) hasResident() bool {
	return s.drafts != nil && s.drafts.resident != nil && s.drafts.resident.held > 0
}

func (s *Sequence) residentPages() int {
	if !s.hasResident() {
		return 0
	}
	return s.drafts.resident.held
}

// held returns the resident pages of all sequences.
func (t *residents) held() (pages int) {
	for _, s := range t.holders {
		pages += s.residentPages()
	}
	return pages
}

// reach returns the pages of a sequence up to the last that its next chunk, or the draft after that, can write.
func (t *residents) reach(s *Sequence) int {
	return step.PagesFor(min(s.limit, len(s.tokens)+2*t.placement.config.Speculation.MaxTokens))
}

// share returns how many resident pages a group should have.
func (t *residents) share(s *Sequence, group int) int {
	config := t.placement.config
	visible := config.Layout.Groups[group].MostPages(len(s.tokens)) + step.PagesFor(2*config.Speculation.MaxTokens)
	return min(config.Speculation.ResidentPages(len(s.tokens)), visible)
}

// wanted returns the shares of all groups.
func (t *residents) wanted(s *Sequence) (pages int) {
	for group := range s.drafts.resident.pages {
		pages += t.share(s, group)
	}
	return pages
}

// owed returns the pages that the quota has the device keep for sequences to draft from, less those that they hold.
func (t *residents) owed() int {
	advice, config := &t.placement.draft.advice, t.placement.config
	if !advice.Quota.KeepsRoom {
		return 0
	}
	pages := advice.Quota.Sequences * config.Layout.Footprint(config.Speculation.ResidentPages(int(advice.Demand.Context))*step.PageTokens)
	return max(0, pages-t.held())
}

// grow takes the pages that a sequence lacks, if the device then still has some room, and reports whether it had.
func (t *residents) grow(s *Sequence, room int) bool {
	r, pool := s.drafts.resident, t.placement.pools.at[step.Device]
	lacking := t.wanted(s) - r.held
	if lacking <= 0 || lacking+room > pool.Room() {
		return lacking <= 0
	}
	if r.held == 0 {
		t.holders = append(t.holders, s)
	}
	r.spare = pool.Extend(r.spare, lacking)
	r.held += lacking
	return true
}

// release frees a sequence's resident pages, and drops its draft. It reports whether it had any. No step may be using them.
func (t *residents) release(s *Sequence) bool {
	if !s.hasResident() {
		return false
	}
	r := s.drafts.resident
	for _, pages := range r.pages {
		for i := range pages {
			r.drop(&pages[i])
		}
	}
	t.placement.pools.at[step.Device].Release(r.spare, 0)
	r.spare, r.spans, r.held, s.drafts.guessed = r.spare[:0], r.spans[:0], 0, 0
	t.holders = slices.DeleteFunc(t.holders, func(holder *Sequence) bool { return holder == s })
	return true
}

func (r *resident) drop(page *step.PageID) {
	if *page != noPage {
		r.spare = append(r.spare, *page)
		*page = noPage
	}
}

// refresh chooses a sequence's resident pages anew, and has the step fetch those that have tokens already.
func (t *residents) refresh(s *Sequence) {
	r, wanted := s.drafts.resident, t.wanted(s)
	for group, pages := range r.pages {
		chosen := t.choose(s, group, t.share(s, group)*min(r.held, wanted)/wanted)
		next := chosen
		for i := range pages[:t.reach(s)] {
			if len(next) > 0 && next[0].index == i {
				next = next[1:]
			} else {
				r.drop(&pages[i])
			}
		}
		for _, page := range chosen {
			if pages[page.index] != noPage || len(r.spare) == 0 { // a later group has yet to give up some
				continue
			}
			pages[page.index], r.spare = r.spare[len(r.spare)-1], r.spare[:len(r.spare)-1]
			if page.place != step.Device {
				t.fetch(page.place, int32(group), s.pages[group][page.index], pages[page.index])
			}
		}
	}
	for i := range r.weights[:t.reach(s)] {
		r.weights[i] *= keptWeight
	}
	r.spans = r.spans[:0]
}

// choose returns the n pages of a group that should be resident, in order. They are valid until the next call.
func (t *residents) choose(s *Sequence, group, n int) []rankedPage {
	r, reach, stored := s.drafts.resident, t.reach(s), step.PagesFor(s.stored)
	recent := min(s.stored/step.PageTokens-1, reach-int(recentShare*float64(n)))
	ranked := t.ranked[:0]
	add := func(index int, place step.Place) {
		score := r.weights[index] + nextShare*r.weights[max(0, index-1)]
		switch {
		case index == 0 || index >= recent:
			score = 1e30
		case r.pages[group][index] != noPage:
			score *= displacing
		}
		if index >= stored {
			place = step.Device
		}
		ranked = append(ranked, rankedPage{index, place, score})
	}
	var end int
	for _, span := range step.InGroup(s.spans, group) {
		end = span.End() / step.PageTokens
		for index := span.First / step.PageTokens; index < min(end, reach) && span.Place != step.Device; index++ {
			add(index, span.Place)
		}
	}
	for index := end; index < reach; index++ {
		add(index, step.Device)
	}
	t.ranked = ranked
	slices.SortFunc(ranked, func(a, b rankedPage) int { return cmp.Or(cmp.Compare(b.score, a.score), b.index-a.index) })
	ranked = ranked[:min(n, len(ranked))]
	slices.SortFunc(ranked, func(a, b rankedPage) int { return a.index - b.index })
	return ranked
}

// fetch adds a page to the step's fetches.
func (t *residents) fetch(place step.Place, group int32, from, to step.PageID) {
	d := t.placement.draft
	if len(d.Fetches) == 0 {
		t.copied.reset()
	}
	d.Fetches = t.copied.add(d.Fetches, group, location{place, from}, location{step.Device, to})
}

// fetching returns the pages that the step fetches so far.
func (t *residents) fetching() int {
	if len(t.placement.draft.Fetches) == 0 {
		return 0
	}
	return len(t.copied.to)
}

// spansOf returns all that the device has of a sequence with resident pages.
func (t *residents) spansOf(s *Sequence) []step.Span {
	r := s.drafts.resident
	if len(r.spans) > 0 {
		return r.spans
	}
	for group, pages := range r.pages {
		next := t.placement.config.Layout.Groups[group].FirstPage(s.stored)
		for _, own := range step.InGroup(s.spans, group) {
			if own.Place == step.Device {
				r.addSpans(group, next, own.First/step.PageTokens)
				r.spans = append(r.spans, own)
				next = own.End() / step.PageTokens
			}
		}
		r.addSpans(group, next, min(len(pages), t.reach(s)))
	}
	return r.spans
}

// addSpans adds one for each run of copies among some pages of a group.
func (r *resident) addSpans(group, from, to int) {
	for pages := r.pages[group]; from < to; from++ {
		end := from
		for end < to && pages[end] != noPage {
			end++
		}
		if end > from {
			r.spans = append(r.spans, step.Span{Group: int32(group), First: from * step.PageTokens, Pages: pages[from:end]})
			from = end
		}
	}
}

// covers reports whether the device has a page for the row at a position, in every group.
func (t *residents) covers(s *Sequence, position int) bool {
	spans := t.spansOf(s)
	for group := range t.placement.config.Layout.Groups {
		if step.Held(step.InGroup(spans, group), position, position+1) == 0 {
			return false
		}
	}
	return true
}
