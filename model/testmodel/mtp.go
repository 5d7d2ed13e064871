package testmodel

import (
	"bytes"
	"embed"
	"encoding/json"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/nlpodyssey/safetensors"

	"github.com/nearkv/nearkv/internal/step"
)

//go:embed mtp
var mtpHeads embed.FS

// MTP is a tiny Qwen3.5 with an MTP head, which has learnt most of one answer. make_mtp.py writes it.
type MTP struct {
	Dir            string
	Prompt, Answer []step.Token  // the answer is greedy
	Drafts         [][][]float32 // [token of the answer][token of the greedy draft after it][vocab]: logits, from PyTorch in float32
}

// WithMTP returns "qwen3.5" or "qwen3.5-moe", with a head in a shard of its own.
func WithMTP(t testing.TB, name string) MTP {
	t.Helper()
	const shard = "mtp.safetensors"
	f := MTP{Dir: Named(t, name).Dir}
	write := func(name string, data []byte) { check(t, os.WriteFile(filepath.Join(f.Dir, name), data, 0o600)) }
	weights, err := os.ReadFile(filepath.Join(f.Dir, "model.safetensors"))
	check(t, err)
	write("model.safetensors", bytes.Replace(weights, []byte("mtp.fc.weight"), []byte("visual.weight"), 1)) // which only stood for a head

	data, head := readMTP(t, name)
	write(shard, data)
	shards := map[string]string{"lm_head.weight": "model.safetensors"}
	for _, tensor := range head.Names() {
		shards[tensor] = shard
	}
	index, err := json.Marshal(map[string]any{"weight_map": shards})
	check(t, err)
	write("model.safetensors.index.json", index)

	_, expected := readMTP(t, name+"-expected")
	tensor, _ := expected.Tensor("logits")
	tokens, shape := decode[step.Token](t, expected, "tokens"), tensor.Shape()
	prompt := len(tokens) - int(shape[0])
	f.Prompt, f.Answer = tokens[:prompt:prompt], tokens[prompt:]
	for draft := range slices.Chunk(decode[float32](t, expected, "logits"), int(shape[1]*shape[2])) {
		f.Drafts = append(f.Drafts, slices.Collect(slices.Chunk(draft, int(shape[2]))))
	}
	return f
}

func readMTP(t testing.TB, name string) ([]byte, safetensors.SafeTensors) {
	t.Helper()
	data, err := mtpHeads.ReadFile("mtp/" + name + ".safetensors")
	check(t, err)
	file, err := safetensors.Deserialize(data)
	check(t, err)
	return data, file
}
