package reference

import (
	"math"
	"slices"
	"testing"

	"github.com/nearkv/nearkv/internal/half"
	"github.com/nearkv/nearkv/internal/step"
	"github.com/nearkv/nearkv/model"
	"github.com/nearkv/nearkv/model/testmodel"
	"github.com/nearkv/nearkv/model/weights"
)

func open(t *testing.T, dir string) (*model.Config, *model.Weights) {
	t.Helper()
	config, err := model.ReadConfig(dir)
	if err != nil {
		t.Fatal(err)
	}
	weights, err := model.Open(dir, config)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		if err := weights.Close(); err != nil {
			t.Error(err)
		}
	})
	return config, weights
}

// worst returns the largest difference, or NaN if there is any.
func worst[T float32 | float64](t *testing.T, got [][]float64, want [][]T) (worst float64) {
	t.Helper()
	if len(got) != len(want) || len(got[0]) != len(want[0]) {
		t.Fatalf("got %d x %d logits, want %d x %d", len(got), len(got[0]), len(want), len(want[0]))
	}
	for p, row := range want {
		for i, v := range row {
			worst = max(worst, math.Abs(got[p][i]-float64(v)))
		}
	}
	return worst
}

func TestLogitsMatchTransformers(t *testing.T) {
	for _, f := range testmodel.Fixtures(t) {
		t.Run(f.Name, func(t *testing.T) {
			config, weights := open(t, f.Dir)
			// The fixtures' own float32 rounding is all that may differ.
			for _, n := range []int{len(f.Tokens), 1, 2} {
				diff := worst(t, Logits(config, weights, f.Tokens[:n]), f.Logits[:n])
				t.Logf("%d tokens: off by %.2g", n, diff)
				if !(diff <= 5e-5) {
					t.Error("want at most 5e-5")
				}
			}
		})
	}
}

// llama.cpp's converter reorders a Qwen3.5's value heads, so its files are held to the logits, and not to each tensor.
func TestQwen35FromGGUFMatchesTransformers(t *testing.T) {
	for _, name := range []string{"qwen3.5", "qwen3.5-moe"} {
		f := testmodel.Named(t, name)
		config, weights := open(t, "../gguf/testdata/"+name+".gguf")
		if diff := worst(t, Logits(config, weights, f.Tokens), f.Logits); !(diff <= 5e-5) || weights.DType != step.BFloat16 {
			t.Errorf("%s is off by %.2g, in %v", name, diff, weights.DType)
		}
	}
}

// A test of the engine must allow for fp16 KV, and must still notice a lost page.
func TestFixturesExposeALostPage(t *testing.T) {
	for _, f := range testmodel.Fixtures(t) {
		t.Run(f.Name, func(t *testing.T) {
			t.Parallel()
			m := newOracle(open(t, f.Dir))
			m.onAttention = func(_, k, v [][]float64) func(int, int) bool {
				for _, row := range slices.Concat(k, v) {
					for i, x := range row {
						row[i] = float64(half.FromFloat16(half.ToFloat16(float32(x))))
					}
				}
				return nil
			}
			rounding, lost := worst(t, m.logits(f.Tokens), f.Logits), math.Inf(1)
			for page := range (len(f.Tokens) + step.PageTokens - 1) / step.PageTokens {
				m.onAttention = func(_, _, _ [][]float64) func(int, int) bool {
					return func(query, key int) bool { return key/step.PageTokens == page && key != query }
				}
				lost = min(lost, worst(t, m.logits(f.Tokens), f.Logits))
			}
			t.Logf("fp16 KV moves a logit by up to %.4f; losing any one page, by at least %.2f", rounding, lost)
			if !(rounding <= 0.01 && lost >= 200*rounding) {
				t.Error("want at most 0.01, and at least 200 times that figure")
			}
		})
	}
}

// A device's logits may be off by 0.15 in bfloat16, and its test must still notice any one expert that is lost, or taken for another.
func TestFixturesExposeAWrongExpert(t *testing.T) {
	for name, layers := range map[string][]int{"granite-moe": {0, 1}, "mixtral": {0, 1}, "qwen3-moe": {0, 1}, "qwen3-moe-mixed": {1}, "gpt-oss": {0, 1}, "gpt-oss-mxfp4": {0, 1}, "gemma4-moe": {0, 1}, "qwen3.5-moe": {0, 1}} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			f := testmodel.Named(t, name)
			m, least := newOracle(open(t, f.Dir)), math.Inf(1)
			for _, layer := range layers {
				for fault := range 2 * m.Experts.Count {
					expert, swapped := fault/2, fault%2 == 1
					m.standIn = func(l, e int) (int, bool) {
						if l != layer || e != expert {
							return e, true
						}
						return (e + 1) % m.Experts.Count, swapped
					}
					least = min(least, worst(t, m.logits(f.Tokens[:32]), f.Logits[:32]))
				}
			}
			t.Logf("losing or swapping any one expert moves a logit by at least %.2f", least)
			if !(least >= 0.3) {
				t.Error("want at least 0.3")
			}
		})
	}
}

func TestTheFixtureExposesALostSinkBiasOrClamp(t *testing.T) {
	f := testmodel.Named(t, "gpt-oss")
	without := func(tensor string) func(oracle) { return func(m oracle) { delete(m.tensors, "layers.1."+tensor) } }
	for name, plant := range map[string]func(oracle){
		"sinks":       without("self_attn.sinks"),
		"router bias": without("mlp.gate.bias"),
		"up bias":     without("mlp.experts.0.gate_up_proj.bias"),
		"down bias":   without("mlp.experts.0.down_proj.bias"),
		"limit":       func(m oracle) { m.Experts.Clamp.Limit = 7 },
		"gain":        func(m oracle) { m.Experts.Clamp.Gain = 1 },
	} {
		m := newOracle(open(t, f.Dir))
		plant(m)
		if moved := worst(t, m.logits(f.Tokens), f.Logits); !(moved >= 0.3) {
			t.Errorf("a fault in the %s moves a logit by %.2f: want at least 0.3", name, moved)
		}
	}
}

func TestFixturesExposeFaultsInMinistralAndGemma(t *testing.T) {
	without := func(tensor string) func(oracle) { return func(m oracle) { delete(m.tensors, "layers.0."+tensor) } }
	cleared := func(tensor string) func(oracle) {
		return func(m oracle) { m.tensors[tensor] = changed{m.tensors[tensor], func(row []float32) { clear(row) }} }
	}
	for _, c := range []struct {
		fixture, name string
		plant         func(oracle)
	}{
		{"ministral3", "growth of queries", func(m oracle) { m.Attention[0].Rope.QueryGrowth = 0 }},
		{"ministral3", "period of that growth", func(m oracle) { m.Attention[0].Rope.QueryPeriod++ }},
		{"gemma3", "global layers' RoPE", func(m oracle) { m.Attention[5].Rope = m.Attention[0].Rope }},
		{"gemma3", "window", func(m oracle) { m.Attention[0].Window++ }},
		{"gemma3", "norm after attention", without("post_attention_layernorm.weight")},
		{"gemma3", "norm after the MLP", without("post_feedforward_layernorm.weight")},
		{"gemma3-large", "scale of scores", func(m oracle) { m.Attention[0].Scale = 0 }},
		{"gemma4", "soft cap", func(m oracle) { m.LogitCap = 0 }},
		{"gemma4", "layer's factor", without("layer_scalar")},
		{"gemma4", "partial RoPE", func(m oracle) { m.Attention[1].Rope.InvFreq[64] = 0.03 }},
		{"gemma4", "norm of values", func(m oracle) { m.Architecture = "Gemma3ForCausalLM" }},
		{"gemma4-e", "per-layer inputs", func(m oracle) { m.LayerInput = 0 }},
		{"gemma4-e", "table of per-layer inputs", cleared("embed_tokens_per_layer.weight")},
		{"gemma4-e", "projection of per-layer inputs", cleared("per_layer_model_projection.weight")},
		{"gemma4-e", "norm of that projection", func(m oracle) { delete(m.tensors, "per_layer_projection_norm.weight") }},
		{"gemma4-e", "norm after a layer's input", without("post_per_layer_input_norm.weight")},
		{"gemma4-e", "layer whose KV is shared", func(m oracle) {
			for _, tensor := range []string{"k_proj", "v_proj", "k_norm"} {
				m.tensors["layers.3.self_attn."+tensor+".weight"] = m.tensors["layers.1.self_attn."+tensor+".weight"]
			}
			m.Readers--
		}},
		{"gemma4-e", "second half of a wide MLP", func(m oracle) {
			const down = "layers.5.mlp.down_proj.weight"
			m.tensors[down] = changed{m.tensors[down], func(row []float32) { clear(row[m.FFN:]) }}
		}},
		{"gemma4-moe", "global layers' own values", func(m oracle) { delete(m.tensors, "layers.1.self_attn.v_proj.weight") }},
		{"gemma4-moe", "router's scale", without("router.scale")},
		{"gemma4-moe", "experts' scales", without("router.per_expert_scale")},
		{"gemma4-moe", "norm before the experts", without("pre_feedforward_layernorm_2.weight")},
		{"gemma4-moe", "norm after the experts", without("post_feedforward_layernorm_2.weight")},
	} {
		f := testmodel.Named(t, c.fixture)
		m := newOracle(open(t, f.Dir))
		c.plant(m)
		moved := worst(t, m.logits(f.Tokens), f.Logits)
		t.Logf("%s: a fault in the %s moves a logit by %.2f", c.fixture, c.name, moved)
		if !(moved >= 0.1) {
			t.Error("want at least 0.1, which is over three times what a device may be off by in float16")
		}
	}
}

// changed is a tensor whose values have gone through a function.
type changed struct {
	step.Matrix
	change func(row []float32)
}

func (m changed) ReadRow(row int, dst []float32) {
	m.Matrix.ReadRow(row, dst)
	m.change(dst)
}

func TestFixturesExposeFaultsInQwen35(t *testing.T) {
	in := func(tensor string, change func([]float32)) func(*oracle) {
		return func(m *oracle) { m.tensors["layers."+tensor] = changed{m.tensors["layers."+tensor], change} }
	}
	zero := func(row []float32) { clear(row) }
	for _, c := range []struct {
		fixture, name string
		plant         func(*oracle)
	}{
		{"qwen3.5", "state of a snapshot", func(m *oracle) { m.forgetsAt = 96 }},
		{"qwen3.5", "order of the taps", in("1.linear_attn.conv1d.weight", slices.Reverse)},
		{"qwen3.5", "rates of decay", in("1.linear_attn.A_log", slices.Reverse)},
		{"qwen3.5", "bias of the time step", in("0.linear_attn.dt_bias", zero)},
		{"qwen3.5", "time step", in("1.linear_attn.in_proj_a.weight", zero)},
		{"qwen3.5", "strength of a write", in("1.linear_attn.in_proj_b.weight", zero)},
		{"qwen3.5", "norm of a DeltaNet", in("1.linear_attn.norm.weight", slices.Reverse)},
		{"qwen3.5", "part that RoPE turns", func(m *oracle) {
			m.Attention[0].Rope.InvFreq = append(m.Attention[0].Rope.InvFreq, make([]float32, 12)...)
		}},
		{"qwen3.5-moe", "shared expert", in("1.mlp.shared_expert.down_proj.weight", zero)},
		{"qwen3.5-moe", "gate of the shared expert", in("1.mlp.shared_expert_gate.weight", zero)},
	} {
		f := testmodel.Named(t, c.fixture)
		m := newOracle(open(t, f.Dir))
		c.plant(&m)
		moved := worst(t, m.logits(f.Tokens), f.Logits)
		t.Logf("%s: a fault in the %s moves a logit by %.2f", c.fixture, c.name, moved)
		if !(moved >= 0.3) {
			t.Error("want at least 0.3")
		}
	}
}

func TestProjectAcrossSlices(t *testing.T) {
	const rows = 2*sliceRows + 1
	m, _, err := weights.Random(step.Float32, 1).Read(weights.Tensor{Rows: rows, Cols: 5, Deviation: 1})
	if err != nil {
		t.Fatal(err)
	}
	x := [][]float64{{1, 2, 3, 4, 5}, {-1, 0.5, 0, 7, 2}, {3, 1, 4, 1, 5}}
	for n := 1; n <= len(x); n++ {
		want := make([][]float64, n)
		for p := range want {
			for row := range rows {
				want[p] = append(want[p], dot(x[p], readRow(m, row)))
			}
		}
		if diff := worst(t, project(m, x[:n]), want); !(diff <= 1e-12) {
			t.Errorf("%d positions: off by %g", n, diff)
		}
	}
}

// Dummy weights stand in for deep models in fp16, so they must neither overflow
// nor flatten with depth.
func TestDummyWeightsAreWellScaled(t *testing.T) {
	for _, name := range []string{"llama2", "qwen3", "gpt2"} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			f := testmodel.Named(t, name)
			config, _ := open(t, f.Dir)
			config.Layers, config.DType = 40, step.Float16
			config.SetAttention(config.Attention[0].Rope, make([]int, config.Layers))
			m := newOracle(config, model.Dummy(config, 7))
			tokens := f.Tokens[:48]
			var largest, topWeight float64
			m.onAttention = func(q, k, v [][]float64) func(int, int) bool {
				for _, row := range slices.Concat(q, k, v) {
					largest = max(largest, slices.Max(row), -slices.Min(row))
				}
				scores := make([]float64, len(k))
				for j := range k {
					scores[j] = dot(q[len(q)-1][:m.HeadDim], k[j]) / math.Sqrt(float64(m.HeadDim))
				}
				softmax(scores)
				topWeight += slices.Max(scores) / float64(m.Layers)
				return nil
			}
			var squares float64
			echoes := 0
			for p, row := range m.logits(tokens) {
				squares += dot(row, row) / float64(len(row)*len(tokens))
				if row[tokens[p]] == slices.Max(row) {
					echoes++
				}
			}
			deviation := math.Sqrt(squares)
			t.Logf("largest q, k or v %.1f; top key's weight %.2f; logits' deviation %.2f; %d echoes", largest, topWeight, deviation, echoes)
			if !(largest < 20 && topWeight > 0.25 && deviation > 1 && deviation < 4 && echoes < len(tokens)/4) {
				t.Error("want under 20, over 0.25, from 1 to 4, and few positions that predict their own token")
			}
		})
	}
}
