package scheduler

import (
	"errors"
	"fmt"
	"slices"
	"testing"

	"github.com/nearkv/nearkv/internal/step"
	"github.com/nearkv/nearkv/model/testmodel"
)

// The pools are small enough to preempt, and every prompt but the first is in the cache.
func TestPromptsAreScoredUnderEveryPlacement(t *testing.T) {
	fixture := testmodel.Named(t, "llama")
	for _, c := range [][3]string{{"0", "auto"}, {"1", "serial"}, {"0.5", "symmetric"}, {"auto", "delayed"}, {"0.5", "asymmetric", bothDrafts}} {
		t.Run(fmt.Sprint(c), func(t *testing.T) {
			flag, _ := startWorkers(t, 1, 64<<10)
			e := startEngine(t, Config{
				Model: fixture.Dir, Workers: flag, OffloadRatio: c[0], Strategy: c[1], SpeculativeConfig: c[2], DeviceKVTokens: 256, MaxNumSeqs: 4, MaxNumBatchedTokens: 80,
			})
			answers := []*answer{ask(t.Context(), t, e, fixture.Tokens, 1, nil)}
			answers[0].tokens()
			lengths := []int{len(fixture.Tokens), 1, 2, 33, 64, 65, 90, len(fixture.Tokens)}
			scores := make([][]step.Sample, len(lengths))
			for i, n := range lengths {
				a := submit(t, e, step.Request{
					Prompt: fixture.Tokens[:n], MaxTokens: 20, IgnoreEOS: true, Sampling: step.Sampling{Temperature: 1, TopP: 1, Logprobs: true},
					Score: func(s *step.Sample) { scores[i] = append(scores[i], *s) }, ScoreTop: 3,
				})
				a.prompt = fixture.Tokens[:n]
				answers = append(answers, a, ask(t.Context(), t, e, fixture.Tokens[i:i+9], 50, nil))
			}
			verify(t, e, answers)
			for i, n := range lengths {
				if len(scores[i]) != n-1 {
					t.Fatalf("%d scores for %d tokens", len(scores[i]), n)
				}
				for j, score := range scores[i] {
					if score.Token != fixture.Tokens[j+1] || score.TopCount != 3 {
						t.Fatalf("position %d of %d: %+v", j+1, n, score)
					}
					testmodel.CheckSample(t, &score, fixture.Logits[j], testmodel.Float32Limit)
				}
			}
		})
	}
}

type guideFunc func(*step.Sampling) (bool, error)

func (f guideFunc) Steer(s *step.Sampling) (bool, error) { return f(s) }

func (guideFunc) SteerDraft([]step.Token, *step.Sampling) bool { return false }

func TestAGuideThatIsNotReadyHoldsUpNobodyElse(t *testing.T) {
	e := startEngine(t, Config{Model: testmodel.Named(t, "llama").Dir, Workers: "none"})
	broken, other := errors.New("broken"), &answer{done: make(chan struct{})}
	guided := &answer{done: make(chan struct{})}
	guide := guideFunc(func(s *step.Sampling) (bool, error) {
		if len(guided.samples) == 3 {
			return false, broken
		}
		s.Edits = []step.Edit{{Token: step.Token(10 + len(guided.samples)), Penalty: 1, Bias: 100}}
		return len(guided.samples) == 0 || len(other.samples) == 20, nil
	})
	greedy := step.Sampling{TopP: 1}
	must(t, e.Submit(t.Context(), &step.Request{Prompt: []step.Token{1}, Sampling: greedy, Sink: guided, Guide: guide}))
	must(t, e.Submit(t.Context(), &step.Request{Prompt: []step.Token{2}, MaxTokens: 20, IgnoreEOS: true, Sampling: greedy, Sink: other}))
	if got := guided.tokens(); !slices.Equal(got, []step.Token{10, 11, 12}) || !errors.Is(guided.err, broken) || len(other.tokens()) != 20 {
		t.Errorf("got %v, %v", got, guided.err)
	}
}
