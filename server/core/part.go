package core

import (
	"strings"

	"github.com/nearkv/nearkv/internal/step"
	"github.com/nearkv/nearkv/server/answer"
)

// Token is one token of a prompt or an answer.
type Token struct {
	step.Choice               // Logprob is set only if the request asked for it
	Top         []step.Choice // most likely first
	Offset      int           // the characters decoded before this token
	safe        int           // output.safe after this token
	more        bool          // the same step gave the next token
}

// Stop is the stop string or stop token that ended an answer, if one did.
type Stop struct {
	Text  string
	Token *step.Token
}

// Part is a piece of one answer. Tokens include an end-of-sequence token
// and those that spell a stop string; Text does not, and may lag them.
type Part struct {
	Index  int // of the answer: the prompt's index times the request's choices, plus the choice
	Text   string
	Events []answer.Event // for a chat: Text as reasoning, content and calls, which may lag it
	Tokens []Token        // read-only

	First  bool
	Prompt []step.Token // read-only
	Echo   string       // in the first part of an echo: the prompt, which comes before Text
	Scores []Token      // likewise, with log-probabilities: Prompt, whose first token has none. Read-only

	Done   bool // the fields below are set only with this
	Finish step.Finish
	Stop   Stop
	Called bool // the answer has a tool call
	Broken bool // its last call's arguments were cut off, or are not JSON
}

// IDs returns the ids of the part's tokens. It is never nil.
func (p *Part) IDs() []step.Token {
	ids := make([]step.Token, len(p.Tokens))
	for i := range p.Tokens {
		ids[i] = p.Tokens[i].Token
	}
	return ids
}

// Usage counts tokens. A prompt counts once, however many answers it has.
type Usage struct {
	Prompt, Cached, Generated int
	Reasoning                 int // those generated before the answer's content or first call, if it reasoned
}

// reader is the reader's end of one answer.
type reader struct {
	sink   *sink
	prompt []step.Token
	echo   *echo          // may be nil
	parser *answer.Parser // may be nil
	leads  bool           // it is the first answer to its prompt

	started, done      bool
	tokens, text       int // how much has been read
	cached             int
	calls, reasoning   int
	reasoned, answered bool
}

// take reads up to a token. If that is the last, it ends the answer.
func (r *reader) take(out *output, tokens int) Part {
	part := Part{Tokens: out.tokens[r.tokens:tokens:tokens], First: !r.started, Prompt: r.prompt, Done: out.done && out.err == nil && tokens == len(out.tokens)}
	from := r.text
	for i, token := range part.Tokens {
		r.read(&part, out.text[r.text:token.safe], r.tokens+i)
	}
	if part.Done {
		r.read(&part, out.text[r.text:out.safe], tokens)
		part.Finish, part.Stop = out.finish, out.stop
		if r.parser != nil {
			r.add(&part, r.parser.Flush())
			part.Called = r.calls > 0
			part.Broken = part.Called && !r.dropping() && r.parser.Unfinished()
			if part.Broken && out.stop.Text != "" {
				part.Finish = step.FinishLength // the stop string cut it short
			}
		}
		if r.reasoned && !r.answered {
			r.reasoning = tokens
		}
	}
	part.Text, part.Events = r.sink.style.Spell(out.text[from:r.text]), joined(part.Events)
	if part.First && r.echo != nil {
		part.Echo, part.Scores = r.echo.text, r.scores(out)
	}
	r.started, r.done, r.tokens, r.cached = true, part.Done, tokens, out.cached
	return part
}

// read takes the text that a token, which follows so many others, has released.
func (r *reader) read(part *Part, text []byte, before int) {
	r.text += len(text)
	if r.parser == nil {
		return
	}
	answered := r.answered
	r.add(part, r.parser.Feed(string(text)))
	if r.reasoned && !answered {
		r.reasoning = before
	}
}

func (r *reader) add(part *Part, events []answer.Event) {
	for _, event := range events {
		r.reasoned = r.reasoned || event.Kind == answer.Reasoning
		r.answered = r.answered || event.Kind != answer.Reasoning
		if event.Kind == answer.Call {
			r.calls++
		}
		if hidden := event.Kind == answer.Reasoning && r.sink.request.HideReasoning; !hidden && !r.dropping() {
			part.Events = append(part.Events, event)
		}
	}
}

// dropping reports whether the answer has gone on to a second call, though the request allows one.
func (r *reader) dropping() bool { return r.calls > 1 && r.sink.request.ToolChoice.Single }

func (r *reader) scores(out *output) []Token {
	if !r.sink.request.Logprobs || !r.leads {
		return r.echo.scores
	}
	scores := append([]Token{{Choice: step.Choice{Token: r.prompt[0]}}}, out.scores...)
	for i := range scores {
		scores[i].Offset = r.echo.offsets[i]
	}
	r.echo.scores = scores
	return scores
}

// joined merges neighbouring events that continue one another.
func joined(events []answer.Event) []answer.Event {
	out := events[:0]
	for len(events) > 0 {
		var text strings.Builder
		kind, n := events[0].Kind, 0
		for ; n < len(events) && events[n].Kind == kind && (n == 0 || kind != answer.Call); n++ {
			text.WriteString(events[n].Text)
		}
		out = append(out, answer.Event{Kind: kind, Text: text.String()})
		events = events[n:]
	}
	return out
}
