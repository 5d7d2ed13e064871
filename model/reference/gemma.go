package reference

import (
	"fmt"
	"math"
	"slices"
	"strings"

	"github.com/nearkv/nearkv/internal/step"
)

func (m oracle) isGemma() bool { return strings.HasPrefix(m.Architecture, "Gemma") }

// gemma is Gemma 3 and 4. The tensors show which parts a layer has.
func (m oracle) gemma(tokens []step.Token) [][]float64 {
	x, head := m.embed("embed_tokens.weight", tokens)
	scaleRows(x, math.Sqrt(float64(m.Hidden)))
	inputs, kv := m.layerInputs(tokens, x), map[int]keysAndValues{}
	for i := range m.Layers {
		at := fmt.Sprintf("layers.%d.", i)
		addRows(x, m.norm(at+"post_attention_layernorm", m.gemmaAttention(i, at+"self_attn.", m.norm(at+"input_layernorm", x), kv)))

		y := m.gatedMLP(at+"mlp.", m.norm(at+"pre_feedforward_layernorm", x))
		if m.Experts.Count > 0 {
			scores := m.linear(at+"router.proj", scaleRows(m.normWith(m.vector(at+"router.scale"), nil, x), 1/math.Sqrt(float64(m.Hidden))))
			mixed := m.experts(i, at, m.norm(at+"pre_feedforward_layernorm_2", x), scores, m.vector(at+"router.per_expert_scale"))
			y = m.norm(at+"post_feedforward_layernorm_1", y)
			addRows(y, m.norm(at+"post_feedforward_layernorm_2", mixed))
		}
		addRows(x, m.norm(at+"post_feedforward_layernorm", y))
		if inputs != nil {
			gated := m.linear(at+"per_layer_input_gate", x)
			for p, row := range gated {
				for j, g := range row {
					row[j] = gelu(g) * inputs[p][i][j]
				}
			}
			addRows(x, m.norm(at+"post_per_layer_input_norm", m.linear(at+"per_layer_projection", gated)))
		}
		if factor := m.vector(at + "layer_scalar"); factor != nil {
			scaleRows(x, factor[0])
		}
	}
	logits, limit := project(head, m.norm("norm", x)), float64(m.LogitCap)
	for p := 0; p < len(logits) && limit != 0; p++ {
		for i, logit := range logits[p] {
			logits[p][i] = limit * math.Tanh(logit/limit)
		}
	}
	return logits
}

// layerInputs returns [position][layer][dim] for the tokens and their scaled embeddings, or nil if the model has none.
func (m oracle) layerInputs(tokens []step.Token, x [][]float64) (inputs [][][]float64) {
	if m.LayerInput == 0 {
		return nil
	}
	byLayer := func(row []float64) [][]float64 { return slices.Collect(slices.Chunk(row, m.LayerInput)) }
	for p, row := range scaleRows(m.linear("per_layer_model_projection", x), 1/math.Sqrt(float64(m.Hidden))) {
		own := m.norm("per_layer_projection_norm", byLayer(row))
		addRows(own, scaleRows(byLayer(readRow(m.tensors["embed_tokens_per_layer.weight"], int(tokens[p]))), math.Sqrt(float64(m.LayerInput))))
		inputs = append(inputs, scaleRows(own, 1/math.Sqrt2))
	}
	return inputs
}

type keysAndValues struct{ k, v [][]float64 }

// gemmaAttention takes and updates the KV of the last layer that made any, for each window.
func (m oracle) gemmaAttention(layer int, at string, x [][]float64, last map[int]keysAndValues) [][]float64 {
	a, q := m.Attention[layer], m.linear(at+"q_proj", x)
	m.rotate(at+"q_norm", a.Rope, q)
	if layer < m.Layers-m.Readers {
		last[a.Window] = m.gemmaKV(layer, at, x)
	}
	return m.linear(at+"o_proj", m.attention(q, last[a.Window].k, last[a.Window].v, &a.Shape, nil))
}

func (m oracle) gemmaKV(layer int, at string, x [][]float64) keysAndValues {
	a, values := m.Attention[layer], at+"v_proj"
	if m.tensors[values+".weight"] == nil {
		values = at + "k_proj"
	}
	k, v := m.linear(at+"k_proj", x), m.linear(values, x)
	m.rotate(at+"k_norm", a.Rope, k)
	for p := 0; p < len(v) && strings.HasPrefix(m.Architecture, "Gemma4"); p++ {
		v[p] = slices.Concat(m.normWith(nil, nil, slices.Collect(slices.Chunk(v[p], a.HeadDim)))...)
	}
	return keysAndValues{k, v}
}
