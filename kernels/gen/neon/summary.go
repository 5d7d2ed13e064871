package main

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
