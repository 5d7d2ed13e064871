package core

import (
	"iter"
	"slices"

	"github.com/nearkv/nearkv/internal/step"
)

// This file is a sequence's page tables: a list of spans for each cache group.

// part names the share of one cache group in one of a sequence's pages.
type part struct {
	group int32
	index int // of the page in the sequence
}

// partKey returns the name under which the prefix cache knows a part.
func (s *Sequence) partKey(p part) step.Key { return s.key(p.index).In(p.group) }

// heldPage is a part, and where its sequence has it.
type heldPage struct {
	part
	location
}

// pagesOn yields the pages that a sequence holds in a tier, in the order of its spans.
func (s *Sequence) pagesOn(t Tier) iter.Seq[heldPage] {
	return func(yield func(heldPage) bool) {
		for _, span := range s.spans {
			for i := 0; t.has(span.Place) && i < len(span.Pages); i++ {
				if !yield(heldPage{part{span.Group, span.First/step.PageTokens + i}, location{span.Place, span.Pages[i]}}) {
					return
				}
			}
		}
	}
}

// pagesFrom counts those of them from some page of the sequence on.
func (s *Sequence) pagesFrom(index int, t Tier) (pages int) {
	for held := range s.pagesOn(t) {
		if held.index >= index {
			pages++
		}
	}
	return pages
}

// lastSpan returns a group's last span. If it has none, that is an empty one on the device, where the first would start.
func (s *Sequence) lastSpan(layout *step.Layout, group int) step.Span {
	if spans := step.InGroup(s.spans, group); len(spans) > 0 {
		return spans[len(spans)-1]
	}
	return step.Span{Group: int32(group), First: layout.Groups[group].FirstPage(s.stored) * step.PageTokens}
}

// placeOf returns where a sequence has a part, if it does.
func (s *Sequence) placeOf(p part) (step.Place, bool) {
	for _, span := range step.InGroup(s.spans, int(p.group)) {
		if span.Held(p.index*step.PageTokens, (p.index+1)*step.PageTokens) > 0 {
			return span.Place, true
		}
	}
	return step.Device, false
}

// addPages puts pages of one place at the end of a group, the first of them as the given part.
func (s *Sequence) addPages(first part, place step.Place, pages ...step.PageID) {
	at := len(s.spans)
	for at > 0 && s.spans[at-1].Group > first.group {
		at--
	}
	if at == 0 || s.spans[at-1].Group != first.group || s.spans[at-1].Place != place {
		s.spans = slices.Insert(s.spans, at, step.Span{Place: place, Group: first.group, First: first.index * step.PageTokens})
		at++
	}
	span, table := &s.spans[at-1], s.pages[first.group]
	end := first.index + copy(table[first.index:], pages)
	span.Pages = table[span.First/step.PageTokens : end]
}

func (s *Sequence) dropEmptySpans() {
	s.spans = slices.DeleteFunc(s.spans, func(span step.Span) bool { return len(span.Pages) == 0 })
}
