package qwen35

import (
	"github.com/nearkv/nearkv/internal/step"
	"github.com/nearkv/nearkv/model/checkpoint"
	"github.com/nearkv/nearkv/model/gguf"
	"github.com/nearkv/nearkv/model/llama"
	"github.com/nearkv/nearkv/model/moe"
	"github.com/nearkv/nearkv/model/network"
)

const (
	linearAttention = "linear_attention"
	maxTaps         = 32
)

// Read reads a dense Qwen3.5's config.json.
func Read(o *checkpoint.Options, c *checkpoint.Config) network.Builder {
	return read(o, c, llama.Defaults{FFN: 12288, Layers: 32, Hidden: 4096, KVHeads: 4})
}

// ReadWithExperts reads that of a Qwen3.5 with experts. Its FFN is the shared expert's.
func ReadWithExperts(o *checkpoint.Options, c *checkpoint.Config) network.Builder {
	b := read(o, c, llama.Defaults{FFN: 512, Layers: 40, Hidden: 2048, KVHeads: 2})
	c.FFN = o.Size("shared_expert_intermediate_size", 512, checkpoint.MaxFFN)
	c.Experts = moe.ReadExperts(o, checkpoint.Experts{Count: 256, Chosen: 8, FFN: o.Size("moe_intermediate_size", 512, checkpoint.MaxFFN), Renormalised: true})
	o.Require("norm_topk_prob", true)
	if len(o.Integers("mlp_only_layers")) > 0 {
		o.Fail("mlp_only_layers is not supported with %s: use a model with experts in every layer", c.Architecture)
	}
	return b
}

func read(o *checkpoint.Options, c *checkpoint.Config, defaults llama.Defaults) *builder {
	defaults.Vocab, defaults.MaxPositions, defaults.Heads, defaults.HeadDim = 248320, 32768, 16, 256
	llama.ReadSizes(o, c, defaults)
	o.RequireOneOf("hidden_act", "silu", "swish")
	o.RequireOneOf("output_gate_type", "swish", "silu")
	o.Require("attn_output_gate", true)
	o.Require("attention_bias", false)

	c.MTPLayers = o.Integer("mtp_num_hidden_layers", 1)
	c.Delta = step.DeltaShape{
		KeyHeads: o.Size("linear_num_key_heads", 16, checkpoint.MaxHeads), Heads: o.Size("linear_num_value_heads", 32, checkpoint.MaxHeads),
		KeyDim: o.Size("linear_key_head_dim", 128, checkpoint.MaxHeadDim), ValueDim: o.Size("linear_value_head_dim", 128, checkpoint.MaxHeadDim),
		Taps: o.Size("linear_conv_kernel_dim", 4, maxTaps), Tiled: o.Flag(gguf.TiledKey, false),
	}
	if c.Delta.Heads%c.Delta.KeyHeads != 0 {
		o.Fail("linear_num_value_heads %d is not a multiple of linear_num_key_heads %d", c.Delta.Heads, c.Delta.KeyHeads)
	}
	b := &builder{recurrent: readLayerTypes(o, c.Layers)}
	for _, recurrent := range b.recurrent {
		if recurrent {
			c.Delta.Layers++
		}
	}
	if c.Delta.Layers == 0 || c.Delta.Layers == c.Layers {
		o.Fail("%d of the %d layers are %s: use a model with both that and %s", c.Delta.Layers, c.Layers, linearAttention, checkpoint.FullAttention)
	}
	c.SetAttention(checkpoint.ReadPartialRope(o, c, 10000, 0.25), make([]int, c.Layers-c.Delta.Layers))
	return b
}

// readLayerTypes says of each layer whether it is a Gated DeltaNet.
func readLayerTypes(o *checkpoint.Options, layers int) []bool {
	recurrent := make([]bool, layers)
	if !o.Has("layer_types") {
		interval := o.Size("full_attention_interval", 4, checkpoint.MaxLayers)
		for i := range recurrent {
			recurrent[i] = (i+1)%interval != 0
		}
		return recurrent
	}
	kinds := o.List("layer_types")
	if len(kinds) != layers {
		o.Fail("layer_types has %d entries, but the model has %d layers: give one for each", len(kinds), layers)
		return recurrent
	}
	for i, kind := range kinds {
		recurrent[i] = kind == linearAttention
		if kind != linearAttention && kind != checkpoint.FullAttention {
			o.Fail("layer type %q is not supported: use a model with %s and %s only", kind, linearAttention, checkpoint.FullAttention)
		}
	}
	return recurrent
}
