package cpu

import (
	"math"

	"github.com/nearkv/nearkv/device"
	"github.com/nearkv/nearkv/internal/half"
	"github.com/nearkv/nearkv/internal/host"
	"github.com/nearkv/nearkv/kernels"
)

// These are the bodies of the queue's operations. Each covers units from to to-1.

func angles(_ *Device, o *op, from, to, _ int) {
	pairs := len(o.rope.InvFreq)
	for row := from; row < to; row++ {
		dst, position := o.dst.Row(row), float32(o.batch.Positions[row])
		for i, frequency := range o.rope.InvFreq {
			// The angle is rounded to float32, as it was when the model was trained.
			sin, cos := math.Sincos(float64(float32(position * frequency)))
			dst[i], dst[pairs+i] = float32(cos)*o.rope.Scale, float32(sin)*o.rope.Scale
		}
	}
}

func embed(d *Device, o *op, from, to, thread int) {
	for row := from; row < to; row++ {
		dst := o.dst.Row(row)
		clear(dst)
		o.tables[0].addRow(dst, int(o.batch.Tokens[row]), d.scratch[thread])
		if positions := o.tables[1]; positions != nil {
			positions.addRow(dst, int(o.batch.Positions[row]), d.scratch[thread])
		}
	}
}

func scaleRows(d *Device, o *op, from, to, _ int) {
	for row := from; row < to; row++ {
		x := o.dst.Row(row)
		if o.factor == 0 {
			clear(x)
		} else {
			d.set.Blend(x, x, x, o.factor, 0)
		}
	}
}

func softCap(_ *Device, o *op, from, to, _ int) {
	for row := from; row < to; row++ {
		kernels.SoftCap(o.dst.Row(row), o.factor)
	}
}

// open returns room for a row of an operation's result, and seal stores that.
func (d *Device) open(o *op, row, thread int) []float32 {
	if o.narrow > 0 {
		return d.wide[thread][:o.narrow]
	}
	return o.dst.Row(row)
}

func (d *Device) seal(o *op, row int, result []float32) {
	if o.narrow > 0 {
		d.set.Narrow(o.dst.Row(row), result)
	}
}

func assign(d *Device, o *op, from, to, thread int) {
	for row := from; row < to; row++ {
		dst := d.open(o, row, thread)
		copy(dst, o.src.Row(row))
		d.seal(o, row, dst)
	}
}

func norm(d *Device, o *op, from, to, thread int) {
	for row := from; row < to; row++ {
		dst := d.open(o, row, thread)
		d.set.Norm(dst, o.src.Row(row), o.vectors[0], o.vectors[1], d.config.NormEps)
		d.seal(o, row, dst)
	}
}

func addNorm(d *Device, o *op, from, to, thread int) {
	for row := from; row < to; row++ {
		dst, normed := o.dst.Row(row), d.wide[thread][:o.dst.Cols]
		d.set.Norm(normed, o.src.Row(row), o.vectors[0], nil, d.config.NormEps)
		d.set.Blend(dst, dst, normed, 1, 1)
	}
}

func narrow(d *Device, o *op, from, to, _ int) {
	for row := from; row < to; row++ {
		d.seal(o, row, o.src.Row(row)[:o.narrow])
	}
}

func matMul(_ *Device, o *op, from, to, _ int) {
	o.part.weights.MatMul(o.dst, o.src, o.rows, o.vectors[0], o.flag, from, to)
}

func placeRagged(d *Device, o *op, from, to, _ int) {
	outputs, _ := o.part.weights.Shape()
	for row := from; row < to; row++ {
		dst, product := o.dst.From(row).Data[:outputs], o.src.Row(row)[:outputs]
		if bias := o.vectors[0]; bias != nil {
			d.set.Blend(product, product, bias, 1, 1)
		}
		if o.flag {
			d.set.Blend(product, product, dst, 1, 1)
		}
		copy(dst, product)
	}
}

// prepare only reads dst.
func prepare(d *Device, o *op, from, to, thread int) {
	for row := from; row < to; row++ {
		o.part.packed.Prepare(d.prepared, row, o.rows, o.dst.Row(row), d.scratch[thread])
	}
}

func matMulPacked(d *Device, o *op, from, to, thread int) {
	o.part.packed.MatMul(o.dst, d.prepared, o.rows, o.vectors[0], o.flag, from, to, d.scratch[thread])
}

func mix(d *Device, o *op, task, _, thread int) { d.mixer.run(&o.mix, task, thread) }

func rotate(d *Device, o *op, from, to, _ int) {
	dim, pairs := o.shape.HeadDim, o.src.Cols/2
	queryCols, keyCols := o.shape.Heads*dim, o.shape.KVHeads*dim
	for row := from; row < to; row++ {
		qkv, angles := o.dst.Row(row), o.src.Row(row)
		queries, keys, values := qkv[:queryCols], qkv[queryCols:][:keyCols], qkv[queryCols+keyCols:]
		if o.flag {
			copy(values, keys)
		}
		for i, heads := range [...][]float32{queries, keys, values} {
			for at := 0; at < len(heads) && o.vectors[i] != nil; at += dim {
				d.set.Norm(heads[at:][:dim], heads[at:], o.vectors[i], nil, d.config.NormEps)
			}
		}
		for at := 0; at < queryCols+keyCols; at += dim {
			d.set.Rotate(qkv[at:][:dim], angles[:pairs], angles[pairs:])
		}
		if scale := o.rope.QueryScale(int(o.batch.Positions[row])); scale != 1 {
			d.set.Blend(queries, queries, queries, scale, 0)
		}
	}
}

func scaleQKV(d *Device, o *op, from, to, _ int) {
	shape, group := o.shape, o.shape.QueriesPerKV()
	for row := from; row < to; row++ {
		for head, key := range o.vectors[0] {
			d.scaleHeads(o, row, head*group, group, key)
			d.scaleHeads(o, row, shape.Heads+head, 1, 1/key)
			d.scaleHeads(o, row, shape.Heads+shape.KVHeads+head, 1, 1/o.vectors[1][head])
		}
	}
}

func unscale(d *Device, o *op, from, to, _ int) {
	group := o.shape.QueriesPerKV()
	for row := from; row < to; row++ {
		for head, value := range o.vectors[1] {
			d.scaleHeads(o, row, head*group, group, value)
		}
	}
}

func addSinks(d *Device, o *op, from, to, _ int) {
	for row := from; row < to; row++ {
		for head, lse := range o.dst.Row(row)[o.shape.Heads*o.shape.HeadDim:][:o.shape.Heads] {
			d.scaleHeads(o, row, head, 1, float32(1/(1+math.Exp(float64(o.vectors[0][head]-lse)))))
		}
	}
}

func (d *Device) scaleHeads(o *op, row, first, heads int, factor float32) {
	x := o.dst.Row(row)[first*o.shape.HeadDim:][:heads*o.shape.HeadDim]
	d.set.Blend(x, x, x, factor, 0)
}

func attention(_ *Device, o *op, task, _, thread int) { o.batch.attention.Run(&o.call, task, thread) }

func gather(_ *Device, o *op, from, to, _ int) {
	for i := from; i < to; i++ {
		copy(o.dst.Row(i), o.src.Row(int(o.indices[i])))
	}
}

func gatherNarrow(_ *Device, o *op, from, to, _ int) {
	for i := from; i < to; i++ {
		dst, src := o.dst.Row(i), host.View[uint16](o.src.Row(int(o.indices[i])))
		for col := range dst {
			dst[col] = half.FromBFloat16(src[col])
		}
	}
}

func addRows(d *Device, o *op, from, to, _ int) {
	for i := from; i < to; i++ {
		dst := o.dst.Row(int(o.indices[i]))
		d.set.Blend(dst, dst, o.src.Row(i), 1, 1)
	}
}

func copyRows(_ *Device, o *op, from, to, _ int) {
	copy(o.dst.Data[from*o.dst.Stride:to*o.dst.Stride], o.src.From(from).Data)
}

func copyPages(d *Device, o *op, from, to, _ int) {
	size, stride := o.shape.PageElems(), o.shape.PageStride()
	for i := from; i < to; i++ {
		page := o.call.Pages[int(o.pages[i])*stride:][:size]
		if packed := o.packed[i*len(page):][:len(page)]; o.flag {
			d.set.WritePage(o.shape, page, packed)
		} else {
			copy(packed, page)
		}
	}
	for _, p := range o.partial {
		if from <= p.Index && p.Index < to {
			o.shape.Pad(o.packed[p.Index*size:], p.Tokens)
		}
	}
}

func merge(d *Device, o *op, from, to, _ int) {
	for i := from; i < to; i++ {
		row, src := int(o.indices[i]), i
		if o.flag { // src is not packed
			src = row
		}
		d.set.Merge(o.shape, o.dst.Row(row), o.src.Row(src))
	}
}

func activate(d *Device, o *op, from, to, thread int) {
	for row := from; row < to; row++ {
		dst, src := d.open(o, row, thread), o.src.Row(row)
		switch o.activation {
		case device.SwiGLU:
			d.set.SwiGLU(dst, src, src[len(dst):])
		case device.GeGLU:
			d.set.GeGLU(dst, src, src[len(dst):])
		case device.GELU:
			d.set.GELU(dst, src)
		}
		d.seal(o, row, dst)
	}
}

func gate(d *Device, o *op, from, to, thread int) {
	for row := from; row < to; row++ {
		dst, src, gates := d.open(o, row, thread), o.src.Row(row), o.other.Row(row)
		if !o.flag {
			clear(dst)
		}
		if len(gates) == 1 {
			d.set.Blend(dst, dst, src, 1, kernels.Sigmoid(gates[0]))
		} else {
			for i := range dst {
				dst[i] += src[i] * kernels.Sigmoid(gates[i])
			}
		}
		d.seal(o, row, dst)
	}
}

func sample(d *Device, o *op, from, to, thread int) {
	b := o.batch
	for i := from; i < to; i++ {
		d.samplers[thread].Sample(&b.Samples[i], o.src.Row(i), &b.Sampling[i], b.Positions[b.Sampled[i]])
	}
}

func call(_ *Device, o *op, _, _, _ int) { o.task() }
