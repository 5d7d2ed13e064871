package core

import (
	"context"
	"slices"

	"github.com/nearkv/nearkv/internal/step"
	"github.com/nearkv/nearkv/server/grammar"
)

// guide steers one answer's sampling. Only the engine's loop calls it.
type guide struct {
	penalties *penalties   // may be nil
	ends      []step.Token // each ends the answer
	generated int
	drafts    []steering // [n] follows n+1 tokens of the latest draft

	matcher *grammar.Matcher // may be nil; while pending, another goroutine has it
	mask    mask             // empty until it has been found
	pending bool
	masks   chan mask // has room for one
	ctx     context.Context
	slots   chan struct{}
}

type mask struct {
	allowed []uint32
	err     error
}

// steering is a guide's state before one token.
type steering struct {
	edits   []step.Edit
	matcher *grammar.Matcher
	allowed []uint32
}

// Steer implements step.Guide.
func (g *guide) Steer(sampling *step.Sampling) (ready bool, err error) {
	if g.matcher != nil && !g.pending && g.mask.allowed == nil && g.mask.err == nil {
		g.findMask()
	}
	if g.pending {
		select {
		case g.mask = <-g.masks:
			g.pending = false
		default:
			return false, nil
		}
	}
	sampling.Allowed = g.mask.allowed
	if g.penalties != nil {
		sampling.Edits = g.penalties.current()
	}
	return true, g.mask.err
}

// SteerDraft implements step.Guide.
func (g *guide) SteerDraft(draft []step.Token, sampling *step.Sampling) (ok bool) {
	last := len(draft) - 1
	token := draft[last]
	if slices.Contains(g.ends, token) {
		return false
	}
	if last == len(g.drafts) {
		g.drafts = append(g.drafts, steering{})
	}
	before, after := steering{matcher: g.matcher, allowed: g.mask.allowed}, &g.drafts[last]
	if last > 0 {
		before = g.drafts[last-1]
	} else if g.penalties != nil {
		before.edits = g.penalties.current()
	}
	if g.matcher != nil {
		if before.allowed[token/32]>>(token%32)&1 == 0 {
			return false
		}
		after.matcher = before.matcher.Fork(after.matcher)
		err := after.matcher.Advance(token)
		if err != nil || after.matcher.Finished() {
			return false
		}
		after.allowed, ok = after.matcher.TryMask()
		if !ok {
			return false
		}
	}
	if g.penalties != nil {
		if g.penalties.forbids(token) {
			return false
		}
		after.edits = g.penalties.countDraft(append(after.edits[:0], before.edits...), draft, g.generated+len(draft))
		sampling.Edits = after.edits
	}
	sampling.Allowed = after.allowed
	return true
}

// advance takes a token that did not end the answer, and reports whether the grammar allows no other.
// It leaves the next mask to Steer: after an accepted draft token, the next token has been drawn already.
func (g *guide) advance(token step.Token) (finished bool) {
	g.generated++
	if g.penalties != nil {
		g.penalties.count(token, g.generated)
	}
	if g.matcher == nil || g.mask.err != nil {
		return false
	}
	g.mask = mask{err: g.matcher.Advance(token)}
	return g.mask.err == nil && g.matcher.Finished()
}

// findMask takes a mask that is cached. Any other is computed off the engine's loop,
// which meanwhile goes on with the other requests.
func (g *guide) findMask() {
	var cached bool
	g.mask.allowed, cached = g.matcher.TryMask()
	if cached {
		return
	}
	g.pending = true
	go func() {
		select {
		case g.slots <- struct{}{}:
			allowed, err := g.matcher.Mask()
			<-g.slots
			g.masks <- mask{allowed, err}
		case <-g.ctx.Done(): // the engine is cancelling the request
		}
	}()
}
