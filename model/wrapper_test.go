package model

import (
	"maps"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/nearkv/nearkv/internal/step"
	"github.com/nearkv/nearkv/model/testmodel"
)

// The published config.json of Gemma 3 4B leaves most sizes to transformers' defaults.
func TestAWrapperGivesItsTextModel(t *testing.T) {
	c, err := parse(t, `{"architectures": ["Gemma3ForConditionalGeneration"], "model_type": "gemma3", "eos_token_id": [1, 106], "torch_dtype": "bfloat16",
		"text_config": {"hidden_size": 2560, "intermediate_size": 10240, "model_type": "gemma3_text", "num_hidden_layers": 34,
			"rope_scaling": {"factor": 8.0, "rope_type": "linear"}, "sliding_window": 1024},
		"vision_config": {"hidden_size": 1152, "model_type": "siglip_vision_model"}}`, "")
	check(t, err)
	local, global := c.Attention[4], c.Attention[5]
	if c.Sizes() != "34 layers of 2560/10240, 8/4 heads of 256, vocabulary 262208" || !c.Tied || c.DType != step.BFloat16 || !slices.Equal(c.EOS, []step.Token{1, 106}) ||
		c.DefaultContext != 131072 || local.Window != 1024 || global.Window != 0 || local.Rope.InvFreq[0] != 1 || global.Rope.InvFreq[0] != 0.125 {
		t.Errorf("got %+v", c.Config)
	}

	c, err = parse(t, `{"model_type": "mistral3", "tie_word_embeddings": true, "text_config": {"sliding_window": null, "tie_word_embeddings": false}}`, "")
	check(t, err)
	if c.Architecture != "MistralForCausalLM" || !c.Tied {
		t.Errorf("got %+v", c.Config)
	}
}

func TestGemma4UnifiedHasTheSameTextModel(t *testing.T) {
	want, wantWeights, err := load(t, testmodel.Named(t, "gemma4").Dir)
	check(t, err)
	dir := testmodel.Named(t, "gemma4").Dir
	write(t, dir, "config.json", strings.NewReplacer(`"gemma4`, `"gemma4_unified`, `"Gemma4`, `"Gemma4Unified`, `"hidden_size_per_layer_input": 0,`, "").Replace(read(t, dir, "config.json")))
	got, gotWeights, err := load(t, dir)
	check(t, err)
	want.Architecture = "Gemma4UnifiedForCausalLM"
	if !reflect.DeepEqual(got, want) || !same(gotWeights, wantWeights) {
		t.Errorf("got %+v, want %+v", got, want)
	}
}

func TestQuantisationTakesAWrappersNames(t *testing.T) {
	for _, prefix := range []string{"language_model.model.", "model.language_model."} {
		c, err := parse(t, `{"model_type": "mistral3", "text_config": {"model_type": "ministral3"},
			"quantization_config": {"quant_method": "fp8", "modules_to_not_convert": ["`+prefix+`layers.1.mlp"]}}`, "")
		check(t, err)
		_, first := c.Quantisation.Scheme("model.layers.0.mlp.up_proj.weight")
		_, second := c.Quantisation.Scheme("model.layers.1.mlp.up_proj.weight")
		if !first || second {
			t.Errorf("with %s, the first layer is quantised: %t, and the second: %t", prefix, first, second)
		}
	}
}

// NVIDIA's checkpoints of mixed precision name a layer's experts as one module, and may have any algorithm for the MTP head.
func TestMixedPrecisionNamesAllOfALayersExperts(t *testing.T) {
	for _, module := range []string{"experts", "moe.experts"} {
		c, err := parse(t, `{"model_type": "gemma4", "text_config": {"hidden_size_per_layer_input": 0},
			"quantization_config": {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": {
				"model.language_model.layers.1.`+module+`": {"quant_algo": "NVFP4", "group_size": 16}, "mtp.layers.0.mlp.experts": {"quant_algo": "FP8_BLOCK_SCALES"}}}}`, "")
		check(t, err)
		for tensor, want := range map[string]bool{"1.experts.7.up_proj": true, "10.experts.7.up_proj": false, "1.mlp.up_proj": false} {
			if _, got := c.Quantisation.Scheme("model.layers." + tensor + ".weight"); got != want {
				t.Errorf("with %s, %s is quantised: %t", module, tensor, got)
			}
		}
	}
}

func TestGemma4sExpertsMayHaveVLLMsName(t *testing.T) {
	_, want, err := load(t, testmodel.Named(t, "gemma4-moe").Dir)
	check(t, err)
	_, got, err := load(t, edited(t, "gemma4-moe", func(all tensors) {
		for _, name := range slices.Collect(maps.Keys(all)) {
			if strings.Contains(name, ".experts.") {
				all[strings.NewReplacer("model.", "model.language_model.", ".experts.", ".moe.experts.").Replace(name)] = all[name]
				delete(all, name)
			}
		}
	}))
	check(t, err)
	if !same(got, want) {
		t.Error("the weights differ")
	}
}

func TestAFineTunedQwen35MayRepeatItsPrefix(t *testing.T) {
	_, want, err := load(t, testmodel.Named(t, "qwen3.5").Dir)
	check(t, err)
	saved := strings.NewReplacer("model.language_model.", "model.language_model.language_model.language_model.", "model.visual.", "model.language_model.visual.")
	_, got, err := load(t, edited(t, "qwen3.5", func(all tensors) {
		published := maps.Clone(all)
		clear(all)
		for name, tensor := range published {
			all[saved.Replace(name)] = tensor
		}
	}))
	check(t, err)
	if !same(got, want) {
		t.Error("the weights differ")
	}
}

func TestWhatGemmaAndWrappersLackIsRefusedByName(t *testing.T) {
	gemma4 := func(keys string) string {
		return `{"model_type": "gemma4_text", "hidden_size_per_layer_input": null, ` + keys + `}`
	}
	for want, config := range map[string]string{
		"text_config is missing":              `{"model_type": "gemma3"}`,
		`(model_type "mistral4")`:             `{"model_type": "mistral3", "text_config": {"model_type": "mistral4"}}`,
		"llama_4_scaling_beta is not support": `{"model_type": "mistral", "rope_parameters": {"llama_4_scaling_beta": 0.1}}`,
		"original_max_position_embeddings is": `{"model_type": "ministral3", "rope_parameters": {"llama_4_scaling_beta": 0.1}}`,
		"attn_logit_softcapping":              `{"model_type": "gemma3_text", "attn_logit_softcapping": 50}`,
		"use_bidirectional_attention: true":   `{"model_type": "gemma3_text", "use_bidirectional_attention": true}`,
		"rope_theta is not a layer type":      `{"model_type": "gemma3_text", "rope_parameters": {"rope_theta": 1e6}}`,
		"vocab_size_per_layer_input is 9":     `{"model_type": "gemma4_text", "vocab_size_per_layer_input": 9}`,
		"num_kv_shared_layers is 30":          gemma4(`"num_kv_shared_layers": 30`),
		"layer 5 then has no earlier layer":   gemma4(`"num_kv_shared_layers": 25`),
		`use_bidirectional_attention "all"`:   gemma4(`"use_bidirectional_attention": "all"`),
		"intermediate_size is not supported":  gemma4(`"per_layer_config": {"05": {"intermediate_size": 8}}`),
		`"30" is not one of`:                  gemma4(`"per_layer_config": {"30": {}}`),
		"num_global_key_value_heads is 3":     gemma4(`"attention_k_eq_v": true, "num_global_key_value_heads": 3`),
		"top_k_experts is 5":                  gemma4(`"enable_moe_block": true, "num_experts": 4, "top_k_experts": 5, "moe_intermediate_size": 8`),
		`RoPE kind "longrope"`:                gemma4(`"rope_parameters": {"full_attention": {"rope_type": "longrope"}}`),
	} {
		_, err := parse(t, config, "")
		wantError(t, err, want)
	}
}
