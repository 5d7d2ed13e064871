// Package core decides which rows run in each step, and where their KV lives. It is deterministic,
// with no goroutines, clock or I/O. It is not part of the stable API, and may change.
//
// A sequence is its tokens, a count of those whose KV is stored, and its spans.
// Prefill, decode, a cache hit, and recomputation after a preemption or a lost worker
// are all one operation: close the gap between the stored and the known tokens.
//
// Decisions flow one way. In each step the core describes itself twice, and gets a value back:
//
//	Demand    the load to be served; the controller advises how many sequences belong on workers
//	Schedule  admits, moves and preempts, and describes the work that can run; the controller decides how
//	Speculate takes up the drafts that the work offered, as far as the controller wants them
//	Plan      builds the plan from that work and that decision
//	Commit    takes the executor's results
//
// A step may be scheduled and planned ahead, before the last one is committed. A sequence then has rows in two steps.
//
// Core itself only puts its parts together:
//
//	queue      the order in which sequences wait and run
//	cache      which pages can be found again, and in what order they are evicted; its saver keeps those on workers
//	states     which recurrent state each sequence has, and where it leaves snapshots of that for the cache
//	placement  which place gives a sequence its next pages
//	mover      copies a sequence's pages to another place
//	balancer   which sequences are on workers, when the controller sets their number
//	self       when an offloaded sequence guesses a token or has its guesses verified; its residents hold the pages for that
//
// Invariants:
//
//   - The core alone allocates and frees pages, in every place.
//   - A sequence that is in a step keeps the pages that the step uses until that reports on it, even if it has ended.
//   - Only Commit adds to a sequence's tokens, its stored count and the prefix cache. A row that follows its
//     sequence's end, or a row that failed, adds to none of them.
//   - Each cache group has spans of its own. They start at the page that the next row's window starts in.
//     Outside its spans, a sequence may keep the last window of a shared prefix, until a running one needs the room.
//   - A full page never changes, and is named by every token up to its last. Sequences
//     share such pages, in any place, and the pools keep them until they need the room.
//   - A recurrent state is never rewound. A sequence that goes back, or whose rows failed, starts from a snapshot or from nothing.
package core
