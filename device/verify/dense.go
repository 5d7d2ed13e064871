package verify

import (
	"github.com/nearkv/nearkv/device"
	"github.com/nearkv/nearkv/internal/step"
)

// dense has the cases of embeddings, norms, activations and products. Only a product can read what a norm
// or an activation writes, so each of those is checked with one.
type dense struct {
	*runner
	tokens, positions, gateUps, residuals device.Matrix
	layerNorm                             device.Norm
	linear                                device.Linear

	in              rows
	gateUp, normed  device.Buffer
	out, other      rows
	someIn, someOut device.Buffer // views
}

const viewCols = 3

func newDense(r *runner) *dense {
	// Neither size is a multiple of a tile. The bound gives a row more elements than a block has threads.
	inputs, outputs := min(r.width(), 4096)+24, min(r.width()/2, 128)+6
	d := &dense{
		runner:    r,
		tokens:    r.matrix(r.random(maxRows, inputs, 2)),
		positions: r.matrix(r.random(maxRows, inputs, 1)),
		gateUps:   r.matrix(r.random(maxRows, 2*inputs, 1)),
		residuals: r.matrix(r.random(maxRows, outputs, 1)),
		layerNorm: device.Norm{Weight: r.vector(inputs), Bias: r.vector(inputs)},
		linear:    device.Linear{Weight: r.matrix(r.weights(outputs, inputs)), Bias: r.vector(outputs)},
		in:        r.rows(maxRows, inputs, device.Values),
		gateUp:    r.buffer(maxRows, 2*inputs, device.Values),
		normed:    r.buffer(maxRows, inputs, device.Operand),
		out:       r.rows(maxRows, outputs, device.Residual),
		other:     r.rows(maxRows, outputs, device.Values),
	}
	if r.err == nil {
		d.someIn, d.someOut = r.NewView(d.in.Buffer, 5, viewCols), r.NewView(d.out.Buffer, 1, viewCols)
	}
	return d
}

func (d *dense) run() {
	prompt := d.batch(step.Query{Rows: maxRows - 9}, step.Query{Rows: 9})
	d.embed(prompt) // first, since every other case loads and reads its rows as this one does
	d.products(prompt)
	for _, n := range []int{1, 20} { // with the prompt, a size for each kernel of a product
		d.products(d.decode(n))
		d.products(d.decode(n))
	}
	for range 2 {
		batch := d.decode(3)
		d.embed(batch)
		d.scale(batch)
		d.ungated(batch)
		d.gemma(batch)
		d.assign(batch)
		d.gather(batch)
	}
	d.gather(prompt)
}

func (d *dense) embed(batch *step.Batch) {
	d.checkRows("an embedding", float32Limit, batch, d.in, func() { d.Embed(d.in.First(len(batch.Tokens)), d.tokens, d.positions) })
}

func (d *dense) scale(batch *step.Batch) {
	in := d.in.First(len(batch.Tokens))
	d.checkRows("scaling rows", float32Limit, batch, d.in, func() {
		d.Embed(in, d.tokens, 0)
		d.Scale(in, 0.22)
	})
}

// products checks the operations of a model with gated MLPs and RMS norms.
func (d *dense) products(batch *step.Batch) {
	n := len(batch.Tokens)
	in, gateUp, normed, out := d.in.First(n), d.gateUp.First(n), d.normed.First(n), d.out.First(n)
	d.checkRows("SwiGLU and a product", d.rounded, batch, d.out, func() {
		d.Embed(gateUp, d.gateUps, 0)
		d.Activate(normed, gateUp, device.SwiGLU)
		d.MatMul(out, normed, device.Linear{Weight: d.linear.Weight}, false)
	})
	d.checkRows("an RMS norm and a product that is added", d.rounded, batch, d.out, func() {
		d.Embed(in, d.tokens, 0)
		d.Embed(out, d.residuals, 0)
		d.Norm(normed, in, device.Norm{Weight: d.layerNorm.Weight})
		d.MatMul(out, normed, d.linear, true)
	})
}

// ungated checks those of a model such as GPT-2.
func (d *dense) ungated(batch *step.Batch) {
	n := len(batch.Tokens)
	in, normed, out := d.in.First(n), d.normed.First(n), d.out.First(n)
	d.checkRows("GELU and a product", d.rounded, batch, d.out, func() {
		d.Embed(in, d.positions, 0)
		d.Activate(normed, in, device.GELU)
		d.MatMul(out, normed, device.Linear{Weight: d.linear.Weight}, false)
	})
	d.checkRows("a layer norm and a product with a bias", d.rounded, batch, d.out, func() {
		d.Embed(in, d.tokens, 0)
		d.Norm(normed, in, d.layerNorm)
		d.MatMul(out, normed, d.linear, false)
	})
}

// large times itself is too much for float16.
const large = 512

// gemma checks those of a model whose activations pass the range of float16, and which normalises what it adds.
func (d *dense) gemma(batch *step.Batch) {
	n := len(batch.Tokens)
	gateUp, normed, out, other := d.gateUp.First(n), d.normed.First(n), d.out.First(n), d.other.First(n)
	for _, scale := range []float32{1, large} {
		d.checkRows("GeGLU and a product", d.rounded, batch, d.out, func() {
			d.Embed(gateUp, d.gateUps, 0)
			d.Scale(gateUp, scale)
			d.Activate(normed, gateUp, device.GeGLU)
			d.MatMul(out, normed, device.Linear{Weight: d.linear.Weight}, false)
			d.Scale(out, 1/(scale*scale))
		})
	}
	d.checkRows("norms that are added, and a soft cap", float32Limit, batch, d.out, func() {
		d.Embed(out, d.residuals, 0)
		d.NormValues(other, out, d.linear.Bias, false)
		d.NormValues(out, other, d.linear.Bias, true)
		d.SoftCap(out, 2)
	})
}

// assign checks those of a model with per-layer embeddings.
func (d *dense) assign(batch *step.Batch) {
	n := len(batch.Tokens)
	in, normed, out := d.in.First(n), d.normed.First(n), d.out.First(n)
	d.checkRows("assigning some columns", float32Limit, batch, d.out, func() {
		d.Embed(in, d.tokens, 0)
		d.Embed(out, d.residuals, 0)
		d.Assign(d.someOut.First(n), d.someIn.First(n))
	})
	const beyondFloat16 = large * large / 4
	d.checkRows("assigning an operand, and a product", d.rounded, batch, d.out, func() {
		d.Embed(in, d.tokens, 0)
		d.Scale(in, beyondFloat16)
		d.Assign(normed, in)
		d.MatMul(out, normed, device.Linear{Weight: d.linear.Weight}, false)
		d.Scale(out, 1.0/beyondFloat16)
	})
}

// gather takes the sampled rows, and copies them over the batch's last ones.
func (d *dense) gather(batch *step.Batch) {
	n, sampled := len(batch.Tokens), len(batch.Sampled)
	d.checkRows("gathering and copying rows", limit{}, batch, d.out, func() {
		d.Embed(d.out.First(n), d.residuals, 0)
		d.Gather(d.other.First(sampled), d.out.First(n))
		d.Copy(d.out.Slice(n-sampled+1, sampled-1), d.other.First(sampled-1))
	})
}
