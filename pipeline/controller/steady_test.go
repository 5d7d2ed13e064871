package controller

import (
	"math"
	"slices"
	"testing"

	"github.com/nearkv/nearkv/internal/step"
)

// On a device that is bound by arithmetic, a row costs about the same in any batch,
// and an error in the costs can make the smaller batch look cheaper.
func TestASmallerBatchIsNoReasonToOffload(t *testing.T) {
	wanted := func(workerSlowdown float64) int {
		layout := step.Uniform(step.Shape{Heads: 9, KVHeads: 3, HeadDim: 64}, 30)
		device := []float64{
			step.DeviceToken: 5e-8, step.DevicePair: 3e-8, step.DevicePage: 5e-6, step.DeviceHandOff: 5e-6,
			step.DeviceSample: 1e-6, step.DeviceHandOffByte: 2e-10, step.DeviceCopy: 1e-6,
		}
		for rows := 1.0; rows <= 512; rows *= 2 {
			device = append(device, max(15e-3, rows*1.3e-3))
		}
		device[step.DeviceDense+4] *= 0.75 // at 16 rows
		worker := []float64{step.WorkerCall: 5e-6, step.WorkerToken: 5e-8 * workerSlowdown, step.WorkerPair: 3e-8 * workerSlowdown, step.WorkerPage: 5e-6}
		c := New(&step.Setup{Layout: layout, MaxRows: 512, StreamPages: 64, DelayDepth: 1, Strategy: step.Auto, TPOT: step.NoTPOT},
			step.Costs{Device: device, Workers: [][]float64{worker}, Links: [][]float64{{step.LinkCall: 1e-6, step.LinkByte: 1e-12}}})
		demand := &step.Demand{Sequences: 32, Context: 700, Prompt: 512, Output: 512, DeviceTokens: 65_536, WorkerTokens: []int{1 << 20}}
		c.Expect(*demand)
		best, _ := c.search(demand)
		return best.Sequences
	}
	if fast, slow := wanted(1), wanted(70); fast < 16 || slow != 0 {
		t.Errorf("it wants %d sequences on a fast worker, and %d on a slow one", fast, slow)
	}
}

func TestMovesCostMoreOverASlowLink(t *testing.T) {
	moving := func(secondsPerByte float64) float64 {
		costs := oneWorker(6e-3, 1e-4)
		costs.Links[0][step.LinkByte] = secondsPerByte
		c := New(&step.Setup{Layout: smallLayout(), MaxRows: 512, DelayDepth: 1, Strategy: step.Auto, TPOT: step.NoTPOT}, costs)
		c.Expect(step.Demand{Sequences: 32, Context: 1000, Prompt: 512, Output: 512, DeviceTokens: 65_536, WorkerTokens: []int{1 << 20}})
		best, _ := c.search(&c.advice.Demand)
		return best.moving / float64(best.Sequences)
	}
	// A sequence's 23 MB go there and back.
	if near, far := moving(1e-12), moving(1e-9); !(near < 0.02 && far > 0.046) {
		t.Errorf("moving a sequence takes %.3f s through memory, and %.3f s at 1 GB/s", near, far)
	}
}

func TestALongSequenceThatStartsOnWorkersIsStriped(t *testing.T) {
	layout := step.Uniform(step.Shape{Heads: 1, KVHeads: 1, HeadDim: 64}, 1)
	table := step.Costs{Device: slices.Repeat([]float64{1}, step.DeviceDense+2)}
	for range 4 {
		table.Workers = append(table.Workers, []float64{step.WorkerCall: 1e-12, step.WorkerToken: 1, step.WorkerPair: 1, step.WorkerPage: 1})
		table.Links = append(table.Links, []float64{step.LinkCall: 1e-12, step.LinkByte: 1e-15})
	}
	for pool, want := range map[int]float64{1 << 10: 1 << 15, 1 << 20: 1 << 17} { // from the larger, it would move whole
		c := New(&step.Setup{Layout: layout}, table)
		c.steadyLoad(&step.Demand{Sequences: 1, Context: 1 << 17, DeviceTokens: pool, WorkerTokens: slices.Repeat([]int{1 << 18}, 4)}, 0, 0, 1, 0)
		var most float64
		for _, w := range c.draft.subBatches[0].workers {
			most = max(most, w.Tokens)
		}
		if most != want {
			t.Errorf("beside a pool of %d, a worker reads %v tokens, want %v", pool, most, want)
		}
	}
}

func TestRowsAreDividedSoThatWorkersFinishTogether(t *testing.T) {
	layout := step.Uniform(step.Shape{Heads: 1, KVHeads: 1, HeadDim: 64}, 1)
	table := step.Costs{Device: slices.Repeat([]float64{1}, step.DeviceDense+2)}
	// Full speed; half; full, but 5 rows' time away; too slow for one row; small; lost.
	for _, w := range [][2]float64{{1, 0}, {2, 0}, {1, 5}, {100, 0}, {1, 0}, {1, 0}} {
		table.Workers = append(table.Workers, []float64{step.WorkerCall: 1e-12, step.WorkerToken: w[0] / 100, step.WorkerPair: 1, step.WorkerPage: 1})
		table.Links = append(table.Links, []float64{step.LinkCall: w[1] + 1e-12, step.LinkByte: 1e-15})
	}
	got := New(&step.Setup{Layout: layout}, table).divide(&step.Demand{Context: 100, WorkerTokens: []int{1e6, 1e6, 1e6, 1e6, 300, 0}}, 48, 1)
	if want := []float64{20, 10, 15, 0, 3, 0}; !slices.EqualFunc(got, want, func(a, b float64) bool { return math.Abs(a-b) < 1e-3 }) {
		t.Errorf("got %v, want %v", got, want)
	}
}
