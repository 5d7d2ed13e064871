package sim

import (
	"math"
	"math/rand/v2"
	"time"

	"github.com/nearkv/nearkv/internal/step"
)

// Clock is virtual time, as the host sees it. A GPU's queue and the workers may have been priced further ahead.
type Clock struct {
	// Contention is the share by which the device and the workers slow each other while
	// both are busy, as when they share a memory path or a core. It may change between steps.
	Contention float64

	now         time.Duration
	queued      time.Duration // until then, a GPU works on what it had when the host began to wait for a worker
	workersBusy time.Duration // until then
	rng, text   *rand.Rand    // for times, and for tokens

	workers map[*step.Signals]*Worker
	area    []byte // what the next worker's is cut from
}

// NewClock returns a clock whose noise follows from a seed.
func NewClock(seed uint64) *Clock {
	return &Clock{rng: rand.New(rand.NewPCG(seed, 0)), text: rand.New(rand.NewPCG(seed, 2)), workers: map[*step.Signals]*Worker{}}
}

// Now returns the time since the start.
func (c *Clock) Now() time.Duration { return c.now }

// Skip moves on to a later time.
func (c *Clock) Skip(to time.Duration) { c.now = max(c.now, to) }

// after returns when the device ends some work, given its start and its time without contention.
func (c *Clock) after(start, alone time.Duration) time.Duration {
	if c.Contention == 0 || c.workersBusy <= start {
		return start + alone
	}
	return start + alone + c.lostIn(min(c.workersBusy-start, c.contended(alone)))
}

// contended returns how long some work lasts while the other side is busy too.
func (c *Clock) contended(alone time.Duration) time.Duration {
	return time.Duration(float64(alone) * (1 + c.Contention))
}

// lostIn returns the part of such a time that contention has added.
func (c *Clock) lostIn(overlap time.Duration) time.Duration {
	return time.Duration(float64(overlap) * c.Contention / (1 + c.Contention))
}

// about returns so many seconds, give or take 15%.
func (c *Clock) about(seconds float64) time.Duration {
	return time.Duration(seconds * (0.85 + 0.3*c.rng.Float64()) * 1e9)
}

// takes returns how long some work lasts this time, by its roofline.
func (c *Clock) takes(p *Processor, flops, bytes float64) time.Duration {
	memory, arithmetic := bytes/p.Bytes, flops/p.FLOPs
	return p.Start + c.about(math.Sqrt(memory*memory+arithmetic*arithmetic))
}

// reads is the attention of some queries in one layer.
type reads struct {
	tokens, decoded float64 // that are read: in all, and by single rows
	pairs           float64 // of a row and a token that it sees
}

// count returns the reads of each cache group, in the memory of byGroup.
func count(byGroup []reads, layout *step.Layout, queries []step.Query) []reads {
	byGroup = append(byGroup[:0], make([]reads, len(layout.Groups))...)
	for i := range queries {
		q := &queries[i]
		for j := range q.Spans {
			span := &q.Spans[j]
			r, window := &byGroup[span.Group], layout.Groups[span.Group].Window
			if g := &layout.Groups[span.Group]; q.Decodes && g.Chooses(q.Position+q.Rows-1) {
				tokens := float64(g.SparseReads(span, q.Position, q.Rows))
				r.tokens, r.pairs, r.decoded = r.tokens+tokens, r.pairs+tokens, r.decoded+tokens
				continue
			}
			pairs := span.Pairs(q.Position, q.Rows, window)
			r.tokens += float64(span.Held(q.Visible(window)))
			r.pairs += pairs
			if q.Decodes || q.Rows == 1 {
				r.decoded += pairs / float64(q.Rows)
			}
		}
	}
	return byGroup
}

// attends returns how long attention lasts this time. Its rows take some more bytes.
func (c *Clock) attends(p *Processor, shape *step.Shape, r reads, rowBytes float64) time.Duration {
	if m := p.Measured; m != nil {
		return c.about(m.Call + r.decoded*m.Token + (r.pairs-r.decoded)*m.Pair)
	}
	return c.takes(p, 4*float64(shape.Heads*shape.HeadDim)*r.pairs, 2*float64(shape.PageElems())/step.PageTokens*r.tokens+rowBytes)
}
