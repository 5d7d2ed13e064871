package cuda

import (
	"math"

	"github.com/nearkv/nearkv/device"
	"github.com/nearkv/nearkv/device/cuda/driver"
)

// These operations only add launches to the pending list, but for Copy, which sends it.

// combineSlices is how many ways the parts of a split tile are shared, for a head of up to 128.
const combineSlices = 8

// elemsPerThread is how much of a row a thread takes, while the block can still grow.
const elemsPerThread = 4

// rows returns the rows that a kernel of the batch in use covers.
func (d *Device) rows(b device.Buffer) int {
	d.oneOff = d.oneOff || !d.batch.padded
	return d.padRows(b.Rows)
}

// overRows queues a kernel with a block for each row.
func overRows[Args any](d *Device, k kernel, rows int, cols int32, args *Args) {
	enqueue(&d.launcher, k, grid(rows, 1), k.threads(ceilDiv(int(cols), elemsPerThread)), args)
}

// overStretches queues a kernel whose threads take elemsPerThread columns, with as many blocks for each row as that needs.
func overStretches[Args any](d *Device, k kernel, rows int, cols int32, args *Args) {
	needed := ceilDiv(int(cols), elemsPerThread)
	threads := k.threads(needed)
	enqueue(&d.launcher, k, grid(rows, ceilDiv(needed, threads)), threads, args)
}

// settled returns a buffer after adding to it any product that is waiting.
func (d *Device) settled(id device.Buffer) *buffer {
	b := &d.buffers[id.ID]
	if b.deltaRows > 0 {
		d.addNorm(b, b.deltaRows, &normArgs{})
	}
	return b
}

// addNorm completes args for a buffer's values and whatever is waiting to be added to them.
func (d *Device) addNorm(b *buffer, rows int, args *normArgs) {
	args.Residual = b.values
	args.Cols = b.cols
	args.Stride = b.stride
	if b.deltaRows > 0 {
		args.Delta = b.delta
		args.DeltaBias = b.deltaBias
		b.deltaRows = 0
	}
	overRows(d, addNormKernel, rows, b.cols, args)
}

// Embed implements device.Queue.
func (d *Device) Embed(dst device.Buffer, tokens, positions device.Matrix) {
	b := &d.buffers[dst.ID]
	b.deltaRows = 0
	args := embedArgs{
		Dst: b.values, Rows: d.tables(0).rows, Drawn: d.drawn, Tokens: d.matrices[tokens].at, Positions: d.matrices[positions].at, Cols: b.cols, Stride: b.stride, BF16: d.bf16,
	}
	if d.matrices[tokens].packed != nil || d.matrices[positions].packed != nil {
		d.embedParts(b, d.rows(dst), &d.matrices[tokens], false)
		d.embedParts(b, d.rows(dst), &d.matrices[positions], true)
		args.Cols = 0
	}
	for i, rope := range d.ropes { // the kernel also tabulates one embedding's angles
		args.Angles, args.InvFreq = d.batch.angles[i], d.vectors[d.invFreqs[i]]
		args.RopeScale, args.Pairs = rope.Scale, int32(len(rope.InvFreq))
		overRows(d, embedKernel, d.rows(dst), b.cols, &args)
		args.Cols = 0
	}
	if args.Cols > 0 {
		overRows(d, embedKernel, d.rows(dst), b.cols, &args)
	}
}

// Scale implements device.Queue.
func (d *Device) Scale(rows device.Buffer, factor float32) {
	b := d.settled(rows)
	overStretches(d, scaleKernel, d.rows(rows), b.cols, &scaleArgs{Values: b.values, Factor: factor, Cols: b.cols, Stride: b.stride})
}

// SoftCap implements device.Queue.
func (d *Device) SoftCap(rows device.Buffer, limit float32) {
	b := d.settled(rows)
	overStretches(d, scaleKernel, d.rows(rows), b.cols, &scaleArgs{Values: b.values, Factor: 1 / limit, Cap: limit, Cols: b.cols, Stride: b.stride})
}

// NormValues implements device.Queue.
func (d *Device) NormValues(dst, src device.Buffer, weight device.Vector, add bool) {
	out, in := d.settled(dst), d.settled(src)
	overRows(d, normValuesKernel, d.rows(dst), out.cols, &normValuesArgs{
		Dst: out.values, Src: in.values, Weight: d.vectors[weight], Eps: d.config.NormEps, Cols: out.cols, Stride: out.stride, Add: flag(add),
	})
}

// Norm implements device.Queue.
func (d *Device) Norm(dst, src device.Buffer, norm device.Norm) {
	d.buffers[dst.ID].divisors = 0
	b := &d.buffers[src.ID]
	if b.deltaRows != d.rows(dst) {
		d.settled(src)
	}
	d.addNorm(b, d.rows(dst), &normArgs{
		Dst: d.buffers[dst.ID].operand, Weight: d.vectors[norm.Weight], Bias: d.vectors[norm.Bias], Eps: d.config.NormEps, BF16: d.bf16,
	})
}

// MatMul implements device.Queue.
func (d *Device) MatMul(dst, src device.Buffer, linear device.Linear, add bool) {
	out, in, m, rows := d.settled(dst), &d.buffers[src.ID], &d.matrices[linear.Weight], d.rows(dst)
	to := out.values
	if add {
		to = out.delta
		out.deltaBias = d.vectors[linear.Bias]
		out.deltaRows = rows
	}
	product := driver.Product{
		Dst: to, Src: in.operand, Weights: m.at, Rows: int32(rows), Outputs: int32(m.outputs), Inputs: int32(m.inputs),
		DstStride: out.stride, SrcStride: in.stride, Scale: 1, BFloat16: d.bf16 != 0,
	}
	if m.packed != nil {
		d.multiplyParts(product, m)
	} else {
		d.multiply(&product)
	}
	if in.divisors != 0 {
		overStretches(d, scaleKernel, rows, out.cols, &scaleArgs{Values: to, Factors: in.divisors, Cols: out.cols, Stride: out.stride})
	}
	if !add && linear.Bias != 0 {
		d.addNorm(out, rows, &normArgs{DeltaBias: d.vectors[linear.Bias]})
	}
}

// fewRows is those of the smallest tile of a product.
const fewRows = 8

// matMulKernel returns the kernel for so many rows and 16-bit weights, in float16, and the size of its tile.
func matMulKernel(rows int) (k kernel, tileRows, tileOutputs int) {
	switch {
	case rows <= fewRows:
		return matMul8Kernel, fewRows, 16
	case rows <= 32:
		return matMul32Kernel, 32, 32
	}
	return matMul64Kernel, 64, 64
}

// multiply queues a product with 16-bit weights. Without cuBLAS, its outputs must be padded, and its scale 1.
func (d *Device) multiply(p *driver.Product) {
	if d.blas != nil {
		enqueue(&d.launcher, blasProduct, grid(1, 1), 0, p)
		return
	}
	k, tileRows, tileOutputs := matMulKernel(int(p.Rows))
	if int(p.Outputs)/tileOutputs > math.MaxUint16 {
		k, tileRows, tileOutputs = matMulKernel(tileRows + 1)
	}
	enqueue(&d.launcher, k+kernel(d.bf16), grid(ceilDiv(int(p.Rows), tileRows), int(p.Outputs)/tileOutputs), k.threads(int(p.Inputs)), &matMulArgs{
		Dst: p.Dst, Src: p.Src, Weights: p.Weights, Rows: p.Rows, Inputs: p.Inputs, DstStride: p.DstStride, SrcStride: p.SrcStride,
	})
}

// Store implements device.Queue.
func (d *Device) Store(qkv device.Buffer, layer int, norms device.HeadNorms) {
	b, threads := d.settled(qkv), kernelTable[storeKernel].maxThreads
	args := storeArgs{
		QKV: b.values, Layer: d.pool(layer, d.batch.Streamed), Rows: d.tables(layer).rows, Shape: d.heads(layer), Eps: d.config.NormEps, Stride: b.stride,
	}
	if rope := d.ropeOf[layer]; rope >= 0 && !d.batch.Streamed {
		args.Angles, args.Pairs = d.batch.angles[rope], int32(len(d.ropes[rope].InvFreq))
		args.QueryGrowth, args.QueryPeriod = d.ropes[rope].QueryGrowth, int32(d.ropes[rope].QueryPeriod)
		args.QNorm, args.KNorm, args.VNorm, args.KeysAsValues = d.vectors[norms.Q], d.vectors[norms.K], d.vectors[norms.V], flag(norms.KeysAsValues)
	}
	if d.scales != nil && !d.batch.Streamed {
		args.Scales = d.vectors[d.scales[layer].store]
	}
	if !d.config.Layout.Stores(layer) { // the kernel then takes only the queries
		args.Shape.KVHeads = 0
	}
	enqueue(&d.launcher, storeKernel, grid(d.rows(qkv), ceilDiv(int(args.Shape.Heads+2*args.Shape.KVHeads)*warpLanes, threads)), threads, &args)
}

func (d *Device) partials(out device.Buffer) partials {
	b := d.settled(out)
	return partials{Values: b.values, Operand: b.operand, Stride: b.stride, BF16: d.bf16}
}

// Attend implements device.Queue.
func (d *Device) Attend(out, qkv device.Buffer, layer int) {
	t, shape, in := d.tables(layer), d.heads(layer), d.settled(qkv)
	tiles, splits := len(t.split.attend), len(t.split.combine)
	if rows := d.rows(out); d.batch.padded { // the kernels read the true counts, so one graph serves any contexts
		tiles, splits = t.split.bounds(rows)
	}
	args := attendArgs{
		Out: d.partials(out), Scratch: d.parts, QKV: in.values, Layer: d.pool(layer, d.batch.Streamed), Counts: t.counts, Tiles: t.attend, Pages: d.batch.variable,
		Shape: shape, QKVStride: in.stride, Window: int32(min(d.config.Layout.Shape(layer).Window, math.MaxInt32)),
	}
	k, kvHeads := attendKernel(shape), int(shape.KVHeads)
	enqueue(&d.launcher, k, grid(attendBlocks(shape, tiles), kvHeads), attentionWarps*warpLanes, &args)
	args.Tiles = t.combine
	enqueue(&d.launcher, combineKernel, driver.Dim{X: splits, Y: kvHeads, Z: t.split.widest}, combineKernel.threads(combineSlices*int(shape.PageDim/2)), &args)
}

// Activate implements device.Queue.
func (d *Device) Activate(dst, src device.Buffer, activation device.Activation) {
	out, in := &d.buffers[dst.ID], d.settled(src)
	out.divisors = 0
	if activation == device.GeGLU && d.bf16 == 0 {
		out.divisors = out.factors
	}
	if activation == device.GeGLU {
		overRows(d, geGLUKernel, d.rows(dst), out.cols, &geGLUArgs{
			Dst: out.operand, Src: in.values, Factors: out.factors, Cols: out.cols, DstStride: out.stride, SrcStride: in.stride, BF16: d.bf16,
		})
		return
	}
	overStretches(d, activateKernel, d.rows(dst), out.cols, &activateArgs{
		Dst: out.operand, Src: in.values, Cols: out.cols, DstStride: out.stride, SrcStride: in.stride, Gated: flag(activation == device.SwiGLU), BF16: d.bf16,
	})
}

// Gate implements device.Queue.
func (d *Device) Gate(dst, src, gates device.Buffer, add bool) {
	out, in, by := d.settled(dst), d.settled(src), d.settled(gates)
	args := gateArgs{
		Src: in.values, Gates: by.values, Cols: out.cols, DstStride: out.stride, SrcStride: in.stride, GateStride: by.stride, OneGate: flag(by.cols == 1), BF16: d.bf16,
	}
	if add {
		args.Sum = out.values
	} else {
		args.Operand, out.divisors = out.operand, 0
	}
	overStretches(d, gateKernel, d.rows(dst), out.cols, &args)
}

// Gather implements device.Queue.
func (d *Device) Gather(dst, src device.Buffer) {
	out, in := d.settled(dst), d.settled(src)
	overRows(d, gatherKernel, d.rows(dst), in.cols, &gatherArgs{
		Dst: out.values, Src: in.values, Rows: d.batch.sampled, Cols: in.cols, DstStride: out.stride, SrcStride: in.stride,
	})
}

// Sample implements device.Queue.
func (d *Device) Sample(logits device.Buffer) {
	b, t := d.settled(logits), d.batch
	args := sampleArgs{
		Drawn: t.drawn, Scratch: d.weights, Rows: d.sampleRows, Slices: d.sampleSlices,
		Logits: b.values, Draws: t.draws, Edits: t.variable, Masks: t.variable, Vocab: b.cols, Stride: b.stride,
	}
	for k := sampleScanKernel; k < sampleFinishKernel; k++ {
		enqueue(&d.launcher, k, grid(d.rows(logits), ceilDiv(int(b.cols), sliceTokens)), kernelTable[k].maxThreads, &args)
	}
	overRows(d, sampleFinishKernel, d.rows(logits), b.cols, &args)
	d.expectSamples(t)
}

// Copy implements device.Queue.
func (d *Device) Copy(dst, src device.Buffer) {
	d.gpu.Enter()
	defer d.gpu.Leave()
	out, in := d.settled(dst), d.settled(src)
	d.flush()
	copyRows := func(to, from driver.Ptr, elemBytes int) {
		if rowBytes := elemBytes * int(out.stride); to != 0 {
			d.gpu.Copy(to+driver.Ptr(dst.Row*rowBytes), from+driver.Ptr(src.Row*rowBytes), int64(dst.Rows*rowBytes), d.compute)
		}
	}
	copyRows(out.values, in.values, 4)
	copyRows(out.operand, in.operand, 2)
}
