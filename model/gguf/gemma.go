package gguf

import (
	"maps"
	"slices"
	"strconv"
)

var gemmaModules = union(llamaModules, map[string]string{
	"blk.#.post_attention_norm": "model.layers.#.post_attention_layernorm",
	"blk.#.ffn_norm":            "model.layers.#.pre_feedforward_layernorm",
	"blk.#.post_ffw_norm":       "model.layers.#.post_feedforward_layernorm",
})

var gemma4Modules = union(gemmaModules, map[string]string{
	"per_layer_token_embd":            "model.embed_tokens_per_layer",
	"per_layer_model_proj":            "model.per_layer_model_projection",
	"per_layer_proj_norm":             "model.per_layer_projection_norm",
	"blk.#.inp_gate":                  "model.layers.#.per_layer_input_gate",
	"blk.#.proj":                      "model.layers.#.per_layer_projection",
	"blk.#.post_norm":                 "model.layers.#.post_per_layer_input_norm",
	"blk.#.layer_output_scale.weight": "model.layers.#.layer_scalar",
	"blk.#.pre_ffw_norm_2":            "model.layers.#.pre_feedforward_layernorm_2",
	"blk.#.post_ffw_norm_1":           "model.layers.#.post_feedforward_layernorm_1",
	"blk.#.post_ffw_norm_2":           "model.layers.#.post_feedforward_layernorm_2",
	"blk.#.ffn_gate_inp":              "model.layers.#.router.proj",
	"blk.#.ffn_gate_inp.scale":        "model.layers.#.router.scale",
	"blk.#.ffn_down_exps.scale":       "model.layers.#.router.per_expert_scale",
	"blk.#.ffn_gate_up_exps":          "model.layers.#.experts." + eachExpert + ".gate_up_proj",
	"blk.#.ffn_gate_exps":             "model.layers.#.experts." + eachExpert + ".gate_proj",
	"blk.#.ffn_up_exps":               "model.layers.#.experts." + eachExpert + ".up_proj",
	"blk.#.ffn_down_exps":             "model.layers.#.experts." + eachExpert + ".down_proj",
})

// gemma4Keys lacks feed_forward_length, which may be a list.
func gemma4Keys() map[string]string {
	keys := maps.Clone(llamaKeys)
	delete(keys, "feed_forward_length")
	return keys
}

// readGemma reads what both generations have. It returns whether each layer has the window, or nil if no list says so.
func readGemma(r *keyReader, m *Model) (windowed []float64) {
	local := Object{}
	r.copyTo(local, map[string]string{"rope.freq_base_swa": "rope_theta"})
	m.Config["rope_parameters"] = Object{"full_attention": m.Config["rope_parameters"], "sliding_attention": local}
	if limit := r.value("final_logit_softcapping"); limit != 0.0 {
		m.Config["final_logit_softcapping"] = limit
	}
	m.Config["sliding_window"] = nil
	if window := r.value("attention.sliding_window"); window != 0.0 {
		m.Config["sliding_window"] = window
	}
	windowed = r.list("attention.sliding_window_pattern", m.layers)
	var types []string
	for _, flag := range windowed {
		types = append(types, map[bool]string{false: "full_attention", true: "sliding_attention"}[flag != 0])
	}
	m.Config["layer_types"] = types
	return windowed
}

func readGemma3(r *keyReader, m *Model) {
	r.ignore("vision.", "mm.") // Google's own files describe the vision model, which is in another.
	if readGemma(r, m) == nil {
		r.copyTo(m.Config, map[string]string{"attention.sliding_window_pattern": "sliding_window_pattern"})
	}
	// No key has the scale of the scores. The 27B has one of its own, and llama.cpp too knows it by its layers.
	const layersOf27B = 62
	m.Config["query_pre_attn_scalar"] = m.headDim
	if m.layers == layersOf27B {
		m.Config["query_pre_attn_scalar"] = r.size("embedding_length", 1) / r.size("attention.head_count", 1)
	}
}

// readGemma4 leaves the global layers' partial rotation to RopeDivisors.
func readGemma4(r *keyReader, m *Model) {
	windowed := readGemma(r, m)
	if windowed == nil {
		r.fail("%sattention.sliding_window_pattern is missing, or is not a list: convert the model again", r.prefix)
	}
	localDim := r.size("attention.key_length_swa", m.headDim)
	r.require("attention.value_length_swa", float64(localDim))
	r.require("rope.dimension_count_swa", float64(localDim))
	kvHeads, layers := r.list("attention.head_count_kv", m.layers), Object{}
	for i, flag := range windowed {
		own := Object{"head_dim": m.headDim}
		if flag != 0 {
			own["head_dim"] = localDim
		}
		if kvHeads != nil {
			own["num_key_value_heads"] = kvHeads[i]
		}
		layers[strconv.Itoa(i)] = own
	}
	m.Config["head_dim"], m.Config["per_layer_config"], m.Config["hidden_size_per_layer_input"] = localDim, layers, 0
	r.copyTo(m.Config, map[string]string{"embedding_length_per_layer_input": "hidden_size_per_layer_input"})
	readGemma4Readers(r, m, windowed)
	if kvHeads != nil {
		m.Config["num_key_value_heads"] = kvHeads[0]
	} else {
		m.Config["num_key_value_heads"] = r.size("attention.head_count_kv", r.size("attention.head_count", 1))
	}
	if count := r.value("expert_count"); count != nil && count != 0.0 {
		m.experts = r.experts()
		m.Config["enable_moe_block"], m.Config["num_experts"] = true, m.experts
		r.copyTo(m.Config, map[string]string{"expert_used_count": "top_k_experts", "expert_feed_forward_length": "moe_intermediate_size"})
	}
}

// readGemma4Readers reads how many layers store no KV, and the width of the MLPs, which is double in those or else the same.
func readGemma4Readers(r *keyReader, m *Model, windowed []float64) {
	storing := m.layers
	if readers := r.value("attention.shared_kv_layers"); readers != nil && readers != 0.0 {
		storing -= r.size("attention.shared_kv_layers", 1)
		m.Config["num_kv_shared_layers"] = readers
	}
	for layer, flag := range windowed {
		if layer < storing && (flag == 0 || layer == m.layers-1) {
			m.globalLayer = layer
		}
	}
	widths := r.list("feed_forward_length", m.layers)
	if widths == nil {
		if !r.Has(r.prefix + "feed_forward_length") {
			r.fail("the key %sfeed_forward_length is missing: convert the model again", r.prefix)
		}
		m.Config["intermediate_size"] = r.value("feed_forward_length")
		return
	}
	wide := slices.Max(widths) > widths[0]
	m.Config["intermediate_size"], m.Config["use_double_wide_mlp"] = widths[0], wide
	for layer, width := range widths {
		want := widths[0]
		if wide && layer >= storing {
			want *= 2
		}
		if width != want {
			r.fail("%sfeed_forward_length is %v in layer %d, which is not supported: use a model with %v there", r.prefix, width, layer, want)
		}
	}
}
