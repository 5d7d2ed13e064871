package main

import (
	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// These AVX2 kernels are for a whole block that several tiles read. The first tile keeps the numbers that
// it widens to float32, and the others read that copy: on Zen 2, widening fp16 takes an eighth of a tile's time.
//
// The copy follows the scores. It is in strips of two vectors, in the order in which
// they are read: keys as [token/16][dim][16], and then values as [dim/16][token][16].
const (
	stripBytes = 64
	copyOffset = 6 * scoreBytes
)

// The heights of the tiles that write the copy, and that read it.
var (
	wideningRows = []int{4, 5, 6}
	widenedRows  = []int{3, 5, 6}
)

// widenedCopy returns the address of the copy.
func widenedCopy() reg.Register {
	address := arg("scores")
	ADDQ(U32(copyOffset), address)
	return address
}

// widenedKernel is an attendKernel under construction, whose head size is a multiple of 32.
type widenedKernel struct {
	tile
	prefetch prefetcher
	copy     reg.Register
}

// attendWidening emits a kernel that writes the copy, and attendWidened one that reads it.
func attendWidening(name string, rows int) {
	attendCopy(name, tile{isa: avx2, weight: f16, rows: rows, vecs: 2})
}

func attendWidened(name string, rows int) {
	t := tile{isa: avx2, weight: f32, rows: rows, vecs: 2}
	if rows == 3 { // with six sums, it would wait for each multiply-add
		t.vecs = 4
	}
	attendCopy(name, t)
}

func attendCopy(name string, t tile) {
	TEXT(name, NOSPLIT, attendSignature)
	k := widenedKernel{t, prefetcher{arg("ahead"), arg("pace"), 1}, widenedCopy()}
	Comment("Scores")
	k.scores()
	Comment("Online softmax")
	k.softmax(k.rows, false)
	Comment("Weighted values")
	k.values()
	finish()
}

func (k widenedKernel) scores() {
	const keyBytes = 2 * pageTokens
	block, strip := arg("block"), arg("dim")
	SHLQ(U8(6), strip)
	k.overScores(block, 2, func() {
		k.zero()
		q, keys := arg("q"), copyOf(block)
		k.overStrips(arg("dim"), strip, func(i, row int) Mem { return at(q, 4*(i*k.rows+row)) }, func(i int) Mem { return at(keys, i*keyBytes) }, func() {
			ADDQ(U32(4*unroll*k.rows), q)
			if k.weight == f16 {
				ADDQ(U32(unroll*keyBytes), keys)
			}
		})
	})
}

func (k widenedKernel) values() {
	overValues([]tile{k.tile}, 2, func(_ tile, values, valueBytes reg.Register) {
		weights := arg("scores")
		token := func(i int) Mem {
			if i == 2 {
				LEAQ(Mem{Base: values, Index: valueBytes, Scale: 2}, values)
			}
			if i%2 == 0 {
				return at(values, 0)
			}
			return Mem{Base: values, Index: valueBytes, Scale: 1}
		}
		k.overStrips(copyOf(U32(pageTokens)), copyOf(U32(pageTokens*stripBytes)), func(i, row int) Mem { return at(weights, row*scoreBytes+4*i) }, token, func() {
			ADDQ(U8(4*unroll), weights)
			if k.weight == f16 {
				LEAQ(Mem{Base: values, Index: valueBytes, Scale: 2}, values)
			}
		})
	})
}

// overStrips adds so many steps to the tile, and moves the copy past their strips, each of strip bytes. In each turn of
// the loop, step i multiplies the scalars at a(i, row) by the fp16 at b(i) or by its copy, and then next moves both on.
func (k widenedKernel) overStrips(steps, strip reg.Register, a func(i, row int) Mem, b func(i int) Mem, next func()) {
	countDown(steps, unroll, func() {
		for i := range unroll {
			k.prefetch.step(tile{isa: k.isa, weight: f16, vecs: k.vecs}, i) // as if it read fp16
			scalars, copied := func(row int) Mem { return a(i, row) }, at(k.copy, i*stripBytes)
			switch {
			case k.weight == f16:
				k.step(scalars, b(i))
				for vec := range k.vecs {
					VMOVUPS(k.v(k.loaded(vec)), copied.Offset(vec*k.bytes()))
				}
			case k.vecs == 2:
				k.step(scalars, copied)
			default:
				k.stepTwoStrips(scalars, copied, copied.Idx(strip, 1))
			}
		}
		ADDQ(U32(unroll*stripBytes), k.copy)
		next()
	})
	if k.vecs == 4 {
		ADDQ(strip, k.copy)
	}
}

// stepTwoStrips is step for three rows by four vectors, which have room for all their scalars but only one vector.
func (k widenedKernel) stepTwoStrips(a func(row int) Mem, strips ...Mem) {
	scalars, x := k.rows*k.vecs, k.v(k.regs-1)
	for row := range k.rows {
		VPBROADCASTD(a(row), k.v(scalars+row))
	}
	for vec := range k.vecs {
		VMOVUPS(strips[vec/2].Offset(vec%2*k.bytes()), x)
		for row := range k.rows {
			VFMADD231PS(x, k.v(scalars+row), k.v(k.index(row, vec)))
		}
	}
}
