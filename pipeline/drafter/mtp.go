package drafter

import (
	"math"
	"slices"
	"time"

	"github.com/nearkv/nearkv/device"
	"github.com/nearkv/nearkv/internal/step"
	"github.com/nearkv/nearkv/model"
	"github.com/nearkv/nearkv/model/network"
)

// This file has a checkpoint's own head for multi-token prediction draft.
//
// The head's row at a position takes the token there and the hidden state before it, and predicts the next token, as the model's row
// does. It has one layer, so its keys and values depend on those inputs alone, and are stored after each step without any attention.
// In a draft, each row but the first takes the head's own last output as its hidden state. The step that verifies it replaces their KV.
//
// Its pages are in the device's stream buffer, after those of the executor, since pages there have one layer.

// The indexes of its batches. No step is using them meanwhile.
const rowsBatch, pagesBatch = 0, step.SubBatches

// MTPConfig describes a model that was loaded with its head.
type MTPConfig struct {
	Setup     *step.Setup
	Sequences int // that run at once
	Pages     int // at least 1, which the stream buffer has beyond Setup.StreamPages
}

// MTP implements step.Proposer and executor.Follower.
type MTP struct {
	model  *model.Model
	device device.Device
	now    func() time.Duration
	hidden device.Buffer

	kv    *mtpKV
	costs costs

	// rows is embedded, rotated and sampled, at the sequences' own positions. pages is the same rows as their KV has them.
	rows, pages step.Batch
	chunks      []step.Chunk
	sequences   []*mtpSequence // [chunk]; nil for one that the head passes over
	jobs        []job          // [chunk], in a draft
}

// NewMTP allocates on the device, and so comes before its pool does.
func NewMTP(m *model.Model, dev device.Device, sequences, draftTokens int, now func() time.Duration) (*MTP, error) {
	hidden, err := dev.NewBuffer(sequences*(1+draftTokens), m.HiddenCols, device.Values)
	return &MTP{model: m, device: dev, now: now, hidden: hidden, pages: step.Batch{Streamed: true}}, err
}

// Start comes once the pool is allocated. It times a few passes.
func (h *MTP) Start(config MTPConfig) error {
	const timedRows, timedPages, tries = 8, 256, 3
	h.kv = newMTPKV(&config, h.hidden)
	var err error
	timed := func(rows int, pages []step.PageID) float64 {
		s := &mtpSequence{start: min(0, 1-len(pages)*step.PageTokens), span: [1]step.Span{{Pages: pages}}}
		h.chunks, h.sequences = h.chunks[:0], h.sequences[:0]
		for row := range rows {
			h.add(s, step.Chunk{Tokens: []step.Token{step.Token(row % h.model.Vocab)}, Sampling: &step.Sampling{Temperature: 1, TopP: 1}})
		}
		least := math.Inf(1)
		for i := 0; i < tries && err == nil; i++ {
			start := h.now()
			err = h.pass()
			least = min(least, (h.now() - start).Seconds())
		}
		return least
	}
	rows, pages := min(timedRows, config.Setup.MaxSampled), h.kv.free[:min(timedPages, config.Pages)]
	one := max(1e-9, timed(1, nil))
	row := min(one/2, max(0, timed(rows, nil)-one)/float64(max(1, rows-1)))
	token := max(0, timed(1, pages)-one) / (timedPages * step.PageTokens) // fewer pages would leave mostly noise to divide
	h.costs = costs{calibrated: step.ProposerCosts{Pass: one - row, Row: row, Token: token}, drafting: 1, reading: 1}
	return err
}

// Capacity implements step.Proposer.
func (h *MTP) Capacity(id step.SequenceID, tokens int) (draft, unread int) {
	if s := h.kv.sequences[id]; s == nil || !s.follows(tokens-1) || s.start >= tokens {
		return 0, 0
	}
	return step.MaxDraft, 1
}

// Costs implements step.Proposer.
func (h *MTP) Costs() step.ProposerCosts { return h.costs.forStep() }

// Forget implements step.Proposer.
func (h *MTP) Forget(id step.SequenceID) { h.kv.release(id) }

// Follow implements executor.Follower.
func (h *MTP) Follow(chunks []*step.Chunk, hidden device.Buffer) {
	h.chunks, h.sequences = h.chunks[:0], h.sequences[:0]
	for _, chunk := range chunks {
		var s *mtpSequence
		if chunk.MayDraft {
			s = h.kv.open(chunk)
		}
		if s != nil {
			h.kv.reserve(s, chunk.Position+len(chunk.Tokens))
		}
		h.add(s, step.Chunk{Position: chunk.Position, Tokens: chunk.Tokens})
	}
	h.begin()
	q, head := h.device, h.model.MTP
	head.Finish(q, hidden)
	if n := hidden.Rows - 1; n > 0 {
		q.Copy(head.Previous.Slice(1, n), head.Final.First(n))
	}
	var row int
	for i, chunk := range chunks {
		if s, kept := h.sequences[i], 1+chunk.Drafted(); s != nil {
			if s.follows(chunk.Position) {
				q.Copy(head.Previous.Slice(row, 1), s.hiddenBefore(chunk.Position))
			}
			q.Copy(s.hidden.Slice(s.hidden.Row, kept), head.Final.Slice(row+len(chunk.Tokens)-kept, kept))
			s.hiddenTo = chunk.Position + len(chunk.Tokens)
			s.hiddenFrom = s.hiddenTo - kept
		}
		row += len(chunk.Tokens)
	}
	h.store()
}

// Propose implements step.Proposer.
func (h *MTP) Propose(offers []step.Offer, lengths []int) (time.Duration, error) {
	start := h.now()
	h.planFirstPass(offers, lengths)
	for began := start; len(h.jobs) > 0; {
		if err := h.pass(); err != nil {
			return 0, err
		}
		ended := h.now()
		h.costs.observe(h.chunks, (ended - began).Seconds())
		began = ended
		h.planNextPass()
	}
	return h.now() - start, nil
}

func (h *MTP) planFirstPass(offers []step.Offer, lengths []int) {
	h.chunks, h.sequences, h.jobs = h.chunks[:0], h.sequences[:0], h.jobs[:0]
	for i := range offers {
		if p := offers[i].Proposal; p != nil && lengths[i] > 0 {
			h.kv.reserve(h.kv.sequences[p.Sequence], len(p.Tokens)-1+lengths[i])
			h.jobs = append(h.jobs, job{Proposal: p, length: &lengths[i]})
		}
	}
	jobs := h.jobs
	h.jobs = h.jobs[:0]
	for _, j := range jobs {
		s, last := h.kv.sequences[j.Sequence], len(j.Tokens)-1
		if s.start > last { // the others have taken its pages
			*j.length = 0
			continue
		}
		h.device.Copy(h.model.MTP.Previous.Slice(len(h.jobs), 1), s.hiddenBefore(last))
		h.add(s, step.Chunk{Position: last, Tokens: j.Tokens[last:], Sampling: j.Sampling, Decodes: true})
		h.jobs = append(h.jobs, j)
	}
}

// planNextPass adds a pass's draws to their drafts, and gives a row to each that goes on.
func (h *MTP) planNextPass() {
	jobs, sequences, previous := h.jobs, h.sequences, h.model.MTP.Previous
	h.chunks, h.sequences, h.jobs = h.chunks[:0], h.sequences[:0], h.jobs[:0]
	for i, j := range jobs {
		sampling := j.take(&h.rows.Samples[i], h.model.Vocab)
		if sampling == nil {
			*j.length = j.drafted
			continue
		}
		if row := len(h.jobs); row != i {
			h.device.Copy(previous.Slice(row, 1), previous.Slice(i, 1))
		}
		h.add(sequences[i], step.Chunk{Position: len(j.Tokens) - 1 + j.drafted, Tokens: j.Draft[j.drafted-1 : j.drafted], Sampling: sampling, Decodes: true})
		h.jobs = append(h.jobs, j)
	}
}

func (h *MTP) add(s *mtpSequence, chunk step.Chunk) {
	h.chunks, h.sequences = append(h.chunks, chunk), append(h.sequences, s)
}

// begin lays the chunks out as batches. Rows before the start of their sequence's KV have no query.
func (h *MTP) begin() {
	rows, pages := &h.rows, &h.pages
	rows.Tokens, rows.Positions, rows.Sampled, rows.Sampling = rows.Tokens[:0], rows.Positions[:0], rows.Sampled[:0], rows.Sampling[:0]
	rows.Queries, pages.Positions, pages.Queries = rows.Queries[:0], pages.Positions[:0], pages.Queries[:0]
	for i := range h.chunks {
		chunk, start := &h.chunks[i], 0
		if s := h.sequences[i]; s != nil {
			start = s.start
			if before := max(0, start-chunk.Position); before < len(chunk.Tokens) {
				pages.Queries = append(pages.Queries, step.Query{
					Row: len(rows.Tokens) + before, Rows: len(chunk.Tokens) - before, Position: chunk.Position + before - start, Spans: s.span[:],
				})
			}
		}
		if chunk.Sampling != nil {
			rows.Queries = append(rows.Queries, step.Query{Row: len(rows.Tokens), Rows: 1, Position: chunk.Position, Guesses: true})
			rows.Sampled, rows.Sampling = append(rows.Sampled, int32(len(rows.Tokens))), append(rows.Sampling, *chunk.Sampling)
		}
		for j, token := range chunk.Tokens {
			rows.Tokens, rows.Positions = append(rows.Tokens, token), append(rows.Positions, int32(chunk.Position+j))
			pages.Positions = append(pages.Positions, int32(max(0, chunk.Position+j-start)))
		}
	}
	pages.Tokens = rows.Tokens
	rows.Samples = slices.Grow(rows.Samples[:0], len(rows.Sampled))[:len(rows.Sampled)]
	h.device.Begin(pagesBatch, pages)
	h.device.Begin(rowsBatch, rows)
}

func (h *MTP) run(stage *network.Stage, rows network.Rows) {
	for _, block := range stage.Blocks {
		block(h.device, rows)
	}
}

// store queues the head as far as its KV.
func (h *MTP) store() {
	q, stage := h.device, &h.model.MTP.Stages[0]
	rows, _ := h.model.MTPActivations(len(h.rows.Tokens))
	h.model.MTP.Embed(q, rows.Hidden)
	h.run(stage, rows)
	q.Store(rows.QKV, stage.Attention.Layer, stage.Attention.Norms)
	q.Use(pagesBatch)
	q.Store(rows.QKV, stage.Attention.Layer, device.HeadNorms{})
}

// pass runs all of the head, on chunks of one row, and waits for their draws.
func (h *MTP) pass() error {
	h.begin()
	h.store()
	q, head := h.device, h.model.MTP
	rows, logits := h.model.MTPActivations(len(h.chunks))
	q.Attend(rows.Attended, rows.QKV, head.Stages[0].Attention.Layer)
	q.Use(rowsBatch)
	h.run(&head.Stages[1], rows)
	head.Head(q, logits, rows.Hidden)
	q.Sample(logits)
	return q.Wait(q.Record())
}
