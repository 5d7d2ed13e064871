package kernels

import (
	"unsafe"

	"github.com/nearkv/nearkv/internal/host"
	"github.com/nearkv/nearkv/internal/step"
)

// e4m3Shrink is how many times too small E4M3 is when assembly has widened it through fp16, whose exponent has a bit more.
const e4m3Shrink = 0x1p8

// float8Kernels work on blocks of one FP8 format.
type float8Kernels struct {
	format  step.KVFormat
	dims    int            // the head size is a multiple of this
	attend  []attendKernel // [rows-1]
	widened widenedKernels // may be empty
	shrink  float32        // attend reads numbers so many times too small
	// rounded is as many kernels, if the set can look FP8 up as bfloat16. That is exact, so they round only queries and weights.
	rounded []attendKernel
	round   func(dst []byte, x []float32) // a multiple of dims numbers
}

// float8For returns the fastest kernels that take a shape.
func (s *Set) float8For(shape *step.Shape) float8Kernels {
	for _, k := range s.float8 {
		if k.format == shape.Format && shape.HeadDim%k.dims == 0 {
			return k
		}
	}
	return plainFloat8(shape.Format)
}

func plainFloat8(format step.KVFormat) float8Kernels {
	f := format.Float8()
	widen := func(block *uint16, i int) float32 { return f.Widen(*(*byte)(unsafe.Add(unsafe.Pointer(block), i))) }
	return float8Kernels{format: format, dims: 1, attend: byRows(8, plainAttendWith(widen)), shrink: 1, round: func(dst []byte, x []float32) {
		for i := range dst {
			dst[i] = f.Round(x[i])
		}
	}}
}

// float8Format is float16Format with a byte for each number.
type float8Format struct {
	float16Format
	float8Kernels
	key []byte // [dim]
}

func (f *float8Format) exact() (r reader, scratch int) {
	packQuery := func(tile []float32, row, height int, query []float32, scale float32) {
		f.packQuery(tile, row, height, query, scale*f.shrink)
	}
	r = reader{kernels: f.attend, packQuery: packQuery, valueScale: f.shrink}
	scratch = r.widen(f.widened, len(f.key))
	return r, scratch
}

func (f *float8Format) store(block []uint16, first, tokens int, rows step.Rows, keyCol, valueCol int) {
	dim, codes := len(f.key), host.View[byte](block)
	for token := first; token < first+tokens; token++ {
		row := rows.Row(token - first)
		f.float8Kernels.round(f.key, row[keyCol:][:dim])
		for d, code := range f.key {
			codes[d*step.PageTokens+token] = code
		}
		f.float8Kernels.round(codes[(step.PageTokens+token)*dim:][:dim], row[valueCol:][:dim])
	}
}
