package model

import (
	"testing"

	"github.com/nearkv/nearkv/internal/step"
	"github.com/nearkv/nearkv/model/testmodel"
)

// The keys are as a Qwen3.5 is published, with full_attention_interval for its list of layer_types.
func TestQwen35AsPublished(t *testing.T) {
	c, err := parse(t, `{"architectures": ["Qwen3_5ForConditionalGeneration"], "model_type": "qwen3_5", "tie_word_embeddings": true,
		"text_config": {"model_type": "qwen3_5_text", "attn_output_gate": true, "full_attention_interval": 4, "head_dim": 256, "hidden_size": 1024,
			"intermediate_size": 3584, "linear_num_value_heads": 16, "mamba_ssm_dtype": "float32", "max_position_embeddings": 262144, "mlp_only_layers": [],
			"mtp_num_hidden_layers": 1, "num_attention_heads": 8, "num_hidden_layers": 24, "num_key_value_heads": 2,
			"rope_parameters": {"mrope_interleaved": true, "mrope_section": [11, 11, 10], "rope_type": "default", "rope_theta": 10000000, "partial_rotary_factor": 0.25}}}`, "")
	check(t, err)
	const want = "24 layers of 1024/3584, 8/2 heads of 256, vocabulary 248320, 18 layers recurrent with 16/16 heads of 128 by 128"
	if c.Sizes() != want || len(c.Attention) != 6 || len(c.Attention[0].Rope.InvFreq) != 32 || !c.Tied || c.DefaultContext != 262144 {
		t.Errorf("got %+v", c.Config)
	}
}

func TestWhatQwen35LacksIsRefusedByName(t *testing.T) {
	for keys, want := range map[string]string{
		`"attn_output_gate": false`:       "attn_output_gate",
		`"output_gate_type": "sigmoid"`:   `output_gate_type "sigmoid"`,
		`"attention_bias": true`:          "attention_bias",
		`"mlp_only_layers": [0]`:          "mlp_only_layers",
		`"norm_topk_prob": false`:         "norm_topk_prob",
		`"linear_num_value_heads": 24`:    "not a multiple of linear_num_key_heads",
		`"partial_rotary_factor": 0.001`:  "an even number",
		`"full_attention_interval": 1`:    "0 of the 40 layers",
		`"num_hidden_layers": 3`:          "3 of the 3 layers",
		`"layer_types": ["a"]`:            "has 1 entries",
		`"rope_parameters": {"other": 1}`: "other is not supported",
		`"num_hidden_layers": 2, "layer_types": ["linear_attention", "sliding_attention"]`: `layer type "sliding_attention"`,
	} {
		_, err := parse(t, `{"model_type": "qwen3_5_moe_text", `+keys+`}`, "")
		wantError(t, err, want)
	}
}

func TestAnMTPHeadsExpertsStayOnTheDevice(t *testing.T) {
	plain, err := ReadConfig(testmodel.Named(t, "qwen3.5-moe").Dir)
	if err != nil {
		t.Fatal(err)
	}
	with, err := plain.WithMTP()
	if err != nil {
		t.Fatal(err)
	}
	split := func(c *Config) Split { return Splits(c, Dummy(c, 0), step.Float16, false)[c.Layers] }
	if a, b := split(plain), split(with); a.HostBytes != b.HostBytes || a.DeviceBytes >= b.DeviceBytes {
		t.Errorf("%+v without a head, and %+v with one", a, b)
	}
}
