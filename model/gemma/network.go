package gemma

import (
	"fmt"
	"math"
	"regexp"
	"strconv"

	"github.com/nearkv/nearkv/device"
	"github.com/nearkv/nearkv/model/network"
)

var (
	inDecoder = regexp.MustCompile(`^(model|lm_head)\.`)
	derived   = regexp.MustCompile(`\.rotary_emb.*inv_freq$`)
)

// variant is what the models of this family differ in, beside their Config.
type variant struct {
	fourth             bool // it is Gemma 4
	globalKeysAsValues bool // the global layers have no projection for values
	wideReaders        bool // the layers that store no KV have MLPs of twice the width
	inputVocab         int  // the rows of the per-layer embeddings
}

// decoder loads the layers, which share its scratch buffers.
type decoder struct {
	variant
	*network.Loader
	normed              device.Buffer
	branch              device.Buffer // what attention or an MLP gives, before its norm
	scores, mixed, both device.Buffer // with experts: their router's output, their own, and its sum with the MLP's
}

// Build implements network.Builder.
func (v variant) Build(l *network.Loader) *network.Network {
	c := l.Config
	d := &decoder{
		variant: v, Loader: l, normed: l.Scratch(c.Hidden, device.Operand), branch: l.Scratch(c.Hidden, device.Values),
	}
	if c.Experts.Count > 0 {
		d.scores, d.mixed, d.both = l.Scores(), l.Scratch(c.Hidden, device.Residual), l.Scratch(c.Hidden, device.Values)
	}
	norm := d.norm("model.norm", c.Hidden, network.Logits)
	embedding, head := l.Embeddings("model.embed_tokens.weight", "lm_head.weight")
	n := &network.Network{
		Embed: func(q device.Queue, hidden device.Buffer) {
			q.Embed(hidden, embedding, 0)
			q.Scale(hidden, c.Multipliers.Embedding)
		},
		Head: func(q device.Queue, logits, hidden device.Buffer) {
			q.Norm(hidden, hidden, norm)
			q.MatMul(logits, hidden, head, false)
			if c.LogitCap != 0 {
				q.SoftCap(logits, c.LogitCap)
			}
		},
	}
	var inputs *layerInputs
	if c.LayerInput > 0 {
		inputs = d.loadLayerInputs()
		n.LayerInputs = inputs.embed
	}
	loadMLP := l.GatedMLPs(c.FFN, device.GeGLU, false)
	for layer := range c.Layers {
		if v.wideReaders && layer == c.Layers-c.Readers {
			loadMLP = l.GatedMLPs(2*c.FFN, device.GeGLU, false)
		}
		at := fmt.Sprintf("model.layers.%d.", layer)
		d.addAttention(n, layer, at)
		n.Add(d.feedForward(at, loadMLP))
		if inputs != nil {
			n.Add(inputs.load(layer, at))
		}
		if v.fourth {
			factor := l.Factors(at+"layer_scalar", 1)[0]
			n.Add(func(q device.Queue, rows network.Rows) { q.Scale(rows.Hidden, factor) })
		}
	}
	l.RefuseUnused(inDecoder, derived)
	return n
}

func (d *decoder) norm(name string, size int, role network.Role) device.Norm {
	return d.Norm(network.NormWeight{Name: name + ".weight", Size: size, Role: role, LessOne: !d.fourth})
}

// loadQKV loads what makes a layer's queries and, if it stores them, its keys and values.
func (d *decoder) loadQKV(layer int, at string) (qkv device.Linear, norms device.HeadNorms) {
	c, a := d.Config, d.Config.Attention[layer]
	parts := []network.Projection{projection(at+"q_proj", a.Heads*a.HeadDim, c.Hidden)}
	norms.Q = d.norm(at+"q_norm", a.HeadDim, network.Inner).Weight
	if layer >= c.Layers-c.Readers {
		d.Ignore(at+"k_proj.", at+"v_proj.", at+"k_norm.") // They are published, and transformers drops them too.
		return d.Linear(parts...), norms
	}
	parts = append(parts, projection(at+"k_proj", a.KVHeads*a.HeadDim, c.Hidden))
	norms.K, norms.KeysAsValues = d.norm(at+"k_norm", a.HeadDim, network.Inner).Weight, d.globalKeysAsValues && a.Window == 0
	if !norms.KeysAsValues {
		parts = append(parts, projection(at+"v_proj", a.KVHeads*a.HeadDim, c.Hidden))
	}
	if d.fourth {
		norms.V = d.Ones(a.HeadDim)
	}
	return d.Linear(parts...), norms
}

func (d *decoder) addAttention(n *network.Network, layer int, at string) {
	hidden, a := d.Config.Hidden, d.Config.Attention[layer]
	before := d.norm(at+"input_layernorm", hidden, network.Inner)
	qkv, norms := d.loadQKV(layer, at+"self_attn.")
	out := d.Linear(projection(at+"self_attn.o_proj", hidden, a.Heads*a.HeadDim))
	after := d.norm(at+"post_attention_layernorm", hidden, network.Inner)
	d.FindKVScales(at + "self_attn.")

	n.Add(func(q device.Queue, rows network.Rows) {
		normed := d.normed.First(rows.Hidden.Rows)
		q.Norm(normed, rows.Hidden, before)
		q.MatMul(rows.QKV, normed, qkv, false)
	})
	n.Attend(network.Attention{Layer: layer, Norms: norms})
	n.Add(func(q device.Queue, rows network.Rows) {
		branch := d.branch.First(rows.Hidden.Rows)
		q.MatMul(branch, rows.Attended, out, false)
		q.NormValues(rows.Hidden, branch, after.Weight, true)
	})
}

func (d *decoder) feedForward(at string, loadMLP func(at string) network.GatedMLP) network.Block {
	hidden := d.Config.Hidden
	before := d.norm(at+"pre_feedforward_layernorm", hidden, network.Inner)
	mlp := loadMLP(at + "mlp.")
	var experts *experts
	if d.Config.Experts.Count > 0 {
		experts = d.loadExperts(at)
	}
	after := d.norm(at+"post_feedforward_layernorm", hidden, network.Inner)
	return func(q device.Queue, rows network.Rows) {
		n := rows.Hidden.Rows
		normed, branch := d.normed.First(n), d.branch.First(n)
		q.Norm(normed, rows.Hidden, before)
		mlp(q, branch, normed, false)
		if experts != nil {
			branch = d.addExperts(q, experts, rows.Hidden, branch)
		}
		q.NormValues(rows.Hidden, branch, after.Weight, true)
	}
}

// experts run beside a layer's MLP.
type experts struct {
	beforeRouter, before, after, afterMLP device.Norm
	router                                device.Linear
	mixture                               device.Experts
}

// loadExperts takes an expert's gate and up as one matrix, as they are published, or apart.
func (d *decoder) loadExperts(at string) *experts {
	hidden, e := d.Config.Hidden, d.Config.Experts
	joined := d.Stores(at + "experts.0.gate_up_proj.weight")
	return &experts{
		afterMLP:     d.norm(at+"post_feedforward_layernorm_1", hidden, network.Inner),
		beforeRouter: d.Norm(network.NormWeight{Name: at + "router.scale", Size: hidden, Divisor: float32(math.Sqrt(float64(hidden)))}),
		router:       d.Router(at+"router.proj", false),
		before:       d.norm(at+"pre_feedforward_layernorm_2", hidden, network.Inner),
		mixture: d.ScaledExperts(d.Factors(at+"router.per_expert_scale", e.Count), func(index int) network.Expert {
			own := at + "experts." + strconv.Itoa(index) + "."
			up := []network.Projection{projection(own+"gate_proj", e.FFN, hidden), projection(own+"up_proj", e.FFN, hidden)}
			if joined {
				up = []network.Projection{projection(own+"gate_up_proj", 2*e.FFN, hidden)}
			}
			return network.Expert{Up: up, Down: projection(own+"down_proj", hidden, e.FFN)}
		}),
		after: d.norm(at+"post_feedforward_layernorm_2", hidden, network.Inner),
	}
}

// addExperts returns the sum of the MLP's output and the experts', each after a norm of its own.
func (d *decoder) addExperts(q device.Queue, e *experts, hidden, fromMLP device.Buffer) device.Buffer {
	n := hidden.Rows
	normed, scores, mixed, both := d.normed.First(n), d.scores.First(n), d.mixed.First(n), d.both.First(n)
	q.Norm(normed, hidden, e.beforeRouter)
	q.MatMul(scores, normed, e.router, false)
	q.Norm(normed, hidden, e.before)
	q.Scale(mixed, 0)
	q.Mix(mixed, normed, scores, e.mixture)
	q.NormValues(both, fromMLP, e.afterMLP.Weight, false)
	q.NormValues(both, mixed, e.after.Weight, true)
	return both
}

func projection(name string, outputs, inputs int) network.Projection {
	return network.Projection{Name: name, Outputs: outputs, Inputs: inputs}
}
