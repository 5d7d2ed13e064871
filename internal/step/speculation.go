package step

import (
	"math"
	"strings"
)

// This file is speculation. A draft is tokens that are guessed to come next. It is the tail of a chunk, in which every row is
// sampled. A draft token is accepted if it equals the draw at the row before it, so speculation changes only speed.

// MaxDraft bounds the tokens of a draft.
const MaxDraft = 32

// Drafters is a set of the sources of drafts.
type Drafters uint8

// The drafters.
const (
	NGram      Drafters = 1 << iota // what followed the last tokens earlier in the same sequence
	Self                            // the model itself, on the device, from the resident pages of an offloaded sequence
	DraftModel                      // a smaller model with the same tokenizer
	MTP                             // the checkpoint's own head for further tokens

	// Proposed is those that are a Proposer. An engine has at most one of them.
	Proposed = DraftModel | MTP
)

// Has reports whether the set has any of some drafters.
func (d Drafters) Has(some Drafters) bool { return d&some != 0 }

// String gives the names of --speculative-config's methods.
func (d Drafters) String() string {
	var names []string
	for i, name := range [...]string{"ngram", "self", "draft_model", "mtp"} {
		if d.Has(1 << i) {
			names = append(names, name)
		}
	}
	return strings.Join(names, ", ")
}

// Speculation is what may be drafted. The zero value is nothing.
type Speculation struct {
	Drafters             Drafters
	MaxTokens            int  // in a draft
	FixedLength          bool // every draft is as long as it can be, whether or not that pays
	LookupMin, LookupMax int  // the tokens that an n-gram must match, and beyond which no better match is looked for
	ResidentTokens       int  // of a sequence that drafts for itself; 0 lets its length decide
}

const (
	// MinResidentPages is room for the first page, a recent one, and those that a draft and the next may write.
	MinResidentPages = 5
	// By default one page in residentShare is resident, within these bounds. A sequence too short for the lower does not draft.
	residentShare, fewestResident, mostResident = 8, 8, 128
)

// ResidentPages returns how many pages of each group the device keeps for a sequence of so many tokens to draft from, or 0.
func (s *Speculation) ResidentPages(tokens int) int {
	pages := tokens / PageTokens / residentShare
	switch {
	case s.ResidentTokens > 0:
		return s.ResidentTokens / PageTokens
	case pages < fewestResident:
		return 0
	}
	return min(pages, mostResident)
}

// Yield returns the tokens that a draft is expected to give, if each is accepted with some probability once those before it are.
// One of them is the draw that follows the last accepted.
func Yield(acceptance float64, drafted int) float64 {
	tokens := 1.0
	for range drafted {
		tokens = 1 + acceptance*tokens
	}
	return tokens
}

// Repeats returns the rows that such a draft is expected to add to the next chunk of a sequence with a recurrent state:
// the accepted tokens, unless all are.
func Repeats(acceptance float64, drafted int) float64 {
	return Yield(acceptance, drafted) - 1 - float64(drafted)*math.Pow(acceptance, float64(drafted))
}

// Draft is the part that a chunk has in speculation.
type Draft struct {
	// Tokens is how many of the chunk's last tokens are guesses, which it verifies.
	Tokens int
	// Steered says how the token after each of those is drawn. If it is empty, the chunk's Sampling does.
	Steered []Sampling
	// Guess is, from 1, the token of a draft that the chunk's last row guesses, from resident pages alone. Otherwise it is 0.
	Guess int

	// Resident is set if the sequence drafts for itself, and this chunk is no guess. It has the device's spans and
	// the resident pages, in all of which the rows are stored. The step adds to Weights the attention that each page draws.
	Resident []Span
	Weights  []float32 // [page of the sequence]

	// These are for the controller.
	Drafter    Drafters
	Acceptance float64
}

// Offer is a draft that a chunk which decodes could verify.
type Offer struct {
	Chunk, Tokens int
	Acceptance    float64   // as measured
	Proposal      *Proposal // nil unless a Proposer has to compute the draft
}

// SelfDemand describes the offloaded sequences that could draft for themselves.
type SelfDemand struct {
	Sequences  int
	Context    float64 // their mean tokens
	OnDevice   float64 // the mean share of those that the device attends, as with a shared prefix
	Acceptance float64 // their mean, or without any, that of a newcomer
	Others     int     // sequences on workers that could not
	Own        int     // sequences on the device
}

// AcceptanceLevels is the number of steps in which advice tells rates of acceptance apart.
const AcceptanceLevels = 32

// SelfAdvice is the controller's answer to a SelfDemand. The zero value has nobody draft.
type SelfAdvice struct {
	Sequences int     // that may have resident pages
	Worthy    float64 // the least acceptance at which a sequence is given them
	// Together says that all drafts are verified in one step, so that the others have no hand-off.
	// Otherwise they take turns, so that the workers always have some.
	Together bool
	Lengths  [AcceptanceLevels + 1]uint8 // of a draft, by acceptance
}

// Length returns how many tokens a sequence should draft.
func (a *SelfAdvice) Length(acceptance float64) int {
	return int(a.Lengths[int(acceptance*AcceptanceLevels+0.5)])
}

// DraftStats counts the drafts that were verified.
type DraftStats struct {
	Drafts, Tokens uint64
	Accepted       [MaxDraft]uint64 // [position in a draft]
}
