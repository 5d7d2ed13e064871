package qwen35

import (
	"github.com/nearkv/nearkv/device"
	"github.com/nearkv/nearkv/model/llama"
	"github.com/nearkv/nearkv/model/network"
)

// mtp loads the head for multi-token prediction: a projection of a token's embedding beside the hidden state before it,
// and one full-attention layer. It shares the model's embedding and output head, and takes hidden states after the final norm.
func (l *loader) mtp(embedding device.Matrix, finalNorm device.Norm, head device.Linear, feedForwards llama.LoadFeedForward) *network.MTP {
	const root, at = "mtp.", "mtp.layers.0."
	c := l.Config
	m := &network.MTP{Previous: l.Scratch(c.Hidden, device.Values), Final: l.Scratch(c.Hidden, device.Values)}
	m.Finish = func(q device.Queue, hidden device.Buffer) {
		q.NormValues(m.Final.First(hidden.Rows), hidden, finalNorm.Weight, false)
	}

	both, operand := l.Scratch(2*c.Hidden, device.Values), l.Scratch(2*c.Hidden, device.Operand)
	left, right := l.View(both, 0, c.Hidden), l.View(both, c.Hidden, c.Hidden)
	leftNorm, rightNorm := l.norm(root+"pre_fc_norm_embedding", c.Hidden, network.Inner), l.norm(root+"pre_fc_norm_hidden", c.Hidden, network.Inner)
	projection := l.Linear(network.Projection{Name: root + "fc", Outputs: c.Hidden, Inputs: 2 * c.Hidden})
	m.Embed = func(q device.Queue, hidden device.Buffer) {
		n := hidden.Rows
		q.Embed(hidden, embedding, 0)
		q.Assign(left.First(n), hidden)
		q.Assign(right.First(n), m.Previous.First(n))
		q.NormValues(left.First(n), left.First(n), leftNorm.Weight, false)
		q.NormValues(right.First(n), right.First(n), rightNorm.Weight, false)
		q.Assign(operand.First(n), both.First(n))
		q.MatMul(hidden, operand.First(n), projection, false)
	}

	l.attention(&m.Network, at, len(c.Attention)-1)
	m.Add(l.feedForward(at, feedForwards(c.Layers, at)))

	norm := l.norm(root+"norm", c.Hidden, network.Logits)
	m.Head = func(q device.Queue, logits, hidden device.Buffer) {
		q.NormValues(m.Previous.First(hidden.Rows), hidden, norm.Weight, false)
		q.MatMul(logits, l.normalise(q, network.Rows{Hidden: hidden}, norm), head, false)
	}
	return m
}
