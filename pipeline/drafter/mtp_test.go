package drafter

import (
	"fmt"
	"os"
	"slices"
	"testing"
	"time"

	"go.uber.org/zap"

	"github.com/nearkv/nearkv/device/backend"
	"github.com/nearkv/nearkv/internal/race"
	"github.com/nearkv/nearkv/internal/step"
	"github.com/nearkv/nearkv/model"
	"github.com/nearkv/nearkv/model/testmodel"
	"github.com/nearkv/nearkv/pipeline/executor"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// mtpRig is a model with its head: on the CUDA device if a driver is named, and otherwise on the CPU.
type mtpRig struct {
	*MTP
	executor *executor.Executor
	limit    float64
	plan     step.Plan
}

var greedy = step.Sampling{TopP: 1, Logprobs: true, TopLogprobs: 5}

func newMTPRig(t *testing.T, dir string, pages int) *mtpRig {
	const rows, sequences, streamPages = 128, 2, 1
	options, dtype, limit := backend.Options{Device: "cpu", Log: zap.NewNop()}, step.Float32, testmodel.Float32Limit
	if os.Getenv("NEARKV_LIBCUDA") != "" {
		options.Device, dtype, limit = "cuda", step.Float16, 0.1
	}
	config, err := model.ReadConfig(dir)
	must(t, err)
	config, err = config.WithMTP()
	must(t, err)
	weights, err := model.Open(dir, config)
	must(t, err)
	defer func() { must(t, weights.Close()) }()
	described, err := model.Describe(config, dtype, rows, 8)
	must(t, err)
	described.Encodings = weights.Encodings()
	b, err := backend.Choose(options)
	must(t, err)
	t.Cleanup(func() { must(t, b.Close()) })
	dev, err := b.Open(described, 0)
	must(t, err)
	m, err := model.Load(t.Context(), dev, described, config, weights)
	must(t, err)
	now := func() time.Duration { return 0 }
	head, err := NewMTP(m, dev, sequences, 3, now)
	must(t, err)
	must(t, dev.NewStates(sequences))
	must(t, dev.NewPages(4*sequences, streamPages+pages))
	setup := &step.Setup{Layout: m.Layout, MaxRows: rows, MaxSampled: 8, MaxContext: 128, StreamPages: streamPages}
	must(t, head.Start(MTPConfig{Setup: setup, Sequences: sequences, Pages: pages}))
	r := &mtpRig{MTP: head, executor: executor.New(setup, dev, m, now), limit: limit}
	r.executor.Lead(head)
	return r
}

var mtpSpans = [][]step.Span{{{Pages: []step.PageID{0, 1, 2, 3}}}, {{Pages: []step.PageID{4, 5, 6, 7}}}}

// add puts a sequence's tokens from a position on in the next step.
func (r *mtpRig) add(id int, tokens []step.Token, from int) {
	state := step.StateID(1 + id)
	r.plan.Chunks = append(r.plan.Chunks, step.Chunk{
		Sequence: step.SequenceID(id), Position: from, Tokens: tokens[from:], Spans: mtpSpans[id], Sampling: &greedy, MayDraft: true,
		States: step.States{From: state * step.StateID(min(from, 1)), To: state},
	})
}

func (r *mtpRig) step(t *testing.T) {
	_, err := r.executor.Run(&r.plan)
	must(t, err)
	r.plan.Chunks = r.plan.Chunks[:0]
}

func offerFor(id int, tokens []step.Token) step.Offer {
	return step.Offer{Proposal: &step.Proposal{Sequence: step.SequenceID(id), Tokens: tokens, Sampling: &greedy, Draft: make([]step.Token, 3)}}
}

// The first sequence is a token ahead and has the shorter draft, so the second changes rows between passes.
func TestMTPLogitsAreThoseOfPyTorch(t *testing.T) {
	for _, c := range [][2]string{{"qwen3.5"}, {"qwen3.5-moe"}, {"qwen3.5-moe", "../../model/gguf/testdata/qwen3.5-mtp.gguf"}} {
		t.Run(fmt.Sprint(c), func(t *testing.T) {
			f := testmodel.WithMTP(t, c[0])
			if c[1] != "" {
				f.Dir = c[1]
			}
			r, tokens, prompt := newMTPRig(t, f.Dir, 8), slices.Concat(f.Prompt, f.Answer), len(f.Prompt)
			r.add(0, tokens[:prompt], 0)
			r.add(1, tokens[:33], 0)
			r.step(t)
			for i, from := 0, 33; i < 20; i, from = i+1, prompt+i {
				r.add(0, tokens[:prompt+i+1], prompt+i)
				r.add(1, tokens[:prompt+i], from)
				r.step(t)
				length := 1 + i%3
				_, err := r.Propose([]step.Offer{offerFor(0, tokens[:prompt+i+2]), offerFor(1, tokens[:prompt+i+1])}, []int{1, length})
				must(t, err)
				last := r.rows.Samples[len(r.rows.Samples)-1]
				testmodel.CheckSample(t, &last, f.Drafts[i][length-1], r.limit)
				if length == 1 {
					testmodel.CheckSample(t, &r.rows.Samples[0], f.Drafts[i+1][0], r.limit)
				}
			}
		})
	}
}

// With three pages, a head whose sequence has reached its fourth sees what one sees that started at the second.
func TestMTPKeepsTheRecentPagesAndDoesNotAllocate(t *testing.T) {
	f := testmodel.WithMTP(t, "qwen3.5")
	tokens := slices.Concat(f.Prompt, f.Answer, f.Prompt)[:110]
	var samples []step.Sample
	for _, c := range []struct {
		pages int
		hit   bool
	}{{3, false}, {8, true}, {8, false}} {
		r := newMTPRig(t, f.Dir, c.pages)
		r.add(0, tokens[:step.PageTokens], 0)
		r.plan.Chunks[0].MayDraft = !c.hit // the head sees nothing of a hit in the prefix cache
		r.step(t)
		r.add(0, tokens[:70], step.PageTokens)
		r.step(t)
		offers, lengths, next := []step.Offer{offerFor(0, nil)}, []int{3}, 70
		allocs := testing.AllocsPerRun(35, func() {
			r.add(0, tokens[:next+1], next)
			r.step(t)
			next++
			offers[0].Proposal.Tokens = tokens[:next+1]
			_, err := r.Propose(offers, lengths)
			must(t, err)
		})
		if allocs != 0 && !race.Enabled && os.Getenv("NEARKV_LIBCUDA") == "" {
			t.Errorf("%v allocations", allocs)
		}
		samples = append(samples, r.rows.Samples[0])
	}
	if samples[0] != samples[1] || samples[0] == samples[2] {
		t.Errorf("with few pages, after a hit and with all pages: %+v", samples)
	}
}
