package drafter

import (
	"slices"
	"testing"
	"time"

	"github.com/nearkv/nearkv/device/cpu"
	"github.com/nearkv/nearkv/internal/host"
	"github.com/nearkv/nearkv/internal/step"
	"github.com/nearkv/nearkv/model"
	"github.com/nearkv/nearkv/model/reference"
	"github.com/nearkv/nearkv/model/testmodel"
	"github.com/nearkv/nearkv/pipeline/executor"
)

// rig is a drafter with a fixture's model, and the oracle of that model.
type rig struct {
	*Drafter
	t       *testing.T
	prompt  []step.Token
	config  *model.Config
	weights *model.Weights
}

func newRig(t *testing.T, name string, poolTokens int) *rig {
	const rows, sampled = 48, 16
	fixture := testmodel.Named(t, name)
	config, err := model.ReadConfig(fixture.Dir)
	must(t, err)
	weights, err := model.Open(fixture.Dir, config)
	must(t, err)
	described, err := model.Describe(config, step.Float32, rows, sampled)
	must(t, err)
	isa, err := host.ChooseISA()
	must(t, err)
	dev, err := cpu.Open(described, isa, host.AllowedCPUs()[:1], false)
	must(t, err)
	t.Cleanup(func() {
		must(t, dev.Close())
		must(t, weights.Close())
	})
	m, err := model.Load(t.Context(), dev, described, config, weights)
	must(t, err)
	pages := m.Layout.PoolPages(poolTokens)
	must(t, dev.NewPages(pages, 0))
	start := time.Now()
	now := func() time.Duration { return time.Since(start) }
	setup := &step.Setup{Layout: m.Layout, MaxRows: rows, MaxSampled: sampled, MaxContext: 256, HeadShare: m.HeadShare}
	d, err := New(Config{Setup: setup, Pages: pages, Vocab: config.Vocab, TargetVocab: config.Vocab}, executor.New(setup, dev, m, now), now)
	must(t, err)
	return &rig{Drafter: d, t: t, prompt: fixture.Tokens, config: config, weights: weights}
}

func (r *rig) offer(id, tokens int) step.Offer {
	return step.Offer{Proposal: &step.Proposal{
		Sequence: step.SequenceID(id), Tokens: slices.Clone(r.prompt[id:][:tokens]), Limit: 256, Sampling: &step.Sampling{TopP: 1}, Draft: make([]step.Token, step.MaxDraft),
	}}
}

// propose returns the lengths that were drafted, and checks that each token is the oracle's likeliest.
func (r *rig) propose(offers []step.Offer, lengths ...int) []int {
	r.t.Helper()
	_, err := r.Propose(offers, lengths)
	must(r.t, err)
	for i, offer := range offers {
		p := offer.Proposal
		logits := reference.Logits(r.config, r.weights, slices.Concat(p.Tokens, p.Draft[:lengths[i]]))
		for j, token := range p.Draft[:lengths[i]] {
			if row := logits[len(p.Tokens)-1+j]; !(row[token] >= slices.Max(row)-testmodel.Float32Limit) {
				r.t.Fatalf("after %d tokens of sequence %d, draft token %d is not the likeliest", len(p.Tokens), p.Sequence, j)
			}
		}
	}
	return lengths
}

func TestDraftsAreRightHoweverManyWereAccepted(t *testing.T) {
	for _, name := range []string{"llama", "gemma3"} {
		r := newRig(t, name, 512)
		offers := []step.Offer{r.offer(0, 20), r.offer(1, 9)}
		for round := range 12 {
			if got := r.propose(offers, 4, 2); !slices.Equal(got, []int{4, 2}) {
				t.Fatalf("%s drafted %v tokens in round %d", name, got, round)
			}
			if round%4 == 3 { // the step was sat out
				continue
			}
			for i, length := range []int{4, 2} {
				p, accepted := offers[i].Proposal, round%(length+1)
				p.Tokens = append(append(p.Tokens, p.Draft[:accepted]...), (p.Draft[accepted]+1)%step.Token(r.config.Vocab))
				p.Tokens = append(p.Tokens, r.prompt[:round%3]...) // steps without a draft
			}
		}
	}
}

// Each takes the pages and the memory that the one before it has left.
func TestASequenceSeesNothingOfOneThatHasEnded(t *testing.T) {
	r := newRig(t, "llama", 128)
	for id := range 4 {
		if got := r.propose([]step.Offer{r.offer(id, 30+id)}, 6); got[0] != 6 {
			t.Errorf("sequence %d drafted %d tokens", id, got[0])
		}
		r.Forget(step.SequenceID(id))
	}
}

func TestCatchingUpIsBoundedAndHoldsNoOtherDraftBack(t *testing.T) {
	r := newRig(t, "llama", 512)
	offers := []step.Offer{r.offer(0, 100), r.offer(1, 2)}
	for round, want := range [][]int{{0, 3}, {0, 3}, {3, 3}} {
		_, unread := r.Capacity(0, 100)
		if got := r.propose(offers, 3, 3); !slices.Equal(got, want) || unread != 100-46*round {
			t.Errorf("round %d: drafts of %v, after %d unread tokens", round, got, unread)
		}
	}
}

func TestASequenceThatCannotGrowLeavesItsPagesToOthers(t *testing.T) {
	r := newRig(t, "llama", 192)
	offers := []step.Offer{r.offer(0, 10), r.offer(1, 10), r.offer(2, 10)}
	if got := r.propose(offers, 2, 2, 2); !slices.Equal(got, []int{2, 2, 0}) {
		t.Errorf("drafts of %v, in a pool for two", got)
	}
	first, second := offers[0].Proposal, offers[1].Proposal
	first.Tokens, second.Tokens = r.prompt[:97], r.prompt[1:98]
	r.propose(offers[:2], 2, 2)
	if draft, _ := r.Capacity(1, 97); draft != 0 || r.kv.pool.Active() != 4 {
		t.Errorf("the second could draft %d, and %d pages are in use", draft, r.kv.pool.Active())
	}
	r.Forget(0)
	if draft, unread := r.Capacity(1, 97); draft == 0 || unread != 97 || r.kv.pool.Active() != 0 {
		t.Errorf("alone, it could draft %d after %d unread tokens, and %d pages are in use", draft, unread, r.kv.pool.Active())
	}
}

func TestDraftingDoesNotAllocate(t *testing.T) {
	r := newRig(t, "llama", 512)
	offers, lengths := []step.Offer{r.offer(0, 20)}, []int{0}
	p := offers[0].Proposal
	p.Tokens = slices.Grow(p.Tokens, p.Limit)
	request := func() {
		for p.Tokens = p.Tokens[:20]; len(p.Tokens) < 100; p.Tokens = append(append(p.Tokens, p.Draft[:3]...), 1) {
			lengths[0] = 3
			r.Costs()
			_, err := r.Propose(offers, lengths)
			must(t, err)
		}
		r.Forget(p.Sequence)
	}
	if allocations := testing.AllocsPerRun(2, request); allocations > 0 {
		t.Errorf("%v allocations for a request", allocations)
	}
}

func TestCostsFollowThePassesAndAreTriedAgain(t *testing.T) {
	c := costs{calibrated: step.ProposerCosts{Pass: 1, ReadRow: 1}, drafting: 1, reading: 1}
	for range 200 {
		c.observe([]step.Chunk{{Tokens: make([]step.Token, 1), Decodes: true}}, 3)
	}
	if got := c.forStep(); got.Pass < 2.9 || got.Pass > 3 || got.ReadRow != 1 {
		t.Errorf("after passes of 3 s: %+v", got)
	}
	for range patience {
		c.forStep()
	}
	if got := c.forStep(); got.Pass < 1.4 || got.Pass > 1.5 {
		t.Errorf("long after the last pass: %+v", got)
	}
}
