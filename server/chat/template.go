package chat

import (
	"errors"
	"fmt"
	"maps"
	"strings"
	"time"

	"github.com/ardanlabs/jinja"

	"github.com/nearkv/nearkv/model/tokenizer"
	"github.com/nearkv/nearkv/server/answer"
)

// Template is a model's chat template. It is safe for concurrent use.
type Template struct {
	plain, withTools *program // the same, unless the model has a template named tool_use
}

// program is one compiled source.
type program struct {
	source   string
	compiled *jinja.Template
	names    map[string]bool // the words in its tags, and tool_calls if it is a key in quotes
	specials map[string]jinja.Value
	format   answer.Format // the calls that it teaches: see callID, fitHarmony and fitGemma4
	chunks   bool          // it takes reasoning only as a part of the content, as Ministral 3's does
	literals []string      // its text and its strings
	defaults []byte        // a JSON object of variables, or nil

	// These turn plain text into marked text: the operator's, an assistant's, and a system message's.
	markOwn, markAnswer, markSystem func(string) string
}

// ToolSource returns the source that renders conversations with tools.
func (t *Template) ToolSource() string { return t.withTools.source }

// ShowsTools reports whether the template uses a conversation's tools.
func (t *Template) ShowsTools() bool { return t.withTools.names["tools"] }

// WithDefaults returns a template that gets variables, which CheckDefaults has
// accepted, unless a conversation has its own of the same name.
func (t *Template) WithDefaults(variables []byte) *Template {
	plain, withTools := *t.plain, *t.withTools
	plain.defaults, withTools.defaults = variables, variables
	if t.plain == t.withTools {
		return &Template{&plain, &plain}
	}
	return &Template{&plain, &withTools}
}

// Render returns the prompt for c, as the tokenizer's marked text. If the template refuses c, the error has its message.
func (t *Template) Render(c *Conversation) (string, error) { return t.render(c, time.Now()) }

func (t *Template) render(c *Conversation, now time.Time) (string, error) {
	if len(c.Tools) > 0 {
		return t.withTools.render(c, now)
	}
	return t.plain.render(c, now)
}

func (p *program) render(c *Conversation, now time.Time) (string, error) {
	given, err := p.variables(c)
	if err != nil {
		return "", err
	}
	vars := functions(now)
	maps.Copy(vars, p.specials)
	maps.Copy(vars, given)
	text, err := p.run(vars)
	if err != nil {
		return "", errors.New("chat template: " + tokenizer.Unescape(err.Error()))
	}
	if err := checkCallsShown(c.Messages, text); err != nil {
		return "", err
	}
	if c.ContinueFinal {
		return cutAtMark(text, p.markMessage(c.Messages[len(c.Messages)-1]).Content)
	}
	if p.format == answer.Gemma4 && !c.NoGenerationPrompt {
		return p.reopenGemma4(text), nil
	}
	return text, nil
}

func (p *program) run(vars map[string]jinja.Value) (text string, err error) {
	// The engine panics on some mistakes in a template, such as a negative repeat count.
	defer func() {
		if r := recover(); r != nil {
			err = fmt.Errorf("%v", r)
		}
	}()
	return p.compiled.RenderValues(vars)
}

// continueMark follows the final message's content, to find where the template
// puts its end. The space shows whether the template trims it.
const continueMark = "NEARKV_CONTINUE_HERE "

// cutAtMark drops what the template put after the final message's content.
func cutAtMark(text, content string) (string, error) {
	end := strings.LastIndex(text, strings.TrimSpace(continueMark))
	if end < 0 || !strings.Contains(text, strings.TrimFunc(content, isSpace)) {
		return "", errors.New("the chat template drops or rewrites part of the final message, so it cannot be continued")
	}
	if !strings.HasPrefix(text[end:], continueMark) {
		return strings.TrimRightFunc(text[:end], isSpace), nil
	}
	return text[:end], nil
}
