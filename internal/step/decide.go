package step

// This file is what the scheduler's core and the controller tell each other, in the order of a step.

// Demand is the load that placement has to serve, in the steady state.
type Demand struct {
	Sequences      int     // that could run at once
	Flex           int     // of those, the ones to which the latency target does not apply
	Prompt, Output float64 // tokens that a typical one computes
	Context        float64 // its tokens now
	Shared         float64 // the part of those, from 0 to 1, that takes no memory because others have it too
	// Tokens that the pools hold.
	DeviceTokens int
	WorkerTokens []int
	Self         SelfDemand
}

// StripePages is how many pages of a sequence go to one worker before the next has its turn, so that
// all of them attend to a long context at once. A stripe takes a worker far longer than a call does.
const StripePages = 128

// Advice is the controller's answer to a Demand.
type Advice struct {
	Demand Demand
	Quota  Quota
	Avoid  []Place // workers that wait for their cores, and whose sequences should go to the others
	// FillsSteps says that prompts are not to be spread over more steps than they need, since each such step copies the experts.
	FillsSteps bool
	Self       SelfAdvice
}

// Quota is how many sequences the workers should hold.
type Quota struct {
	Sequences int
	FlexOnly  bool // any other would miss the latency target there
	// KeepsRoom says that the device should have room for the resident pages of them all, and so hold fewer sequences of its own.
	KeepsRoom bool
}

// Waiter is a request that the device has no room for, and a worker has.
type Waiter struct {
	Prompt, Output      float64 // tokens that it has, and is likely to generate
	Worker              Place
	OnDevice, OnWorkers int // the running sequences
	Standstill          int // steps since a request last started in its turn
}

// Hit is a newcomer's cached prefix, of which some pages are only on workers.
type Hit struct {
	Tokens, Local     int     // in the prefix, and before the first such page
	WorkerPages       []int   // [worker]: how many of those it has, counting one page in all groups as one
	New               int     // tokens after the prefix
	Output            float64 // tokens that it is likely to generate
	MayFetch, MayStay bool    // at least one is set
}

// Reuse is what becomes of a hit's pages on workers.
type Reuse uint8

// The ways to use a hit.
const (
	Stay      Reuse = iota // they are attended where they lie
	Fetch                  // they are copied to the device
	Recompute              // the hit ends before them
)

// Work is what can run in a step, before it is decided how.
type Work struct {
	Chunks                []Chunk
	Moves, Saves, Fetches []Move

	Offers    []Offer
	SpareRows int           // that drafts may add to the chunks
	Proposer  ProposerCosts // if any offer has a Proposal

	// What its newcomers cost and gain, for the controller's budgets.
	BypassSeconds float64 // that those which bypassed the queue cost the others
	SparedSeconds float64 // by their hits on workers
	MissedTokens  int     // that they compute again, because those were not saved
}

// Decision says how some Work is to run, and why.
type Decision struct {
	Strategy       Strategy
	Assignments    []Assignment // [chunk]; empty if all run in the first sub-batch
	Probe, Stalled bool         // as in a Plan
	Guesses        bool         // some row guesses a token of a draft, and so needs its worker only later

	// Predicted has the seconds of each strategy's best step, and Rows that step's
	// rows. Both are 0 for a strategy that was not a candidate.
	Predicted, Rows [Strategies]float64
	Reason          string
}

// Assignment says how a chunk runs.
type Assignment uint8

// The assignments.
const (
	RunsFirst    Assignment = iota // in the first sub-batch
	RunsSecond                     // in the second, or as a delayed row
	RunsStreamed                   // in the first, with its spans on workers attended on the device
	SitsOut
)

// Policy takes the place of the controller's own choices. See scheduler.Policy.
type Policy interface {
	Offload(Demand) int
	Strategy(Mix) Strategy
}

// Mix is the rows of some Work, as a Policy sees them.
type Mix struct {
	PrefillRows                int
	DeviceRows, WorkerRows     int
	DeviceTokens, WorkerTokens int
}
