package controller

import "github.com/nearkv/nearkv/internal/step"

// This file chooses how much of the drafts that some work offers is worth verifying.

// draftGain is how many times as fast drafts have to be predicted to be. That is about the model's error.
const draftGain = 1.03

// chances are tried in turn: with each, a draft is cut where its next token is less likely than that to be accepted.
var chances = [...]float64{0.95, 0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2, 0.1}

// draftWait learns how much longer the device idles after a step with drafts, which the next cannot be planned ahead of.
type draftWait struct {
	plain, drafted float64 // seconds, after a step without drafts and with some
	follows        bool    // the last step had some
}

func (w *draftWait) observe(d *Decision, report *step.Report) {
	const memory = 16
	idle := min(report.Idle, report.Elapsed).Seconds()
	if w.follows {
		w.drafted += (idle - w.drafted) / memory
	} else {
		w.plain += (idle - w.plain) / memory
		w.drafted += (w.plain - w.drafted) / (memory * memory)
	}
	w.follows = d.drafts
}

func (w *draftWait) seconds() float64 { return max(0, w.drafted-w.plain) }

// drafting is a choice of lengths for some offers, and what the step then comes to.
type drafting struct {
	lengths []int // [offer]
	load    *load
	rows    int     // that drafts add
	tokens  float64 // expected of the rows that decode
}

func (d *drafting) set(other *drafting) {
	d.lengths = append(d.lengths[:0], other.lengths...)
	d.load.set(other.load)
	d.rows, d.tokens = other.rows, other.tokens
}

// Speculate returns how many tokens of each of some work's offers to verify. They are valid until the next call.
func (c *Controller) Speculate(work *step.Work) []int {
	tried, best := &c.tried, &c.chosen
	best.lengths = resize(best.lengths, len(work.Offers))
	clear(best.lengths)
	if work.SpareRows == 0 {
		return best.lengths
	}
	if c.setup.Speculation.FixedLength {
		spare := work.SpareRows
		for i, offer := range work.Offers {
			best.lengths[i] = min(offer.Tokens, spare)
			spare -= best.lengths[i]
		}
		return best.lengths
	}

	// A prompt's rows change what a draft's rows cost, but not what a token is worth.
	decoding, wait := c.describeDecoding(work, best)
	before := c.inOneBatch(best.load)
	tokenSeconds := decoding / best.tokens
	bestRate, limit := draftGain*best.tokens/decoding, c.latencyLimit(decoding)
	for _, offloaded := range [...]bool{false, true} { // their rows cost differently
		tried.set(best)
		for _, chance := range chances {
			lengthened := c.lengthen(work, tried, offloaded, chance, tokenSeconds)
			if !lengthened {
				continue
			}
			seconds := decoding + c.inOneBatch(tried.load) - before + wait + proposing(work, tried.lengths)
			// Whoever has no draft waits for the longer step too.
			if rate := tried.tokens / seconds; rate > bestRate && (seconds <= limit || len(work.Chunks) == 1) {
				bestRate = rate
				best.set(tried)
			}
		}
	}
	return best.lengths
}

// describeDecoding sets d to some work without its offers, and without its prompts' attention. It returns
// the seconds of a step with only the rows that decode, and those that the device would lose to a first draft.
func (c *Controller) describeDecoding(work *step.Work, d *drafting) (seconds, wait float64) {
	d.load.reset()
	d.rows, d.tokens, wait = 0, 0, c.wait.seconds()
	var prefillRows int
	for i := range work.Chunks {
		chunk := &work.Chunks[i]
		if !chunk.Decodes {
			prefillRows += len(chunk.Tokens)
			continue
		}
		if chunk.Draft != nil {
			wait = 0
		}
		d.load.add(chunk, 0, c.setup.Strategy == step.Stream)
		d.tokens += yield(chunk)
	}
	seconds = c.inOneBatch(d.load)
	d.load.subBatches[0].rows += float64(prefillRows)
	return seconds, wait
}

// inOneBatch predicts a load that has all its rows in the first sub-batch.
func (c *Controller) inOneBatch(l *load) float64 {
	if c.setup.Strategy == step.Serial {
		return c.costs.predict(l, step.Serial)
	}
	return c.costs.predict(l, step.Asymmetric)
}

// lengthen adds the tokens with at least some chance of being accepted to the drafts of one side, and reports whether there were any.
func (c *Controller) lengthen(work *step.Work, d *drafting, offloaded bool, chance, tokenSeconds float64) bool {
	rows := d.rows
	for i, offer := range work.Offers {
		chunk := &work.Chunks[offer.Chunk]
		if offer.Acceptance < chance || chunk.Offloaded() != offloaded || tooFarBehind(work, &offer, tokenSeconds) {
			continue
		}
		had, next := d.lengths[i], offer.Acceptance
		for range had {
			next *= offer.Acceptance
		}
		for ; d.lengths[i] < offer.Tokens && next >= chance && d.rows < work.SpareRows; next *= offer.Acceptance {
			d.lengths[i]++
			d.rows++
			d.tokens += next
		}
		repeats := c.repeats(offer.Acceptance, d.lengths[i]) - c.repeats(offer.Acceptance, had)
		d.load.addDraft(chunk, 0, float64(d.lengths[i]-had)+repeats, c.setup.Strategy == step.Stream)
		d.load.subBatches[0].sampled -= repeats
	}
	return d.rows > rows
}

// repeats returns the rows that a draft is expected to add to a later step. They need no logits.
func (c *Controller) repeats(acceptance float64, drafted int) float64 {
	if c.setup.States == 0 {
		return 0
	}
	return step.Repeats(acceptance, drafted)
}

// yield returns the tokens that a chunk which decodes is expected to give.
func yield(chunk *step.Chunk) float64 {
	switch d := chunk.Draft; {
	case d == nil:
		return 1
	case d.Guess > 0:
		return 0
	default:
		return step.Yield(d.Acceptance, d.Tokens)
	}
}
