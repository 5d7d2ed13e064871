package scheduler

import (
	"cmp"
	"context"
	"fmt"
	"math"

	"github.com/nearkv/nearkv/internal/step"
	"github.com/nearkv/nearkv/scheduler/core"
)

// service is the engine's side that takes requests. It implements step.Service.
type service struct{ *Engine }

// Service is for nearkv's own server.
func (e *Engine) Service() step.Service { return service{e} }

func (e service) Model() step.ModelInfo { return e.info }

func (e service) Stats() step.Stats {
	e.mu.Lock()
	defer e.mu.Unlock()
	stats := e.core.Stats()
	stats.Times = e.ledger.snapshot()
	stats.WorkersUp = e.workers.up()
	stats.WorkersDown = e.workers.fleet.Members() - stats.WorkersUp
	stats.WorkerJoins, stats.WorkerLosses = e.workers.joins, e.workers.losses
	return stats
}

func (e service) ResetPrefixCache() {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.core.ResetCache()
}

func (e service) Device() step.DeviceInfo {
	info := step.DeviceInfo{Name: e.deviceName, DType: e.dtype.String(), Quantization: e.quantisation, KVCacheDType: e.setup.WorkerFormat.String(), GPU: e.backend.GPUStats()}
	info.SparseTokens = e.setup.SparseTokens
	e.mu.Lock()
	defer e.mu.Unlock()
	devicePages, _ := e.core.Capacity(core.OnDevice)
	workerPages, _ := e.core.Capacity(core.OnWorkers)
	info.HandOff, info.Sequences = e.executor.HandOff(), e.core.MaxSeqs
	info.KVTokens, info.WorkerKVTokens = e.setup.Layout.PoolTokens(devicePages), e.setup.Layout.PoolTokens(workerPages)
	return info
}

func (e service) Submit(ctx context.Context, request *step.Request) error {
	limit, err := e.check(request)
	if err != nil {
		return err
	}
	sink := &watchedSink{Sink: request.Sink}
	watched := *request
	watched.Sink = sink
	s := e.core.NewSequence(&watched, limit)
	e.mu.Lock()
	defer e.mu.Unlock()
	if err := e.refusal(); err != nil {
		return err
	}
	if pages, _ := e.core.Capacity(core.Anywhere); e.setup.Layout.Footprint(len(request.Prompt)) > pages && !e.workers.expected() {
		return core.Outgrown(len(request.Prompt), e.setup.Layout.Longest(pages, len(request.Prompt)))
	}
	id := e.core.Enqueue(s)
	sink.unwatch = context.AfterFunc(ctx, func() {
		e.mu.Lock()
		defer e.mu.Unlock()
		e.core.Cancel(id)
	})
	e.work.Signal()
	return nil
}

// refusal is called with the lock held.
func (e service) refusal() error {
	switch {
	case e.err != nil:
		return step.Refuse(step.RefusedUnavailable, "%v", e.err)
	case e.core.Len() >= e.info.MaxQueued:
		return step.Refuse(step.RefusedBusy, "%d requests are running or waiting, which is --max-num-queued-reqs: try again later", e.core.Len())
	}
	return nil
}

func tooLong(tokens, limit int, format string, args ...any) error {
	return &step.RefusedError{Kind: step.RefusedTooLong, Message: fmt.Sprintf(format, args...), Tokens: tokens, Limit: limit}
}

// watchedSink stops watching a request's context when the request ends.
type watchedSink struct {
	step.Sink
	unwatch func() bool
}

func (w *watchedSink) Finish(reason step.Finish, err error) {
	w.unwatch()
	w.Sink.Finish(reason, err)
}

// check returns the number of tokens that a valid request may grow to.
func (e service) check(r *step.Request) (limit int, err error) {
	invalid := func(format string, args ...any) (int, error) {
		return 0, step.Refuse(step.RefusedInvalid, format, args...)
	}
	sampling, context := &r.Sampling, e.info.MaxModelLen
	switch {
	case len(r.Prompt) == 0:
		return invalid("the prompt has no tokens")
	case r.MaxTokens < 0:
		return 0, step.RefuseField("max_tokens", "is %d: it must be at least 1", r.MaxTokens)
	case !(sampling.Temperature >= 0 && sampling.Temperature <= math.MaxFloat32):
		return 0, step.RefuseField("temperature", "is %v: it must be 0 or more, and finite", sampling.Temperature)
	case !(sampling.TopP > 0 && sampling.TopP <= 1):
		return 0, step.RefuseField("top_p", "is %v: it must be above 0 and at most 1", sampling.TopP)
	case !(sampling.MinP >= 0 && sampling.MinP <= 1):
		return 0, step.RefuseField("min_p", "is %v: it must be from 0 to 1", sampling.MinP)
	case sampling.TopK < 0:
		return 0, step.RefuseField("top_k", "is %d: it must be at least 1, or 0 to keep every token", sampling.TopK)
	case min(sampling.TopLogprobs, r.ScoreTop) < 0 || max(sampling.TopLogprobs, r.ScoreTop) > step.MaxTopLogprobs:
		return invalid("%d top log-probabilities were asked for: the limit is 0 to %d", cmp.Or(sampling.TopLogprobs, r.ScoreTop), step.MaxTopLogprobs)
	case len(r.Prompt) >= context:
		return 0, tooLong(len(r.Prompt)+1, context, "the prompt has %d tokens, but the maximum context length is %d tokens, output included%s",
			len(r.Prompt), context, e.contextNote)
	case r.MaxTokens > context-len(r.Prompt):
		return 0, tooLong(len(r.Prompt)+min(r.MaxTokens, maxTokens), context, "the prompt has %d tokens and asks for %d more, %d in all, but the maximum context length is %d tokens%s",
			len(r.Prompt), r.MaxTokens, uint64(len(r.Prompt))+uint64(r.MaxTokens), context, e.contextNote)
	}
	for i, token := range r.Prompt {
		if token < 0 || int(token) >= e.info.Vocab {
			return invalid("token %d of the prompt is id %d, but the vocabulary has ids 0 to %d", i, token, e.info.Vocab-1)
		}
	}
	if r.MaxTokens == 0 {
		return context, nil
	}
	return len(r.Prompt) + r.MaxTokens, nil
}
