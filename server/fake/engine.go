package fake

import (
	"context"
	"fmt"
	"runtime"
	"slices"
	"sync"

	"github.com/nearkv/nearkv/internal/step"
)

// Engine runs a script for each request, on a goroutine of its own. Set its
// fields before the first request, or under its lock.
type Engine struct {
	sync.Mutex
	Info     step.ModelInfo
	Script   func(run *Run) // if it returns with the request unfinished, EOS follows
	Refusal  error          // returned by Submit
	Failure  error          // returned by Err
	Counters step.Stats
	Hardware step.DeviceInfo
	Resets   int // calls of ResetPrefixCache

	last *Run
}

// Run is an accepted request.
type Run struct {
	step.Request
	Context context.Context
	Ended   chan struct{} // closed after Sink.Finish
	Reason  step.Finish   // valid after Ended
	Cached  int32         // a script sets it, for the first sample to report
	Drafted int           // a script sets it, for each step to accept a draft of up to so many of Emit's tokens

	emitted int
	done    bool
	sample  step.Sample
}

// Submit implements step.Service.
func (e *Engine) Submit(ctx context.Context, request *step.Request) error {
	e.Lock()
	defer e.Unlock()
	if e.Refusal != nil {
		return e.Refusal
	}
	if n := len(request.Prompt) + max(request.MaxTokens, 1); n > e.Info.MaxModelLen {
		return &step.RefusedError{
			Kind: step.RefusedTooLong, Tokens: n, Limit: e.Info.MaxModelLen, Message: fmt.Sprintf("%d tokens exceed the context of %d", n, e.Info.MaxModelLen),
		}
	}
	run, script := &Run{Request: *request, Context: ctx, Ended: make(chan struct{})}, e.Script
	run.Prompt = slices.Clone(run.Prompt)
	e.last = run
	go func() {
		run.begin()
		script(run)
		run.Emit(EOS)
		run.Finish(step.FinishLength, nil) // the request ignores EOS
	}()
	return nil
}

// Model implements step.Service.
func (e *Engine) Model() step.ModelInfo { return e.Info }

// Stats implements step.Service.
func (e *Engine) Stats() step.Stats {
	e.Lock()
	defer e.Unlock()
	return e.Counters
}

// Device implements step.Service.
func (e *Engine) Device() step.DeviceInfo {
	e.Lock()
	defer e.Unlock()
	return e.Hardware
}

// ResetPrefixCache implements step.Service.
func (e *Engine) ResetPrefixCache() {
	e.Lock()
	defer e.Unlock()
	e.Resets++
}

// Err implements step.Service.
func (e *Engine) Err() error {
	e.Lock()
	defer e.Unlock()
	return e.Failure
}

// Last returns the latest accepted request, or nil.
func (e *Engine) Last() *Run {
	e.Lock()
	defer e.Unlock()
	return e.last
}

// Say returns a script that generates a text, one byte a token.
func Say(text string) func(*Run) { return func(run *Run) { run.Emit(Tokens(text)...) } }

// begin admits the request, and scores its prompt as if that had been generated.
func (r *Run) begin() {
	if r.Admitted != nil {
		r.Admitted()
	}
	for i := 1; r.Score != nil && i < len(r.Prompt); i++ {
		sample := step.Sample{Choice: step.Choice{Token: r.Prompt[i], Logprob: -float32(i)}}
		rank(&sample, r.ScoreTop)
		r.Score(&sample)
	}
}

func rank(sample *step.Sample, count int32) {
	sample.TopCount = count
	for i := range count {
		sample.Top[i] = step.Choice{Token: 'A' + i, Logprob: -float32(i+1) / 32}
	}
}

// Steer waits for the guide, if there is one, to set Sampling for the next token.
func (r *Run) Steer() {
	for ready := r.Guide == nil; !ready && !r.done; {
		var err error
		ready, err = r.Guide.Steer(&r.Sampling)
		if err != nil {
			r.Finish(step.FinishError, err)
		}
		runtime.Gosched()
	}
}

// Emit generates tokens, and reports whether the request goes on. The token at
// position i has the log-probability -(i+1), and the most likely tokens are
// always 'A', 'B' and so on, at -1/32, -2/32 and so on. A token that the guide
// does not allow fails the request.
func (r *Run) Emit(ids ...step.Token) bool {
	for i, id := range ids {
		if r.Context.Err() != nil {
			r.Finish(step.FinishCancelled, nil)
		}
		r.Steer()
		if r.Sampling.Allowed != nil && r.Sampling.Allowed[id/32]>>(id%32)&1 == 0 {
			r.Finish(step.FinishError, fmt.Errorf("token %d, which is id %d, is not allowed", r.emitted, id))
		}
		if r.done {
			break
		}
		r.emitted++
		r.sample.Token, r.sample.More = id, i%(r.Drafted+1) < r.Drafted && i+1 < len(ids)
		if r.emitted == 1 {
			r.sample.Cached = r.Cached
		}
		if r.Sampling.Logprobs {
			r.sample.Logprob = -float32(r.emitted)
		}
		rank(&r.sample, r.Sampling.TopLogprobs)
		eos := id == EOS && !r.IgnoreEOS
		stop := r.Sink.Emit(&r.sample, eos)
		r.sample = step.Sample{} // it is valid only during the call
		if stop || eos {
			r.Finish(step.FinishStop, nil)
		} else if r.emitted == r.MaxTokens {
			r.Finish(step.FinishLength, nil)
		}
	}
	return !r.done
}

// Finish ends the request, unless it has ended.
func (r *Run) Finish(reason step.Finish, err error) {
	if !r.done {
		r.done, r.Reason = true, reason
		r.Sink.Finish(reason, err)
		close(r.Ended)
	}
}

// GPU returns a card that gives every reading.
func GPU() *step.GPUStats {
	n, bytes, x := new(1), new(int64(1)), new(1.0)
	return &step.GPUStats{
		MemoryUsedBytes: bytes, MemoryTotalBytes: bytes, Utilization: x, PowerWatts: x, PowerLimitWatts: x,
		PCIeGeneration: n, PCIeMaxGeneration: n, PCIeWidth: n, PCIeMaxWidth: n, NUMANodes: []int{0},
	}
}
