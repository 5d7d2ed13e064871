package server

import (
	"encoding/json"
	"fmt"
	"math"
	"slices"
	"strings"
	"testing"

	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"
	"go.uber.org/zap/zaptest/observer"

	"github.com/nearkv/nearkv/internal/step"
	"github.com/nearkv/nearkv/model/testmodel"
	"github.com/nearkv/nearkv/server/fake"
)

// everyRoute has the least that each route needs, without the braces.
var everyRoute = map[string]string{
	completionsPath: `"prompt": "x"`, chatPath: hello, messagesPath: hello + `, "max_tokens": 999`, responsesPath: `"input": "hi"`,
}

func TestPenaltiesAndSpecialTokensDefaultToTheFile(t *testing.T) {
	edits := make(chan []step.Edit, 1)
	engine := fake.New(t, fake.Template, func(run *fake.Run) {
		run.Emit('a', 'a', fake.BOS)
		run.Steer()
		edits <- slices.Clone(run.Sampling.Edits)
	})
	engine.WriteFile(t, "generation_config.json", `{"presence_penalty": 1.5, "frequency_penalty": 0.25, "skip_special_tokens": false, "num_beams": 4, "typical_p": 1.0}`)
	h := serve(t, engine, Config{})
	for path, fields := range everyRoute {
		h.post(path, `{`+fields+`}`).wantOK(t, `"aa<s>"`)
		if got := <-edits; !slices.Equal(got, []step.Edit{{Token: 'a', Penalty: 1, Bias: -2}, {Token: fake.BOS, Penalty: 1, Bias: -1.75}}) {
			t.Errorf("%s: got %v", path, got)
		}
		h.post(path, `{"presence_penalty": 0, "frequency_penalty": 0, "skip_special_tokens": true, `+fields+`}`).wantOK(t, `"aa"`)
		if got := <-edits; got != nil {
			t.Errorf("%s: got %v", path, got)
		}
	}
	if got := h.service.Model.Defaults().Unapplied; got != "num_beams" {
		t.Errorf("the keys that are not applied are %q", got)
	}
}

// Gemma 4 12B suppresses the tokens that end an image and a sound.
func TestSuppressedTokensAreNeverDrawn(t *testing.T) {
	edits := make(chan []step.Edit, 1)
	engine := fake.New(t, fake.Template, func(run *fake.Run) {
		run.Emit('a', 'a')
		run.Steer()
		edits <- slices.Clone(run.Sampling.Edits)
	})
	engine.WriteFile(t, "generation_config.json", `{"suppress_tokens": [99, 98, 258882]}`)
	h := serve(t, engine, Config{})
	never := float32(math.Inf(-1))
	want := func(path, fields string, biasOf99 float32) {
		t.Helper()
		h.post(path, `{`+fields+`}`).wantOK(t, `"aa"`)
		if got := <-edits; !slices.Equal(got, []step.Edit{{Token: 98, Penalty: 1, Bias: never}, {Token: 99, Penalty: 1, Bias: biasOf99}}) {
			t.Errorf("%s with %s: got %v", path, fields, got)
		}
	}
	for path, fields := range everyRoute {
		want(path, fields, never)
	}
	want(chatPath, hello+`, "logit_bias": {"99": 2}`, 2)
	want(chatPath, hello+`, "min_tokens": 1, "ignore_eos": true, "stop_token_ids": [99]`, never)

	_, err := generator(t, engine).Generate(t.Context(), Request{Text: "x"})
	if got := <-edits; err != nil || !slices.Equal(got, []step.Edit{{Token: 98, Penalty: 1, Bias: never}, {Token: 99, Penalty: 1, Bias: never}}) {
		t.Errorf("without HTTP: got %v and %v", got, err)
	}
}

func TestWhereSamplingDefaultsComeFrom(t *testing.T) {
	other := fake.NewIDsOnly(t, nil)
	other.WriteFile(t, "generation_config.json", `{"temperature": 0.75, "max_new_tokens": 7}`)
	for _, c := range []struct{ source, override, want string }{
		{"auto", ``, "0.5 3 9 99"},
		{"auto", `{"temperature": 0.25, "top_k": null}`, "0.25 0 9 99"},
		{"auto", `{"max_new_tokens": 20}`, "0.5 3 20 20"},
		{"vllm", `{"top_k": 4, "max_new_tokens": 5}`, "1 4 5 5"},
		{other.Info.Dir, ``, "0.75 0 7 7"},
	} {
		engine := fake.New(t, fake.Template, fake.Say("y"))
		engine.WriteFile(t, "generation_config.json", `{"temperature": 0.5, "top_k": 3, "max_new_tokens": 9}`)
		h := serve(t, engine, Config{GenerationConfig: c.source, OverrideGenerationConfig: c.override})
		h.post(chatPath, `{`+hello+`}`).wantOK(t, "y")
		bare := engine.Last()
		h.post(chatPath, `{"max_tokens": 99, `+hello+`}`).wantOK(t, "y")
		if got := fmt.Sprint(bare.Sampling.Temperature, bare.Sampling.TopK, bare.MaxTokens, engine.Last().MaxTokens); got != c.want {
			t.Errorf("%+v: temperature, top_k, and the limits without and with max_tokens are %s", c, got)
		}
	}
}

func TestTheServersBoundEndsAnAnswerAsMaxTokensDoes(t *testing.T) {
	h := serve(t, fake.New(t, fake.Template, fake.Say("abc")), Config{OverrideGenerationConfig: `{"max_new_tokens": 2}`})
	for path, want := range map[string]string{
		completionsPath: `"length"`, chatPath: `"length"`, messagesPath: `"stop_reason":"max_tokens"`, responsesPath: `"max_output_tokens":2`,
	} {
		h.post(path, `{`+everyRoute[path]+`}`).wantOK(t, want)
	}
	h.post(chatPath, `{"min_tokens": 3, "max_tokens": 9, `+hello+`}`).wantError(t, 400, "max_new_tokens is 2")
}

func TestASeedRepeatsARunButNotARequest(t *testing.T) {
	run := func(seed *int64) (seeds []string) {
		h := serve(t, fake.New(t, "", func(run *fake.Run) { run.Emit(fake.Tokens(fmt.Sprint(run.Sampling.Seed))...) }), Config{Seed: seed})
		for range 2 {
			for _, choice := range decodeObject(t, h.post(completionsPath, `{"prompt": ["a", "a"], "n": 2, "max_tokens": 99}`).body)["choices"].([]any) {
				seeds = append(seeds, choice.(jsonObject)["text"].(string))
			}
		}
		h.post(completionsPath, `{"prompt": "a", "seed": 77}`).wantOK(t, `"text":"77"`)
		return seeds
	}
	first := run(new(int64(0)))
	if again := run(new(int64(0))); !slices.Equal(first, again) {
		t.Errorf("got %v, and then %v", first, again)
	}
	all := slices.Concat(first, run(new(int64(1))), run(nil), run(nil))
	if distinct := slices.Compact(slices.Sorted(slices.Values(all))); len(distinct) != 32 {
		t.Errorf("seeds repeat: %v", all)
	}
}

func TestTopPOfZeroTakesTheMostLikelyToken(t *testing.T) {
	h := serveEngine(t, realEngine(t, testmodel.Named(t, "llama").Dir, "float32"), Config{})
	answer := func(fields string) string {
		r := h.post(completionsPath, `{"prompt": [5, 6, 7], "ignore_eos": true, "return_token_ids": true, "seed": 1, `+fields+`}`)
		r.wantOK(t, "token_ids")
		return fmt.Sprint(decodeObject(t, r.body)["choices"])
	}
	greedy := answer(`"temperature": 0`)
	if answer(`"temperature": 9`) == greedy {
		t.Fatal("sampling gives the greedy answer anyway")
	}
	for _, topP := range []string{"0", "1e-60"} {
		if got := answer(`"temperature": 9, "top_p": ` + topP); got != greedy {
			t.Errorf("top_p %s gave %s, want %s", topP, got, greedy)
		}
	}
	h.post(completionsPath, `{"prompt": [5], "top_p": -1e-60}`).wantError(t, 400, "top_p is -1e-60: it must be from 0 to 1")
}

func TestRequestsAreLoggedOnlyWhenAskedAndPromptsOnlyAtDebug(t *testing.T) {
	for _, c := range []struct {
		enabled           bool
		level             zapcore.Level
		requests, prompts int
	}{{false, zap.DebugLevel, 0, 0}, {true, zap.InfoLevel, 1, 0}, {true, zap.DebugLevel, 1, 1}} {
		sink, logs := observer.New(c.level)
		h := serve(t, fake.New(t, fake.Template, fake.Say("y")), Config{EnableLogRequests: c.enabled, Log: zap.New(sink)})
		for path, fields := range everyRoute {
			logs.TakeAll()
			fields = strings.NewReplacer(`"hi"`, `"private"`, `"x"`, `"private"`).Replace(fields)
			var response struct{ ID string }
			if err := json.Unmarshal([]byte(h.post(path, `{"temperature": 0.25, "cache_salt": "secret", `+fields+`}`).body), &response); err != nil {
				t.Fatal(err)
			}
			requests := logs.FilterField(zap.String("id", response.ID)).FilterField(zap.Float64("temperature", 0.25)).Len()
			var all string
			for _, entry := range logs.All() {
				all += fmt.Sprint(entry.Message, entry.ContextMap())
			}
			if requests != c.requests || strings.Count(all, "private") != c.prompts || strings.Contains(all, "secret") {
				t.Errorf("%s with %+v logged %s", path, c, all)
			}
		}
	}
}

func TestAnswersAreLoggedWholeAndOnlyWhenAsked(t *testing.T) {
	for enabled, want := range map[bool]int{false: 0, true: 1} {
		sink, logs := observer.New(zap.InfoLevel)
		h := serve(t, fake.New(t, fake.Template, fake.Say("yes")), Config{EnableLogOutputs: enabled, Log: zap.New(sink)})
		for path, fields := range everyRoute {
			for _, stream := range []string{"false", "true"} {
				logs.TakeAll()
				body := h.post(path, `{"stream": `+stream+`, `+fields+`}`).body
				answers := logs.FilterField(zap.String("text", "yes")).All()
				if len(answers) != want || logs.Len() != want || enabled && !strings.Contains(body, fmt.Sprint(answers[0].ContextMap()["id"])) {
					t.Errorf("%s, streamed %s, logged %v", path, stream, logs.All())
				}
			}
		}
	}
}

func TestUnderFCFSNoRequestPassesTheQueue(t *testing.T) {
	h := serve(t, fake.New(t, fake.Template, fake.Say("y")), Config{SchedulingPolicy: "fcfs"})
	for path, fields := range everyRoute {
		if r := h.post(path, `{"priority": -1, `+fields+`}`); r.status != 400 || !strings.Contains(r.body, "--scheduling-policy fcfs") {
			t.Errorf("%s: %d %s", path, r.status, r.body)
		}
		if r := h.post(path, `{"priority": 0, `+fields+`}`); r.status != 200 {
			t.Errorf("%s: %d %s", path, r.status, r.body)
		}
	}
}

func TestReasoningInEachFormat(t *testing.T) {
	const plain = `{{ messages[0].content }}`
	tags, brackets := fake.Tokens("<think>so</think>y"), []step.Token{fake.BOS, 's', 'o'}
	brackets = append(brackets, fake.Tokens("[/THINK]y")...)
	for _, c := range []struct {
		template, parser, special string
		says                      []step.Token
		want                      string
	}{
		{`{# [THINK] #}` + plain, "", "[THINK]", brackets, "so|y|stop"},
		{plain, "mistral", "[THINK]", brackets, "so|y|stop"},
		{plain, "mistral", "<s>", tags, "so|y|stop"},
		{plain, "deepseek_r1", "<s>", tags, "so|y|stop"},
		{plain, "", "<s>", tags, "|<think>so</think>y|stop"},
	} {
		engine := fake.New(t, c.template, func(run *fake.Run) { run.Emit(c.says...) })
		engine.Rename(t, "<s>", c.special)
		if got := serve(t, engine, Config{ReasoningParser: c.parser}).chat(`"seed": 1`); got != c.want {
			t.Errorf("%+v: got %s", c, got)
		}
	}
}
