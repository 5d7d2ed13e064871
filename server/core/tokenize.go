package core

import (
	"context"
	"errors"
	"fmt"
	"iter"

	"github.com/nearkv/nearkv/internal/step"
	"github.com/nearkv/nearkv/model/tokenizer"
	"github.com/nearkv/nearkv/server/answer"
	"github.com/nearkv/nearkv/server/chat"
)

const (
	tokenCacheBytes   = 64 << 20 // holds about 50 conversations of 500 KB
	minCountedExcess  = 1 << 17  // tokens past the context that a refusal counts exactly
	decodedPieceBytes = 32 << 10
)

// Parse calls work, which parses a request of some bytes, on the pool that also
// tokenizes. work must not wait for anything.
func (m *Model) Parse(ctx context.Context, bytes int, work func() error) error {
	return m.pool.run(ctx, bytes, func(func() error) error { return work() })
}

// Tokenize returns the tokens that the engine sees for a request's first prompt, however many they are.
func (m *Model) Tokenize(ctx context.Context, r *Request) ([]step.Token, error) {
	tokens, _, err := m.encode(ctx, r, r.Prompts[0], 0)
	return tokens, err
}

// tokenize is encode for a prompt that is to be answered. One that is somewhat too long is
// still counted to its end, because agents shorten a conversation by the figures in the refusal.
func (m *Model) tokenize(ctx context.Context, r *Request, prompt Prompt) (tokens []step.Token, start answer.Start, err error) {
	return m.encode(ctx, r, prompt, m.Info.MaxModelLen+max(m.Info.MaxModelLen, minCountedExcess))
}

// encode works only on what earlier prompts with the same salt did not have, and gives up past maxTokens,
// unless that is 0. It also returns where the prompt leaves the model.
func (m *Model) encode(ctx context.Context, r *Request, prompt Prompt, maxTokens int) (tokens []step.Token, start answer.Start, err error) {
	bytes := len(prompt.Text)
	var conversation chat.Conversation
	switch {
	case prompt.Chat != nil:
		if err := m.checkChat(); err != nil {
			return nil, start, err
		}
		conversation = *prompt.Chat
		for _, tool := range r.Tools {
			if tool.JSON != nil {
				conversation.Tools = append(conversation.Tools, tool.JSON)
			}
		}
		bytes = size(&conversation)
	case prompt.Tokens != nil:
		return prompt.Tokens, start, m.checkIDs("prompt", prompt.Tokens...)
	case m.tokenizer == nil:
		return nil, start, m.needsTokenizer("a text prompt", "give the prompt as token ids")
	}
	if len(r.Prompts) > 1 { // many short prompts are as much work as a long one
		bytes = max(bytes, min(bytes*len(r.Prompts), smallBytes+1))
	}
	err = m.pool.run(ctx, bytes, func(pause func() error) (err error) {
		text := prompt.Text
		options := tokenizer.Options{AddSpecial: !prompt.Bare, Salt: r.CacheSalt, MaxTokens: maxTokens, Pause: pause}
		if prompt.Chat != nil {
			text, err = m.template.Render(&conversation)
			if err != nil {
				return invalid("%v", err)
			}
			start = m.style.StartAfter(text)
			options.AddSpecial, options.Guard = false, m.guard
		}
		tokens, err = m.tokenCache.Encode(text, options)
		if long, ok := errors.AsType[*tokenizer.TooLongError](err); ok {
			return &step.RefusedError{
				Kind: step.RefusedTooLong, Tokens: long.Tokens, Limit: m.Info.MaxModelLen,
				Message: fmt.Sprintf("the prompt has at least %d tokens, but the maximum context length is %d tokens, output included", long.Tokens, m.Info.MaxModelLen),
			}
		}
		if err != nil && !errors.Is(err, context.Cause(ctx)) {
			return invalid("tokenize the prompt: %v", err)
		}
		return err
	})
	return tokens, start, err
}

// Decode returns the text of tokens, special ones included. That can be many times the size of
// their ids, so it comes in pieces of whole characters, each of which is valid until the next.
func (m *Model) Decode(tokens []step.Token) (iter.Seq[[]byte], error) {
	if m.tokenizer == nil {
		return nil, m.needsTokenizer("decoding", "add that file to its folder")
	}
	if err := m.checkIDs("tokens", tokens...); err != nil {
		return nil, err
	}
	return func(yield func([]byte) bool) {
		decoder := m.tokenizer.NewDecoder(nil, false)
		var text []byte
		for _, token := range tokens {
			text = decoder.Append(text, token)
			if len(text) < decodedPieceBytes {
				continue
			}
			if !yield(text) {
				return
			}
			text = text[:0]
		}
		yield(decoder.Flush(text))
	}, nil
}

// size estimates the bytes that a conversation renders to.
func size(c *chat.Conversation) int {
	const markup = 32 // about what a template adds to a message
	bytes := len(c.Variables)
	for _, message := range c.Messages {
		bytes += len(message.Content) + len(message.Name) + len(message.Reasoning) + markup
		for _, call := range message.ToolCalls {
			bytes += len(call.Arguments) + markup
		}
	}
	for _, tool := range c.Tools {
		bytes += len(tool)
	}
	return bytes
}

func (m *Model) checkChat() error {
	switch {
	case m.tokenizer == nil:
		return m.needsTokenizer("chat", "ask for a completion of token ids")
	case errors.Is(m.templateErr, chat.ErrNoTemplate):
		return invalid("%s has no chat template: start the server with --chat-template, or ask for a completion of a raw prompt", m.Info.Name)
	case m.templateErr != nil:
		return invalid("the chat template of %s did not load (%v): repair it, or ask for a completion of a raw prompt",
			m.Info.Name, m.templateErr)
	}
	return nil
}

// TokenCacheStats returns the token cache's counts, which are 0 without a tokenizer.
func (m *Model) TokenCacheStats() tokenizer.CacheStats {
	if m.tokenCache == nil {
		return tokenizer.CacheStats{}
	}
	return m.tokenCache.Stats()
}
