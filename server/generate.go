package server

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"iter"
	"slices"
	"unicode/utf8"

	"github.com/nearkv/nearkv/internal/step"
	"github.com/nearkv/nearkv/model/checkpoint"
	"github.com/nearkv/nearkv/scheduler"
	"github.com/nearkv/nearkv/server/chat"
	"github.com/nearkv/nearkv/server/core"
)

// Generator runs requests on an engine without HTTP. It is safe for concurrent use, and concurrent requests share steps.
type Generator struct{ model *core.Model }

// Request is a prompt, given as one of Messages, Text and Tokens, and how to continue it.
// The model's generation_config.json sets no defaults: the zero values take the most likely token each time.
// Only its suppress_tokens apply, which are never drawn.
type Request struct {
	Messages []Message // go through the model's chat template
	Text     string    // is continued as it is
	Tokens   []int32   // need no tokenizer

	MaxTokens int      // 0 generates until the context is full
	Stop      []string // the answer's text ends before the first of these
	IgnoreEOS bool

	Temperature float64 // 0 takes the most likely token
	TopP, MinP  float64 // up to 1; 0 keeps every token
	TopK        int     // 0 keeps every token
	Seed        *int64  // nil draws one at random
	Logprobs    bool    // fill Output.Logprobs
}

// Message is one turn of a chat.
type Message struct {
	Role    string // system, user or assistant
	Content string
}

// Output is an answer, or a piece of one.
type Output struct {
	// Text is whole characters, so in a stream it may lag Tokens. It is empty if the model has no tokenizer.
	Text     string
	Tokens   []int32   // with any end-of-sequence token, and those that spell a stop string
	Logprobs []float32 // [token], before any sampling option applies

	// These are set only once the answer has ended.
	FinishReason FinishReason
	Usage        Usage
	PromptTokens []int32
}

// FinishReason says why an answer ended.
type FinishReason string

// The reasons, as the HTTP API names them.
const (
	FinishStop   FinishReason = "stop"   // an end-of-sequence token, or a stop string
	FinishLength FinishReason = "length" // MaxTokens, or the context is full
)

// Usage counts a request's tokens.
type Usage struct {
	Prompt    int
	Cached    int // those of the prompt that the prefix cache held
	Generated int
}

// NewGenerator loads the tokenizer and chat template of the engine's model. If it
// lacks one, only the requests that need it fail. Keep the engine open while they run.
func NewGenerator(engine *scheduler.Engine) (*Generator, error) {
	return newGenerator(engine.Service())
}

func newGenerator(engine step.Service) (*Generator, error) {
	suppressed, err := checkpoint.OnlySuppressed(engine.Model().Dir)
	if err != nil {
		return nil, err
	}
	model, err := core.Load(engine, core.Options{NeutralSampling: true, SamplingOverride: suppressed})
	if err != nil {
		return nil, err
	}
	return &Generator{model}, nil
}

// HasTokenizer reports whether the model takes and gives text, and not only tokens.
func (g *Generator) HasTokenizer() bool { return g.model.HasTokenizer() }

// HasChatTemplate reports whether the model was made to take messages.
func (g *Generator) HasChatTemplate() bool {
	return !errors.Is(g.model.TemplateErr(), chat.ErrNoTemplate)
}

// Generate returns a request's whole answer. Cancelling ctx cancels the request.
func (g *Generator) Generate(ctx context.Context, request Request) (Output, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	stream, err := g.start(ctx, &request)
	if err != nil {
		return Output{}, err
	}
	parts, err := stream.Collect(ctx)
	if err != nil {
		return Output{}, err
	}
	return request.output(&parts[0], stream), nil
}

// Stream yields a request's answer token by token. The last piece has a FinishReason, or else an error.
// The request starts with the loop, and leaving the loop or cancelling ctx cancels it.
// A slow loop holds up no other request.
func (g *Generator) Stream(ctx context.Context, request Request) iter.Seq2[Output, error] {
	return func(yield func(Output, error) bool) {
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		stream, err := g.start(ctx, &request)
		if err != nil {
			yield(Output{}, err)
			return
		}
		for !stream.Done() {
			part, err := stream.Next(ctx)
			if err != nil {
				yield(Output{}, err)
				return
			}
			if !yield(request.output(&part, stream), nil) {
				return
			}
		}
	}
}

func (g *Generator) start(ctx context.Context, r *Request) (*core.Stream, error) {
	prompt, err := r.prompt()
	if err != nil {
		return nil, err
	}
	return g.model.Start(ctx, &core.Request{
		Prompts: []core.Prompt{prompt}, Choices: 1, RepetitionPenalty: 1, MaxTokens: r.MaxTokens, Stop: r.Stop, IgnoreEOS: r.IgnoreEOS,
		Temperature: r.Temperature, TopP: cmp.Or(r.TopP, 1), MinP: r.MinP, TopK: r.TopK, Seed: r.Seed, Logprobs: r.Logprobs,
	})
}

func (r *Request) prompt() (core.Prompt, error) {
	switch {
	case len(r.Tokens) > 0 && r.Text != "":
		return core.Prompt{}, errors.New("the prompt is given both as text and as token ids: give one")
	case len(r.Messages) > 0 && (len(r.Tokens) > 0 || r.Text != ""):
		return core.Prompt{}, errors.New("the prompt is given both as messages and as text or token ids: give one")
	case !utf8.ValidString(r.Text) || slices.ContainsFunc(r.Messages, func(m Message) bool { return !utf8.ValidString(m.Content) }):
		return core.Prompt{}, errors.New("the prompt is not valid UTF-8: convert it first")
	case len(r.Tokens) > 0:
		return core.Prompt{Tokens: slices.Clone(r.Tokens)}, nil
	case len(r.Messages) > 0:
		return chatPrompt(r.Messages)
	}
	return core.Prompt{Text: r.Text}, nil
}

func chatPrompt(messages []Message) (core.Prompt, error) {
	var conversation chat.Conversation
	for i, m := range messages {
		if !slices.Contains([]string{"system", "user", "assistant"}, m.Role) {
			return core.Prompt{}, fmt.Errorf("message %d has the role %q: use system, user or assistant", i, m.Role)
		}
		conversation.Messages = append(conversation.Messages, chat.Message{Role: m.Role, Content: m.Content})
	}
	return core.Prompt{Chat: &conversation}, nil
}

func (r *Request) output(part *core.Part, stream *core.Stream) Output {
	out := Output{Text: part.Text, Tokens: part.IDs()}
	if r.Logprobs {
		out.Logprobs = make([]float32, len(part.Tokens))
		for i, token := range part.Tokens {
			out.Logprobs[i] = token.Logprob
		}
	}
	if part.Done {
		usage := stream.Usage()
		out.FinishReason = FinishReason(part.Finish.String())
		out.Usage = Usage{Prompt: usage.Prompt, Cached: usage.Cached, Generated: usage.Generated}
		out.PromptTokens = part.Prompt
	}
	return out
}
