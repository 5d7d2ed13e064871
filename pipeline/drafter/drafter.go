package drafter

import (
	"time"

	"github.com/nearkv/nearkv/internal/step"
	"github.com/nearkv/nearkv/pipeline/executor"
)

// Config describes a draft model whose pool has been allocated.
type Config struct {
	Setup              *step.Setup // of its executor, with at least the rows of the served model's steps
	Pages              int
	Vocab, TargetVocab int // they may differ in their padding
}

// Drafter implements step.Proposer.
type Drafter struct {
	executor *executor.Executor
	setup    *step.Setup
	now      func() time.Duration

	kv         kv
	vocabulary vocabulary
	costs      costs

	plan step.Plan
	jobs []job // [chunk of the plan]
}

// job is one offer's part in a pass.
type job struct {
	*step.Proposal
	*sequence
	length  *int // of the draft
	drafted int
}

// New times the draft model, which takes a few seconds at most.
func New(config Config, e *executor.Executor, now func() time.Duration) (*Drafter, error) {
	table, err := e.Calibrate(step.PageID(config.Pages))
	if err != nil {
		return nil, err
	}
	return &Drafter{
		executor: e, setup: config.Setup, now: now,
		kv: newKV(len(config.Setup.Layout.Groups), config.Pages), vocabulary: vocabulary{own: config.Vocab, target: config.TargetVocab}, costs: newCosts(config.Setup, table),
	}, nil
}

// Capacity implements step.Proposer.
func (d *Drafter) Capacity(id step.SequenceID, tokens int) (draft, unread int) {
	draft = max(0, min(step.MaxDraft, d.setup.MaxContext-tokens))
	if s := d.kv.sequences[id]; s != nil { // if it cannot grow, Propose frees its pages for the others
		return draft, max(1, tokens-s.stored-len(s.guessed))
	}
	if !d.kv.admits(tokens) {
		return 0, tokens
	}
	return draft, tokens
}

// Costs implements step.Proposer.
func (d *Drafter) Costs() step.ProposerCosts { return d.costs.forStep() }

// Forget implements step.Proposer.
func (d *Drafter) Forget(id step.SequenceID) { d.kv.release(id) }

// Propose implements step.Proposer.
func (d *Drafter) Propose(offers []step.Offer, lengths []int) (time.Duration, error) {
	start := d.now()
	d.planFirstPass(offers, lengths)
	for began := start; len(d.jobs) > 0; {
		report, err := d.executor.Run(&d.plan)
		if err != nil {
			return 0, err
		}
		ended := d.now()
		d.costs.observe(d.plan.Chunks, (ended - began).Seconds())
		began = ended
		d.planNextPass(report.Results)
	}
	return d.now() - start, nil
}

// planFirstPass has each sequence read its new tokens. Those that are far behind share a budget of rows, and draft only if that is enough.
func (d *Drafter) planFirstPass(offers []step.Offer, lengths []int) {
	d.plan.Chunks, d.jobs = d.plan.Chunks[:0], d.jobs[:0]
	d.vocabulary.reset()
	var drafts int
	for i := range offers {
		if offers[i].Proposal != nil && lengths[i] > 0 {
			drafts++
		}
	}
	budget := min(d.costs.readingRows(), d.setup.MaxRows-decodeRows*drafts)
	for i := range offers {
		p := offers[i].Proposal
		if p == nil || lengths[i] == 0 {
			continue
		}
		s := d.kv.reserve(p, len(p.Tokens)+lengths[i]-1)
		if s == nil {
			lengths[i] = 0
			continue
		}
		s.rewind(p.Tokens)
		rows := min(len(p.Tokens)-s.stored, decodeRows+budget)
		budget -= max(0, rows-decodeRows)
		first := s.stored
		s.stored += rows
		var sampling *step.Sampling
		if s.stored == len(p.Tokens) {
			sampling = p.Sampling
		}
		d.add(job{Proposal: p, sequence: s, length: &lengths[i]}, first, p.Tokens[first:s.stored], sampling)
	}
}

// decodeRows is the most that a sequence has to read if it was drafted for in the step before: that draft's last token, and the draw after it.
const decodeRows = 2

// secondRow has both rows of a chunk sampled, since only such a pass is a graph on a GPU.
var secondRow = step.Draft{Tokens: 1}

// add adds a job's rows to the pass. Without sampling, they are only read.
func (d *Drafter) add(j job, position int, tokens []step.Token, sampling *step.Sampling) {
	chunk := step.Chunk{Sequence: j.Sequence, Position: position, Tokens: d.vocabulary.inputs(tokens), Spans: j.spans}
	if sampling != nil {
		chunk.Sampling, chunk.Decodes = d.vocabulary.sampling(sampling), len(tokens) <= decodeRows
	}
	if chunk.Decodes && len(tokens) == decodeRows {
		chunk.Draft = &secondRow
	}
	d.plan.Chunks, d.jobs = append(d.plan.Chunks, chunk), append(d.jobs, j)
}

// planNextPass adds a pass's draws to their drafts, and gives a row to each that goes on.
func (d *Drafter) planNextPass(results []step.Result) {
	jobs := d.jobs
	d.plan.Chunks, d.jobs = d.plan.Chunks[:0], d.jobs[:0]
	d.vocabulary.reset()
	for i, j := range jobs {
		sample := results[i].Sample
		if draws := results[i].Draws; len(draws) > 0 {
			sample = &draws[len(draws)-1]
		}
		sampling := j.take(sample, d.vocabulary.target)
		if sampling == nil {
			*j.length = j.drafted
			continue
		}
		j.guessed = append(j.guessed, sample.Token)
		d.add(j, j.stored+j.drafted-1, j.Draft[j.drafted-1:j.drafted], sampling)
	}
}

// take adds a draw, if there is one, to the draft. It returns how the next token is drawn, or nil if the draft has ended.
func (j *job) take(sample *step.Sample, vocab int) *step.Sampling {
	if sample == nil || sample.NonFinite || int(sample.Token) >= vocab {
		return nil
	}
	j.Draft[j.drafted] = sample.Token
	j.drafted++
	switch {
	case j.drafted == *j.length:
		return nil
	case j.Guide == nil:
		return j.Sampling
	}
	sampling := &j.Steered[j.drafted-1]
	*sampling = *j.Sampling
	steered := j.Guide.SteerDraft(j.Draft[:j.drafted], sampling)
	if !steered {
		return nil
	}
	return sampling
}
