package main

import "fmt"

// summaryDots emits summaryKernels.dots of package kernels.
func (f *file) summaryDots() {
	f.function("neonSummaryDots", "(dstA, dstB, a, b *float32, n int, base *uint16, offsets *[8]int)", func() {
		const sums, a, b, x vector = 0, 8, 10, 12
		base, offsets := f.arg("base"), f.arg("offsets")
		var rows [8]general
		for i := range rows {
			rows[i] = f.register()
			f.emit("MOVD %d(%v), %v", 8*i, offsets, rows[i])
			f.emit("ADD %v<<1, %v, %[1]v", rows[i], base)
			f.zero(sums + vector(i))
		}
		atA, atB := f.arg("a"), f.arg("b")
		f.countDown(f.arg("n"), int(pair)*lanes, func() {
			f.loadPair(a, atA)
			f.loadPair(b, atB)
			for i := range vector(4) {
				f.emit("PRFM (%v), PLDL2KEEP", rows[4+i])
				f.load(x+1, rows[i], 0)
				f.widenFloat16(x, x+1)
				both(func(half vector) {
					f.fmla(sums+i, x+half, a+half)
					f.fmla(sums+4+i, x+half, b+half)
				})
			}
			for _, row := range rows {
				f.advance(row, vectorBytes)
			}
			f.advance(atA, int(pair)*vectorBytes)
			f.advance(atB, int(pair)*vectorBytes)
		})
		addPairs := func(dst, other vector) { f.lanewise("faddp", 0x6e20d400, dst, dst, other) }
		for i, dst := range []string{"dstA", "dstB"} {
			first := sums + vector(4*i)
			addPairs(first, first+1)
			addPairs(first+2, first+3)
			addPairs(first, first+2)
			f.store(first, f.arg(dst), 0)
		}
	})
}

// addPeak emits summaryKernels.addPeak of package kernels.
func (f *file) addPeak() {
	f.function("neonAddPeak", "(dst *float32, keys, ahead *uint16, starts []int32, weights *float32)", func() {
		const sums, vecs, weight, x, temp vector = 0, 8, 8, 10, 12
		keys, ahead, starts, weights := f.arg("keys"), f.arg("ahead"), f.arg("starts_base"), f.arg("weights")
		for i := range vecs {
			f.zero(sums + i)
		}
		f.countDown(f.arg("starts_len"), 1, func() {
			start, channel := f.register(), f.register()
			f.emit("MOVW (%v), %v", starts, start)
			f.emit("ADD %v<<1, %v, %v", start, ahead, channel)
			f.emit("PRFM (%v), PLDL2KEEP", channel)
			f.emit("ADD %v<<1, %v, %v", start, keys, channel)
			f.broadcast(weight, fmt.Sprintf("(%v)", weights))
			for i := range vecs / pair {
				f.load(x+1, channel, int(i)*vectorBytes)
				f.widenFloat16(x, x+1)
				both(func(half vector) { f.fmla(sums+pair*i+half, x+half, weight) })
			}
			f.advance(starts, 4)
			f.advance(weights, 4)
		})
		for i := range vecs - 1 {
			f.fmax(sums, sums, sums+1+i)
		}
		f.reduce(f.fmax, sums, temp)
		dst := fmt.Sprintf("(%v)", f.arg("dst"))
		f.broadcast(temp, dst)
		f.fadd(sums, sums, temp)
		f.emit("FMOVS F%d, %s", sums, dst)
	})
}
