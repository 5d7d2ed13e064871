package chat

import (
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/ardanlabs/jinja"

	"github.com/nearkv/nearkv/internal/step"
	"github.com/nearkv/nearkv/model/tokenizer"
	"github.com/nearkv/nearkv/server/answer"
)

var (
	// bracketed tells markup from the words and runs of spaces that some vocabularies add.
	bracketed = regexp.MustCompile(`[<\[].+[>\]]`)
	// toolFrame matches tokens that a model knows even if the template in use does not.
	toolFrame = regexp.MustCompile(`^</?tool_(call|response)>$`)
	// thinkFrame matches tokens that frame neither a turn nor a tool's result. System prompts teach with them.
	thinkFrame = regexp.MustCompile(`^</?think>$`)
	// Mistral's teach with these, but in a user's text its own tokenizer takes them for text.
	thinkBrackets = regexp.MustCompile(`^\[/?THINK\]$`)

	// A model writes these in its answers, and clients send them back.
	answerPart = regexp.MustCompile(`(?i)think|call|\[args\]|python_tag|tool.sep`)
	resultPart = regexp.MustCompile(`(?i)response|result|output`)
)

// Guarded returns a template whose prompts are to be encoded with the Guard.
// Only that template can write control tokens, and an assistant's message those
// with which a model frames its reasoning and calls. eos are the model's EOS tokens.
//
// The template's own tokens are marked, rather than the conversation's: then
// nothing that it does to the conversation's text can put one together.
func (t *Template) Guarded(tok *tokenizer.Tokenizer, eos []step.Token) (*Template, *tokenizer.Guard, error) {
	controls := t.controls(tok.Added(), eos)
	plain, err := t.plain.marked(controls)
	withTools := plain
	if err == nil && t.withTools != t.plain {
		withTools, err = t.withTools.marked(controls)
	}
	if err != nil {
		return nil, nil, err
	}
	return &Template{plain, withTools}, tok.NewGuard(controls), nil
}

// controls returns the special tokens, and the other added tokens that frame turns and tools.
func (t *Template) controls(added []tokenizer.Added, eos []step.Token) (controls []tokenizer.Added) {
	written := strings.Join(slices.Concat(t.plain.literals, t.withTools.literals, t.plain.samples(), t.withTools.samples()), "\n")
	for _, a := range added {
		frames := bracketed.MatchString(a.Name) && strings.Contains(written, a.Name)
		if (a.Special || frames) && !thinkFrame.MatchString(a.Name) || toolFrame.MatchString(a.Name) || slices.Contains(eos, a.ID) {
			controls = append(controls, a)
		}
	}
	return controls
}

// marked compiles p again, with a mark on each control token that it writes.
//
// Some templates put a token together, as in '<|' + role + '|>'. Then the text
// that closes it gets the mark, and the longest such text that will do.
func (p *program) marked(controls []tokenizer.Added) (*program, error) {
	marker := tokenizer.NewMarker(controls)
	inAnswers := slices.DeleteFunc(slices.Clone(controls), func(a tokenizer.Added) bool {
		// In Harmony and for Gemma 4, a token's name in an answer was never the token.
		return p.format == answer.Harmony || p.format == answer.Gemma4 || !answerPart.MatchString(a.Name) || resultPart.MatchString(a.Name)
	})
	inSystem := slices.DeleteFunc(slices.Clone(controls), func(a tokenizer.Added) bool { return !thinkBrackets.MatchString(a.Name) })
	var closings []string
	for skipped := 1; ; skipped++ {
		next, err := compile(p.source, func(text string) string { return markClosings(marker.Mark(text), closings) })
		if err != nil {
			return nil, err
		}
		next.specials, next.defaults = map[string]jinja.Value{}, p.defaults
		next.markOwn, next.markAnswer, next.markSystem = marker.Mark, tokenizer.NewMarker(inAnswers).Mark, tokenizer.NewMarker(inSystem).Mark
		for name, value := range p.specials {
			next.specials[name] = jinja.NewString(marker.Mark(value.AsString()))
		}
		missed := marker.Unmarked(strings.Join(next.samples(), "\n"))
		if len(missed) == 0 {
			return next, nil
		}
		for _, name := range missed {
			if skipped >= len(name) {
				return nil, fmt.Errorf("the chat template builds the token %s in a way that cannot be told from a user's text: write it out whole", name)
			}
			closings = append(closings, name[skipped:])
		}
	}
}

// markClosings marks one of closings where it starts text, or follows a placeholder in it.
func markClosings(text string, closings []string) string {
	for _, closing := range closings {
		marked := closing + tokenizer.Mark
		if rest, ok := strings.CutPrefix(text, closing); ok {
			text = marked + strings.TrimPrefix(rest, tokenizer.Mark)
		}
		for _, placeholder := range []string{"%s", "{}"} {
			text = strings.ReplaceAll(text, placeholder+marked, placeholder+closing)
			text = strings.ReplaceAll(text, placeholder+closing, placeholder+marked)
		}
	}
	return text
}

// writeMarked passes marked text to write as plain text, and keeps its marks.
// It is for writers that would spell a mark, or an escape, in ASCII.
func writeMarked(b *strings.Builder, marked string, write func(plain string)) {
	for {
		before, after, found := strings.Cut(marked, tokenizer.Mark)
		write(tokenizer.Unescape(before))
		if !found {
			return
		}
		b.WriteString(tokenizer.Mark)
		marked = after
	}
}
