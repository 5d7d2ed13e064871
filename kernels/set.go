package kernels

import (
	"github.com/nearkv/nearkv/internal/host"
	"github.com/nearkv/nearkv/internal/step"
)

// Set is the kernels of one instruction set.
type Set struct {
	isa     host.ISA
	lanes   int             // float32 values in a vector
	attend  []attendKernel  // [rows-1]
	widened widenedKernels  // may be empty
	rounded []attendKernel  // as many, if the set has bfloat16 dot products
	matMul  [3]matMulFormat // [step.DType]
	packed  packedKernels
	int8    int8Kernels
	float8  []float8Kernels // fastest first
	summary summaryKernels
	vectorKernels
	// prefetchesNear is for Zen 2, where a short distance makes a product of one or two rows up to 1.2 times as fast.
	prefetchesNear bool
}

// For returns the kernels of an instruction set from host.ISAs.
func For(isa host.ISA) *Set {
	if set := assembly(isa); set != nil {
		return set
	}
	return &plain
}

// ISA returns the set's instruction set.
func (s *Set) ISA() host.ISA { return s.isa }

var plain = Set{
	isa:    host.PlainGo,
	lanes:  8,
	attend: byRows(8, plainAttend),
	matMul: [3]matMulFormat{
		step.Float32:  {kernels: byRows(8, plainMatMul(step.Float32))},
		step.Float16:  {kernels: byRows(8, plainMatMul(step.Float16))},
		step.BFloat16: {kernels: byRows(8, plainMatMul(step.BFloat16))},
	},
	packed:        plainPacked(byRows(8, plainMatMul(step.Float32))),
	int8:          plainInt8,
	summary:       plainSummary,
	vectorKernels: plainVector,
}

func byRows[Kernel any](maxRows int, kernel func(rows int) Kernel) []Kernel {
	kernels := make([]Kernel, maxRows)
	for i := range kernels {
		kernels[i] = kernel(i + 1)
	}
	return kernels
}

// tiling divides rows into tiles whose heights differ by at most one, since a
// short last tile would run far below the others' speed.
type tiling struct{ count, height, taller int }

func tile(rows, maxHeight int) tiling {
	count := max(1, ceilDiv(rows, maxHeight))
	return tiling{count: count, height: rows / count, taller: rows % count}
}

// rows returns the first row of tile i, and its height.
func (t tiling) rows(i int) (first, height int) {
	if i < t.taller {
		return i * (t.height + 1), t.height + 1
	}
	return i*t.height + t.taller, t.height
}

const cacheLineBytes = 64

func ceilDiv(a, b int) int { return (a + b - 1) / b }

// aligned returns n float32 values that start on a cache line. Go's allocator
// aligns a block whose size is a power of two to that size, or to 8 KiB.
func aligned(n int) []float32 {
	size := cacheLineBytes / 4
	for size < n {
		size *= 2
	}
	return make([]float32, n, size)
}
