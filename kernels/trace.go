package kernels

import (
	"math"

	"github.com/nearkv/nearkv/internal/step"
)

// RunningSum is one head's sum of 2^score over the pages so far, which is Sum * 2^Reference.
type RunningSum struct{ Sum, Reference float32 }

// Trace asks for the running sums of one row, from whose differences follows the share of each page.
type Trace struct {
	Row  int          // in the piece
	Sums []RunningSum // [page that the piece reads][head]; a piece writes its own heads
}

// Trace has the next piece fill in the traces.
func (a *Attention) Trace(traces []Trace) { a.traces = traces }

// trace records the states after a piece's nth page.
func (a *Attention) trace(piece *step.Piece, n int) {
	group, size := a.shape.QueriesPerKV(), stateValues+a.shape.HeadDim
	shift := float32(a.reader.logSumScale * math.Log2E)
	for _, t := range a.traces {
		sums := t.Sums[n*a.shape.Heads+piece.KVHead*group:]
		for head := range piece.KVHeads {
			states := a.state[(head*piece.Rows+t.Row)*group*size:]
			for v := range group {
				s := (*[stateMax + 1]float32)(states[v*size:])
				sum := (s[0] + s[1] + (s[2] + s[3])) + (s[4] + s[5] + (s[6] + s[7]))
				if a.set.lanes > 8 {
					sum += (s[8] + s[9] + (s[10] + s[11])) + (s[12] + s[13] + (s[14] + s[15]))
				}
				sums[head*group+v] = RunningSum{sum, s[stateMax] + shift}
			}
		}
	}
}
