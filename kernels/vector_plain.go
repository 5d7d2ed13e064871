package kernels

import (
	"math"

	"github.com/nearkv/nearkv/internal/half"
	"github.com/nearkv/nearkv/internal/host"
)

// vectorKernels are the element-wise kernels. Those in assembly take whole
// vectors only, and leave the remainder to plainVector. Every slice is at least
// as long as the first.
type vectorKernels struct {
	moments    func(x []float32, shift float32) (sum, squares float32)
	normalize  func(dst, x, weight []float32, shift, scale float32)
	blend      func(dst, x, y []float32, a, b float32)
	rotate     func(low, high, cos, sin []float32)
	gate       func(dst, x, y []float32, a, b float32)
	max        func(x []float32, floor float32) float32
	exp2       func(dst, x []float32, shift, scale float32) (sum float32)
	toFloat16  func(dst []uint16, x []float32)
	toBFloat16 func(dst []uint16, x []float32) // only for pairedSteps
	// copyRoundable copies pairs of fp16 numbers, and clears the low bits of a NaN that has its top bit of fraction.
	// Rounded kernels would carry from those bits into the sign, and read zero. It is only for sets that round.
	copyRoundable func(dst, src []float32)
	// read takes whole groups of four cache lines, and prefetches distance bytes ahead.
	read func(x []float32, distance int) float32
	// prefetch asks for every cache line of x, and does not wait. A set may have none.
	prefetch func(x []float32)
	// losers returns how many leading weights, in eights, are at most 1/scale times the top 24 bits of
	// mix(counter - mixStep + index). A set may have none.
	losers func(weights []float32, counter uint64, scale float32) int
	// deltaRule is Set.DeltaRule for whole strips of deltaVectors vectors. The change is ofValue times
	// the value plus ofRecalled times key·matrix. A set may have none.
	deltaRule func(value, matrix, query, key []float32, stride int, ofValue, ofRecalled, decay, queryScale float32)
	// multiplyAdd returns, for an x of 1, the number of multiply-adds that it did.
	multiplyAdd func(steps int, x float32) float32
}

var plainVector = vectorKernels{
	multiplyAdd: plainMultiplyAdd,
	moments: func(x []float32, shift float32) (sum, squares float32) {
		for _, v := range x {
			sum += v
			squares += (v - shift) * (v - shift)
		}
		return sum, squares
	},
	normalize: func(dst, x, weight []float32, shift, scale float32) {
		for i := range dst {
			dst[i] = (x[i] - shift) * scale * weight[i]
		}
	},
	blend: func(dst, x, y []float32, a, b float32) {
		for i := range dst {
			dst[i] = a*x[i] + b*y[i]
		}
	},
	rotate: func(low, high, cos, sin []float32) {
		for i := range low {
			low[i], high[i] = low[i]*cos[i]-high[i]*sin[i], high[i]*cos[i]+low[i]*sin[i]
		}
	},
	gate: func(dst, x, y []float32, a, b float32) {
		for i := range dst {
			dst[i] = x[i] * y[i] / (1 + exp2(x[i]*(a+b*x[i]*x[i])))
		}
	},
	max: func(x []float32, floor float32) float32 {
		for _, v := range x {
			floor = max(floor, v)
		}
		return floor
	},
	exp2: func(dst, x []float32, shift, scale float32) float32 {
		var sum float64
		for i := range dst {
			dst[i] = exp2((x[i] - shift) * scale)
			sum += float64(dst[i])
		}
		return float32(sum)
	},
	toFloat16: func(dst []uint16, x []float32) {
		for i := range dst {
			dst[i] = half.ToFloat16(x[i])
		}
	},
	toBFloat16: func(dst []uint16, x []float32) {
		for i := range dst {
			dst[i] = half.ToBFloat16(x[i])
		}
	},
	copyRoundable: func(dst, src []float32) {
		const nan, negativeNaN = 0x7e00, 0xfe00
		to, from := host.View[uint16](dst), host.View[uint16](src)
		for i := range to {
			to[i] = min(uint16(min(int16(from[i]), nan)), negativeNaN)
		}
	},
	read: func(x []float32, _ int) float32 {
		var bits uint32
		for _, v := range x {
			bits |= math.Float32bits(v)
		}
		return math.Float32frombits(bits)
	},
}

func exp2(x float32) float32 { return float32(math.Exp(float64(x) * math.Ln2)) }
