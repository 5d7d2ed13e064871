package core

import (
	"context"
	"errors"
	"flag"
	"math"
	"slices"
	"strings"
	"testing"
	"unicode/utf8"

	"go.uber.org/goleak"
	"pgregory.net/rapid"

	"github.com/nearkv/nearkv/internal/step"
	"github.com/nearkv/nearkv/server/fake"
)

func TestMain(m *testing.M) {
	// Defaults, which the command line can override.
	if err := errors.Join(flag.Set("rapid.seed", "1"), flag.Set("rapid.checks", "3000"), flag.Set("rapid.nofailfile", "true")); err != nil {
		panic(err)
	}
	goleak.VerifyTestMain(m)
}

func load(t *testing.T, engine step.Service) *Model {
	t.Helper()
	m, err := Load(engine, Options{})
	if err != nil {
		t.Fatal(err)
	}
	return m
}

func request(m *Model, prompts ...Prompt) *Request {
	r := m.NewRequest()
	r.Prompts = prompts
	return r
}

// plain completes a request that tests only its other fields.
func plain(r Request) *Request {
	r.Prompts, r.Choices, r.RepetitionPenalty = []Prompt{{}}, 1, 1
	return &r
}

// cutAtStop is the oracle: it tries every stop string at every end.
func cutAtStop(text string, stops []string) (string, bool) {
	for end := range len(text) + 1 {
		start := end
		for _, stop := range stops {
			if strings.HasSuffix(text[:end], stop) {
				start = min(start, end-len(stop))
			}
		}
		if start < end {
			return text[:start], true
		}
	}
	return text, false
}

// withoutOpening drops the longest end of text that begins a stop string.
func withoutOpening(text string, stops []string) string {
	for i := range len(text) {
		if slices.ContainsFunc(stops, func(stop string) bool { return strings.HasPrefix(stop, text[i:]) }) {
			return text[:i]
		}
	}
	return text
}

func TestStreamJoinsToTheCollectedText(t *testing.T) {
	engine := fake.New(t, "", nil)
	m := load(t, engine)
	pool := append(fake.Tokens("aaabb€é"), fake.BOS)
	for i := range fake.Pieces {
		pool = append(pool, fake.FirstPiece+step.Token(i))
	}
	decode := func(ids []step.Token, flush bool) string {
		var text []byte
		decoder := m.tokenizer.NewDecoder(nil, true)
		for _, id := range ids {
			text = decoder.Append(text, id)
		}
		if flush {
			text = decoder.Flush(text)
		}
		return string(text)
	}
	rapid.Check(t, func(t *rapid.T) {
		ids := rapid.SliceOfN(rapid.SampledFrom(pool), 0, 30).Draw(t, "tokens")
		request := plain(Request{
			Stop:      rapid.SliceOfN(rapid.StringOfN(rapid.RuneFrom([]rune("aab€é\uFFFD")), 1, 5, -1), 0, 3).Draw(t, "stops"),
			MaxTokens: rapid.IntRange(0, 30).Draw(t, "max"),
		})
		engine.Script = func(run *fake.Run) { run.Emit(ids...) }

		wantIDs := append(slices.Clone(ids), fake.EOS)
		wantFinish := step.FinishStop
		if request.MaxTokens > 0 && request.MaxTokens < len(wantIDs) {
			wantIDs, wantFinish = wantIDs[:request.MaxTokens], step.FinishLength
		}
		want, stopped := cutAtStop(decode(wantIDs, true), request.Stop)
		if stopped {
			wantFinish = step.FinishStop
		}
		for n := range len(wantIDs) {
			if _, stopped := cutAtStop(decode(wantIDs[:n], false), request.Stop); stopped {
				wantIDs = wantIDs[:n]
				break
			}
		}

		whole, err := m.Start(t.Context(), request)
		if err != nil {
			t.Fatal(err)
		}
		parts, err := whole.Collect(t.Context())
		if err != nil {
			t.Fatal(err)
		}
		if got := parts[0]; got.Text != want || got.Finish != wantFinish || !slices.Equal(got.IDs(), wantIDs) {
			t.Fatalf("collected %q %v %v (%v), want %q %v %v", got.Text, got.IDs(), got.Finish, err, want, wantIDs, wantFinish)
		}

		stream, err := m.Start(t.Context(), request)
		if err != nil {
			t.Fatal(err)
		}
		joined := ""
		for i := range wantIDs {
			part, err := stream.Next(t.Context())
			last := i == len(wantIDs)-1
			if err != nil || !utf8.ValidString(part.Text) || part.Done != last || !slices.Equal(part.IDs(), wantIDs[i:i+1]) {
				t.Fatalf("part %d is %+v (%v)", i, part, err)
			}
			shown := want // no more than is safe, and no less
			if !last {
				shown = withoutOpening(decode(wantIDs[:i+1], false), request.Stop)
			}
			joined += part.Text
			if joined != shown || last && part.Finish != wantFinish {
				t.Fatalf("after part %d: %q %v, want %q %v", i, joined, part.Finish, shown, wantFinish)
			}
		}
	})
}

// manual starts a request whose sink the test drives as the engine would.
func manual(t *testing.T, request *Request) (*Stream, step.Sink) {
	t.Helper()
	engine := &capturing{Engine: fake.New(t, "", nil)}
	stream, err := load(t, engine).Start(t.Context(), plain(*request))
	if err != nil {
		t.Fatal(err)
	}
	return stream, engine.request.Sink
}

type capturing struct {
	*fake.Engine
	request *step.Request
}

func (c *capturing) Submit(_ context.Context, r *step.Request) error {
	c.request = r
	return nil
}

func TestEmitNeitherBlocksNorAllocatesPerToken(t *testing.T) {
	_, sink := manual(t, &Request{Stop: []string{"aab"}, Logprobs: true, TopLogprobs: 5})
	sample := &step.Sample{Choice: step.Choice{Token: 'a'}, TopCount: 5}
	const tokens = 10000
	allocations := testing.AllocsPerRun(1, func() {
		for range tokens {
			sink.Emit(sample, false)
		}
	})
	if allocations > 30 {
		t.Errorf("%v allocations for %d tokens that nobody reads", allocations, tokens)
	}
}

func TestLastTokenWaitsForItsReason(t *testing.T) {
	stream, sink := manual(t, &Request{MaxTokens: 1, Logprobs: true})
	sink.Emit(&step.Sample{Choice: step.Choice{Token: 'a', Logprob: float32(math.Inf(-1))}}, false)
	if out := stream.readers[0].sink.snapshot(); len(out.tokens) != 0 {
		t.Error("the last token was published before Finish")
	}
	sink.Finish(step.FinishLength, nil)
	part, err := stream.Next(t.Context())
	if err != nil || !part.Done || part.Text != "a" || part.Tokens[0].Logprob != -9999 {
		t.Errorf("got %+v, %v", part, err)
	}
}

func TestEndAfterEveryTokenWasRead(t *testing.T) {
	broken := errors.New("broken")
	for _, c := range []struct {
		reason step.Finish
		err    error
		want   string // the last part's text, or the error
	}{
		{step.FinishLength, nil, "a"},
		{step.FinishError, broken, "broken"},
		{step.FinishCancelled, nil, "the engine cancelled the request"},
	} {
		stream, sink := manual(t, &Request{Stop: []string{"ab"}})
		sink.Emit(&step.Sample{Choice: step.Choice{Token: 'a'}}, false)
		if part, err := stream.Next(t.Context()); err != nil || part.Text != "" || part.Done {
			t.Fatalf("first part: %+v, %v", part, err)
		}
		sink.Finish(c.reason, c.err)
		part, err := stream.Next(t.Context())
		got := part.Text
		if err != nil {
			got = err.Error()
		}
		if got != c.want || len(part.Tokens) != 0 || part.Done != (err == nil) {
			t.Errorf("%v: got %+v, %v", c.reason, part, err)
		}
	}
}
