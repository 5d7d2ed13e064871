package perplexity

import (
	"math"
	"strings"
	"testing"

	"github.com/nearkv/nearkv/model/testmodel"
	"github.com/nearkv/nearkv/scheduler"
)

func TestPerplexityIsThatOfTransformers(t *testing.T) {
	const context = 90
	fixture := testmodel.Named(t, "llama")
	engine, err := scheduler.NewEngine(t.Context(), scheduler.Config{Model: fixture.Dir, Device: "cpu", DType: "float32", Workers: "none"})
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = engine.Close() }()
	var loss float64
	for i, logits := range fixture.Logits[:context-1] {
		var total float64
		for _, logit := range logits {
			total += math.Exp(float64(logit))
		}
		loss += math.Log(total) - float64(logits[fixture.Tokens[i+1]])
	}
	want := math.Exp(loss / (context - 1))
	text := append(fixture.Tokens[:context:context], fixture.Tokens[:context]...)
	r, err := score(t.Context(), Config{Sequences: 2, Context: context}, engine.Service(), text, nil)
	if err != nil || r.Scored != 2*(context-1) || r.Offloaded != 0 || !(math.Abs(r.Perplexity/want-1) < 1e-3) || !(math.Abs(r.Sequences[1]/want-1) < 1e-3) {
		t.Errorf("got %+v and %v, want a perplexity of %v", r, err, want)
	}

	for message, cfg := range map[string]Config{
		"--context 1 is":  {Sequences: 1, Context: 1},
		"--sequences is":  {Context: 2},
		"has 180 tokens,": {Sequences: 3, Context: context},
	} {
		if _, err := score(t.Context(), cfg, engine.Service(), text, nil); err == nil || !strings.Contains(err.Error(), message) {
			t.Errorf("%+v gave %v", cfg, err)
		}
	}
}
