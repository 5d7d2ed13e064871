package server

import (
	"encoding/json"
	"fmt"
	"regexp"
	"slices"
	"testing"

	"github.com/nearkv/nearkv/server/fake"
)

// drafting serves a model whose every step accepts a draft of so many tokens.
func drafting(t *testing.T, template, text string, drafted int) *harness {
	return serve(t, fake.New(t, template, func(run *fake.Run) {
		run.Drafted = drafted
		run.Emit(append(fake.Tokens(text), fake.EOS)...)
	}), Config{ServedModelName: "m"})
}

func TestAStepsTokensAreOneChunkAndOneGap(t *testing.T) {
	for fields, want := range map[string][]string{
		`"max_tokens": 20`: {"abc[-1 -2 -3]", "def[-4 -5 -6]", "g[-7 -8]stop"},
		`"max_tokens": 5`:  {"abc[-1 -2 -3]", "de[-4 -5]length"},
		`"stop": "cde"`:    {"ab[-1 -2 -3]", "[-4 -5]stop"},
	} {
		h := drafting(t, "", "abcdefg", 2)
		var got []string
		for _, event := range h.post(completionsPath, `{"prompt": "x", "stream": true, "logprobs": 1, `+fields+`}`).events(t) {
			var chunk struct {
				Choices []struct {
					Text     string
					Finish   string `json:"finish_reason"`
					Logprobs struct {
						Values []float32 `json:"token_logprobs"`
					}
				}
			}
			if err := json.Unmarshal([]byte(event), &chunk); err != nil {
				t.Fatal(err)
			}
			c := chunk.Choices[0]
			got = append(got, fmt.Sprint(c.Text, c.Logprobs.Values, c.Finish))
		}
		if !slices.Equal(got, want) {
			t.Errorf("%s: got %q, want %q", fields, got, want)
		}
		h.wantMetricLines(fmt.Sprintf("vllm:inter_token_latency_seconds_count{engine=\"0\",model_name=\"m\"} %d\n", len(want)-1))
	}
}

func TestDraftsChangeNoAnswerInAnyDialect(t *testing.T) {
	text := "<think>\nhm\n</think>\n\nSuré.\n" + hermesCall(`{"z": "<&>"}`) + "\n" + hermesCall(`{"z": "<&>", "a": 1}`)
	identity := regexp.MustCompile(`"(id|call_id|signature)":"[^"]*"`)
	answers := func(drafted int) (all []string) {
		h := drafting(t, thinking, text, drafted)
		for _, fields := range []string{``, `, "parallel_tool_calls": false`, `, "stop": "\"a\""`} {
			all = append(all, h.chat(weather+fields))
		}
		response := h.response(`"input": "hi", "top_logprobs": 1, "tools": [{"type": "function", "name": "f"}]`)
		message := h.message(hello + `, "max_tokens": 200, "tools": [{"name": "f", "input_schema": {"type": "object"}}]`)
		for _, part := range []any{response["output"], response["usage"], message["content"], message["usage"]} {
			encoded, _ := json.Marshal(part)
			all = append(all, identity.ReplaceAllString(string(encoded), ""))
		}
		return all
	}
	want := answers(0)
	for _, drafted := range []int{1, 6, 32} {
		if got := answers(drafted); !slices.Equal(got, want) {
			t.Errorf("with drafts of %d:\ngot  %s\nwant %s", drafted, got, want)
		}
	}
}
