package core

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"testing"
	"unsafe"

	"github.com/nearkv/nearkv/internal/race"
	"github.com/nearkv/nearkv/internal/step"
)

// drawFrom stands in for a model that often repeats itself. A guide shifts its draw.
func drawFrom(tokens []step.Token, sampling *step.Sampling) step.Token {
	token := (tokens[len(tokens)-1] + 1) % 5
	if hashOf(tokens)>>8&7 == 0 {
		token = drawAfter(tokens) % 5
	}
	return token + step.Token(len(sampling.Edits))
}

// lengthGuide has as many edits as its sequence's length gives.
type lengthGuide struct{ tokens *[]step.Token }

func editsAt(length int) []step.Edit { return make([]step.Edit, length%3/2) }

func (g lengthGuide) Steer(sampling *step.Sampling) (bool, error) {
	sampling.Edits = editsAt(len(*g.tokens))
	return true, nil
}

func (g lengthGuide) SteerDraft(draft []step.Token, sampling *step.Sampling) bool {
	sampling.Edits = editsAt(len(*g.tokens) + len(draft))
	return (len(*g.tokens)+len(draft))%11 != 0
}

// resident stores the rows from a position on in whichever spans have them. It reports whether all the tokens
// before those are right, as far as they are within the window and the spans.
func (l fakeKV) resident(layout *step.Layout, all []step.Span, first int, tokens []step.Token) bool {
	for group, g := range layout.Groups {
		hash := step.Token(group)
		for position, token := range tokens {
			hash = 31*hash + token + 1
			for _, span := range step.InGroup(all, group) {
				if span.Held(position, position+1) == 0 || position < step.FirstVisible(first, g.Window) {
					continue
				}
				at := [3]int{int(span.Place), int(span.Pages[(position-span.First)/step.PageTokens]), position % step.PageTokens}
				if position >= first {
					l[at] = hash
				}
				if l[at] != hash || span.Place != step.Device {
					return false
				}
			}
		}
	}
	return true
}

func selfAdvice(sequences, length int, together bool) step.SelfAdvice {
	a := step.SelfAdvice{Sequences: sequences, Together: together}
	for i := range a.Lengths {
		a.Lengths[i] = uint8(length)
	}
	return a
}

// runChunk is the executor and the model, for a chunk that may speculate. running is the results of a step that is not committed yet.
func runChunk(t *testing.T, c *Core, kv fakeKV, states fakeStates, chunk *step.Chunk, running []step.Result, rng *rand.Rand) step.Result {
	result, s := step.Result{Sequence: chunk.Sequence}, c.queue.index.all[chunk.Sequence]
	spoilt := slices.ContainsFunc(running, func(r step.Result) bool { return r.Sequence == s.id && r.Outcome == step.Failed })
	if spoilt || s.void || slices.ContainsFunc(chunk.Spans, func(span step.Span) bool { return c.Lost(span.Place) }) {
		result.Outcome = step.Failed
		states.spoil(*chunk)
		return result
	}
	draw := func(tokens []step.Token, sampling *step.Sampling) step.Sample {
		return step.Sample{Choice: step.Choice{Token: drawFrom(tokens, sampling)}}
	}
	if d := chunk.Draft; d != nil && d.Guess > 0 {
		tokens := slices.Concat(s.tokens, s.drafts.tail[1:d.Guess])
		if !slices.Equal(tokens[chunk.Position:], chunk.Tokens) || c.States > 0 && !states.run(*chunk, tokens) {
			t.Fatalf("sequence %d guesses from tokens or a state that are not its own", s.id)
		}
		if !kv.resident(c.Layout, chunk.Spans, chunk.Position, tokens) {
			t.Fatalf("sequence %d guesses from KV that is not its own", s.id)
		}
		result.Sample = new(draw(tokens, chunk.Sampling))
		result.Sample.Token += step.Token(rng.IntN(8) / 7)
		result.Sample.NonFinite = rng.IntN(200) == 0
		return result
	}
	tokens := slices.Concat(s.tokens[:chunk.Position], chunk.Tokens)
	if chunk.Fed {
		tokens[chunk.Position] = running[chunk.Source].Sample.Token
	}
	if !kv.run(c.Layout, *chunk, tokens) || chunk.Draft != nil && !kv.resident(c.Layout, chunk.Draft.Resident, chunk.Position, tokens) {
		t.Fatalf("sequence %d has KV that is not its own", s.id)
	}
	if c.States > 0 && !states.run(*chunk, tokens) {
		t.Fatalf("sequence %d starts from a state that is not its own", s.id)
	}
	known := len(tokens) - chunk.Drafted()
	if chunk.Sampling != nil {
		result.Sample = new(draw(tokens[:known], chunk.Sampling))
	}
	for i := range chunk.Drafted() {
		sampling := chunk.Sampling
		if len(chunk.Draft.Steered) > 0 {
			sampling = &chunk.Draft.Steered[i]
		}
		result.Draws = append(result.Draws, draw(tokens[:known+i+1], sampling))
	}
	if chunk.Draft != nil && chunk.Draft.Weights != nil {
		chunk.Draft.Weights[rng.IntN(step.PagesFor(known))] += rng.Float32()
	}
	return result
}

// drafted counts what some runs of draftAtRandom came to.
type drafted struct {
	acceptedFirst, acceptedFourth, guesses, fetches, fed int
	cuts                                                 int // moves of a part of what a sequence has on the device
}

func TestDraftsChangeNoTokenAndBalanceTheAccounts(t *testing.T) {
	for i, windows := range [][]int{{0}, {0, 70}, {100}, {0}, {0}, {0}} {
		states := []int{0, 0, 0, 5, 12, 40}[i]
		var total drafted
		for seed := range uint64(32) {
			ahead := seed/12 == 1 || seed >= 28
			t.Run(fmt.Sprint(windows, states, ahead, seed), func(t *testing.T) { draftAtRandom(t, withWindows(windows...), states, ahead, seed, &total) })
		}
		if total.acceptedFirst < 500 || total.acceptedFourth < 50 || total.guesses < 500 || total.fetches < 50 || total.fed < 50 || i == 0 && total.cuts == 0 {
			t.Errorf("windows %v, %d states: only %+v", windows, states, total)
		}
	}
}

func draftAtRandom(t *testing.T, layout *step.Layout, stateCount int, ahead bool, seed uint64, total *drafted) {
	rng, groups := rand.New(rand.NewPCG(seed, 1)), len(layout.Groups)
	speculation := step.Speculation{
		Drafters: step.Drafters(1 + seed%3), MaxTokens: []int{1, 4, 7, step.MaxDraft}[seed%4], FixedLength: true, LookupMin: 1, LookupMax: 4, ResidentTokens: 160,
	}
	config := Config{Layout: layout, States: stateCount, MaxSeqs: 1 + rng.IntN(6), MaxRows: 4 + rng.IntN(100), Mode: Mode(seed / 3 % 3), Ratio: 0.9, Caches: seed%5 > 0, Relays: true, Speculation: speculation}
	pool := layout.Footprint(330) + rng.IntN(8*groups)
	if seed >= 24 { // some sequences outgrow it, and so no worker is lost
		pool, config.Mode, config.Speculation.Drafters = layout.Footprint(224), ByOverflow, step.Self
	}
	c := New(config, []int{pool, 20 * groups, 12 * groups})
	advisor, kv, states := &fixedAdvisor{wanted: 3, swaps: true, saves: true}, fakeKV{}, fakeStates{}
	c.Advisor = advisor
	advice := selfAdvice(4, speculation.MaxTokens, false)
	var open int
	var parked []step.Chunk
	var running []step.Result // of the step that is not committed yet
	for now := 0; now < 200 || len(c.queue.index.all) > 0; now++ {
		switch event := rng.IntN(100); {
		case now > 50_000:
			t.Fatal("no progress")
		case now >= 200:
		case event < 4:
			seen := make([]step.Token, 1+rng.IntN(250))
			for i := range seen {
				seen[i] = step.Token(i%5) + rng.Int32N(64)/63
			}
			request, limit := &step.Request{Prompt: seen}, len(seen)+1+rng.IntN(79)
			if rng.IntN(3) == 0 {
				request.Guide = lengthGuide{&seen}
			}
			request.Sink = sinkFuncs{
				emit: func(token step.Token) bool {
					var sampling step.Sampling
					if request.Guide != nil {
						sampling.Edits = editsAt(len(seen))
					}
					if token != drawFrom(seen, &sampling) || len(seen) == limit {
						t.Fatalf("token %d at position %d of %d", token, len(seen), limit)
					}
					seen = append(seen, token)
					return rng.IntN(200) == 0
				},
				finishFunc: func(_ step.Finish, err error) {
					must(t, err)
					open--
				},
			}
			c.Submit(request, limit)
			open++
		case event == 4:
			c.Cancel(step.SequenceID(rng.IntN(int(c.queue.index.lastID) + 2)))
		case event == 5 && seed < 24 && rng.IntN(2) == 0 && running == nil:
			c.Lose(2)
		case event == 6 && seed < 24 && rng.IntN(2) == 0 && running == nil:
			c.Drain(step.Place(1 + rng.IntN(2)))
		case event < 10 && c.Lost(2) && running == nil && len(parked) == 0:
			c.Join(2, 12*groups)
			maps.DeleteFunc(kv, func(slot [3]int, _ step.Token) bool { return slot[0] == 2 })
		case event < 12:
			advice, advisor.wanted = selfAdvice(1+rng.IntN(4), rng.IntN(speculation.MaxTokens+1), rng.IntN(2) == 0), rng.IntN(6)
		}
		work := c.Schedule(step.Advice{Demand: c.Demand(), Quota: step.Quota{Sequences: advisor.wanted, KeepsRoom: advice.Together}, Self: advice}, running != nil)
		var lengths []int
		for _, offer := range work.Offers {
			lengths = append(lengths, rng.IntN(2)*rng.IntN(1+min(offer.Tokens, work.SpareRows/len(work.Offers))))
		}
		c.Speculate(lengths)
		decision, rows, sampled := step.Decision{Assignments: make([]step.Assignment, len(work.Chunks))}, 0, 0
		for i := range work.Chunks {
			chunk := &work.Chunks[i]
			rows, sampled = rows+len(chunk.Tokens), sampled+chunk.Sampled()
			if chunk.Decodes {
				sampled += len(chunk.Tokens) - chunk.Sampled()
			}
			if chunk.Decodes && len(chunk.Tokens) > step.MaxDecodeRows {
				t.Fatalf("a chunk decodes %d rows", len(chunk.Tokens))
			}
			if chunk.Decodes && chunk.Offloaded() && rng.IntN(8) == 0 {
				decision.Assignments[i] = step.SitsOut
			}
		}
		if rows > c.MaxRows || sampled > c.MaxSampled() {
			t.Fatalf("%d rows of %d, and %d sampled", rows, c.MaxRows, sampled)
		}
		plan := c.Plan(&decision)
		for _, move := range slices.Concat(plan.Saves, plan.Fetches, plan.Moves) {
			kv.copy(move)
		}
		total.fetches += len(plan.Fetches)
		planAhead := ahead && c.MayPlanAhead() && len(parked) == 0 && len(plan.Chunks) > 0 && rng.IntN(8) > 0
		var results []step.Result
		for _, move := range plan.Moves {
			results = append(results, step.Result{Sequence: move.Sequence})
			total.cuts += min(1, c.queue.index.find(move.Sequence).moving.first)
		}
		parked = slices.DeleteFunc(append(parked, plan.Chunks...), func(chunk step.Chunk) bool {
			if !planAhead && running == nil && chunk.Offloaded() && rng.IntN(8) == 0 {
				return false
			}
			if chunk.Draft != nil && chunk.Draft.Guess > 0 {
				total.guesses++
			}
			if chunk.Fed {
				total.fed++
			}
			results = append(results, runChunk(t, c, kv, states, &chunk, running, rng))
			return true
		})
		if running != nil {
			c.Commit(running)
			checkHeld(t, c, plan)
		}
		running = results
		if !planAhead || !c.MayPlanAhead() {
			c.Commit(results)
			running = nil
		}
		c.audit()
	}
	if open != 0 || c.pools.active() != 0 {
		t.Errorf("%d requests and %d pages are left", open, c.pools.active())
	}
	total.acceptedFirst += int(c.counts.Drafts.Accepted[0])
	total.acceptedFourth += int(c.counts.Drafts.Accepted[3])
}

// drafting returns a core with offloaded sequences that draft for themselves, and a function that takes a step in which
// every draft is right, and one page draws all attention.
func drafting(sequences int, advice step.SelfAdvice, attended *int) (*Core, func() *step.Plan) {
	speculation := step.Speculation{Drafters: step.Self | step.NGram, MaxTokens: 3, LookupMin: 2, LookupMax: 4}
	c := New(Config{Layout: oneGroup, MaxSeqs: 16, MaxRows: 1 << 16, Ratio: 1, Speculation: speculation}, []int{500, 5000})
	for range sequences {
		c.Submit(&step.Request{Prompt: distinct(c, 4096), Sink: discard}, 8192)
	}
	results, samples, lengths := make([]step.Result, 16), make([]step.Sample, 4), make([]int, 16)
	return c, func() *step.Plan {
		c.Schedule(step.Advice{Self: advice}, false)
		c.Speculate(lengths)
		plan := c.Plan(&step.Decision{})
		for i := range plan.Chunks {
			chunk := &plan.Chunks[i]
			results[i] = step.Result{Sequence: chunk.Sequence, Sample: &samples[0], Draws: samples[1:][:chunk.Drafted()]}
			if chunk.Draft != nil && chunk.Draft.Weights != nil {
				chunk.Draft.Weights[*attended]++
			}
		}
		c.Commit(results[:len(plan.Chunks)])
		return plan
	}
}

func TestThePageThatDrawsAttentionBecomesResident(t *testing.T) {
	attended := 40
	c, next := drafting(1, selfAdvice(1, 3, false), &attended)
	c.Speculation.Drafters = step.Self
	for _, attended = range []int{40, 77} {
		for range 16 {
			next()
		}
		s := c.queue.running[0]
		spans := c.self.spansOf(s)
		for _, page := range []int{0, attended, attended + 1, s.stored / step.PageTokens} {
			if step.Held(spans, page*step.PageTokens, (page+1)*step.PageTokens) == 0 {
				t.Errorf("page %d is not among %+v", page, spans)
			}
		}
		if held := c.pools.at[step.Device].Active(); held != 4096/8/step.PageTokens {
			t.Errorf("%d pages are resident", held)
		}
	}
}

func TestDraftsAreVerifiedInTurnsOrTogether(t *testing.T) {
	for together, want := range map[bool][]int{false: {2, 2, 2, 2}, true: {0, 0, 0, 8}} {
		c, next := drafting(8, selfAdvice(8, 3, together), new(0))
		c.Speculation.Drafters = step.Self
		var got []int
		for i := range 20 {
			var verified int
			for _, chunk := range next().Chunks {
				verified += chunk.Drafted() / 3
			}
			if i >= 16 {
				got = append(got, verified)
			}
		}
		slices.Sort(got)
		if !slices.Equal(got, want) {
			t.Errorf("together %v: %v drafts in four steps, want %v", together, got, want)
		}
	}
}

func TestDraftsLeaveARowForANewcomer(t *testing.T) {
	c, next := drafting(12, selfAdvice(12, 3, false), new(0))
	c.Speculation.Drafters = step.Self
	for range 20 {
		next()
	}
	c.MaxRows = 12 + 3 // so that every step could fill up with drafts
	for range 20 {
		next()
	}
	c.Submit(&step.Request{Prompt: distinct(c, 5), Sink: discard}, 6)
	for range 10 {
		next()
	}
	if c.Len() != 12 {
		t.Error("a short request has not ended")
	}
}

// shortDrafts allows one draft token.
type shortDrafts struct{}

func (shortDrafts) Steer(*step.Sampling) (bool, error) { return true, nil }

func (shortDrafts) SteerDraft(draft []step.Token, _ *step.Sampling) bool { return len(draft) < 2 }

// The controller has a chunk run once it has been passed over for long enough.
func TestADraftThatIsCutAndSitsOutBecomesOverdue(t *testing.T) {
	c, next := drafting(1, selfAdvice(1, 3, false), new(0))
	c.Speculation.Drafters, c.queue.waiting[0].guide = step.Self, shortDrafts{}
	for range 4 {
		next()
	}
	var passed int
	for range 20 {
		chunk := c.Schedule(step.Advice{Self: selfAdvice(1, 3, true)}, false).Chunks[0]
		if chunk.Offloaded() {
			passed = chunk.Passed
			c.Plan(&step.Decision{Assignments: []step.Assignment{step.SitsOut}})
			continue
		}
		c.Plan(&step.Decision{})
		c.Commit([]step.Result{{Sequence: chunk.Sequence, Sample: &step.Sample{}}})
	}
	if passed < 8 {
		t.Errorf("after 20 steps without a token, it has been passed over in %d", passed)
	}
}

func TestResidentPagesThatCouldNeverFitHoldNoNewcomerBack(t *testing.T) {
	speculation := step.Speculation{Drafters: step.Self, MaxTokens: 3}
	c := New(Config{Layout: oneGroup, MaxSeqs: 2, MaxRows: 1 << 16, Mode: ByQuota, Speculation: speculation}, []int{10, 5000})
	c.Advisor = &fixedAdvisor{}
	advice := step.Advice{Quota: step.Quota{Sequences: 1}, Self: selfAdvice(1, 3, false)}
	c.Submit(&step.Request{Prompt: distinct(c, 4096), Sink: discard}, 8192)
	for i := range 10 {
		if i == 5 {
			c.Submit(&step.Request{Prompt: distinct(c, 5), Sink: discard}, 6)
		}
		c.Schedule(advice, false)
		var results []step.Result
		for _, chunk := range c.Plan(&step.Decision{}).Chunks {
			results = append(results, step.Result{Sequence: chunk.Sequence, Sample: &step.Sample{}})
		}
		c.Commit(results)
	}
	if c.Len() != 1 {
		t.Error("a short request has not ended, though the device is empty")
	}
}

func TestAnNGramOutlastsATableThatIsNotSizedForItsLimit(t *testing.T) {
	const limit = 1 << 20
	config, rng := step.Speculation{LookupMin: 2, LookupMax: 8}, rand.New(rand.NewPCG(1, 1))
	s, n := &Sequence{prompt: 100}, newNGram(100, limit)
	if bytes := 4 * (len(n.latest) + len(n.earlier)); bytes > 64<<10 {
		t.Errorf("%d bytes for a short prompt", bytes)
	}
	for len(s.tokens) < 3*ngramSlack {
		s.tokens = append(s.tokens, rng.Int32N(50))
	}
	s.tokens = append(s.tokens, s.tokens[10_000:10_020]...)
	n.follow(s, &config, &matchRates{})
	if n.source != 10_020 {
		t.Errorf("the match ends at %d", n.source)
	}
}

func TestDraftingDoesNotAllocate(t *testing.T) {
	if race.Enabled {
		t.Skip("the audit allocates")
	}
	attended := 0
	c, next := drafting(8, selfAdvice(8, 3, false), &attended)
	allocs := testing.AllocsPerRun(1, func() {
		for i := range 200 {
			attended = i % 128
			next()
		}
	})
	if allocs != 0 || c.counts.Drafts.Drafts == 0 {
		t.Errorf("%v allocations for %d drafts", allocs, c.counts.Drafts.Drafts)
	}
}

func TestASequenceThatDraftsLeavesSnapshotsAndDoesNotAllocate(t *testing.T) {
	speculation := step.Speculation{Drafters: step.NGram, MaxTokens: 6, FixedLength: true, LookupMin: 1, LookupMax: 4}
	c := New(Config{Layout: oneGroup, States: 16, MaxSeqs: 1, MaxRows: 64, Caches: true, Speculation: speculation}, []int{100})
	c.Submit(&step.Request{Prompt: make([]step.Token, 9), Sink: discard}, 2000)
	results, samples, lengths := make([]step.Result, 1), make([]step.Sample, 7), make([]int, 1)
	allocs := testing.AllocsPerRun(1, func() {
		for range 80 {
			for _, offer := range c.Schedule(step.Advice{}, false).Offers {
				lengths[0] = offer.Tokens
			}
			c.Speculate(lengths)
			chunk := &c.Plan(&step.Decision{}).Chunks[0]
			results[0] = step.Result{Sequence: chunk.Sequence, Sample: &samples[0], Draws: samples[1:][:chunk.Drafted()]}
			c.Commit(results)
		}
	})
	s := c.queue.running[0]
	if resumable := c.states.resumable(s, s.named) * step.PageTokens; s.stored < 1050 || resumable < s.stored-draftedSnapshotTokens || allocs != 0 && !race.Enabled {
		t.Errorf("%d tokens are stored, with a snapshot at %d, and %v allocations", s.stored, resumable, allocs)
	}
}

func TestAnNGramFollowsTheLongestMatchAndLearnsFromIt(t *testing.T) {
	config, all := step.Speculation{LookupMin: 2, LookupMax: 8}, matchRates{}
	s := &Sequence{tokens: []step.Token{1, 2, 3, 4, 5, 6, 9, 2, 3, 7, 8, 1, 2, 3}, prompt: 14}
	n, draft := newNGram(s.prompt, 64), make([]step.Token, 3)
	n.follow(s, &config, &all)
	n.draft(draft, s.tokens)
	if !slices.Equal(draft, []step.Token{4, 5, 6}) {
		t.Errorf("drafted %v", draft)
	}
	s.tokens = append(s.tokens, 4, 0, 0, 0)
	n.follow(s, &config, &all)
	n.draft(draft, s.tokens)
	if !slices.Equal(draft, []step.Token{0, 0, 0}) || all[0].hits != 1 || all[1].trials != 1 || all[1].hits != 0 {
		t.Errorf("drafted %v, with rates %+v", draft, all)
	}
}

func TestASequenceFillsWholeCacheLines(t *testing.T) {
	if size := unsafe.Sizeof(Sequence{}); size != 7*64 {
		t.Errorf("%d bytes", size)
	}
}

func TestResidentPagesDoNotCountTowardARatio(t *testing.T) {
	speculation := step.Speculation{Drafters: step.Self, MaxTokens: 3, FixedLength: true, ResidentTokens: 320}
	c := New(Config{Layout: oneGroup, MaxSeqs: 16, MaxRows: 512, Ratio: 0.5, Speculation: speculation}, []int{500, 500})
	kv, rng := fakeKV{}, rand.New(rand.NewPCG(1, 1))
	for range 12 {
		c.Submit(&step.Request{Prompt: distinct(c, 300), Sink: discard}, 400)
		for range 3 {
			c.Schedule(step.Advice{Self: selfAdvice(16, 3, false)}, false)
			plan := c.Plan(&step.Decision{})
			for _, fetch := range plan.Fetches {
				kv.copy(fetch)
			}
			var results []step.Result
			for i := range plan.Chunks {
				results = append(results, runChunk(t, c, kv, nil, &plan.Chunks[i], nil, rng))
			}
			c.Commit(results)
		}
	}
	if c.placement.offloaded != 6 || len(c.self.holders) == 0 {
		t.Errorf("%d of 12 sequences are on workers, and %d draft", c.placement.offloaded, len(c.self.holders))
	}
}
