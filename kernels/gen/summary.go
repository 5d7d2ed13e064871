package main

import (
	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// This file emits summaryKernels of package kernels. Every instruction set uses AVX2 for them.

// sumLanes adds up the lanes of each of the registers 0 to 7, all in the same order. It stores the first four sums at low, and the rest at high.
func sumLanes(low, high Mem) {
	v := avx2.v
	for i := 0; i < 8; i += 2 {
		VHADDPS(v(i+1), v(i), v(i))
	}
	for i, dst := range []Mem{low, high} {
		x, upper := vectorRegister(4*i, 16), vectorRegister(4*i+1, 16)
		VHADDPS(v(4*i+2), v(4*i), v(4*i))
		VEXTRACTF128(U8(1), v(4*i), upper)
		VADDPS(upper, x, x)
		VMOVUPS(x, dst)
	}
}

func summaryDots() {
	TEXT("avx2SummaryDots", NOSPLIT, "func(dstA, dstB, a, b *float32, n int, base *uint16, offsets *[8]int)")
	v := avx2.v
	base, offsets, index := arg("base"), arg("offsets"), GP64()
	var rows [8]reg.Register
	for i := range rows {
		rows[i] = copyOf(at(offsets, 8*i))
		LEAQ(Mem{Base: base, Index: rows[i], Scale: 2}, rows[i])
		VXORPS(v(i), v(i), v(i))
	}
	a, b := arg("a"), arg("b")
	XORQ(index, index)
	const elems = 16 // half a cache line
	countDown(arg("n"), elems, func() {
		for _, row := range rows[4:] {
			PREFETCHT1(Mem{Base: row, Index: index, Scale: 2})
		}
		for e := 0; e < elems; e += avx2.lanes {
			VMOVUPS(Mem{Base: a, Index: index, Scale: 4, Disp: 4 * e}, v(8))
			VMOVUPS(Mem{Base: b, Index: index, Scale: 4, Disp: 4 * e}, v(9))
			for i, row := range rows[:4] {
				VCVTPH2PS(Mem{Base: row, Index: index, Scale: 2, Disp: 2 * e}, v(10+i))
				VFMADD231PS(v(10+i), v(8), v(i))
				VFMADD231PS(v(10+i), v(9), v(4+i))
			}
		}
		ADDQ(U8(elems), index)
	})
	sumLanes(at(arg("dstA"), 0), at(arg("dstB"), 0))
	finish()
}

func keyMoments() {
	TEXT("avx2KeyMoments", NOSPLIT, "func(sums, squares []float32, keys []uint16)")
	v := avx2.v
	sums, squares, keys := Load(Param("sums").Base(), GP64()), Load(Param("squares").Base(), GP64()), Load(Param("keys").Base(), GP64())
	countDown(Load(Param("sums").Len(), GP64()), 4, func() {
		first, x := v(8), v(9)
		for channel := range 4 {
			sum, square := v(channel), v(4+channel)
			VCVTPH2PS(at(keys, 2*pageTokens*channel), sum)
			VBROADCASTSS(vectorRegister(channel, 16), first)
			VSUBPS(first, sum, sum)
			VMULPS(sum, sum, square)
			for token := avx2.lanes; token < pageTokens; token += avx2.lanes {
				VCVTPH2PS(at(keys, 2*(pageTokens*channel+token)), x)
				VSUBPS(first, x, x)
				VADDPS(x, sum, sum)
				VFMADD231PS(x, x, square)
			}
		}
		sumLanes(at(sums, 0), at(squares, 0))
		ADDQ(U32(4*2*pageTokens), keys)
		ADDQ(U8(16), sums)
		ADDQ(U8(16), squares)
	})
	finish()
}

func addPeak() {
	TEXT("avx2AddPeak", NOSPLIT, "func(dst *float32, keys, ahead *uint16, starts []int32, weights *float32)")
	v, vecs := avx2.v, pageTokens/avx2.lanes
	keys, ahead, starts, weights, start := arg("keys"), arg("ahead"), Load(Param("starts").Base(), GP64()), arg("weights"), GP64()
	for i := range vecs {
		VXORPS(v(i), v(i), v(i))
	}
	countDown(Load(Param("starts").Len(), GP64()), 1, func() {
		MOVLQSX(at(starts, 0), start)
		PREFETCHT1(Mem{Base: ahead, Index: start, Scale: 2})
		VBROADCASTSS(at(weights, 0), v(8))
		for i := range vecs {
			VCVTPH2PS(Mem{Base: keys, Index: start, Scale: 2, Disp: 2 * avx2.lanes * i}, v(9))
			VFMADD231PS(v(9), v(8), v(i))
		}
		ADDQ(U8(4), starts)
		ADDQ(U8(4), weights)
	})
	for i := 1; i < vecs; i++ {
		VMAXPS(v(i), v(0), v(0))
	}
	avx2.reduce(VMAXPS, 0, 1)
	dst, peak := at(arg("dst"), 0), vectorRegister(0, 16)
	VADDSS(dst, peak, peak)
	VMOVSS(peak, dst)
	finish()
}
