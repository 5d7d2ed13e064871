package qwen35

import (
	"fmt"
	"regexp"

	"github.com/nearkv/nearkv/device"
	"github.com/nearkv/nearkv/model/llama"
	"github.com/nearkv/nearkv/model/moe"
	"github.com/nearkv/nearkv/model/network"
)

var (
	inDecoder = regexp.MustCompile(`^(model|layers|norm|lm_head)\.`)
	derived   = regexp.MustCompile(`\.rotary_emb\.inv_freq$`)
)

type builder struct {
	recurrent []bool // [layer]
}

// loader is a network.Loader with the scratch buffers that all layers share.
type loader struct {
	*network.Loader
	normed                       device.Buffer
	projected, convolved, recall device.Buffer // of a DeltaNet
	gates, gated                 device.Buffer // of attention
}

// Build implements network.Builder.
func (b *builder) Build(from *network.Loader) *network.Network {
	c, root := from.Config, "model."
	if from.Stores("norm.weight") { // The model was saved without its head.
		root = ""
	}
	l := &loader{
		Loader:    from,
		normed:    from.Scratch(c.Hidden, device.Operand),
		projected: from.Scratch(c.Delta.InputCols(), device.Values),
		convolved: from.Scratch(c.Delta.Channels(), device.Values),
		recall:    from.Scratch(c.Delta.OutputCols(), device.Operand),
		gates:     from.Scratch(c.Heads*c.HeadDim, device.Values),
		gated:     from.Scratch(c.Heads*c.HeadDim, device.Operand),
	}
	norm := l.norm(root+"norm", c.Hidden, network.Logits)
	embedding, head := l.Embeddings(root+"embed_tokens.weight", "lm_head.weight")
	n := &network.Network{
		Embed: func(q device.Queue, hidden device.Buffer) { q.Embed(hidden, embedding, 0) },
		Head: func(q device.Queue, logits, hidden device.Buffer) {
			q.Norm(hidden, hidden, norm)
			q.MatMul(logits, hidden, head, false)
		},
	}
	feedForwards, deltaNets := l.feedForwards(), 0
	for i, recurrent := range b.recurrent {
		at := fmt.Sprintf("%slayers.%d.", root, i)
		if recurrent {
			n.Add(l.deltaNet(at, deltaNets))
			deltaNets++
		} else {
			l.FindKVScales(at + "self_attn.")
			l.attention(n, at, i-deltaNets)
		}
		n.Add(l.feedForward(at, feedForwards(i, at)))
	}
	if c.LoadsMTP {
		n.MTP = l.mtp(embedding, norm, head, feedForwards)
	}
	l.RefuseUnused(inDecoder, derived)
	return n
}

func (l *loader) feedForward(at string, forward llama.FeedForward) network.Block {
	norm := l.norm(at+"post_attention_layernorm", l.Config.Hidden, network.Inner)
	return func(q device.Queue, rows network.Rows) { forward(q, rows.Hidden, l.normalise(q, rows, norm)) }
}

// norm loads an RMS norm that scales by 1 plus its weight.
func (l *loader) norm(name string, size int, role network.Role) device.Norm {
	return l.Norm(network.NormWeight{Name: name + ".weight", Size: size, Role: role, LessOne: true})
}

func (l *loader) normalise(q device.Queue, rows network.Rows, norm device.Norm) device.Buffer {
	normed := l.normed.First(rows.Hidden.Rows)
	q.Norm(normed, rows.Hidden, norm)
	return normed
}

// input describes a projection of the residual stream, and output one into it.
func (l *loader) input(name string, outputs int, role network.Role) network.Projection {
	return network.Projection{Name: name, Outputs: outputs, Inputs: l.Config.Hidden, Role: role}
}

func (l *loader) output(name string, inputs int) device.Linear {
	return l.Linear(network.Projection{Name: name, Outputs: l.Config.Hidden, Inputs: inputs, Role: network.Residual})
}

func (l *loader) deltaNet(at string, index int) network.Block {
	shape, own := &l.Config.Delta, at+"linear_attn."
	norm := l.norm(at+"input_layernorm", l.Config.Hidden, network.Inner)
	in := l.Linear(
		l.input(own+"in_proj_qkv", shape.Channels(), network.Inner), l.input(own+"in_proj_z", shape.OutputCols(), network.Inner),
		l.input(own+"in_proj_b", shape.Heads, network.Inner), l.input(own+"in_proj_a", shape.Heads, network.Inner))
	layer, out := l.DeltaLayer(own, index), l.output(own+"out_proj", shape.OutputCols())
	return func(q device.Queue, rows network.Rows) {
		n := rows.Hidden.Rows
		q.MatMul(l.projected.First(n), l.normalise(q, rows, norm), in, false)
		q.DeltaNet(l.recall.First(n), l.convolved.First(n), l.projected.First(n), layer, rows.Runs)
		q.MatMul(rows.Hidden, l.recall.First(n), out, true)
	}
}

// attention adds a full-attention layer. Its gates are projected after the hand-off, so that they need not outlive a stage.
func (l *loader) attention(n *network.Network, at string, kvLayer int) {
	c, own := l.Config, at+"self_attn."
	queries, keys := c.Heads*c.HeadDim, c.KVHeads*c.HeadDim
	norm := l.norm(at+"input_layernorm", c.Hidden, network.Inner)
	qkv, gate := l.SplitLinear(c.HeadDim,
		l.input(own+"q_proj", 2*queries, network.Scores), l.input(own+"k_proj", keys, network.Scores), l.input(own+"v_proj", keys, network.Inner))
	out := l.output(own+"o_proj", queries)

	n.Add(func(q device.Queue, rows network.Rows) { q.MatMul(rows.QKV, l.normalise(q, rows, norm), qkv, false) })
	n.Attend(network.Attention{Layer: kvLayer, Norms: device.HeadNorms{
		Q: l.norm(own+"q_norm", c.HeadDim, network.Scores).Weight, K: l.norm(own+"k_norm", c.HeadDim, network.Scores).Weight,
	}})
	n.Add(func(q device.Queue, rows network.Rows) {
		gates, gated := l.gates.First(rows.Hidden.Rows), l.gated.First(rows.Hidden.Rows)
		q.MatMul(gates, l.normalise(q, rows, norm), gate, false)
		q.Gate(gated, rows.Attended, gates, false)
		q.MatMul(rows.Hidden, gated, out, true)
	})
}

// feedForwards returns a loader of MLPs, or of routed experts beside a shared one, whose output has a gate.
func (l *loader) feedForwards() llama.LoadFeedForward {
	c := l.Config
	if c.Experts.Count == 0 {
		return llama.Variant{}.MLPs(l.Loader)
	}
	scores, loadMLP := l.Scores(), l.GatedMLPs(c.FFN, device.SwiGLU, false)
	shared, share := l.Scratch(c.Hidden, device.Values), l.Scratch(1, device.Values)
	return func(_ int, at string) llama.FeedForward {
		mlp, gate := loadMLP(at+"mlp.shared_expert."), l.Scorer(at+"mlp.shared_expert_gate", 1, false)
		routed := moe.LoadQwen(l.Loader, at, scores)
		return func(q device.Queue, hidden, normed device.Buffer) {
			n := hidden.Rows
			mlp(q, shared.First(n), normed, false)
			q.MatMul(share.First(n), normed, gate, false)
			q.Gate(hidden, shared.First(n), share.First(n), true)
			routed(q, hidden, normed)
		}
	}
}
