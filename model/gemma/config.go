package gemma

import (
	"math"
	"strconv"

	"github.com/nearkv/nearkv/internal/step"
	"github.com/nearkv/nearkv/model/checkpoint"
	"github.com/nearkv/nearkv/model/llama"
	"github.com/nearkv/nearkv/model/network"
)

const localTheta, globalTheta = 1e4, 1e6

// Read3 reads a Gemma 3's config.json.
func Read3(o *checkpoint.Options, c *checkpoint.Config) network.Builder {
	readShared(o, c, 26, 262208)
	o.Require("use_bidirectional_attention", false)
	if o.Has("attn_logit_softcapping") {
		o.Fail("attn_logit_softcapping is not supported: use a model without it")
	}
	local := checkpoint.ReadLayerRope(o, c, checkpoint.SlidingAttention, c.HeadDim, o.Number("rope_local_base_freq", localTheta), false)
	global := checkpoint.ReadLayerRope(o, c, checkpoint.FullAttention, c.HeadDim, o.Number("rope_theta", globalTheta), true)
	c.SetAttention(local, checkpoint.ReadWindowRuns(o, c.Layers, checkpoint.ReadWindow(o), o.Size("sliding_window_pattern", 6, checkpoint.MaxLayers)))
	for i := range c.Attention {
		a := &c.Attention[i]
		a.Scale = float32(1 / math.Sqrt(o.Number("query_pre_attn_scalar", 256)))
		if a.Window == 0 {
			a.Rope = global
		}
	}
	return variant{}
}

// Read4 reads a Gemma 4's config.json.
func Read4(o *checkpoint.Options, c *checkpoint.Config) network.Builder {
	readShared(o, c, 30, 262144)
	o.RequireOneOf("use_bidirectional_attention", "vision") // which changes nothing for text
	v := variant{fourth: true, globalKeysAsValues: o.Flag("attention_k_eq_v", false)}
	windows := checkpoint.ReadWindowRuns(o, c.Layers, o.Size("sliding_window", 512, checkpoint.MaxPositions), 6)
	windows[c.Layers-1] = 0 // whatever layer_types says, as in transformers
	c.SetAttention(nil, windows)
	v.readHeads(o, c)
	readRopes(o, c)
	v.wideReaders, v.inputVocab = readReaders(o, c), readLayerInput(o, c)
	if o.Flag("enable_moe_block", false) {
		c.Experts = checkpoint.Experts{
			Count: o.Size("num_experts", 0, checkpoint.MaxExperts), FFN: o.Size("moe_intermediate_size", 0, checkpoint.MaxFFN), Renormalised: true, GeGLU: true,
		}
		c.Experts.Chosen = o.Size("top_k_experts", 0, c.Experts.Count)
	}
	return v
}

// Read4Unified reads the config.json of Gemma 4 12B, whose text model differs only in its defaults.
func Read4Unified(o *checkpoint.Options, c *checkpoint.Config) network.Builder {
	o.Default("hidden_size_per_layer_input", "0")
	o.Default("max_position_embeddings", "262144")
	o.Default("sliding_window", "1024")
	return Read4(o, c)
}

func readShared(o *checkpoint.Options, c *checkpoint.Config, layers, vocab int) {
	o.Default("tie_word_embeddings", "true")
	llama.ReadSizes(o, c, llama.Defaults{Vocab: vocab, FFN: 9216, MaxPositions: 131072, KVHeads: 4, HeadDim: 256, Layers: layers, Hidden: 2304, Heads: 8})
	o.RequireOneOf("hidden_activation", "gelu_pytorch_tanh")
	o.Require("attention_bias", false)
	c.DefaultContext = checkpoint.DeclaredContext(o, c.MaxPositions)
	c.MaxPositions = max(c.MaxPositions, c.DefaultContext)
	c.EOS = []step.Token{1}
	c.Multipliers.Embedding = float32(math.Sqrt(float64(c.Hidden)))
	if o.Has("final_logit_softcapping") {
		c.LogitCap = float32(o.Number("final_logit_softcapping", 1))
	}
}

// readReaders reads how many layers store no KV, and returns whether their MLPs are twice as wide.
func readReaders(o *checkpoint.Options, c *checkpoint.Config) (wide bool) {
	readers := o.Integer("num_kv_shared_layers", 0)
	if readers < 0 || readers >= c.Layers {
		o.Fail("num_kv_shared_layers is %d, but must be from 0 to %d: a model that drafts from another's KV is not supported", readers, c.Layers-1)
		return false
	}
	c.Readers = readers
	sources := map[int]step.Shape{} // by window
	for layer, a := range c.Attention {
		if layer < c.Layers-readers {
			sources[a.Window] = a.Shape
		} else if sources[a.Window] != a.Shape {
			o.Fail("num_kv_shared_layers is %d, but layer %d then has no earlier layer of its type and heads to take KV from", readers, layer)
		}
	}
	return o.Flag("use_double_wide_mlp", false) && readers > 0
}

// readLayerInput reads the width of the per-layer embeddings, and returns the rows of their table.
func readLayerInput(o *checkpoint.Options, c *checkpoint.Config) (vocab int) {
	const key = "hidden_size_per_layer_input"
	if o.Present(key) && o.Integer(key, 0) == 0 { // A null is 0, and not the default.
		return 0
	}
	c.LayerInput = o.Size(key, 256, checkpoint.MaxFFN/c.Layers)
	vocab = o.Size("vocab_size_per_layer_input", 262144, checkpoint.MaxVocab)
	if vocab < c.Vocab {
		o.Fail("vocab_size_per_layer_input is %d, which leaves some of the %d tokens without an embedding: resize that table too", vocab, c.Vocab)
	}
	return vocab
}

// readHeads gives Gemma 4's global layers their own heads: as they are published, or as transformers 5 lists them for each layer.
func (v variant) readHeads(o *checkpoint.Options, c *checkpoint.Config) {
	read := func(o *checkpoint.Options, a *checkpoint.Attention, kvHeadsKey, headDimKey string, headDim int) {
		a.KVHeads, a.HeadDim = o.Size(kvHeadsKey, c.KVHeads, checkpoint.MaxHeads), o.Size(headDimKey, headDim, checkpoint.MaxHeadDim)
		if c.Heads%a.KVHeads != 0 || a.HeadDim%2 != 0 {
			o.Fail("%s is %d and %s is %d, but the first must divide num_attention_heads, and the second be even", kvHeadsKey, a.KVHeads, headDimKey, a.HeadDim)
		}
	}
	if !v.globalKeysAsValues {
		o.Remove("num_global_key_value_heads")
	}
	for i := range c.Attention {
		a := &c.Attention[i]
		a.Scale = 1
		if a.Window == 0 && !o.Present("per_layer_config") {
			read(o, a, "num_global_key_value_heads", "global_head_dim", 512)
		}
	}
	o.Within("per_layer_config", func(layers *checkpoint.Options) {
		for _, number := range layers.Keys() {
			layer, err := strconv.Atoi(number)
			if err != nil || layer < 0 || layer >= c.Layers {
				layers.Fail("%q is not one of the model's %d layers", number, c.Layers)
				return
			}
			layers.Within(number, func(own *checkpoint.Options) {
				read(own, &c.Attention[layer], "num_key_value_heads", "head_dim", c.HeadDim)
				for _, key := range own.Keys() {
					if key != "num_key_value_heads" && key != "head_dim" {
						own.Fail("%s is not supported for one layer: use a model without it", key)
					}
				}
			})
		}
	})
	o.Remove("per_layer_config")
}

// readRopes gives Gemma 4's layers one rotary embedding for each layer type and head size.
func readRopes(o *checkpoint.Options, c *checkpoint.Config) {
	o.Default("rope_parameters", `{"full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25}}`)
	type kind struct {
		layerType string
		headDim   int
		theta     float64
	}
	ropes := map[kind]*step.Rope{}
	for i := range c.Attention {
		a := &c.Attention[i]
		k := kind{checkpoint.SlidingAttention, a.HeadDim, localTheta}
		if a.Window == 0 {
			k = kind{checkpoint.FullAttention, a.HeadDim, globalTheta}
		}
		if ropes[k] == nil {
			ropes[k] = checkpoint.ReadLayerRope(o, c, k.layerType, k.headDim, k.theta, false)
		}
		a.Rope = ropes[k]
	}
}
