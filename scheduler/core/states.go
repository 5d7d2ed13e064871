package core

import (
	"github.com/nearkv/nearkv/internal/step"
	"github.com/nearkv/nearkv/kvstore"
)

// This file is the recurrent states of a model that has them.
//
// A running sequence has one, which each of its chunks overwrites. It cannot be rewound, so wherever a sequence goes on from
// an earlier position, as after a cache hit or a failed step, it starts from a snapshot or from nothing. A snapshot is
// the state at the end of a page, and has that page's name. It never changes, and is cached until its room is needed.

const (
	// promptTail is more than the tokens that open an answer, such as "<think>", which a template may leave out of the next turn.
	promptTail = 16
	// statesForLatest is the states for each running sequence that leave room for its latest snapshot.
	// With fewer, those would evict the snapshots of prompts, which spare more.
	statesForLatest = 4
)

// UsefulStates returns the most states that are of use, with the prefix cache, to so many sequences.
func UsefulStates(sequences int) int { return statesForLatest * max(sequences, 16) }

// states gives out the device's states. Without any, its methods do nothing.
type states struct {
	pool    *kvstore.Pool // its pages are states, less 1
	cache   *cache
	queue   *queue
	holders []stateHolder  // [state of a running sequence]
	one     [1]step.PageID // so that taking one allocates nothing
}

// stateHolder is what goes with a running sequence's state. Positions count pages.
type stateHolder struct {
	source step.StateID // the snapshot that its next stored row starts from, unless that is its own state
	taking [2]snapshot  // by its chunks in flight, earliest first

	spare   step.StateID // while it drafts
	guesses int          // that have gone through that

	// It leaves snapshots where it parts from other requests, and near the end of its prompt. 0 is nowhere.
	branch, prompt int
	latest         int // where it took the last of any others, each of which replaces the one before
}

// snapshot is one that a chunk is writing. The zero value is none.
type snapshot struct {
	state step.StateID
	pages int
}

func pageOf(state step.StateID) step.PageID { return step.PageID(state - 1) }

func (t *states) exist() bool { return t.pool.Pages() > 0 }

func (t *states) take() step.StateID { return step.StateID(t.pool.Extend(t.one[:0], 1)[0] + 1) }

func (t *states) give(state step.StateID, rank step.Rank) {
	if state != 0 {
		t.one[0] = pageOf(state)
		t.pool.Release(t.one[:], rank)
	}
}

// find returns the snapshot after so many of a sequence's pages, or none.
func (t *states) find(s *Sequence, pages int) step.StateID {
	if pages == 0 {
		return 0
	}
	page, _ := t.pool.Find(s.key(pages - 1))
	return step.StateID(page + 1)
}

// resumable returns the most of a sequence's first pages that it can go on from.
func (t *states) resumable(s *Sequence, pages int) int {
	for t.exist() && pages > 0 && t.find(s, pages) == 0 {
		pages--
	}
	return pages
}

// hasRoom reports whether a newcomer can have a state, beside the snapshot of its hit.
func (t *states) hasRoom(s *Sequence, h *hit) bool {
	if !t.exist() {
		return true
	}
	need := 1
	if source := t.find(s, h.pages); source != 0 && t.pool.Refs(pageOf(source)) == 0 {
		need++
	}
	return need <= t.pool.Room()
}

// start gives a state to a newcomer that has taken its hit. Other requests have had its first sharedPages too.
func (t *states) start(s *Sequence, sharedPages int) {
	hitPages := s.stored / step.PageTokens
	holder := stateHolder{source: t.retain(s, hitPages), prompt: max(0, s.prompt-promptTail) / step.PageTokens}
	if sharedPages > hitPages+1 && sharedPages < holder.prompt {
		holder.branch = sharedPages
	}
	s.state = t.take()
	t.holders[s.state] = holder
}

func (t *states) retain(s *Sequence, pages int) step.StateID {
	state := t.find(s, pages)
	if state != 0 {
		t.pool.Retain(pageOf(state))
	}
	return state
}

// chunkRows shortens a chunk that would need two snapshots.
func (t *states) chunkRows(s *Sequence, rows int) int {
	if h := &t.holders[s.state]; s.next() < h.branch*step.PageTokens {
		return min(rows, h.prompt*step.PageTokens-1-s.next())
	}
	return rows
}

// startChunk returns the states of a sequence's next rows, before those are in flight.
func (t *states) startChunk(s *Sequence, rows int) step.States {
	h, first := &t.holders[s.state], s.next()
	states, taking := step.States{From: s.state, To: s.state}, &h.taking[1]
	if s.inFlight == 0 {
		taking = &h.taking[0]
		if first == 0 || h.source != 0 {
			states.From = h.source
		}
	}
	pages := t.snapshotAt(h, first/step.PageTokens, (first+rows)/step.PageTokens)
	if pages > 0 && !s.private && t.pool.Room() > 0 {
		*taking = snapshot{t.take(), pages}
		states.Snapshot, states.SnapshotRows = taking.state, int32(pages*step.PageTokens-first)
	}
	return states
}

// snapshotAt returns where a chunk that takes its sequence from some full pages to more takes a snapshot, or 0.
func (t *states) snapshotAt(h *stateHolder, from, to int) int {
	switch {
	case from < h.branch && h.branch <= to:
		return h.branch
	case from < h.prompt && h.prompt <= to:
		return h.prompt
	case from < to && t.pool.Pages() >= statesForLatest*t.queue.totals.sequences:
		return to
	}
	return 0
}

// withdrawChunk undoes startChunk, for a chunk that is no longer in flight.
func (t *states) withdrawChunk(s *Sequence) {
	if s.state == 0 {
		return
	}
	taking := &t.holders[s.state].taking[min(s.inFlight, 1)]
	t.give(taking.state, 0)
	*taking = snapshot{}
}

// endChunk is for a sequence's earliest chunk. Only one that was stored adds its snapshot to the cache.
func (t *states) endChunk(s *Sequence, stored bool) {
	h := &t.holders[s.state]
	taken := h.taking[0]
	if taken.state == 0 && h.source == 0 {
		h.taking = [2]snapshot{h.taking[1]}
		return
	}
	if stored && taken.state != 0 && !s.private && t.find(s, taken.pages) == 0 {
		t.pool.Name(pageOf(taken.state), s.key(taken.pages-1))
		if h.latest > 0 {
			t.pool.Unname(s.key(h.latest - 1))
		}
		h.latest = taken.pages
		if taken.pages == h.branch || taken.pages == h.prompt {
			h.latest = 0
		}
	}
	t.give(h.source, t.cache.nextRank(s))
	t.give(taken.state, t.cache.nextRank(s))
	h.source, h.taking = 0, [2]snapshot{h.taking[1]}
}

// rewind has a sequence with no row in flight go on from its last snapshot up to a position, and returns where that is.
func (t *states) rewind(s *Sequence, position int) int {
	h, pages := &t.holders[s.state], 0
	if !s.private {
		pages = t.resumable(s, position/step.PageTokens)
	}
	source := t.retain(s, pages)
	t.give(h.source, 0)
	h.source = source
	return pages * step.PageTokens
}

// refresh makes the snapshots of a sequence that stops running as recent as its pages.
func (t *states) refresh(s *Sequence) {
	if s.state == 0 || s.private {
		return
	}
	h := &t.holders[s.state]
	for _, pages := range [...]int{h.latest, h.prompt} {
		t.give(t.retain(s, pages), t.cache.nextRank(s))
	}
}

// release frees all that a sequence holds. No step may be using it.
func (t *states) release(s *Sequence) {
	if s.state == 0 {
		return
	}
	for _, state := range t.heldBy(s) {
		t.give(state, 0)
	}
	s.state = 0
}

// heldBy lists the states to which a sequence has a reference, and zeros.
func (t *states) heldBy(s *Sequence) [5]step.StateID {
	h := &t.holders[s.state]
	return [...]step.StateID{s.state, h.source, h.spare, h.taking[0].state, h.taking[1].state}
}
