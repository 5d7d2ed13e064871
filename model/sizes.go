package model

import (
	"cmp"
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"

	"github.com/nearkv/nearkv/device"
	"github.com/nearkv/nearkv/internal/host"
	"github.com/nearkv/nearkv/internal/quant"
	"github.com/nearkv/nearkv/internal/step"
	"github.com/nearkv/nearkv/model/checkpoint"
	"github.com/nearkv/nearkv/model/weights"
	"github.com/nearkv/nearkv/model/wrapper"
)

// MatrixBytes returns the size of a model's matrices on a device, which keeps those that are not quantised in the given format.
func MatrixBytes(w *Weights, dtype step.DType) int64 {
	quantised := w.AllQuantised()
	return quantised.Bytes + (w.Parameters-quantised.Parameters)*int64(dtype.Bytes())
}

// StepBytes returns what a step of so many rows reads of those: the layers and the head. The embedding counts
// only if it is also the head, and experts count as Routing.ShareRead says.
func StepBytes(c *Config, w *Weights, dtype step.DType, rows int) (bytes int64) {
	var experts int64
	for _, t := range w.Tensors {
		size := quant.Bytes(t.Values, dtype)
		switch {
		case wrapper.IsMTP(t.Name):
		case t.Kind == weights.Expert:
			experts += size
		case t.Layout == weights.Vector, t.Kind == weights.LayerTable:
		case t.Kind != weights.Table || isHead(&c.Config, t.Tensor):
			bytes += size
		}
	}
	if experts > 0 {
		bytes += int64(math.Round(float64(experts) * c.routing().ShareRead(rows)))
	}
	return bytes
}

// Activity says how much of a model with experts or per-layer embeddings a token uses, as in "3.35 of 30.5 billion parameters are active". It is "" for any other.
func (w *Weights) Activity() string {
	if w.IdleParameters == 0 {
		return ""
	}
	return fmt.Sprintf("%.3g of %.3g billion parameters are active", float64(w.Parameters-w.IdleParameters)/1e9, float64(w.Parameters)/1e9)
}

// WorkingBytes estimates what a device needs beside the weights, of the given size, and the KV.
func WorkingBytes(c *Config, rows, sequences int, weightBytes int64) int64 {
	const reserveBytes = 512 << 20 // for graphs, the kernels that a library loads late, and scratch
	rowCols, counted := 2*(c.Hidden+c.Layers*c.LayerInput)+c.scratchCols, map[[3]int]bool{}
	for _, a := range c.Attention {
		if widths := handOffWidths(&a.Shape); !counted[widths] {
			counted[widths] = true
			rowCols += 3 * (a.Heads + a.KVHeads) * a.HeadDim
		}
	}
	expanded := min(device.MaxExpandedBytes, 2*Dummy(c, 0).AllQuantised().Parameters)
	return 4*(int64(rows)*int64(rowCols)+2*int64(sequences)*int64(c.Vocab)) + expanded + min(reserveBytes, weightBytes)
}

// Quantisation gives each encoding's share of the parameters, as in "Q4_K 68% + Q6_K 32%", or "" if there is none.
// Results and saved calibrations are told apart by it.
func (w *Weights) Quantisation() string {
	encodings := slices.SortedFunc(maps.Keys(w.Quantised), func(a, b quant.Encoding) int {
		return cmp.Or(cmp.Compare(w.Quantised[b].Parameters, w.Quantised[a].Parameters), cmp.Compare(a.String(), b.String()))
	})
	var shares []string
	for _, e := range encodings {
		shares = append(shares, fmt.Sprintf("%v %.0f%%", e, 100*float64(w.Quantised[e].Parameters)/float64(w.Parameters)))
	}
	return strings.Join(shares, " + ")
}

// WouldFit says in which smaller formats a model's weights would take less than the given room. It returns "" if there is none.
func WouldFit(c *Config, dtype step.DType, roomBytes int64) string {
	roomBytes = min(roomBytes, MatrixBytes(Dummy(c, 0), dtype))
	var ways []string
	try := func(way string, smaller Config) bool {
		size := MatrixBytes(Dummy(&smaller, 0), dtype)
		if size < roomBytes {
			ways = append(ways, host.FormatBytes(size)+" "+way)
		}
		return size < roomBytes
	}
	smaller := *c
	if q, err := c.Quantisation.WithFlag("fp8"); err == nil && q.Method == checkpoint.FP8AtLoad {
		smaller.Quantisation = q
		try("with --quantization fp8", smaller)
	}
	for _, smaller.mix = range []mix{"Q4_K_M", "Q3_K_M", "Q2_K"} {
		if try("as a GGUF file in "+string(smaller.mix), smaller) {
			break
		}
	}
	if len(ways) == 0 {
		return ""
	}
	return "the weights would fit in " + strings.Join(ways, ", or in ")
}
