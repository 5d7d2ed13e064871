package gguf

import (
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

// family is how llama.cpp's converter rewrites one architecture.
type family struct {
	modelType  string            // in config.json
	required   map[string]string // keys after the architecture's name, to those of config.json
	rotary     bool              // it has the keys of RoPE and of grouped heads, and may have rope_freqs
	smoothYarn bool              // its YaRN does not truncate, which older converters do not say
	windowed   string            // the modelType of a file with attention.sliding_window, if it may have that
	// modules are the tensors' names without .weight or .bias, to transformers'. A # stands for the layer.
	// A tensor that has no such suffix in transformers is listed by its whole name.
	modules map[string]string
	// interleaved are the modules in whose heads the rows that RoPE turns together are neighbours, not half a head apart.
	interleaved    []string
	fixed          Object                   // keys of config.json that llama.cpp takes for granted
	needs          Object                   // keys after the architecture's name, to the one value that each may have
	own            func(*keyReader, *Model) // reads the keys that no other family has; may be nil
	kvHeadsByLayer bool                     // attention.head_count_kv may be a list, which own reads
	partlyRotary   bool                     // rope.dimension_count may be less than a head, and own reads it
	withExperts    *family                  // the family of a file with an expert_count, if that is another
}

// families are by general.architecture.
var families = map[string]*family{
	"llama": {modelType: "llama", required: llamaKeys, rotary: true, windowed: "mistral", modules: llamaModules, interleaved: queriesAndKeys, own: readLlama, withExperts: mixtral},
	"qwen2": {modelType: "qwen2", required: llamaKeys, rotary: true, modules: llamaModules},
	"qwen3": {modelType: "qwen3", required: llamaKeys, rotary: true, modules: llamaModules},
	"gpt2":  {modelType: "gpt2", required: gpt2Keys, modules: gpt2Modules},
	"qwen3moe": {
		modelType: "qwen3_moe", rotary: true, fixed: Object{"norm_topk_prob": true},
		required: union(llamaKeys, expertKeys, map[string]string{"expert_feed_forward_length": "moe_intermediate_size"}),
		modules:  expertModules("mlp", "gate", "gate_proj", "up_proj", "down_proj"),
	},
	"gpt-oss": {
		modelType: "gpt_oss", rotary: true, smoothYarn: true,
		required: union(llamaKeys, expertKeys, map[string]string{"expert_feed_forward_length": "intermediate_size", "attention.sliding_window": "sliding_window"}),
		modules: union(expertModules("mlp", "router", "gate_proj", "up_proj", "down_proj"), map[string]string{
			"blk.#.ffn_norm": "", "blk.#.post_attention_norm": "model.layers.#.post_attention_layernorm", "blk.#.attn_sinks.weight": "model.layers.#.self_attn.sinks",
		}),
	},
	"mistral3":  {modelType: "ministral3", required: llamaKeys, rotary: true, windowed: "ministral3", modules: llamaModules, interleaved: queriesAndKeys, own: readMistral3},
	"gemma3":    {modelType: "gemma3_text", required: llamaKeys, rotary: true, modules: gemmaModules, own: readGemma3},
	"gemma4":    {modelType: "gemma4_text", required: gemma4Keys(), rotary: true, modules: gemma4Modules, own: readGemma4, kvHeadsByLayer: true},
	"qwen35":    {modelType: "qwen3_5_text", required: qwen35Keys, rotary: true, partlyRotary: true, modules: qwen35Modules, own: readQwen35},
	"qwen35moe": {modelType: "qwen3_5_moe_text", required: qwen35ExpertKeys(), rotary: true, partlyRotary: true, modules: qwen35Modules, own: readQwen35},
	"granite":   {modelType: "granite", required: graniteKeys, rotary: true, modules: llamaModules, interleaved: queriesAndKeys, needs: graniteRope},
	"granitemoe": {
		modelType: "granitemoe", required: union(graniteKeys, expertKeys), rotary: true, interleaved: queriesAndKeys, needs: graniteRope,
		modules: expertModules("block_sparse_moe", "router.layer", "gate_proj", "up_proj", "down_proj"),
	},
}

var mixtral = &family{
	modelType: "mixtral", required: union(llamaKeys, expertKeys), rotary: true, windowed: "mixtral", interleaved: queriesAndKeys,
	modules: expertModules("block_sparse_moe", "gate", "w1", "w3", "w2"),
}

var (
	queriesAndKeys = []string{"blk.#.attn_q", "blk.#.attn_k"}
	graniteRope    = Object{"rope.scaling.finetuned": true} // For Granite, llama.cpp takes false to mean no RoPE at all.
	expertKeys     = map[string]string{"expert_count": "num_local_experts", "expert_used_count": "num_experts_per_tok"}
	graniteKeys    = union(llamaKeys, map[string]string{
		"attention.scale": "attention_multiplier", "embedding_scale": "embedding_multiplier", "residual_scale": "residual_multiplier", "logit_scale": "logits_scaling",
	})
)

func union(all ...map[string]string) map[string]string {
	joined := map[string]string{}
	for _, m := range all {
		maps.Copy(joined, m)
	}
	return joined
}

// eachExpert stands for an expert's number in transformers' name for a tensor that holds all of a layer's.
const eachExpert = "*"

// expertModules takes transformers' names for a layer's module of experts, its router, and an expert's projections.
func expertModules(module, router, gate, up, down string) map[string]string {
	at := "model.layers.#." + module + "."
	expert := at + "experts." + eachExpert + "."
	return union(llamaModules, map[string]string{
		"blk.#.ffn_gate_inp": at + router, "blk.#.ffn_gate_exps": expert + gate, "blk.#.ffn_up_exps": expert + up, "blk.#.ffn_down_exps": expert + down,
	})
}

var llamaKeys = map[string]string{
	"block_count":                      "num_hidden_layers",
	"context_length":                   "max_position_embeddings",
	"embedding_length":                 "hidden_size",
	"feed_forward_length":              "intermediate_size",
	"attention.head_count":             "num_attention_heads",
	"attention.layer_norm_rms_epsilon": "rms_norm_eps",
}

var llamaModules = map[string]string{
	"token_embd":        "model.embed_tokens",
	"output_norm":       "model.norm",
	"output":            "lm_head",
	"blk.#.attn_norm":   "model.layers.#.input_layernorm",
	"blk.#.attn_q":      "model.layers.#.self_attn.q_proj",
	"blk.#.attn_k":      "model.layers.#.self_attn.k_proj",
	"blk.#.attn_v":      "model.layers.#.self_attn.v_proj",
	"blk.#.attn_q_norm": "model.layers.#.self_attn.q_norm",
	"blk.#.attn_k_norm": "model.layers.#.self_attn.k_norm",
	"blk.#.attn_output": "model.layers.#.self_attn.o_proj",
	"blk.#.ffn_norm":    "model.layers.#.post_attention_layernorm",
	"blk.#.ffn_gate":    "model.layers.#.mlp.gate_proj",
	"blk.#.ffn_up":      "model.layers.#.mlp.up_proj",
	"blk.#.ffn_down":    "model.layers.#.mlp.down_proj",
}

var gpt2Keys = map[string]string{
	"block_count":                  "num_hidden_layers",
	"context_length":               "max_position_embeddings",
	"embedding_length":             "hidden_size",
	"feed_forward_length":          "n_inner",
	"attention.head_count":         "num_attention_heads",
	"attention.layer_norm_epsilon": "layer_norm_epsilon",
}

var gpt2Modules = map[string]string{
	"token_embd":        "transformer.wte",
	"position_embd":     "transformer.wpe",
	"output_norm":       "transformer.ln_f",
	"output":            "lm_head",
	"blk.#.attn_norm":   "transformer.h.#.ln_1",
	"blk.#.attn_qkv":    "transformer.h.#.attn.c_attn",
	"blk.#.attn_output": "transformer.h.#.attn.c_proj",
	"blk.#.ffn_norm":    "transformer.h.#.ln_2",
	"blk.#.ffn_up":      "transformer.h.#.mlp.c_fc",
	"blk.#.ffn_down":    "transformer.h.#.mlp.c_proj",
}

func (m Metadata) family() (architecture string, f *family, err error) {
	architecture, err = m.text("general.architecture", "")
	if err != nil {
		return "", nil, err
	}
	if kind, _ := m.text("general.type", "model"); kind != "model" {
		return "", nil, fmt.Errorf("its general.type is %.80q: give the file of a whole language model", kind)
	}
	if families[architecture] == nil {
		return "", nil, fmt.Errorf("the GGUF architecture %.80q is not supported: use one of %s", architecture, strings.Join(slices.Sorted(maps.Keys(families)), ", "))
	}
	f = families[architecture]
	if experts, _ := m.integer(architecture+".expert_count", 0); experts > 0 && f.withExperts != nil {
		f = f.withExperts
	}
	return architecture, f, nil
}

// splitName parts a name such as blk.3.attn_q.bias into blk.#.attn_q, 3 and .bias. Outside the layers, the layer is "".
func splitName(name string) (module, layer, suffix string) {
	words := strings.Split(name, ".")
	for i, word := range words {
		if n, err := strconv.ParseUint(word, 10, 16); err == nil && word == strconv.Itoa(int(n)) {
			layer, words[i] = word, "#"
			break
		}
	}
	last := len(words) - 1
	return strings.Join(words[:last], "."), layer, "." + words[last]
}

// rename returns transformers' name for a tensor, or "" if a model of so many layers has no such tensor.
func (f *family) rename(name string, layers int) string {
	module, layer, suffix := splitName(name)
	index, _ := strconv.Atoi(layer)
	switch {
	case index >= layers || strings.Contains(name, "#"):
		return ""
	case f.modules[module+suffix] != "":
		module, suffix = module+suffix, ""
	case f.modules[module] == "" || suffix != ".weight" && suffix != ".bias":
		return ""
	}
	return strings.Replace(f.modules[module], "#", layer, 1) + suffix
}

var expertNumber = regexp.MustCompile(`\.experts\.\d+\.`)

// StoredName returns the name that the files have, or would have, for a tensor of transformers'.
func (m *Model) StoredName(name string) string {
	module, layer, suffix := splitName(name)
	module = expertNumber.ReplaceAllString(module, ".experts."+eachExpert+".")
	for stored, theirs := range m.family.modules {
		if theirs == module+suffix {
			return strings.Replace(stored, "#", layer, 1)
		}
		if theirs == module {
			return strings.Replace(stored, "#", layer, 1) + suffix
		}
	}
	return name
}

// InterleavedHead returns the rows in each of a tensor's heads if they are interleaved, and otherwise 0.
// Transformers' row i of a head is then stored as row 2i, and row i of its second half as 2i+1.
func (m *Model) InterleavedHead(t *Tensor) int {
	if module, _, _ := splitName(t.Name); slices.Contains(m.family.interleaved, module) {
		return m.headDim
	}
	return 0
}
