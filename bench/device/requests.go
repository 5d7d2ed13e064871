package device

import (
	"cmp"
	"context"
	"math/rand/v2"
	"sync"

	"github.com/nearkv/nearkv/internal/step"
)

// randomRequest returns a request for exactly maxTokens tokens, whose prompt shares no page with any other.
func randomRequest(rng *rand.Rand, vocab, promptTokens, maxTokens int, topP float32, sink step.Sink) step.Request {
	prompt := make([]step.Token, promptTokens)
	for i := range prompt {
		prompt[i] = rng.Int32N(int32(vocab))
	}
	return step.Request{
		Prompt: prompt, MaxTokens: maxTokens, IgnoreEOS: true, Sink: sink,
		Sampling: step.Sampling{Temperature: 1, TopP: topP, Seed: rng.Uint64()},
	}
}

// repeatLast has a request's prompt end in one token over and over, and its answer go on so. Every n-gram draft is then accepted.
func repeatLast(r *step.Request) {
	tail := r.Prompt[max(0, len(r.Prompt)-repeatedTail):]
	for i := range tail {
		tail[i] = tail[0]
	}
	r.Sampling.Edits = []step.Edit{{Token: tail[0], Penalty: 1, Bias: 1e30}}
}

// group is the Finish of requests that are waited for together.
type group struct {
	open sync.WaitGroup
	err  error
}

func (g *group) Finish(_ step.Finish, err error) {
	g.err = cmp.Or(g.err, err)
	g.open.Done()
}

// serve submits requests whose sinks finish in g, and waits for their end. Cancelling them is no error.
func (g *group) serve(ctx context.Context, service step.Service, requests []step.Request) error {
	var refused error
	for i := 0; i < len(requests) && refused == nil; i++ {
		g.open.Add(1)
		refused = service.Submit(ctx, &requests[i])
		if refused != nil {
			g.open.Done()
		}
	}
	g.open.Wait()
	return cmp.Or(g.err, refused)
}
