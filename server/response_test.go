package server

import (
	"errors"
	"net/http"
	"testing"

	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/nearkv/nearkv/internal/step"
	"github.com/nearkv/nearkv/server/fake"
)

func wantEvents(t *testing.T, r reply, want ...string) {
	t.Helper()
	got := r.events(t)
	if len(got) != len(want) {
		t.Fatalf("want %d events, got\n%s", len(want), r.body)
	}
	for i := range got {
		wantJSON(t, got[i], want[i])
	}
}

func TestCompletionShape(t *testing.T) {
	h := saying(t, "éB")
	r := h.post(completionsPath, `{"prompt": "x", "logprobs": 2, "return_token_ids": true, "max_tokens": 3}`)
	wantJSON(t, r.body, `{"object": "text_completion", "choices": [{"index": 0, "text": "éB", "finish_reason": "length",
		"prompt_token_ids": [256, 120], "token_ids": [195, 169, 66],
		"logprobs": {"tokens": ["bytes:\\xc3", "bytes:\\xa9", "B"], "token_logprobs": [-1, -2, -3], "text_offset": [0, 0, 1],
			"top_logprobs": [{"A": -0.03125, "B": -0.0625, "bytes:\\xc3": -1}, {"A": -0.03125, "B": -0.0625, "bytes:\\xa9": -2},
				{"A": -0.03125, "B": -0.0625}]}}],
		"usage": {"prompt_tokens": 2, "completion_tokens": 3, "total_tokens": 5, "prompt_tokens_details": {"cached_tokens": 0}}}`)

	wantEvents(t, h.post(completionsPath, `{"prompt": "x", "stream": true, "return_token_ids": true, "max_tokens": 2}`),
		`{"object": "text_completion", "choices": [{"index": 0, "text": "", "logprobs": null, "finish_reason": null,
			"prompt_token_ids": [256, 120], "token_ids": [195]}]}`,
		`{"object": "text_completion", "choices": [{"index": 0, "text": "é", "logprobs": null, "finish_reason": "length", "token_ids": [169]}]}`)

	const usage = `"usage": {"prompt_tokens": 2, "completion_tokens": 1, "total_tokens": 3, "prompt_tokens_details": {"cached_tokens": 0}}`
	wantEvents(t, h.post(completionsPath, `{"prompt": "x", "stream": true, "max_tokens": 1,
		"stream_options": {"include_usage": true, "continuous_usage_stats": true}}`),
		`{"object": "text_completion", "choices": [{"index": 0, "text": "\ufffd", "logprobs": null, "finish_reason": "length"}], `+usage+`}`,
		`{"object": "text_completion", "choices": [], `+usage+`}`)
}

func TestChatShape(t *testing.T) {
	h := serve(t, fake.New(t, "{{ messages[0].content }}", fake.Say("y")), Config{})
	r := h.post(chatPath, `{`+hello+`, "logprobs": true, "top_logprobs": 1, "return_token_ids": true}`)
	const top = `"top_logprobs": [{"token": "A", "logprob": -0.03125, "bytes": [65]}]`
	wantJSON(t, r.body, `{"object": "chat.completion", "prompt_token_ids": [104, 105],
		"choices": [{"index": 0, "message": {"role": "assistant", "content": "y"}, "finish_reason": "stop", "token_ids": [121, 257],
			"logprobs": {"content": [{"token": "y", "logprob": -1, "bytes": [121], `+top+`},
				{"token": "</s>", "logprob": -2, "bytes": [60, 47, 115, 62], `+top+`}]}}],
		"usage": {"prompt_tokens": 2, "completion_tokens": 2, "total_tokens": 4, "prompt_tokens_details": {"cached_tokens": 0}}}`)
	h.post(chatPath, `{`+hello+`, "logprobs": true}`).wantOK(t, `"bytes":[121],"top_logprobs":[]`)

	wantEvents(t, h.post(chatPath, `{`+hello+`, "stream": true, "return_token_ids": true, "stream_options": {"include_usage": true}}`),
		`{"object": "chat.completion.chunk", "prompt_token_ids": [104, 105], "choices": [{"index": 0,
			"delta": {"role": "assistant", "content": "y"}, "logprobs": null, "finish_reason": null, "token_ids": [121]}]}`,
		`{"object": "chat.completion.chunk", "choices": [{"index": 0,
			"delta": {"content": ""}, "logprobs": null, "finish_reason": "stop", "token_ids": [257]}]}`,
		`{"object": "chat.completion.chunk", "choices": [],
			"usage": {"prompt_tokens": 2, "completion_tokens": 2, "total_tokens": 4, "prompt_tokens_details": {"cached_tokens": 0}}}`)
}

func TestModelWithoutTokenizer(t *testing.T) {
	h := serve(t, fake.NewIDsOnly(t, fake.Say("a")), Config{})
	wantJSON(t, h.post(completionsPath, `{"prompt": [5], "max_tokens": 1, "logprobs": 0}`).body, `{"object": "text_completion",
		"choices": [{"index": 0, "text": "", "finish_reason": "length", "prompt_token_ids": [5], "token_ids": [97],
			"logprobs": {"tokens": ["token_id:97"], "token_logprobs": [-1], "top_logprobs": [{"token_id:97": -1}], "text_offset": [0]}}],
		"usage": {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2, "prompt_tokens_details": {"cached_tokens": 0}}}`)
	h.post(completionsPath, `{"prompt": "x"}`).wantError(t, 400, "a text prompt needs a tokenizer, and org/tiny has no tokenizer.json")
	h.post(completionsPath, `{"prompt": [5], "stop": "x"}`).wantError(t, 400, "a stop string needs a tokenizer")
	h.post(chatPath, `{`+hello+`}`).wantError(t, 400, "chat needs a tokenizer")
}

func TestCompletionsOutliveTheTemplate(t *testing.T) {
	for template, cause := range map[string]string{"": "has no chat template: start the server with --chat-template", "{% for %}": "chat_template.jinja"} {
		logCore, logs := observer.New(zap.InfoLevel)
		h := serve(t, fake.New(t, template, fake.Say("y")), Config{Log: zap.New(logCore)})
		h.post(completionsPath, `{"prompt": "x"}`).wantOK(t, `"text":"y"`)
		h.post(chatPath, `{`+hello+`}`).wantError(t, 400, cause)
		if logs.FilterMessageSnippet("chat template").Len() != 1 {
			t.Errorf("template %q: logged %v", template, logs.All())
		}
	}
}

func TestEngineRefusals(t *testing.T) {
	h := saying(t, "")
	for kind, want := range map[step.Refusal]struct {
		status     int
		kind, code string
	}{
		step.RefusedInvalid:     {400, "invalid_request_error", ""},
		step.RefusedTooLong:     {400, "invalid_request_error", "context_length_exceeded"},
		step.RefusedBusy:        {429, "rate_limit_error", ""},
		step.RefusedUnavailable: {503, "server_error", ""},
	} {
		h.fake.Lock()
		h.fake.Refusal = step.Refuse(kind, "the engine's words")
		h.fake.Unlock()
		for _, body := range []string{`{"prompt": "x"}`, `{"prompt": "x", "stream": true}`} {
			r := h.post(completionsPath, body)
			e := r.wantError(t, want.status, "the engine's words")
			if e.Type != want.kind || e.Code != want.code || (r.header.Get("Retry-After") != "") != (want.status == 429) {
				t.Errorf("got %+v, want %+v", r, want)
			}
		}
	}
}

func TestRoutes(t *testing.T) {
	h := saying(t, "")
	h.post("/completions", "{}").wantError(t, 404, "there is no route /completions: use POST /v1/completions")
	r := h.get(chatPath)
	r.wantError(t, 405, "takes POST, not GET")
	if r.header.Get("Allow") != http.MethodPost {
		t.Errorf("Allow is %q", r.header.Get("Allow"))
	}
	h.post("/metrics", "").wantError(t, 405, "takes GET")
	if e := h.post(chatPath, `{"model": "gpt-4", `+hello+`}`).wantError(t, 404, `ask for "org/tiny"`); e.Code != "model_not_found" {
		t.Errorf("got %+v", e)
	}
	h.get("/health").wantOK(t, "ok")
	h.fake.Lock()
	h.fake.Failure = errors.New("the device is lost")
	h.fake.Unlock()
	h.get("/health").wantError(t, 503, "the device is lost")
}
