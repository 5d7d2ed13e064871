package model

import (
	"cmp"
	"slices"
	"strconv"

	"github.com/nearkv/nearkv/internal/quant"
	"github.com/nearkv/nearkv/internal/step"
	"github.com/nearkv/nearkv/model/weights"
	"github.com/nearkv/nearkv/model/wrapper"
)

// Split divides a model's matrices between a device and the host, which has the experts of the first layers.
type Split struct {
	Layers      int // those first layers, up to the last that has experts
	Mixtures    int // those of them that have experts
	HostBytes   int64
	DeviceBytes int64 // with room for one layer's experts, if they are streamed
	Streamed    bool
}

// HostMemoryBytes is HostBytes, twice if they are streamed: the host's kernels and a GPU's each read a layout of their own.
func (s Split) HostMemoryBytes() int64 {
	if s.Streamed {
		return 2 * s.HostBytes
	}
	return s.HostBytes
}

// Splits returns the split at each number of layers, from none to all.
func Splits(c *Config, w *Weights, dtype step.DType, streamed bool) []Split {
	experts := make([]int64, c.Layers)
	for _, t := range w.Tensors {
		if t.Kind == weights.Expert && !wrapper.IsMTP(t.Name) { // an MTP head's stay on the device
			layer, _ := strconv.Atoi(inLayer.FindStringSubmatch(t.Name)[1])
			experts[layer] += quant.Bytes(t.Values, dtype)
		}
	}
	all := MatrixBytes(w, dtype)
	s := Split{DeviceBytes: all}
	splits := []Split{s}
	for layer, bytes := range experts {
		if bytes > 0 {
			s.Layers = layer + 1
			s.Mixtures++
			s.HostBytes += bytes
			s.DeviceBytes, s.Streamed = all-s.HostBytes, streamed
			if streamed {
				s.DeviceBytes += slices.Max(experts[:s.Layers])
			}
		}
		splits = append(splits, s)
	}
	return splits
}

// spareKVTokens is the KV that Fit makes room for, once experts have to go to the host anyway.
const spareKVTokens = 16384

// Fit returns the first split that fits a device's room for weights and KV, or else the last. kvTokens is 0 if the pool takes what is left.
func Fit(splits []Split, roomBytes int64, layout *step.Layout, kvTokens int) Split {
	fits := func(s Split, tokens int) bool {
		return s.DeviceBytes+int64(layout.PoolPages(max(step.PageTokens, tokens)))*layout.PageBytes() <= roomBytes
	}
	if fits(splits[0], kvTokens) {
		return splits[0]
	}
	for _, s := range splits {
		if fits(s, cmp.Or(kvTokens, spareKVTokens)) {
			return s
		}
	}
	return splits[len(splits)-1]
}
