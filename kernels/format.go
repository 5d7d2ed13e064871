package kernels

import "github.com/nearkv/nearkv/internal/step"

// blockFormat is all that attention knows of how a block is stored, beside its
// size, which is Shape.BlockElems. It holds one thread's scratch.
type blockFormat interface {
	// exact returns the reader that does not round to bfloat16, and the float32 scratch that its kernels need.
	exact() (r reader, scratch int)
	// store writes tokens from first on, whose keys and values start at the given
	// columns of rows. The block's earlier tokens stay, and its later ones are void.
	store(block []uint16, first, tokens int, rows step.Rows, keyCol, valueCol int)
}

func (s *Set) blockFormat(shape *step.Shape) blockFormat {
	halves := float16Format{set: s, rounds: s.rounds(shape), halves: make([]uint16, shape.HeadDim)}
	if shape.Format == step.KVInt8 {
		return &int8Format{int8Kernels: s.int8For(shape.HeadDim), float16: halves, whole: make([]uint16, 2*step.PageTokens*shape.HeadDim)}
	}
	if shape.Format.Float8() != nil {
		return &float8Format{float16Format: halves, float8Kernels: s.float8For(shape), key: make([]byte, shape.HeadDim)}
	}
	return &halves
}

// float16Format is the layout that step.Shape describes. Its tiles of queries are [dim][rows].
type float16Format struct {
	set    *Set
	rounds bool     // rounded kernels may read the blocks
	halves []uint16 // [dim]
}

func (f *float16Format) exact() (r reader, scratch int) {
	r = reader{kernels: f.set.attend, packQuery: f.packQuery, valueScale: 1}
	dim := len(f.halves)
	if dim%16 != 0 {
		r.kernels = plain.attend
	}
	scratch = r.widen(f.set.widened, dim)
	return r, scratch
}

func (f *float16Format) packQuery(tile []float32, row, height int, query []float32, scale float32) {
	if height == 1 {
		f.set.Blend(tile[:len(query)], query, query, scale, 0)
		return
	}
	for d, x := range query {
		tile[d*height+row] = x * scale
	}
}

func (f *float16Format) store(block []uint16, first, tokens int, rows step.Rows, keyCol, valueCol int) {
	dim := len(f.halves)
	for token := first; token < first+tokens; token++ {
		row := rows.Row(token - first)
		f.round(f.halves, row[keyCol:])
		for d, key := range f.halves {
			block[d*step.PageTokens+token] = key
		}
		f.round(block[(step.PageTokens+token)*dim:][:dim], row[valueCol:])
	}
}

func (f *float16Format) round(dst []uint16, x []float32) {
	x = x[:len(dst)]
	n := f.set.whole(len(dst))
	f.set.toFloat16(dst[:n], x)
	plainVector.toFloat16(dst[n:], x[n:])
	if f.rounds {
		f.set.storeRoundable(dst, dst)
	}
}
