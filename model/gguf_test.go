package model

import (
	"bytes"
	"maps"
	"math"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/nearkv/nearkv/internal/quant"
	"github.com/nearkv/nearkv/internal/step"
	"github.com/nearkv/nearkv/model/checkpoint"
	"github.com/nearkv/nearkv/model/gguf"
	"github.com/nearkv/nearkv/model/testmodel"
)

func converted(name string) string {
	if name == "llama3" {
		name += "-00001-of-00003"
	}
	return "gguf/testdata/" + name + ".gguf"
}

func within(limit float64) func(a, b float32) bool {
	return func(a, b float32) bool { return math.Abs(float64(a-b)) <= limit }
}

// llama.cpp's converter made these files from the fixtures, so reading one must give its checkpoint back, but for the windows that it drops from all but Gemma.
func TestGGUFGivesBackTheCheckpoint(t *testing.T) {
	for name, limit := range map[string]float64{
		"llama2": 0, "llama3": 0, "llama-bias": 0, "qwen2": 0, "qwen3": 0, "gpt2": 0, "smollm2": 0.02, "granite": 0, "granite-moe": 0.02, "mixtral": 0, "qwen3-moe": 0, "gpt-oss-mxfp4": 0,
		"ministral3": 1e-7, "gemma3": 0, "gemma4": 0, "gemma4-e": 0, "gemma4-moe": 0,
	} {
		t.Run(name, func(t *testing.T) {
			want, wantWeights, err := load(t, testmodel.Named(t, name).Dir)
			check(t, err)
			got, gotWeights, err := load(t, converted(name))
			check(t, err)
			describe := func(c *Config) []any {
				return []any{c.Architecture, c.Sizes(), c.MaxPositions, c.DefaultContext, c.NormEps, c.Tied, c.Experts, c.Multipliers, c.LogitCap, c.Attention[0].Scale, c.builder}
			}
			if !reflect.DeepEqual(describe(got), describe(want)) || limit == 0 && gotWeights.DType != wantWeights.DType {
				t.Fatalf("got %v in %v, want %v in %v", describe(got), gotWeights.DType, describe(want), wantWeights.DType)
			}
			near := func(a, b float32) bool { return a == b || within(1e-6)(a/b, 1) }
			for i, a := range want.Attention {
				if rope := got.Attention[i].Rope; a.Rope != nil && (rope.Scale != a.Rope.Scale || rope.QueryScale(99) != a.Rope.QueryScale(99) || !slices.EqualFunc(rope.InvFreq, a.Rope.InvFreq, near)) {
					t.Errorf("layer %d has RoPE %v, want %v", i, rope, a.Rope)
				}
			}
			sameShape := func(a, b checkpoint.Attention) bool { return a.Shape == b.Shape }
			if strings.HasPrefix(name, "gemma") && !slices.EqualFunc(got.Attention, want.Attention, sameShape) {
				t.Errorf("the layers attend as %v, want %v", got.Attention, want.Attention)
			}
			gotValues, wantValues := unjoined(gotWeights), unjoined(wantWeights)
			if len(gotValues) != len(wantValues) {
				t.Fatalf("%d tensors, want %d", len(gotValues), len(wantValues))
			}
			if dummy := Dummy(got, 0); !maps.Equal(dummy.Quantised, gotWeights.Quantised) {
				t.Errorf("the file has %v, and its dummy %v", gotWeights.Quantised, dummy.Quantised)
			}
			for i, values := range gotValues {
				if !slices.EqualFunc(values, wantValues[i], within(limit)) {
					t.Errorf("tensor %d differs", i)
				}
			}
		})
	}
}

func TestGGUFStaysQuantised(t *testing.T) {
	c, w, err := load(t, converted("smollm2"))
	check(t, err)
	if dummy := Dummy(c, 0); w.Quantised[quant.Q8_0].Parameters == 0 || !maps.Equal(dummy.Quantised, w.Quantised) || w.DType != step.Float16 {
		t.Errorf("the file has %v beside %v, and its dummy %v", w.Quantised, w.DType, dummy.Quantised)
	}
	for _, tensor := range w.Tensors {
		if m, ok := tensor.Values.(quant.Matrix); ok {
			row, got := m.Encoding().NewRow(tensor.Cols), make([]float32, tensor.Rows*tensor.Cols)
			for i := range tensor.Rows {
				m.ReadCodes(i, row)
				m.Encoding().Expand(got[i*tensor.Cols:], row, m.Order())
			}
			if !slices.Equal(got, elements(m)) {
				t.Errorf("the codes of %s are not its rows", tensor.Name)
			}
		}
	}
	_, err = c.Quantisation.WithFlag("gguf")
	check(t, err)
	_, err = c.Quantisation.WithFlag("fp8")
	wantError(t, err, "cannot apply to a GGUF file")
}

func TestGGUFTensorsMustFitTheKeys(t *testing.T) {
	data, err := os.ReadFile(converted("llama2"))
	check(t, err)
	for want, edit := range map[string][2]string{
		"blk.0.ffn_gate.weight has shape [86 32], but the header's keys imply [87 32]": {"feed_forward_length\x04\x00\x00\x00\x56", "feed_forward_length\x04\x00\x00\x00\x57"},
		"blk.2.attn_norm.weight is missing":                                            {"block_count\x04\x00\x00\x00\x02", "block_count\x04\x00\x00\x00\x03"},
	} {
		dir := t.TempDir()
		write(t, dir, "m.gguf", string(bytes.Replace(data, []byte(edit[0]), []byte(edit[1]), 1)))
		_, _, err := load(t, filepath.Join(dir, "m.gguf"))
		wantError(t, err, want)
	}
}

func TestGGUFOfAGemmaMustWidenOnlyTheLayersThatShareKV(t *testing.T) {
	data, err := os.ReadFile(converted("gemma4-e"))
	check(t, err)
	const key = "shared_kv_layers\x04\x00\x00\x00"
	dir := t.TempDir()
	write(t, dir, "m.gguf", strings.Replace(string(data), key+"\x03", key+"\x02", 1))
	_, err = ReadConfig(filepath.Join(dir, "m.gguf"))
	wantError(t, err, "gemma4.feed_forward_length is 40 in layer 3, which is not supported")
}

// Some downloaders, such as aria2, make a file of the full size first.
func TestAGGUFFileThatEndsInZerosIsRefused(t *testing.T) {
	data, err := os.ReadFile(converted("mix-Q4_K_M"))
	check(t, err)
	clear(data[len(data)/2:])
	dir := t.TempDir()
	write(t, dir, "m.gguf", string(data))
	_, _, err = load(t, filepath.Join(dir, "m.gguf"))
	wantError(t, err, "blk.0.ffn_norm.weight holds only zeros")
}

func TestGGUFHeaderIsEnoughForAConfig(t *testing.T) {
	h, err := gguf.ReadFile(converted("smollm2"))
	check(t, err)
	dir := t.TempDir()
	write(t, dir, "m.gguf.header", string(h.Bytes))
	_, _, err = load(t, filepath.Join(dir, "m.gguf.header"))
	wantError(t, err, "is only a header")
}

func TestGGUFSamplingDefaults(t *testing.T) {
	got, err := checkpoint.ReadSampling(converted("qwen3"), nil)
	check(t, err)
	if want := (checkpoint.Sampling{Temperature: 0.6, TopK: 20, TopP: 0.95, RepetitionPenalty: 1.05, Unapplied: "mirostat"}); !reflect.DeepEqual(got, want) {
		t.Errorf("got %+v, want %+v", got, want)
	}
}
