package controller

import (
	"math"

	"github.com/nearkv/nearkv/internal/step"
)

// This file prices sequences on workers that draft for themselves.
//
// With drafts of k tokens, such a sequence has one row on the device in each of k steps, and then k+1 rows on its worker in one.
// Its resident pages take the place of a part of a sequence on the device.

const (
	// selfStartGain is what drafts must be predicted to gain for a sequence to be given resident pages. It keeps them while they gain anything.
	selfStartGain = 1.04
	// selfOffloadGain is what they must gain to be a reason for offload, which is slow to undo.
	selfOffloadGain = 1.1
)

// selfMix is the sequences of a steady state.
type selfMix struct {
	own, away, drafting float64 // on the device; on workers without drafts; and with them
	context             float64 // of the last
	near                float64 // the share of that which is on the device
}

// pace is a steady state's mean step.
type pace struct {
	seconds  float64 // or infinity, if it cannot run or would miss the latency target
	mix      selfMix
	length   int
	together bool
}

// rate returns its tokens a second.
func (p *pace) rate(acceptance float64) float64 {
	return (p.mix.own + p.mix.away + p.mix.drafting*step.Yield(acceptance, p.length)/float64(p.length+1)) / p.seconds
}

// residentTokens returns what a sequence that drafts for itself holds on the device, or 0 if none of that length does.
func (c *Controller) residentTokens(context float64) float64 {
	if !c.setup.Speculation.Drafters.Has(step.Self) {
		return 0
	}
	return float64(c.setup.Speculation.ResidentPages(int(context)) * step.PageTokens)
}

// residentHeld returns the memory of a drafting sequence's resident pages, in tokens.
func (c *Controller) residentHeld(context float64) float64 {
	return c.setup.Layout.Held(c.residentTokens(context))
}

// withDrafts returns a mix in which as many of some sequences on workers draft as those on the device leave room for.
func (c *Controller) withDrafts(d *step.Demand, m selfMix, able float64) selfMix {
	m.drafting = min(able, math.Floor(max(0, float64(d.DeviceTokens)-m.own*c.footprint(d))/c.residentHeld(m.context)))
	m.away -= m.drafting
	return m
}

// bestPace returns a mix's fastest pace, at the typical acceptance.
func (c *Controller) bestPace(d *step.Demand, m selfMix, together bool) pace {
	best := pace{seconds: math.Inf(1)}
	for length := 1; m.drafting > 0 && length <= c.setup.Speculation.MaxTokens; length++ {
		p := c.pace(d, m, length, together)
		if p.rate(d.Self.Acceptance) < best.rate(d.Self.Acceptance) {
			break
		}
		best = p
	}
	return best
}

// bestTurns is bestPace, whether the drafts take turns or are verified together.
func (c *Controller) bestTurns(d *step.Demand, m selfMix) pace {
	apart, together := c.bestPace(d, m, false), c.bestPace(d, m, true)
	if together.rate(d.Self.Acceptance) > apart.rate(d.Self.Acceptance) {
		return together
	}
	return apart
}

// plainPace returns that of a mix in which nobody drafts. Rows on workers sit steps out if that is faster, as they would then.
func (c *Controller) plainPace(d *step.Demand, m selfMix) pace {
	best := c.pace(d, m, 0, false)
	for some := m; m.own > 0 && !c.setup.FixedPlacement && some.drafting > 1; {
		some.drafting = math.Floor(0.8 * some.drafting)
		some.away = math.Floor(m.away * some.drafting / m.drafting)
		p := c.pace(d, some, 0, false)
		if p.seconds*m.drafting/some.drafting > c.latencyLimit(c.baseline.seconds) {
			break
		}
		if p.rate(0) > best.rate(0) {
			best = p
		}
	}
	return best
}

// adviseSelf says how the sequences that are on workers now should draft.
func (c *Controller) adviseSelf(d *step.Demand) (a step.SelfAdvice) {
	self, most := &d.Self, c.setup.Speculation.MaxTokens
	switch {
	case c.setup.Speculation.FixedLength:
		for i := range a.Lengths {
			a.Lengths[i] = uint8(most)
		}
		a.Sequences = d.Sequences
		return a
	case self.Sequences == 0 || c.residentTokens(self.Context) == 0 || c.setup.Strategy == step.Stream:
		return a
	}
	able := float64(self.Sequences)
	now := selfMix{own: float64(self.Own), away: able + float64(self.Others), context: self.Context, near: self.OnDevice}

	// Drafts of no tokens are the same steps without speculation, but that newcomers have the room of the resident pages.
	var paces [step.MaxDraft + 1]pace // [length]
	plain := now
	plain.own = max(now.own, min(float64(d.Sequences)-now.away, math.Floor(float64(d.DeviceTokens)/c.footprint(d))))
	plain.away, plain.drafting = now.away-able, able
	paces[0] = c.plainPace(d, plain)

	best := c.bestTurns(d, c.withDrafts(d, now, able))
	if best.mix.drafting == 0 {
		return a
	}
	a.Together = best.together
	for length := 1; length <= most; length++ {
		paces[length] = c.pace(d, best.mix, length, a.Together)
	}
	a.Sequences, a.Worthy = int(best.mix.drafting), math.Inf(1)
	for level := range a.Lengths {
		acceptance := float64(level) / step.AcceptanceLevels
		length, gain := bestLength(paces[:most+1], acceptance)
		if a.Together && length > 0 { // one that was verified sooner would cut all the others short
			length = best.length
		}
		a.Lengths[level] = uint8(length)
		if gain >= selfStartGain {
			a.Worthy = min(a.Worthy, acceptance)
		}
	}
	return a
}

// bestLength returns the length that would be best if all drafts had some acceptance, and its gain over none.
func bestLength(paces []pace, acceptance float64) (length int, gain float64) {
	best := paces[0].rate(acceptance)
	for i := range paces {
		if rate := paces[i].rate(acceptance); rate > best {
			length, best = i, rate
		}
	}
	return length, best / paces[0].rate(acceptance)
}

// pace predicts a mix's mean step, with drafts of some length.
func (c *Controller) pace(d *step.Demand, m selfMix, length int, together bool) pace {
	verifying := max(1, m.drafting/float64(length+1))
	if together {
		verifying = m.drafting
	}
	p := pace{mix: m, length: length, together: together, seconds: c.selfStep(d, m, verifying, length)}
	if length == 0 {
		return p
	}
	if m.own+m.away > 0 && c.setup.TPOT > 0 && p.seconds > c.setup.TPOT.Seconds() {
		p.seconds = math.Inf(1)
	}
	if share := m.drafting / float64(length+1) / verifying; share < 1 { // of the steps, that verify anything
		p.seconds = share*p.seconds + (1-share)*c.selfStep(d, m, 0, length)
	}
	p.seconds += c.wait.seconds()
	return p
}

// selfStep returns the least time of a step in which so many of a mix's drafts are verified, and the others grow.
func (c *Controller) selfStep(d *step.Demand, m selfMix, verifying float64, length int) float64 {
	guessing, drafted, repeats := m.drafting-verifying, float64(length), c.repeats(d.Self.Acceptance, length)
	if length > 0 && m.own+m.away+m.drafting+verifying*(drafted+repeats) > float64(c.setup.MaxSampled) {
		return math.Inf(1)
	}
	long := *d
	long.Context = m.context * (1 - m.near)
	visible := c.setup.Layout.Visible(m.context)
	best := math.Inf(1)
	for _, second := range [...]float64{0, 0.5, 1} { // the share of the rows on workers that is in the second sub-batch
		away, verified := math.Round(m.away*second), math.Round(verifying*second)
		c.steadyLoad(d, m.own, 0, m.away-away, away)
		first := &c.draft.subBatches[0]
		first.rows += guessing * (1 + repeats/max(1, drafted))
		first.sampled += guessing
		first.Tokens += guessing * min(visible, m.near*visible+c.setup.Layout.Visible(c.residentTokens(m.context)))
		for i, sequences := range [step.SubBatches]float64{verifying - min(verified, verifying), min(verified, verifying)} {
			if sequences == 0 {
				continue
			}
			sub := &c.draft.subBatches[i]
			sub.rows += sequences * (1 + drafted + repeats)
			sub.sampled += sequences * (1 + drafted)
			sub.Tokens += sequences * m.near * visible
			sub.Pairs += sequences * m.near * visible * (drafted + repeats)
			for w, each := range c.divide(&long, sequences, 1) {
				reads, reached := c.workerReads(m.context, each*(1-m.near)), math.Ceil(min(sequences, each*c.stripes(&long)))
				reads.AddDraft(reads, drafted+repeats)
				sub.workers[w].join(&share{rows: reached * (1 + drafted + repeats), Reads: reads}, 1)
			}
		}
		best = min(best, c.inOneBatch(c.draft))
		if c.setup.SharedCores || c.setup.Strategy == step.Serial || m.away+verifying == 0 {
			break
		}
	}
	return best
}

// selfTokenTime is steadyTokenTime, if the sequences on workers draft for themselves. It is infinite if they cannot.
func (c *Controller) selfTokenTime(d *step.Demand, own, away, limit float64) float64 {
	if c.residentTokens(d.Context) == 0 {
		return math.Inf(1)
	}
	p := c.bestPace(d, c.withDrafts(d, selfMix{own: own, away: away, context: d.Context}, away), false)
	if p.mix.drafting == 0 || p.seconds*float64(p.length+1)/step.Yield(d.Self.Acceptance, p.length) > limit {
		return math.Inf(1)
	}
	return selfOffloadGain / p.rate(d.Self.Acceptance)
}

// fitBeside returns how many typical sequences the device holds beside the resident pages of so many others.
func (c *Controller) fitBeside(d *step.Demand, drafting float64) float64 {
	return max(0, math.Floor((float64(d.DeviceTokens)-drafting*c.residentHeld(d.Context))/c.footprint(d)))
}

// speculated is how a step's drafts change the work for which gpu-only's time is counted.
type speculated struct {
	offered float64 // rows of drafts that gpu-only would have verified as well
	share           // to be added to the step's own
}

// add takes a chunk that runs. A guess stands for a part of a token, with all of its context, and verifying it for nothing more.
func (s *speculated) add(layout *step.Layout, chunk *step.Chunk) {
	d, visible := chunk.Draft, layout.Visible(float64(chunk.Position+1))
	switch {
	case d.Guess > 0:
		var read step.Reads
		for i := range chunk.Spans {
			read.Add(layout, &chunk.Spans[i], chunk.Position, 1, true)
		}
		tokens := math.Pow(d.Acceptance, float64(d.Guess))
		s.rows += tokens - 1
		s.Tokens += tokens*visible - read.Tokens
	case d.Drafter == step.Self:
		s.rows -= float64(d.Tokens)
		s.Pairs -= float64(d.Tokens) * visible
	default:
		s.offered += float64(d.Tokens)
	}
}
