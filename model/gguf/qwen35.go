package gguf

import (
	"fmt"
	"strconv"
	"strings"
)

// TiledKey is in the Config of a Qwen3.5, whose value heads the converter reorders. See step.DeltaShape.Tiled.
const TiledKey = "nearkv_tiled_value_heads"

const inDeltaNet = "model.layers.#.linear_attn."

var qwen35Keys = union(llamaKeys, map[string]string{
	"ssm.conv_kernel": "linear_conv_kernel_dim", "ssm.state_size": "linear_key_head_dim",
	"ssm.group_count": "linear_num_key_heads", "ssm.time_step_rank": "linear_num_value_heads",
})

var qwen35Modules = union(expertModules("mlp", "gate", "gate_proj", "up_proj", "down_proj"), map[string]string{
	"blk.#.ffn_norm":            "",
	"blk.#.post_attention_norm": "model.layers.#.post_attention_layernorm",
	"blk.#.attn_qkv":            inDeltaNet + "in_proj_qkv",
	"blk.#.attn_gate":           inDeltaNet + "in_proj_z",
	"blk.#.ssm_beta":            inDeltaNet + "in_proj_b",
	"blk.#.ssm_alpha":           inDeltaNet + "in_proj_a",
	"blk.#.ssm_conv1d":          inDeltaNet + "conv1d",
	"blk.#.ssm_a":               inDeltaNet + "A_log",
	"blk.#.ssm_dt.bias":         inDeltaNet + "dt_bias",
	"blk.#.ssm_norm":            inDeltaNet + "norm",
	"blk.#.ssm_out":             inDeltaNet + "out_proj",
	"blk.#.ffn_gate_up_exps":    "model.layers.#.mlp.experts." + eachExpert + ".gate_up_proj",
	"blk.#.ffn_gate_inp_shexp":  "model.layers.#.mlp.shared_expert_gate",
	"blk.#.ffn_gate_shexp":      "model.layers.#.mlp.shared_expert.gate_proj",
	"blk.#.ffn_up_shexp":        "model.layers.#.mlp.shared_expert.up_proj",
	"blk.#.ffn_down_shexp":      "model.layers.#.mlp.shared_expert.down_proj",
})

func qwen35ExpertKeys() map[string]string {
	keys := union(qwen35Keys, expertKeys, map[string]string{
		"expert_feed_forward_length": "moe_intermediate_size", "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
	})
	delete(keys, "feed_forward_length")
	return keys
}

// mtpModules is what an MTP head has beside its layer. It may also have copies of the model's embedding and output head.
var mtpModules = map[string]string{
	"blk.#.nextn.eh_proj": "mtp.fc", "blk.#.nextn.enorm": "mtp.pre_fc_norm_embedding", "blk.#.nextn.hnorm": "mtp.pre_fc_norm_hidden",
	"blk.#.nextn.shared_head_norm": "mtp.norm",
}

// mtpName returns the published name of a tensor in an MTP head's first block, or "".
func (m *Model) mtpName(name string) string {
	module, layer, suffix := splitName(name)
	rest, inLayer := strings.CutPrefix(m.family.rename(name, m.layers+1), "model.layers."+layer+".")
	switch {
	case layer != strconv.Itoa(m.layers):
	case inLayer:
		return "mtp.layers.0." + rest
	case mtpModules[module] != "":
		return mtpModules[module] + suffix
	}
	return ""
}

// readQwen35 does not count the last blocks as layers, if they are an MTP head.
func readQwen35(r *keyReader, m *Model) {
	recurrent := r.list("attention.recurrent_layers", m.layers)
	if drafts := r.value("nextn_predict_layers"); drafts != nil && drafts != 0.0 {
		m.draftLayers = min(r.size("nextn_predict_layers", 1), m.layers)
		m.layers -= m.draftLayers
		m.Config["mtp_num_hidden_layers"] = m.draftLayers
	}
	if recurrent != nil {
		var types []string
		for _, flag := range recurrent[:m.layers] {
			types = append(types, map[bool]string{false: "full_attention", true: "linear_attention"}[flag != 0])
		}
		m.Config["layer_types"] = types
	}
	r.copyTo(m.Config, map[string]string{"full_attention_interval": "full_attention_interval"})
	r.value("feed_forward_length")                    // With experts, no layer has that.
	r.read[r.prefix+"rope.dimension_sections"] = true // They make no difference to text.

	heads, values := r.size("ssm.time_step_rank", 1), r.size("ssm.inner_size", 0)
	if values%heads != 0 {
		r.fail("%sssm.inner_size %d is not a multiple of the %d heads: convert the model again", r.prefix, values, heads)
	}
	m.Config["num_hidden_layers"], m.Config["linear_value_head_dim"], m.Config[TiledKey] = m.layers, values/heads, true
	m.Config["partial_rotary_factor"] = float64(r.size("rope.dimension_count", m.headDim)) / float64(m.headDim)
	m.merged = map[string]merge{
		"blk.#.attn_qkv_gate":  {"attn_qkv", "attn_gate", values},
		"blk.#.ssm_beta_alpha": {"ssm_beta", "ssm_alpha", heads},
	}
}

// merge is two matrices that newer converters store as one, the second below the first.
type merge struct {
	first, second string
	secondRows    int
}

// addMerged adds such a tensor as its two matrices.
func (m *Model) addMerged(t *Tensor, parts merge) error {
	_, layer, suffix := splitName(t.Name)
	name := func(part string) string { return m.family.rename("blk."+layer+"."+part+suffix, m.layers) }
	if len(t.Shape) != 2 || t.Shape[0] <= parts.secondRows || name(parts.first) == "" {
		return fmt.Errorf("the tensor %s of shape %v has no place in the model that the header's keys describe: convert the model again", t.Name, t.Shape)
	}
	first, second, rows := *t, *t, t.Shape[0]-parts.secondRows
	first.Shape, first.Size = []int{rows, t.Shape[1]}, t.Size/int64(t.Shape[0])*int64(rows)
	second.Shape, second.Size, second.Offset = []int{parts.secondRows, t.Shape[1]}, t.Size-first.Size, t.Offset+first.Size
	m.Tensors[name(parts.first)], m.Tensors[name(parts.second)] = &first, &second
	return nil
}
