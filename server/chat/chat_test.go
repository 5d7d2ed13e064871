package chat

import (
	"encoding/json"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/text/encoding/unicode"

	"github.com/nearkv/nearkv/internal/step"
	"github.com/nearkv/nearkv/model/testmodel"
	"github.com/nearkv/nearkv/model/tokenizer"
)

const chatML = "../../deploy/chatml-tools.jinja"

var hello = &Conversation{Messages: []Message{{Role: "user", Content: "hello"}}}

type files = map[string]string

// expected is what testdata/generate.py recorded from transformers.
type expected struct {
	Messages, Agent []Message
	Tools           []string
	Variables       string
	SmolLM2         []step.Token
	Cases           []struct {
		Name, Template, End, Text string // an empty Template is chatML
		Agent                     bool
	}
}

// agent returns the conversation with tools.
func (e expected) agent() *Conversation {
	c := &Conversation{Messages: e.Agent, Variables: []byte(e.Variables)}
	for _, tool := range e.Tools {
		c.Tools = append(c.Tools, []byte(tool))
	}
	return c
}

func readExpected(t testing.TB) (e expected) {
	data, err := os.ReadFile("testdata/expected.json")
	check(t, err)
	check(t, json.Unmarshal(data, &e))
	if len(e.Cases) == 0 {
		t.Fatal("no cases")
	}
	return e
}

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func load(t testing.TB, content files) (*Template, error) { return Load(folder(t, content), "") }

func folder(t testing.TB, content files) string {
	dir := t.TempDir()
	for name, text := range content {
		check(t, os.MkdirAll(filepath.Dir(filepath.Join(dir, name)), 0o700))
		check(t, os.WriteFile(filepath.Join(dir, name), []byte(text), 0o600))
	}
	return dir
}

func TestPromptMatchesTransformers(t *testing.T) {
	want := readExpected(t)
	for _, c := range want.Cases {
		t.Run(c.Name, func(t *testing.T) {
			dir := folder(t, files{jinjaFile: c.Template, configFile: `{"bos_token": "<s>", "eos_token": "</s>"}`})
			tmpl, err := Load(dir, map[string]string{"": chatML}[c.Template])
			check(t, err)
			conversation := &Conversation{Messages: want.Messages}
			if c.Agent {
				conversation = want.agent()
			}
			conversation.NoGenerationPrompt, conversation.ContinueFinal = c.End == "closed", c.End == "continue"
			if text, err := tmpl.Render(conversation); text != c.Text {
				t.Fatalf("error %v\n got %q\nwant %q", err, text, c.Text)
			}
		})
	}
}

func TestSmolLM2MatchesTransformers(t *testing.T) {
	dir, want := testmodel.Fetch(t, testmodel.SmolLM2), readExpected(t)
	tok, err := tokenizer.Load(dir)
	check(t, err)
	tmpl, err := Load(dir, "")
	check(t, err)
	tmpl, guard, err := tmpl.Guarded(tok, nil)
	check(t, err)
	text, err := tmpl.Render(&Conversation{Messages: want.Messages})
	check(t, err)
	if ids, err := tok.NewCache(0).Encode(text, tokenizer.Options{Guard: guard}); !slices.Equal(ids, want.SmolLM2) {
		t.Errorf("error %v\n got %v\nwant %v", err, ids, want.SmolLM2)
	}
}

func TestLoadFindsTemplateAndTokens(t *testing.T) {
	utf16, _ := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String("{% if 1 %}\r\né{% endif %}\r\n")
	const both, tokenMap = "{{ bos_token }}{{ eos_token }}", `{"bos_token": "m", "eos_token": {"content": "n"}}`
	for want, content := range map[string]files{
		"file":    {jinjaFile: "file", configFile: `{"chat_template": "config"}`},
		"config":  {configFile: `{"chat_template": "config"}`},
		"named":   {configFile: `{"chat_template": [{"name": "rag", "template": "x"}, {"name": "default", "template": "named"}]}`},
		"ab":      {jinjaFile: both, configFile: `{"bos_token": "a", "eos_token": {"__type": "AddedToken", "content": "b"}}`},
		"b":       {jinjaFile: both, configFile: `{"bos_token": null, "eos_token": "b"}`},
		"mn":      {jinjaFile: both, mapFile: tokenMap, configFile: `{"bos_token": "a"}`},
		"an":      {jinjaFile: both, mapFile: tokenMap, configFile: `{"bos_token": "a", "added_tokens_decoder": {}}`},
		"<s></s>": {jinjaFile: both, "tekken.json": "{}"},
		"a</s>":   {jinjaFile: both, "tekken.json": "{}", configFile: `{"bos_token": "a"}`},
		"bom":     {jinjaFile: "\ufeff{{ bos_token }}", configFile: "\ufeff" + `{"bos_token": "bom"}`},
		"é":       {jinjaFile: utf16},

		"Jan 1: 07 Mar 2031, 7/3 16:05 100%": {jinjaFile: `{{ strftime_now("Jan 1: %d %b %Y, %-d/%-m %H:%M 100%%") }}`},
	} {
		tmpl, err := load(t, content)
		check(t, err)
		if got, err := tmpl.render(hello, time.Date(2031, 3, 7, 16, 5, 0, 0, time.UTC)); got != want {
			t.Errorf("got %q, %v; want %q", got, err, want)
		}
	}
}

func TestLoadErrors(t *testing.T) {
	for _, c := range []struct {
		content    files
		want       string
		noTemplate bool
	}{
		{nil, "no chat template", true},
		{files{configFile: `{"chat_template": null}`}, "no chat template", true},
		{files{configFile: `{"chat_template": [{"name": "rag", "template": "x"}]}`}, `only ["rag"]`, true},
		{files{configFile: `{"chat_template": 3}`}, "must be a string", false},
		{files{configFile: `{"chat_template": "x"`}, configFile, false},
		{files{jinjaFile: "caf\xe9"}, "not UTF-8", false},
		{files{jinjaFile: "a\n{{ 'b' "}, "line 2: a tag has no closing }}", false},
		{files{jinjaFile: "{{ ‘a’ }}"}, "unexpected", false},
		{files{jinjaFile: "{% %}"}, "line 1", false},
		{files{jinjaFile: "{% raw %}"}, "endraw", false},
		{files{jinjaFile: "a\n{% if 1 -%}\n\n{% include 'b' %}{% endif %}"}, `line 4: unknown statement "include"`, false},
		{files{jinjaFile: "{{ bos_token }}"}, "uses bos_token", false},
		{files{jinjaFile: "{{ bos_token }}", configFile: `{"bos_token": 1}`}, "make it a string", false},
	} {
		_, err := load(t, c.content)
		if err == nil || !strings.Contains(err.Error(), c.want) || errors.Is(err, ErrNoTemplate) != c.noTemplate {
			t.Errorf("%q: got %v, want an error with %s", c.content, err, c.want)
		}
	}
}

func TestPromptErrors(t *testing.T) {
	for source, want := range map[string]string{
		"{{ raise_exception('No ' + messages[0].role + ' turns') }}": "chat template: No user turns",
		"{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}":            "200 deep",
		"{% set l = [] %}{% set _ = l.append(l) %}{{ l|tojson }}":    "200 deep",
		"{% set l = [] %}{% set _ = l.append(l) %}{{ l }}":           "200 deep",
		"{{ messages[0].content.items() }}":                          "needs an object",
		"{{ messages[0].tool_call_id + '!' }}":                       "lacks",
		"{{ missing|tojson }}":                                       "undefined",
		"{{ strftime_now('%Q') }}":                                   "%Q",
		"{{ 'a' * -1 }}":                                             "negative",
	} {
		tmpl, err := load(t, files{jinjaFile: source})
		check(t, err)
		if _, err := tmpl.Render(hello); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want an error with %s", source, err, want)
		}
		if _, err := tmpl.Render(&Conversation{}); err == nil || !strings.Contains(err.Error(), "empty") {
			t.Errorf("no messages: got %v", err)
		}
	}
}
