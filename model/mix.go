package model

import (
	"maps"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/nearkv/nearkv/internal/quant"
	"github.com/nearkv/nearkv/model/checkpoint"
	"github.com/nearkv/nearkv/model/weights"
)

// MixKey is the key of config.json by which a built-in shape gives its dummy weights a mix.
const MixKey = "nearkv_dummy_mix"

// mix is one of llama.cpp's types of file, such as Q4_K_M: an encoding, and more bits for the matrices that matter most.
// The rules are those of its llama-quant.cpp for a model other than a Llama of 70B, without an importance matrix. The zero value is none.
type mix string

// mixes has the encoding of most matrices in each.
var mixes = map[mix]quant.Encoding{
	"Q2_K": quant.Q2K, "Q3_K_S": quant.Q3K, "Q3_K_M": quant.Q3K, "Q3_K_L": quant.Q3K, "Q4_K_S": quant.Q4K, "Q4_K_M": quant.Q4K,
	"Q5_K_S": quant.Q5K, "Q5_K_M": quant.Q5K, "Q6_K": quant.Q6K, "IQ4_NL": quant.IQ4NL, "IQ4_XS": quant.IQ4XS,
	"Q4_0": quant.Q4_0, "Q4_1": quant.Q4_1, "Q5_0": quant.Q5_0, "Q5_1": quant.Q5_1, "Q8_0": quant.Q8_0,
}

// shortBlocks stands in for an encoding in a matrix whose rows are not whole blocks of it.
var shortBlocks = map[quant.Encoding]quant.Encoding{
	quant.Q2K: quant.Q4_0, quant.Q3K: quant.Q4_0, quant.Q4K: quant.Q5_0, quant.Q5K: quant.Q5_1, quant.Q6K: quant.Q8_0, quant.IQ4XS: quant.IQ4NL,
}

// Mixes lists the values of MixKey.
func Mixes() (names []string) {
	for _, m := range slices.Sorted(maps.Keys(mixes)) {
		names = append(names, string(m))
	}
	return names
}

func readMix(o *checkpoint.Options) mix {
	if o.Has(MixKey) {
		o.RequireOneOf(MixKey, Mixes()...)
	}
	return mix(o.Text(MixKey, ""))
}

// inLayer takes a tensor's layer, and the rest of its name.
var inLayer = regexp.MustCompile(`\.(\d+)\.(.*)`)

func isHead(c *checkpoint.Config, t weights.Tensor) bool {
	return t.Name == "lm_head.weight" || c.Tied && t.Rows == c.Vocab && t.Kind == weights.Table
}

// encoding says whether and how a matrix is quantised.
func (m mix) encoding(c *checkpoint.Config, t weights.Tensor) (quant.Encoding, bool) {
	e := mixes[m]
	layer, module := 0, ""
	if match := inLayer.FindStringSubmatch(t.Name); match != nil {
		layer, _ = strconv.Atoi(match[1])
		module = match[2]
	}
	switch {
	case strings.Contains(t.Name, "per_layer_model_projection"):
		return e, false
	case (isHead(c, t) || c.Tied && t.Kind == weights.LayerTable) && e != quant.Q8_0:
		e = quant.Q6K
	case c.Experts.Count == 8 && (module == "self_attn.k_proj.weight" || module == "self_attn.v_proj.weight"):
		e = quant.Q8_0
	case c.Experts.Count == 8 && module == "self_attn.o_proj.weight":
		e = m.outputBesideEightExperts()
	case module == "self_attn.v_proj.weight":
		e = m.values(layer, c.Layers, c.Heads/c.KVHeads)
	case module == "self_attn.o_proj.weight":
		e = m.output()
	case strings.HasSuffix(module, ".down_proj.weight"), strings.HasSuffix(module, ".w2.weight"):
		e = m.down(layer, c.Layers)
	}
	if short, ok := shortBlocks[e]; ok && t.Cols%e.Block != 0 {
		e = short
	}
	return e, t.Cols%e.Block == 0
}

func (m mix) values(layer, layers, queriesPerKV int) quant.Encoding {
	switch {
	case m.favours(layer, layers):
		return quant.Q6K
	case m == "Q3_K_L", m == "Q3_K_M" && layer < 2, m == "Q4_K_S" && layer < 4, m.nonLinear() && queriesPerKV >= 4:
		return quant.Q5K
	case m == "Q2_K" && queriesPerKV >= 4:
		return quant.Q4K
	}
	return m.output()
}

func (m mix) output() quant.Encoding {
	switch m {
	case "Q2_K":
		return quant.Q3K
	case "Q3_K_M":
		return quant.Q4K
	case "Q3_K_L":
		return quant.Q5K
	}
	return mixes[m]
}

func (m mix) outputBesideEightExperts() quant.Encoding {
	if e := mixes[m]; e == quant.Q2K || e == quant.Q3K && m != "Q3_K_L" || e == quant.Q4K || m.nonLinear() {
		return quant.Q5K
	}
	return mixes[m]
}

func (m mix) down(layer, layers int) quant.Encoding {
	switch {
	case m.favours(layer, layers):
		return quant.Q6K
	case m == "Q3_K_M" && layer < layers/16, (m == "Q4_K_S" || m.nonLinear()) && layer < layers/8:
		return quant.Q5K
	}
	return m.output()
}

// favours is true of the first and the last eighth of the layers, and every third between them, in the two mixes that give those Q6_K.
func (m mix) favours(layer, layers int) bool {
	return (m == "Q4_K_M" || m == "Q5_K_M") && (layer < layers/8 || layer >= 7*layers/8 || (layer-layers/8)%3 == 2)
}

func (m mix) nonLinear() bool { return mixes[m].Values == quant.NonLinear }
