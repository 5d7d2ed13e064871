package core

import (
	"context"
	"runtime"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"github.com/nearkv/nearkv/internal/step"
	"github.com/nearkv/nearkv/server/fake"
)

const nestedSchema = `{"type": "array", "maxItems": 3, "items": {"anyOf": [{"type": "string", "maxLength": 4}, {"$ref": "#"}]}}`

// steered is a request that a test drives as the engine would.
type steered struct {
	*step.Request
	t rapid.TB
}

func startSteered(ctx context.Context, t rapid.TB, m *Model, r Request) steered {
	_, err := m.Start(ctx, &r)
	if err != nil {
		t.Fatal(err)
	}
	return steered{m.engine.(*capturing).request, t}
}

func (s steered) steer() step.Sampling {
	for sampling := s.Sampling; ; runtime.Gosched() {
		ready, err := s.Guide.Steer(&sampling)
		if err != nil {
			s.t.Fatal(err)
		}
		if ready {
			return sampling
		}
	}
}

func (s steered) emit(token step.Token) (stop bool) {
	return s.Sink.Emit(&step.Sample{Choice: step.Choice{Token: token}}, token == fake.EOS)
}

func allows(s step.Sampling, token step.Token) bool {
	return s.Allowed == nil || s.Allowed[token/32]>>(token%32)&1 != 0
}

func cloned(s step.Sampling) step.Sampling {
	s.Edits, s.Allowed = slices.Clone(s.Edits), slices.Clone(s.Allowed)
	return s
}

func wantSteering(t rapid.TB, got, want step.Sampling) {
	t.Helper()
	if !slices.Equal(got.Edits, want.Edits) || !slices.Equal(got.Allowed, want.Allowed) {
		t.Fatalf("got  %v %x\nwant %v %x", got.Edits, got.Allowed, want.Edits, want.Allowed)
	}
}

func TestSteerDraftEqualsSteerAfterEmitting(t *testing.T) {
	m := load(t, &capturing{Engine: fake.New(t, "", nil)})
	pool := append(fake.Tokens(`[[[]"",,abc.`), fake.EOS)
	rapid.Check(t, func(t *rapid.T) {
		r := Request{
			Prompts: []Prompt{{Text: "a["}}, Choices: 1, StopTokens: fake.Tokens("."), LogitBias: map[step.Token]float64{'b': 1.5, '.': 3},
			PresencePenalty:   rapid.SampledFrom([]float64{0, 0.3}).Draw(t, "presence"),
			FrequencyPenalty:  rapid.SampledFrom([]float64{0, 0.7}).Draw(t, "frequency"),
			RepetitionPenalty: rapid.SampledFrom([]float64{1, 1.3}).Draw(t, "repetition"),
		}
		if rapid.Bool().Draw(t, "constrained") {
			r.Format = &Format{Schema: []byte(nestedSchema)}
		} else {
			r.MinTokens = rapid.IntRange(1, 8).Draw(t, "least")
		}
		ctx, cancel := context.WithCancel(t.Context())
		defer cancel()
		// oracle emits tokens one at a time to a request of its own. That also caches their masks.
		oracle := func(tokens []step.Token) (next step.Sampling, ok bool) {
			s := startSteered(ctx, t, m, r)
			for _, token := range tokens {
				if !allows(s.steer(), token) || s.emit(token) {
					return next, false
				}
			}
			return s.steer(), true
		}

		s := startSteered(ctx, t, m, r)
		var emitted []step.Token
		for range 3 {
			var draft []step.Token
			got := []step.Sampling{s.steer()}
			first, _ := oracle(emitted)
			want := []step.Sampling{first}
			for range rapid.IntRange(0, 8).Draw(t, "calls") {
				keep := max(0, len(draft)-rapid.SampledFrom([]int{0, 0, 0, 1, 3}).Draw(t, "back"))
				likely := slices.DeleteFunc(slices.Clone(pool), func(id step.Token) bool { return id != 'c' && !allows(want[keep], id) })
				draft, got, want = draft[:keep], got[:keep+1], want[:keep+1]
				longer := append(draft, rapid.SampledFrom(likely).Draw(t, "token"))
				next, wantOK := oracle(slices.Concat(emitted, longer))
				sampling := s.Sampling
				ok := s.Guide.SteerDraft(longer, &sampling)
				if ok != wantOK {
					t.Fatalf("after %q, the draft %q gave %v", emitted, longer, ok)
				}
				if ok {
					draft, got, want = longer, append(got, sampling), append(want, cloned(next))
				}
				wantSteering(t, s.steer(), first)
				for i := range got {
					wantSteering(t, got[i], want[i])
				}
			}
			for _, token := range draft[:rapid.IntRange(0, len(draft)).Draw(t, "accepted")] {
				emitted = append(emitted, token)
				s.emit(token)
			}
		}
	})
}

func TestSteerDraftNeitherWaitsForAMaskNorAllocates(t *testing.T) {
	m := load(t, &capturing{Engine: fake.New(t, "", nil)})
	r := Request{Prompts: []Prompt{{}}, Choices: 1, RepetitionPenalty: 1.1, Format: &Format{Schema: []byte(nestedSchema)}}
	s, draft := startSteered(t.Context(), t, m, r), fake.Tokens(`[["ab",x`)
	sampling := s.steer()
	if s.Guide.SteerDraft(draft[:1], &sampling) {
		t.Error("it steered by a mask that nobody has computed")
	}

	other := startSteered(t.Context(), t, m, r)
	for _, token := range draft {
		if allows(other.steer(), token) {
			other.emit(token)
		}
	}
	allocations := testing.AllocsPerRun(10, func() {
		for n := 1; n <= len(draft); n++ {
			ok := s.Guide.SteerDraft(draft[:n], &sampling)
			if ok != (n < len(draft)) {
				t.Fatalf("the draft %q gave %v", draft[:n], ok)
			}
		}
	})
	if allocations > 0 {
		t.Errorf("%v allocations for a draft", allocations)
	}
}

// A mask can leave the cache between SteerDraft and Emit. Here none was ever in it.
func TestTokensInARowNeedNoMasksBetweenThem(t *testing.T) {
	m := load(t, &capturing{Engine: fake.New(t, "", nil)})
	s := startSteered(t.Context(), t, m, Request{Prompts: []Prompt{{}}, Choices: 1, RepetitionPenalty: 1, Format: &Format{Schema: []byte(nestedSchema)}})
	s.steer()
	for _, token := range fake.Tokens(`[["abcd`) {
		s.emit(token)
	}
	if next := s.steer(); !allows(next, '"') || allows(next, 'e') {
		t.Errorf("after the longest string, the mask is %x", next.Allowed)
	}
}
