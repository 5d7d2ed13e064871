// Package attend spreads the attention of one place over threads. The CPU
// device and the workers both use it.
//
// Once a step, Plan cuts the queries into pieces of bounded cost, counted in
// context tokens. A long sequence becomes several pieces, whose results merge
// exactly through their log-sum-exp. Pages that several queries have in common
// become pieces of their own, which read them once for all those rows. Once a
// layer, the phases run in order, and the tasks of each phase run in parallel.
//
// On a worker, a last phase finds the share of attention that each page got, for the queries that ask.
// With sparse attention, three phases before the pieces score pages by their summaries, and choose those that each
// row reads for each KV head. A piece then reads the chosen pages as if they followed each other.
//
// It is not part of the stable API, and may change.
package attend
