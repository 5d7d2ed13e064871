package perplexity

import (
	"math"
	"slices"
	"strings"
	"testing"

	"github.com/nearkv/nearkv/internal/step"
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
	want := perplexityOf(fixture.Logits[:context-1], fixture.Tokens[1:])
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

func TestAPromptIsNotScoredAndANeedleNeedsEveryToken(t *testing.T) {
	const prompt, context = 60, 90
	fixture := testmodel.Named(t, "llama")
	engine, err := scheduler.NewEngine(t.Context(), scheduler.Config{Model: fixture.Dir, Device: "cpu", DType: "float32", Workers: "none"})
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = engine.Close() }()
	// Needles without sentences leave the text as transformers scored it.
	best := step.Token(slices.Index(fixture.Logits[prompt+1], slices.Max(fixture.Logits[prompt+1])))
	cue := fixture.Tokens[prompt : prompt+2]
	needles := []needle{{cue: cue, answer: []step.Token{best}}, {cue: cue, answer: []step.Token{best ^ 1}}, {cue: cue[:1], answer: []step.Token{cue[1], best}}}
	r, err := score(t.Context(), Config{Sequences: 1, Context: context, PromptTokens: prompt}, engine.Service(), fixture.Tokens, needles)
	if want := perplexityOf(fixture.Logits[prompt-1:context-1], fixture.Tokens[prompt:]); err != nil || r.Scored != context-prompt ||
		!(math.Abs(r.Perplexity/want-1) < 1e-3) || !slices.Equal(r.NeedlesFound, []bool{true, false, false}) {
		t.Errorf("got %+v and %v, want a perplexity of %v", r, err, want)
	}
}

func TestNeedlesAreSpreadOverThePrompt(t *testing.T) {
	text, needles := []step.Token{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10}, []needle{{sentence: []step.Token{50, 51}}, {sentence: []step.Token{60}}}
	if got, err := hide(text, 9, needles); err != nil || !slices.Equal(got, []step.Token{0, 1, 50, 51, 2, 3, 60, 4, 5, 6, 7}) {
		t.Errorf("got %v and %v", got, err)
	}
	if _, err := hide(text, 4, needles); err == nil {
		t.Error("needles filled the whole prompt")
	}
}

// perplexityOf takes the logits before each token.
func perplexityOf(logits [][]float32, tokens []step.Token) float64 {
	var loss float64
	for i, row := range logits {
		var total float64
		for _, logit := range row {
			total += math.Exp(float64(logit))
		}
		loss += math.Log(total) - float64(row[tokens[i]])
	}
	return math.Exp(loss / float64(len(logits)))
}
