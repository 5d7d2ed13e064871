package scheduler

import "github.com/nearkv/nearkv/internal/step"

// Policy decides placement and strategy, in place of --strategy auto. It changes speed, and never an answer.
// Its methods run on the engine's loop, one at a time: they must not block or call the engine.
type Policy interface {
	// Offload returns how many sequences should have their KV on workers, from none to all of them. It is called
	// before every step. The engine places newcomers, and moves a few sequences a step, to come near that number.
	// A sequence that is larger than the device's pool, or whose cached prefix is on a worker, may run there regardless.
	Offload(Demand) int
	// Strategy says how a step runs. It is called when a row that decodes has KV on a worker, unless delayed rows are under way.
	Strategy(Mix) Strategy
}

// Demand is the load that placement has to serve.
type Demand struct {
	Sequences      int     // that could run at once
	Flex           int     // of those, the ones to which the latency target does not apply
	Prompt, Output float64 // tokens that a typical one computes
	Context        float64 // its tokens now
	Shared         float64 // the part of those, from 0 to 1, that takes no memory because others have it too
	DeviceTokens   int     // that the device's pool holds
	WorkerTokens   []int   // likewise, or 0 for a worker that is down or stalled; only to be read, and only during the call
}

// Mix is the rows that can run in one step.
type Mix struct {
	PrefillRows                int
	DeviceRows, WorkerRows     int // that decode: with all their KV on the device, and the others
	DeviceTokens, WorkerTokens int // of context that those read, in each place
}

// Strategy is one of the values of --strategy. The zero value is Auto.
type Strategy struct {
	chosen   bool
	strategy step.Strategy
}

// The strategies. One that cannot apply to a step gives way to Serial.
var (
	Auto       = Strategy{}                   // whichever the cost model predicts is best
	GPUOnly    = Strategy{true, step.GPUOnly} // the rows on workers sit the step out, unless one is overdue or no other can run
	Serial     = Strategy{true, step.Serial}
	Symmetric  = Strategy{true, step.Symmetric}
	Asymmetric = Strategy{true, step.Asymmetric}
	Delayed    = Strategy{true, step.Delayed}
	Stream     = Strategy{true, step.Stream}
)

// controllerPolicy is a Policy in the controller's types.
type controllerPolicy struct{ Policy }

func (p controllerPolicy) Offload(d step.Demand) int {
	return p.Policy.Offload(Demand{
		Sequences: d.Sequences, Flex: d.Flex, Prompt: d.Prompt, Output: d.Output, Context: d.Context, Shared: d.Shared,
		DeviceTokens: d.DeviceTokens, WorkerTokens: d.WorkerTokens,
	})
}

func (p controllerPolicy) Strategy(m step.Mix) step.Strategy {
	if s := p.Policy.Strategy(Mix(m)); s.chosen {
		return s.strategy
	}
	return step.Auto
}
