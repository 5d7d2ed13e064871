package controller

import (
	"math"
	"reflect"
	"slices"
	"testing"
	"time"

	"github.com/nearkv/nearkv/internal/step"
)

// h100Controller has about the costs of Llama-3-8B on an H100, with a 200 GB/s host behind a 25 GB/s link.
func h100Controller() *Controller { return h100WithReaders(0) }

func h100WithReaders(readers int) *Controller {
	layout, err := step.NewLayoutWithReaders(slices.Repeat([]step.Shape{{Heads: 32, KVHeads: 8, HeadDim: 128}}, 32), readers)
	if err != nil {
		panic(err)
	}
	device := []float64{
		step.DeviceToken: 4096 / 3e12, step.DevicePair: 16384 / 5e14, step.DevicePage: 131072 / 25e9, step.DeviceHandOff: 5e-6,
		step.DeviceSample: 1e-6, step.DeviceHandOffByte: 1 / 25e9, step.DeviceCopy: 1e-6,
	}
	for rows := 1.0; rows <= 2048; rows *= 2 {
		device = append(device, max(5e-3, rows*25e-6))
	}
	worker := []float64{step.WorkerCall: 5e-6, step.WorkerToken: 4096 / 200e9, step.WorkerPair: 16384 / 2e12, step.WorkerPage: 131072 / 50e9}
	c := New(&step.Setup{Layout: layout, MaxRows: 2048, StreamPages: 64, Strategy: step.Auto},
		step.Costs{Device: device, Workers: [][]float64{worker}, Links: [][]float64{{step.LinkCall: 1e-6, step.LinkByte: 1e-12}}})
	c.Expect(step.Demand{Sequences: 1, Context: 1000, Prompt: 1000, Output: 100, DeviceTokens: 32_000, WorkerTokens: []int{1 << 20}})
	return c
}

func agentTurn(output float64) step.Hit {
	return step.Hit{Tokens: 110_016, New: 1, Output: output, WorkerPages: []int{110_016 / step.PageTokens}, MayFetch: true, MayStay: true}
}

func TestAHitIsReusedInTheQuickestWay(t *testing.T) {
	c := h100Controller()
	reuse := func(h step.Hit) step.Reuse {
		best, _ := c.Reuse(h)
		return best
	}
	noRoom := agentTurn(300)
	noRoom.MayFetch = false
	if short, long, full := reuse(agentTurn(3)), reuse(agentTurn(300)), reuse(noRoom); short != step.Stay || long != step.Fetch || full != step.Stay {
		t.Errorf("a short answer: %v; a long one: %v; without room: %v", short, long, full)
	}
	c.costs.workers[0].costs[step.WorkerPage] *= 100
	if got := reuse(agentTurn(300)); got != step.Recompute {
		t.Errorf("behind a slow link: %v", got)
	}
}

func TestAMoveIsPricedByTheLayersThatStoreKV(t *testing.T) {
	all, quarter := h100Controller(), h100WithReaders(24)
	saving := func(c *Controller) float64 {
		pages := make([]step.PageID, 100)
		return c.Decide(&step.Work{Saves: []step.Move{{From: step.Span{Pages: pages}, To: step.Span{Place: 1, Pages: pages}}}}).saveSeconds
	}
	if ratio := saving(quarter) / saving(all); !(math.Abs(ratio-0.25) < 0.01) {
		t.Errorf("saving a quarter of the layers takes %.2f of the time", ratio)
	}
	for c, pays := range map[*Controller]bool{all: false, quarter: true} {
		c.costs.workers[0].costs[step.WorkerPage] *= 10
		if c.Swaps(100, 1) != pays {
			t.Errorf("with %d readers, swapping pays: %v", c.setup.Layout.Groups[0].Readers, !pays)
		}
		c.costs.workers[0].costs[step.WorkerPage] *= 6
		if got, _ := c.Reuse(agentTurn(3000)); (got == step.Fetch) != pays {
			t.Errorf("with %d readers, a hit's reuse is %v", c.setup.Layout.Groups[0].Readers, got)
		}
	}
}

func TestSavingStopsUnlessItPays(t *testing.T) {
	c := h100Controller()
	pages := step.Span{Place: 1, Pages: make([]step.PageID, 10)}
	saved := func() (n int) {
		for ; c.Saves(&step.Work{}) && n < 100_000; n += len(pages.Pages) {
			c.Observe(c.Decide(&step.Work{Saves: []step.Move{{From: step.Span{Pages: pages.Pages}, To: pages}}}), &step.Report{})
		}
		return n
	}
	first := saved()
	c.Observe(c.Decide(&step.Work{}), &step.Report{Elapsed: time.Second, Drained: true})
	soon := saved()
	_, spared := c.Reuse(agentTurn(300))
	c.Observe(c.Decide(&step.Work{SparedSeconds: spared}), &step.Report{})
	if afterHit := saved(); first < 60 || first > 200 || soon != 0 || afterHit < 110_016/step.PageTokens || afterHit == 100_000 {
		t.Errorf("saved %d pages at first, %d a second later, and %d after a hit", first, soon, afterHit)
	}
}

func TestDecidingDoesNotAllocate(t *testing.T) {
	c := h100Controller()
	demand := step.Demand{Sequences: 64, Context: 1000, Prompt: 900, Output: 200, DeviceTokens: 32_000, WorkerTokens: []int{1 << 20}}
	work, report := &step.Work{}, &step.Report{Elapsed: 10 * time.Millisecond, Workers: []step.WorkerReport{{Calls: 32, Tokens: 1e6, Attending: 20 * time.Millisecond}}}
	for i := range 64 {
		spans := []step.Span{{Place: step.Place(i % 2), Pages: make([]step.PageID, 32)}}
		work.Chunks = append(work.Chunks, step.Chunk{Position: 1000, Tokens: []step.Token{1}, Decodes: true, Spans: spans, Sampling: &step.Sampling{}})
	}
	if allocs := testing.AllocsPerRun(10, func() {
		c.Expect(demand)
		c.Observe(c.Decide(work), report)
	}); allocs != 0 {
		t.Errorf("%v allocations a step", allocs)
	}
}

func TestChoosingDraftsDoesNotAllocate(t *testing.T) {
	c := h100Controller()
	c.setup.Speculation, c.setup.MaxSampled = step.Speculation{Drafters: step.NGram | step.Self, MaxTokens: 7}, 256
	demand := step.Demand{Sequences: 4, Context: 30_000, Prompt: 30_000, Output: 200, DeviceTokens: 32_000, WorkerTokens: []int{1 << 20}}
	demand.Self = step.SelfDemand{Sequences: 4, Context: 30_000, Acceptance: 0.9}
	work := &step.Work{SpareRows: 64}
	for i := range 4 {
		spans := []step.Span{{Place: 1, Pages: make([]step.PageID, 1000)}}
		work.Chunks = append(work.Chunks, step.Chunk{Position: 30_000, Tokens: []step.Token{1}, Decodes: true, Spans: spans, Sampling: &step.Sampling{}})
		work.Offers = append(work.Offers, step.Offer{Chunk: i, Tokens: 7, Acceptance: 0.9})
	}
	var lengths []int
	allocs := testing.AllocsPerRun(10, func() {
		c.Expect(demand)
		lengths = c.Speculate(work)
	})
	if advice := c.Advice().Self; allocs != 0 || lengths[0] == 0 || advice.Length(0.9) == 0 {
		t.Errorf("%v allocations a step, for drafts of %v and the advice %+v", allocs, lengths, advice)
	}
}

func TestAQueryChangesNothing(t *testing.T) {
	offer := func() *step.Work {
		pages := make([]step.PageID, 32)
		chunk := step.Chunk{Position: 1000, Tokens: []step.Token{1}, Decodes: true, Spans: []step.Span{{Place: 1, Pages: pages}}}
		return &step.Work{Chunks: []step.Chunk{chunk}, Saves: []step.Move{{From: step.Span{Pages: pages}, To: chunk.Spans[0]}}, MissedTokens: 64}
	}
	asked, untouched, work := h100Controller(), h100Controller(), offer()
	asked.Advice()
	asked.Reuse(agentTurn(300))
	asked.Saves(work)
	asked.Decide(work)
	if _, ok := asked.Bypasses(step.Waiter{Prompt: 900, Output: 4, Worker: 1, OnDevice: 8}); !ok {
		t.Error("a short request may not bypass the queue")
	}
	asked.workspace, untouched.workspace = workspace{}, workspace{}
	if !reflect.DeepEqual(asked, untouched) || !reflect.DeepEqual(work, offer()) {
		t.Errorf("the controller has become %+v, and the work %+v", asked, work)
	}
}
