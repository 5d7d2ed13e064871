package gemma

import (
	"math"

	"github.com/nearkv/nearkv/device"
	"github.com/nearkv/nearkv/model/network"
)

// layerInputs is the per-layer embeddings of Gemma 4 E2B and E4B. A layer's input is its part of the token's
// row in a second table, plus the norm of a projection of the token's embedding, both over the root of 2.
type layerInputs struct {
	*decoder
	table      device.Matrix
	projection device.Linear
	weight     device.Vector // of that norm

	projected                     *network.Sliced
	gateUp, besideGate, activated device.Buffer // besideGate is the second half of gateUp
}

func (d *decoder) loadLayerInputs() *layerInputs {
	c := d.Config
	width, all := c.LayerInput, c.Layers*c.LayerInput
	in := &layerInputs{
		decoder:    d,
		table:      d.LayerTable("model.embed_tokens_per_layer.weight", d.inputVocab, all),
		projection: d.Linear(projection("model.per_layer_model_projection", all, c.Hidden)),
		weight:     d.DividedRMSNorm("model.per_layer_projection_norm", width, network.Inner, math.Sqrt2).Weight,
		projected:  d.Slice(d.Scratch(all, device.Values), width),
		gateUp:     d.Scratch(2*width, device.Values),
		activated:  d.Scratch(width, device.Operand),
	}
	in.besideGate = d.View(in.gateUp, width, width)
	return in
}

// embed queues the inputs of all layers.
func (in *layerInputs) embed(q device.Queue, rows network.Rows) {
	c, n := in.Config, rows.Hidden.Rows
	inputs, embedded, projected := rows.Inputs.All.First(n), in.normed.First(n), in.projected.All.First(n)
	q.Embed(inputs, in.table, 0)
	q.Scale(inputs, float32(math.Sqrt(float64(c.LayerInput)/2)))
	q.Assign(embedded, rows.Hidden)
	q.MatMul(projected, embedded, in.projection, false)
	q.Scale(projected, 1/c.Multipliers.Embedding)
	for layer, input := range rows.Inputs.Layers {
		q.NormValues(input.First(n), in.projected.Layers[layer].First(n), in.weight, true)
	}
}

// load returns the block in which the residual stream gates a layer's input, and takes the result.
func (in *layerInputs) load(layer int, at string) network.Block {
	hidden, width := in.Config.Hidden, in.Config.LayerInput
	gate, out := in.Linear(projection(at+"per_layer_input_gate", width, hidden)), in.Linear(projection(at+"per_layer_projection", hidden, width))
	after := in.norm(at+"post_per_layer_input_norm", hidden, network.Inner)
	return func(q device.Queue, rows network.Rows) {
		n := rows.Hidden.Rows
		stream, gateUp, activated, branch := in.normed.First(n), in.gateUp.First(n), in.activated.First(n), in.branch.First(n)
		q.Assign(stream, rows.Hidden)
		q.MatMul(gateUp, stream, gate, false) // first, since it leaves the second half undefined
		q.Assign(in.besideGate.First(n), rows.Inputs.Layers[layer].First(n))
		q.Activate(activated, gateUp, device.GeGLU)
		q.MatMul(branch, activated, out, false)
		q.NormValues(rows.Hidden, branch, after.Weight, true)
	}
}
