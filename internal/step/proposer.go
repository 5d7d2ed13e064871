package step

import "time"

// Proposer is a drafter that has to compute its drafts, such as a second model. The loop runs it once the controller has chosen their lengths,
// while no step runs. All its methods are called from the loop's goroutine.
type Proposer interface {
	// Capacity returns the most tokens that it could draft for a sequence of so many, and how many of those it has yet to read. It changes nothing.
	Capacity(id SequenceID, tokens int) (draft, unread int)
	// Costs returns its times, as they were last measured.
	Costs() ProposerCosts
	// Propose writes lengths[i] tokens to the draft of each offer that has a Proposal, or lowers that length, even to 0.
	// It runs without the engine's lock. An error means that the device is unusable.
	Propose(offers []Offer, lengths []int) (took time.Duration, err error)
	// Forget frees whatever it keeps for a sequence that has ended or was preempted.
	Forget(SequenceID)
}

// Proposal is a sequence that decodes, as a Proposer sees it. Only Draft and Steered are to be written.
type Proposal struct {
	Sequence SequenceID
	Tokens   []Token   // the prompt and the output. They only ever grow, and the draft follows the last
	Limit    int       // the most that there will be
	Sampling *Sampling // of the draft's first token. With the same seed and positions, a drafter's draws tend to equal the model's
	Draft    []Token

	Guide   Guide      // may be nil
	Steered []Sampling // [draft token], with a guide: room for SteerDraft

	// These are for the controller.
	Unread    int     // as Capacity gave it
	Remaining float64 // tokens that it is likely to generate still
}

// ProposerCosts is a Proposer's times, in seconds. A draft of n tokens takes n passes, which all sequences share.
type ProposerCosts struct {
	Pass, Row, Token float64 // for a pass; for each of its rows; for each token that such a row attends to
	ReadRow, Pair    float64 // for an unread token; for each earlier token that it attends to
}

// Drafting returns what a draft adds to the time of the passes.
func (c *ProposerCosts) Drafting(p *Proposal, tokens int) float64 {
	return float64(tokens) * (c.Row + c.Token*float64(len(p.Tokens)))
}

// Reading returns the time to catch up on a sequence.
func (c *ProposerCosts) Reading(p *Proposal) float64 {
	rows := float64(max(0, p.Unread-1)) // the last is the draft's first row
	return rows * (c.ReadRow + c.Pair*(float64(len(p.Tokens))-rows/2))
}
