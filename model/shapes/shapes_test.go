package shapes

import (
	"os"
	"strings"
	"testing"

	"github.com/nearkv/nearkv/internal/step"
	"github.com/nearkv/nearkv/model"
)

func TestShapesHaveThePublishedParameterCounts(t *testing.T) {
	want := []int64{ // transformers does not count the factor after each of Gemma 4's layers
		46_702_792_704, 34_660_610_688, 30_532_122_624, 25_233_141_760 + 30, 20_914_757_184, 1_334_628_352,
		30_697_345_280 + 60, 27_009_346_304, 26_895_998_464, 8_489_553_920, 7_463_013_376 + 42, 4_628_569_344 + 35,
		8_030_261_248, 6_738_415_616, 3_212_749_824, 1_235_814_400, 134_515_008, 361_088,
	}
	if entries, _ := files.ReadDir("."); len(entries) != len(want) || len(Names()) != len(want) {
		t.Fatalf("%d files and %d names, want %d", len(entries), len(Names()), len(want))
	}
	for i, name := range Names() {
		c, err := Config(name)
		if err != nil {
			t.Fatal(err)
		}
		var got int64
		for _, tensor := range model.Dummy(c, 0).Tensors {
			got += int64(tensor.Rows) * int64(tensor.Cols)
		}
		if got != want[i] {
			t.Errorf("%s has %d parameters, want %d", name, got, want[i])
		}
	}
}

// Their model cards say 12.9, 3.3 and 0.4 billion.
func TestShapesWithExpertsHaveThePublishedActiveWeights(t *testing.T) {
	for name, want := range map[string]struct {
		activity            string
		read, kvBytesAToken int64
	}{
		"mixtral-8x7b":         {"12.9 of 46.7", 12_748_587_008, 128 << 10},
		"qwen3-30b-a3b":        {"3.35 of 30.5", 3_041_656_832, 96 << 10},
		"granite-3.1-1b-a400m": {"0.429 of 1.33", 428_608_512, 48 << 10},
	} {
		c, err := Config(name)
		if err != nil {
			t.Fatal(err)
		}
		described, err := model.Describe(c, step.Float16, 1, 1)
		if err != nil {
			t.Fatal(err)
		}
		w := model.Dummy(c, 0)
		one, many := model.StepBytes(c, w, step.Float16, 1), model.StepBytes(c, w, step.Float16, 4096)
		if !strings.HasPrefix(w.Activity(), want.activity) || one != 2*want.read || many != one+2*w.IdleParameters ||
			c.LayerParameters+int64(c.Vocab*c.Hidden) != want.read || described.Layout.TokenBytes() != want.kvBytesAToken {
			t.Errorf("%s: %s; a row reads %d bytes, and many %d; KV takes %d", name, w.Activity(), one, many, described.Layout.TokenBytes())
		}
	}
}

// Its model card says 3.6 billion active parameters, without the embedding, and a checkpoint of 12.8 GiB.
func TestGPTOSSHasItsPublishedSizeAndHalfTheKV(t *testing.T) {
	c, err := Config("gpt-oss-20b")
	if err != nil {
		t.Fatal(err)
	}
	described, err := model.Describe(c, step.BFloat16, 1, 1)
	if err != nil {
		t.Fatal(err)
	}
	const tokens, fullBytesAToken = 32768, 24 * 2 * 8 * 64 * 2
	layout, gib := described.Layout, float64(model.MatrixBytes(model.Dummy(c, 0), step.BFloat16))/(1<<30)
	active, share := c.LayerParameters+int64(c.Vocab*c.Hidden), float64(int64(layout.Footprint(tokens))*layout.PageBytes())/(tokens*fullBytesAToken)
	t.Logf("%.2f GiB, %d active parameters, %.1f%% of full attention's KV", gib, active, 100*share)
	if int(10*gib) != 128 || active/1e8 != 36 || share < 0.5 || share > 0.55 {
		t.Error("want 12.8 GiB, 3.6 billion, and 50 to 55%")
	}
}

// The 26B's model card says 3.8 billion active parameters.
func TestGemmaHoldsLittleKVAndReadsItsActiveWeights(t *testing.T) {
	const tokens = 32768
	for name, want := range map[string]struct {
		fullBytesAToken int64 // if no layer had a window
		least, most     float64
		activeMillions  int64
	}{
		"gemma-3-27b":     {62 * 16 * 128 * 4, 0.187, 0.22, 27_007},
		"gemma-4-31b":     {(50*16*256 + 10*4*512) * 4, 0.119, 0.13, 30_696},
		"gemma-4-26b-a4b": {(25*8*256 + 5*2*512) * 4, 0.119, 0.15, 3_821},
		// These count only the layers that store KV.
		"gemma-4-e4b": {(20*2*256 + 4*2*512) * 4, 0.29, 0.31, 4_643},
		"gemma-4-e2b": {(12*256 + 3*512) * 4, 0.34, 0.35, 2_279},
	} {
		c, err := Config(name)
		if err != nil {
			t.Fatal(err)
		}
		described, err := model.Describe(c, step.BFloat16, 1, 1)
		if err != nil {
			t.Fatal(err)
		}
		held, active := int64(described.Layout.Footprint(tokens))*described.Layout.PageBytes(), model.StepBytes(c, model.Dummy(c, 0), step.BFloat16, 1)/2
		share := float64(held) / float64(tokens*want.fullBytesAToken)
		t.Logf("%s: %d active parameters; %.2f GiB of KV, which is %.1f%% of full attention's", name, active, float64(held)/(1<<30), 100*share)
		if share < want.least || share > want.most || active/1e6 != want.activeMillions {
			t.Errorf("want %+v", want)
		}
	}
}

// The matrices of a 27B's state take 144 MiB, and its convolutions the rest. The other's name says 3 billion active parameters.
func TestQwen35HasItsPublishedStateAndKV(t *testing.T) {
	for name, want := range map[string][3]int64{
		"qwen3.5-27b":     {144<<20 + 48*3*10240*4, 64 << 10, 25_621},
		"qwen3.5-35b-a3b": {60<<20 + 30*3*8192*4, 20 << 10, 2_945},
	} {
		c, err := Config(name)
		if err != nil {
			t.Fatal(err)
		}
		described, err := model.Describe(c, step.BFloat16, 1, 1)
		if err != nil {
			t.Fatal(err)
		}
		if got := [3]int64{c.Delta.StateBytes(), described.Layout.TokenBytes(), model.StepBytes(c, model.Dummy(c, 0), step.BFloat16, 1) / 2e6}; got != want {
			t.Errorf("%s has %v bytes of state, bytes of KV a token and millions of active parameters, want %v", name, got, want)
		}
	}
}

func TestNothingIsLeftBehindAndUnknownNamesAreRefused(t *testing.T) {
	t.Setenv("TMPDIR", t.TempDir())
	if _, err := Config("tiny"); err != nil {
		t.Fatal(err)
	}
	if left, err := os.ReadDir(os.TempDir()); err != nil || len(left) != 0 {
		t.Errorf("left %v, %v", left, err)
	}
	if _, err := Config("llama-9"); Has("llama-9") || err == nil || !strings.Contains(err.Error(), "llama-3-8b") {
		t.Errorf("got %v", err)
	}
}
