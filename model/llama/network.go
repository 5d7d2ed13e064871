package llama

import (
	"fmt"
	"regexp"

	"github.com/nearkv/nearkv/device"
	"github.com/nearkv/nearkv/model/network"
)

var (
	inDecoder = regexp.MustCompile(`^(model|layers|norm|lm_head)\.`)
	derived   = regexp.MustCompile(`\.rotary_emb\.inv_freq$`)
)

// FeedForward queues what follows a layer's attention: it adds its output for normed to hidden.
type FeedForward func(q device.Queue, hidden, normed device.Buffer)

// LoadFeedForward loads that of a layer, the names of whose tensors start with at.
type LoadFeedForward func(layer int, at string) FeedForward

// Build implements network.Builder.
func (v Variant) Build(l *network.Loader) *network.Network { return v.BuildWith(l, v.MLPs(l)) }

// BuildWith is Build with something else in place of the MLPs.
func (v Variant) BuildWith(l *network.Loader, feedForward LoadFeedForward) *network.Network {
	c, root := l.Config, "model."
	if l.Stores("norm.weight") { // The model was saved without its head.
		root = ""
	}
	normed, m := l.Scratch(c.Hidden, device.Operand), c.Multipliers.OrOne()
	d := &decoder{
		scale: m.Embedding / m.Residual, // see StreamEps
		norm:  l.DividedRMSNorm(root+"norm", c.Hidden, network.Logits, m.LogitDivisor),
	}
	d.embedding, d.head = l.Embeddings(root+"embed_tokens.weight", "lm_head.weight")

	n := &network.Network{Embed: d.embed, Head: d.logits}
	for i := range c.Layers {
		at := fmt.Sprintf("%slayers.%d.", root, i)
		a := v.loadAttention(l, at, normed)
		norm := l.RMSNorm(at+"post_attention_layernorm", c.Hidden, network.Inner)
		l.FindKVScales(at + "self_attn.")
		n.Add(a.input)
		n.Attend(network.Attention{Layer: i, Norms: device.HeadNorms{Q: a.qNorm.Weight, K: a.kNorm.Weight}, Sinks: a.sinks})
		n.Add(a.output, normedBlock(normed, norm, feedForward(i, at)))
	}
	l.RefuseUnused(inDecoder, derived)
	return n
}

// decoder is what lies before and after the layers.
type decoder struct {
	embedding device.Matrix
	scale     float32 // of the embedding
	norm      device.Norm
	head      device.Linear
}

func (d *decoder) embed(q device.Queue, hidden device.Buffer) {
	q.Embed(hidden, d.embedding, 0)
	if d.scale != 1 {
		q.Scale(hidden, d.scale)
	}
}

func (d *decoder) logits(q device.Queue, logits, hidden device.Buffer) {
	q.Norm(hidden, hidden, d.norm)
	q.MatMul(logits, hidden, d.head, false)
}

type attention struct {
	normed             device.Buffer
	norm, qNorm, kNorm device.Norm
	qkv, out           device.Linear
	sinks              device.Vector
}

func (v Variant) loadAttention(l *network.Loader, at string, normed device.Buffer) *attention {
	c := l.Config
	queries, keys := c.Heads*c.HeadDim, c.KVHeads*c.HeadDim
	a := &attention{
		normed: normed,
		norm:   l.RMSNorm(at+"input_layernorm", c.Hidden, network.Inner),
		qkv: l.Linear(
			linear(at+"self_attn.q_proj", queries, c.Hidden, v.QKVBias, network.Scores),
			linear(at+"self_attn.k_proj", keys, c.Hidden, v.QKVBias, network.Scores),
			linear(at+"self_attn.v_proj", keys, c.Hidden, v.QKVBias, network.Inner)),
		out: l.Linear(linear(at+"self_attn.o_proj", c.Hidden, queries, v.OutBias, network.Residual)),
	}
	if v.QKNorm {
		a.qNorm = l.RMSNorm(at+"self_attn.q_norm", c.HeadDim, network.Scores)
		a.kNorm = l.RMSNorm(at+"self_attn.k_norm", c.HeadDim, network.Scores)
	}
	if v.Sinks {
		a.sinks = l.Sinks(at + "self_attn.sinks")
	}
	return a
}

func (a *attention) input(q device.Queue, rows network.Rows) {
	normed := a.normed.First(rows.Hidden.Rows)
	q.Norm(normed, rows.Hidden, a.norm)
	q.MatMul(rows.QKV, normed, a.qkv, false)
}

func (a *attention) output(q device.Queue, rows network.Rows) {
	q.MatMul(rows.Hidden, rows.Attended, a.out, true)
}

// MLPs returns a loader of gated MLPs, which share their scratch buffers.
func (v Variant) MLPs(l *network.Loader) LoadFeedForward {
	load := l.GatedMLPs(l.Config.FFN, device.SwiGLU, v.MLPBias)
	return func(_ int, at string) FeedForward {
		mlp := load(at + "mlp.")
		return func(q device.Queue, hidden, normed device.Buffer) { mlp(q, hidden, normed, true) }
	}
}

// normedBlock is the second half of a layer.
func normedBlock(normed device.Buffer, norm device.Norm, forward FeedForward) network.Block {
	return func(q device.Queue, rows network.Rows) {
		normed := normed.First(rows.Hidden.Rows)
		q.Norm(normed, rows.Hidden, norm)
		forward(q, rows.Hidden, normed)
	}
}

func linear(name string, outputs, inputs int, bias bool, role network.Role) network.Projection {
	return network.Projection{Name: name, Outputs: outputs, Inputs: inputs, Bias: bias, Role: role}
}
