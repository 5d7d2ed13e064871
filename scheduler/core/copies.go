package core

import "github.com/nearkv/nearkv/internal/step"

// pageCopies packs copies of single pages into as few moves as their order allows, and backs those moves' pages.
type pageCopies struct{ from, to []step.PageID }

func (c *pageCopies) reset() { c.from, c.to = c.from[:0], c.to[:0] }

// add puts a page in the last of some moves, or in a new one if that has other places or another group.
func (c *pageCopies) add(moves []step.Move, group int32, from, to location) []step.Move {
	if n := len(moves); n == 0 || moves[n-1].From.Place != from.place || moves[n-1].To.Place != to.place || moves[n-1].To.Group != group {
		moves = append(moves, step.Move{From: step.Span{Place: from.place, Group: group}, To: step.Span{Place: to.place, Group: group}})
	}
	c.from, c.to = append(c.from, from.page), append(c.to, to.page)
	last := &moves[len(moves)-1]
	first := len(c.to) - len(last.To.Pages) - 1
	last.From.Pages, last.To.Pages = c.from[first:], c.to[first:]
	return moves
}
