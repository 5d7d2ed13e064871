package main

import (
	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// widener is a way of turning FP8 into float32. It takes two steps of a tile at once, two vectors of each, since their bytes fill a register.
type widener struct {
	isa
	firstRegister int // it has those from here on
	loadConstants func()
	// load leaves the codes at b, and those at next unless it is nil, in a form of its own in low and high. It may overwrite x and y.
	load func(b Mem, next *Mem)
	// widen sets x and y to the numbers of step 0 or 1, in that order.
	widen func(step int)
}

// widenerRegisters are the last but for a tile's scalar.
func (s isa) widenerRegisters() (low, high, x, y reg.Physical) {
	return s.v(s.regs - 5), s.v(s.regs - 4), s.v(s.regs - 3), s.v(s.regs - 2)
}

func lowHalf(r reg.Physical) reg.Physical {
	return vectorRegister(int(r.PhysicalIndex()), int(r.Size()/2))
}

// FP8 widens exactly through fp16, subnormals included. E5M2 is its upper byte. E4M3 gives a number 2^-8 times as large
// if its sign goes to the top, and its other bits below the exponent's highest. That bit must be set for NaN alone.
// Adding one to a code changes its sign only if it is NaN, so an exclusive or of the two signs gives that bit.

// throughFloat16AVX2 does what it can to bytes, of which a register has twice as many. The fp16 goes through the stack:
// on Zen 2, converting it from there is up to 1.5 times as fast as taking a register apart.
func (f float8) throughFloat16AVX2() widener {
	s := avx2
	_, high, x, y := s.widenerRegisters()
	low := s.v(s.regs - 1)  // the tile's scalar, which is free until the numbers are on the stack
	var halves reg.Register // the address of low, then high
	return widener{
		isa: s, firstRegister: s.regs - 4,
		loadConstants: func() { halves = alignedLocal(2 * s.bytes()) },
		load: func(b Mem, next *Mem) {
			VMOVDQU(b, lowHalf(x))
			if next != nil {
				VINSERTI128(U8(1), *next, x, x)
			}
			if f == e5m2 {
				VPXOR(y, y, y)
				VPUNPCKLBW(x, y, low)
				VPUNPCKHBW(x, y, high)
			} else {
				VPADDB(splatBits(0x0101_0101), x, y)
				VPAND(splatBits(0x8080_8080), y, y)
				VPXOR(x, y, y)
				VPSRLW(U8(7), x, x) // each byte's sign is now its lowest bit, and the last shifts drop the others
				VPUNPCKLBW(x, y, low)
				VPUNPCKHBW(x, y, high)
				VPSLLW(U8(7), low, low)
				VPSLLW(U8(7), high, high)
			}
			VMOVDQA(low, at(halves, 0))
			VMOVDQA(high, at(halves, s.bytes()))
		},
		widen: func(step int) {
			VCVTPH2PS(at(halves, 16*step), x)
			VCVTPH2PS(at(halves, 16*step+s.bytes()), y)
		},
	}
}

// alignedLocal returns the address of some bytes of stack, which is a multiple of their number.
func alignedLocal(bytes int) reg.Register {
	address := GP64()
	LEAQ(AllocLocal(2*bytes).Offset(bytes), address)
	ANDQ(I32(-bytes), address)
	return address
}

func (f float8) throughFloat16AVX512() widener {
	const oneRegister, topRegister = 25, 26
	low, high, x, y := avx512.widenerRegisters()
	one, top := avx512.v(oneRegister), avx512.v(topRegister)
	load := func(codes Mem, dst reg.Physical) {
		const aXorBAndC = U8(0x78)
		VPMOVSXBW(codes, dst)
		if f == e5m2 {
			VPSLLW(U8(8), dst, dst)
			return
		}
		VPSLLW(U8(7), dst, dst)
		VPADDW(one, dst, x)
		VPTERNLOGD(aXorBAndC, top, x, dst)
	}
	return widener{
		isa: avx512, firstRegister: oneRegister,
		loadConstants: func() {
			if f == e4m3 {
				VMOVUPS(splatBits(0x0080_0080), one)
				VMOVUPS(splatBits(0x4000_4000), top)
			}
		},
		load: func(b Mem, next *Mem) {
			load(b, low)
			if next != nil {
				load(*next, high)
			}
		},
		widen: func(step int) {
			halves := []reg.Physical{low, high}[step]
			VEXTRACTI64X4(U8(1), halves, lowHalf(y))
			VCVTPH2PS(lowHalf(halves), x)
			VCVTPH2PS(lowHalf(y), y)
		},
	}
}

// throughBFloat16 needs VBMI, and takes 10 instructions for a line where fp16 takes 14.
func (f float8) throughBFloat16() widener {
	low, high, x, y := avx512.widenerRegisters()
	return widener{
		isa: avx512, firstRegister: lookUpTemp, loadConstants: f.loadTables,
		load: func(b Mem, next *Mem) { lookUp(b, next, low, high) },
		widen: func(step int) {
			if step == 0 {
				VPSLLD(U8(16), low, x)
				VPSLLD(U8(16), high, y)
			} else {
				VPANDD(splatBits(0xffff0000), low, x)
				VPANDD(splatBits(0xffff0000), high, y)
			}
		},
	}
}

// float8Kernel is an attendKernel under construction, whose head size is a multiple of two vectors.
type float8Kernel struct {
	widener
	rows     int
	prefetch prefetcher
	unpaced  int          // bytes read since the last prefetch
	copy     reg.Register // if set, where the next numbers go once they are widened
}

func (w widener) attend(name string, rows int) {
	TEXT(name, NOSPLIT, attendSignature)
	w.emit(rows, nil)
}

// attendWidening emits a kernel that also writes the copy that attendWidened reads.
func (w widener) attendWidening(name string, rows int) {
	TEXT(name, NOSPLIT, attendSignature)
	w.emit(rows, widenedCopy())
}

func (w widener) emit(rows int, widened reg.Register) {
	k := float8Kernel{widener: w, rows: rows, prefetch: newPrefetcher(4 * rows), copy: widened}
	Comment("Scores")
	k.scores()
	Comment("Online softmax")
	k.softmax(rows, k.lanes == 16)
	Comment("Weighted values")
	k.values()
	finish()
}

// widest returns the tile with the most vectors, up to limit, that there is room for.
func (k *float8Kernel) widest(limit int) tile {
	if k.rows*limit > k.firstRegister {
		limit = 2
	}
	return tile{isa: k.isa, rows: k.rows, vecs: limit}
}

// steps adds the outer product of the scalars at a(0, row) and the codes at b to the first tile,
// and that of a(1, row) and next, unless it is nil, to the last.
func (k *float8Kernel) steps(tiles []tile, a func(step, row int) Mem, b Mem, next *Mem) {
	_, _, x, y := k.widenerRegisters()
	scalar := k.v(k.regs - 1)
	for vec := 0; vec < tiles[0].vecs; vec += 2 {
		steps, second := 1, next
		if next != nil {
			steps, second = 2, new(next.Offset(vec*k.lanes))
		}
		k.load(b.Offset(vec*k.lanes), second)
		for k.unpaced += steps * 2 * k.lanes; k.unpaced >= 64; k.unpaced -= 64 {
			k.prefetch.line()
		}
		for step := range steps {
			t := tiles[step%len(tiles)]
			k.widen(step)
			if k.copy != nil {
				VMOVUPS(x, at(k.copy, 0))
				VMOVUPS(y, at(k.copy, k.bytes()))
				ADDQ(U8(stripBytes), k.copy)
			}
			for row := range k.rows {
				VPBROADCASTD(a(step, row), scalar)
				VFMADD231PS(x, scalar, k.v(t.index(row, vec)))
				VFMADD231PS(y, scalar, k.v(t.index(row, vec+1)))
			}
		}
	}
}

func (k *float8Kernel) scores() {
	t, block := k.widest(pageTokens/k.lanes), arg("block")
	k.loadConstants()
	t.overScores(block, 1, func() {
		sums := t.split()
		q, keys := arg("q"), copyOf(block)
		countDown(arg("dim"), unroll, func() {
			for i := 0; i < unroll; i += 2 {
				k.steps(sums, func(step, row int) Mem { return at(q, 4*((i+step)*k.rows+row)) }, at(keys, i*pageTokens), new(at(keys, (i+1)*pageTokens)))
			}
			ADDQ(U32(4*unroll*k.rows), q)
			ADDQ(U32(unroll*pageTokens), keys)
		})
		join(sums)
	})
}

func (k *float8Kernel) values() {
	tiles := []tile{k.widest(4)}
	if tiles[0].vecs > 2 {
		tiles = append(tiles, k.widest(2))
	}
	k.loadConstants()
	overValues(tiles, 1, func(t tile, values, valueBytes reg.Register) {
		overTokenPairs(4, values, valueBytes, func(weights Mem, next *Mem) {
			k.steps([]tile{t}, func(step, row int) Mem { return weights.Offset(row*scoreBytes + 4*step) }, at(values, 0), next)
		})
	})
}
