package core

import "github.com/nearkv/nearkv/internal/step"

// Config is what the core's decisions depend on, beside its pools.
type Config struct {
	Layout           *step.Layout
	SparseLayout     *step.Layout // the workers', if their attention is sparse
	MaxSeqs, MaxRows int
	States           int // recurrent states on the device: none, or with Caches at least 2. No layer may then have a window
	Mode             Mode
	Ratio            float64 // with ByRatio, the share of decode attention to run on workers
	Staggers         bool    // requests of known length start on a load-stabilising schedule
	Caches           bool    // full pages outlive their sequences, as the prefix cache
	Relays           bool    // the device has a stream buffer, through which pages can pass from worker to worker
	EOS              []step.Token
	Speculation      step.Speculation
	AssumedMatch     *AssumedMatch // nil unless the device is simulated
}

// Mode says which sequences have their KV on workers.
type Mode uint8

// The modes of placement.
const (
	ByRatio    Mode = iota // as many as it takes to reach Config.Ratio
	ByQuota                // as many as the controller advises
	ByOverflow             // whichever the device has no room for, whether or not that pays
)

const (
	// minSampled lets a prompt be scored in useful chunks, however few sequences may run.
	minSampled = 64
	// Beyond draftRows, a step is bound by arithmetic, and room for more drafts' logits would be wasted.
	draftRows = 256
)

// MaxSampled returns the most rows of a step whose logits are computed.
func (c *Config) MaxSampled() int {
	return min(max(c.MaxSeqs, minSampled, min(c.MaxSeqs*(1+c.Speculation.MaxTokens), draftRows)), c.MaxRows)
}

// Advisor is the controller's cost model, as the core sees it. Asking it changes nothing:
// what the core then does reaches the controller in the step's Work.
type Advisor interface {
	// Attending returns the time that a worker takes for rows that decode.
	Attending(worker step.Place, rows, tokens float64) (seconds float64)
	// Swaps reports whether moving so many pages of every group to a worker and back is quicker than recomputing them.
	Swaps(pages int, worker step.Place) bool
	// Bypasses reports whether a request may start ahead of the queue, and what that costs the others.
	Bypasses(step.Waiter) (seconds float64, ok bool)
	// Reuse chooses what becomes of a hit's pages on workers, and says how much time they spare.
	Reuse(step.Hit) (reuse step.Reuse, sparedSeconds float64)
	// Saves reports whether the cached pages that some work evicts from the device should go to the workers.
	Saves(*step.Work) bool
}

// AssumedMatch takes the place of the search for n-grams where tokens mean nothing. Every sequence's draft repeats one token.
type AssumedMatch struct {
	Token      step.Token
	Acceptance float64
}
