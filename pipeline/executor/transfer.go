package executor

import (
	"slices"

	"github.com/nearkv/nearkv/device"
	"github.com/nearkv/nearkv/internal/step"
)

// roundBytes is the most KV that crosses in one copy: enough for a bus to reach its speed.
const roundBytes = 8 << 20

// RoundPages returns the most pages of one layer that cross at a time. A larger stream buffer is of no use.
func (e *Executor) RoundPages() int {
	return min(max(1, roundBytes/(2*e.setup.Layout.Max((*step.Shape).PageElems))), 1024)
}

// CarveStreamBuffer takes the stream buffer out of a device's pool. The buffer has one plane,
// so a page of the pool makes room for as many of its pages as the pool has planes.
func (e *Executor) CarveStreamBuffer(pages int) (left, streamPages int) {
	const share = 32 // of the pool, at most, beyond its first page
	planes := e.setup.Layout.Planes
	taken := min(pages-len(e.setup.Layout.Groups), max(1, pages/share), (e.RoundPages()+planes-1)/planes)
	return pages - taken, min(taken*planes, e.RoundPages())
}

// transfers moves pages between the workers and the device, for saves, moves and
// streamed chunks alike. A step's work is cut into rounds, which every layer of their cache group repeats.
// Turn n of the step uses half n%2 of its worker's staging, so while the device works on
// one turn, the next is being fetched and the last is being stored.
//
// Saves come first, and run a layer ahead of the rest, whose rows may write to the same pages. With several
// groups, a page's next owner may have any layer in any plane, so all saves end before the first layer.
// Fetches of resident pages follow them, and are a layer ahead too, since rows are then stored in those.
//
// A layer that stores no KV has only streamed rounds. They fetch every page, with what its source stored in this step.
type transfers struct {
	executor *Executor
	main     *subBatch
	rounds   []*round // the first count are in use
	count    int
	turns    []turn
	ends     []int // [layer+1]: how many turns have been queued once that layer has attended

	// Tasks run in order, so each kind knows its turn by counting.
	fetch, fetched, store, stored func()
	progress                      progress
	fetches, stores               [2]request // under way, for each half
}

// progress counts the turns that each kind of task has been through.
type progress struct{ fetch, fetched, store, stored int }

// turn is a round in one layer.
type turn struct {
	*round
	layer int
	copies
}

// copies is the pages that a turn fetches from its worker, and those that it stores there.
type copies struct {
	fetchFrom, fetchTo []step.PageID
	storeFrom, storeTo []step.PageID
	partial            []device.PartialPage // among those that are stored
}

// round is some pages of one worker, and the device's pages that stand for them.
type round struct {
	*remote
	group    int32
	copies        // for a layer that stores KV
	buffered bool // the device's pages are in the stream buffer

	// A streamed round has its pages in the stream buffer, and the rows attend to them there.
	batch      step.Batch
	batchIndex int
	pages      []step.PageID // of the stream buffer; backs the queries' spans
	origins    []step.PageID // of those, on the worker
	spans      []step.Span
	rows       []int32
}

func (t *transfers) init(e *Executor) {
	t.executor = e
	t.fetch, t.fetched, t.store, t.stored = t.startFetch, t.awaitFetch, t.startStore, t.awaitStore
}

func (t *transfers) newRound(place step.Place, group int32, streamed bool) *round {
	if t.count == len(t.rounds) {
		t.rounds = append(t.rounds, &round{})
	}
	r := t.rounds[t.count]
	t.count++
	*r = round{
		remote: t.executor.remotes[place-1], group: group, buffered: streamed,
		copies: copies{r.fetchFrom[:0], r.fetchTo[:0], r.storeFrom[:0], r.storeTo[:0], r.partial[:0]},
		batch:  step.Batch{Streamed: streamed, Tokens: t.main.batch.Tokens, Positions: t.main.batch.Positions, Queries: r.batch.Queries[:0]},
		pages:  r.pages[:0], origins: r.origins[:0], spans: r.spans[:0], rows: r.rows[:0],
	}
	return r
}

// begin cuts a plan into rounds, starts the first fetches, and saves the first layer.
func (t *transfers) begin(plan *step.Plan, main *subBatch) {
	t.main = main
	t.count = 0
	t.progress = progress{}
	t.addMoves(plan.Saves)
	saves := t.count
	t.addMoves(plan.Fetches)
	early := t.count
	for place := range t.executor.remotes {
		for group := range t.executor.setup.Layout.Groups {
			t.addStreams(step.Place(place+1), group)
		}
	}
	for i, r := range t.rounds[early:t.count] {
		r.batchIndex = step.SubBatches + i
		t.executor.device.Begin(r.batchIndex, &r.batch)
	}
	t.addMoves(plan.Moves)
	t.order(t.rounds[:saves], t.rounds[saves:early], t.rounds[early:t.count])
	for range min(2, len(t.turns)) {
		t.executor.then(t.fetch)
	}
	t.queue(0, t.ends[0])
}

// order lists the step's turns.
func (t *transfers) order(saves, fetches, others []*round) {
	layout := t.executor.setup.Layout
	add := func(rounds []*round, layer int) {
		for _, r := range rounds {
			switch {
			case layer >= layout.Layers() || int(r.group) != layout.GroupOf(layer):
			case layout.Stores(layer):
				t.turns = append(t.turns, turn{r, layer, r.copies})
			case r.batch.Streamed:
				t.flushStores(r, layer)
				t.turns = append(t.turns, turn{r, layer, copies{fetchFrom: r.origins, fetchTo: r.pages}})
			}
		}
	}
	ahead := 1
	if len(layout.Groups) > 1 {
		ahead = layout.Layers()
	}
	t.turns = t.turns[:0]
	for layer := range ahead {
		add(saves, layer)
	}
	add(fetches, 0)
	t.ends = append(t.ends[:0], len(t.turns))
	for layer := range layout.Layers() {
		add(others, layer)
		add(saves, layer+ahead)
		add(fetches, layer+1)
		t.ends = append(t.ends, len(t.turns))
	}
}

// flushStores adds empty turns until the next turn's fetch, which is requested two turns ahead, follows every store.
func (t *transfers) flushStores(r *round, layer int) {
	stores := func(earlier turn) bool { return len(earlier.storeTo) > 0 }
	for slices.ContainsFunc(t.turns[max(0, len(t.turns)-2):], stores) {
		t.turns = append(t.turns, turn{round: t.newRound(step.Place(r.index+1), r.group, false), layer: layer})
	}
}

func (t *transfers) addMoves(moves []step.Move) {
	for _, move := range moves {
		most, relayed := t.executor.RoundPages(), move.From.Place != step.Device && move.To.Place != step.Device
		if relayed { // one round fetches to the stream buffer, and the next stores from there
			most = t.executor.setup.StreamPages
		}
		for first := 0; first < len(move.From.Pages); first += most {
			end := min(first+most, len(move.From.Pages))
			from, to := move.From.Pages[first:end], move.To.Pages[first:end]
			onDevice := func(list, pages []step.PageID) []step.PageID {
				if relayed {
					return appendRange(list, 0, len(pages))
				}
				return append(list, pages...)
			}
			if move.From.Place != step.Device {
				r := t.newRound(move.From.Place, move.From.Group, false)
				r.fetchFrom = append(r.fetchFrom, from...)
				r.fetchTo = onDevice(r.fetchTo, to)
				r.buffered = relayed
			}
			if move.To.Place != step.Device {
				r := t.newRound(move.To.Place, move.From.Group, false)
				r.storeFrom = onDevice(r.storeFrom, from)
				r.storeTo = append(r.storeTo, to...)
				r.buffered = relayed
				if end == len(move.From.Pages) && move.Void > 0 {
					r.addPartial(step.PageTokens - move.Void)
				}
			}
		}
	}
}

// addStreams packs the streamed chunks' pages on one worker, in one group, into rounds that fill the stream buffer.
func (t *transfers) addStreams(place step.Place, group int) {
	var r *round
	for _, i := range t.main.streamed {
		chunk, row := t.main.chunks[i], t.main.batch.Queries[i].Row
		for _, span := range step.InGroup(chunk.Spans, group) {
			if span.Place != place {
				continue
			}
			end := min(span.End(), chunk.Position+len(chunk.Tokens))
			for j, position := 0, span.First; position < end; j, position = j+1, position+step.PageTokens {
				if r == nil || len(r.pages) == t.executor.setup.StreamPages {
					r = t.newRound(place, span.Group, true)
				}
				r.addPage(chunk, row, position, span.Pages[j])
			}
		}
	}
}

// addPage puts a worker's page in the stream buffer. It is fetched if it has stored tokens, and stored if it gains some.
func (r *round) addPage(chunk *step.Chunk, row, position int, page step.PageID) {
	buffered, queries := step.PageID(len(r.pages)), &r.batch.Queries
	if len(*queries) == 0 || (*queries)[len(*queries)-1].Row != row {
		*queries = append(*queries, step.Query{Row: row, Rows: len(chunk.Tokens), Position: chunk.Position})
		r.rows = appendRange(r.rows, row, len(chunk.Tokens))
	}
	query := &(*queries)[len(*queries)-1]
	spans := len(query.Spans)
	if spans == 0 || query.Spans[spans-1].End() != position {
		r.spans = append(r.spans, step.Span{Group: r.group, First: position})
		spans++
	}
	r.pages, r.origins = append(r.pages, buffered), append(r.origins, page)
	last := &r.spans[len(r.spans)-1]
	last.Pages = r.pages[len(r.pages)-len(last.Pages)-1:]
	query.Spans = r.spans[len(r.spans)-spans:]
	if position < chunk.Position {
		r.fetchFrom = append(r.fetchFrom, page)
		r.fetchTo = append(r.fetchTo, buffered)
	}
	if position+step.PageTokens > chunk.Position {
		r.storeFrom = append(r.storeFrom, buffered)
		r.storeTo = append(r.storeTo, page)
		if tokens := chunk.Position + len(chunk.Tokens) - position; tokens < step.PageTokens {
			r.addPartial(tokens)
		}
	}
}

// addPartial notes that the last page to be stored has KV for only so many tokens. An int8
// worker would otherwise fit its scales to what the page's last owner left in it.
func (r *round) addPartial(tokens int) {
	if r.executor.setup.WorkerFormat == step.KVInt8 {
		r.partial = append(r.partial, device.PartialPage{Index: len(r.storeTo) - 1, Tokens: tokens})
	}
}

// run queues one layer's turns. The first sub-batch has attended over the device's own spans.
func (t *transfers) run(layer int) { t.queue(t.ends[layer], t.ends[layer+1]) }

// queue queues the step's turns from first up to end.
func (t *transfers) queue(first, end int) {
	queue, main := t.executor.device, t.main
	for n := first; n < end; n++ {
		r := t.turns[n]
		t.executor.await(t.fetched)
		queue.WritePages(r.in[n%2], device.Pages{Layer: r.layer, IDs: r.fetchTo, Buffered: r.buffered})
		if n+2 < len(t.turns) {
			t.executor.then(t.fetch)
		}
		if r.batch.Streamed {
			queue.Use(r.batchIndex)
			queue.Store(main.QKV, r.layer, device.HeadNorms{})
			queue.Attend(main.Spare, main.QKV, r.layer)
			queue.Fold(main.Attended, main.Spare, r.layer, r.rows)
		}
		if n >= 2 {
			t.executor.await(t.stored)
		}
		queue.ReadPages(r.out[n%2], device.Pages{Layer: r.layer, IDs: r.storeFrom, Buffered: r.buffered, Partial: r.partial})
		t.executor.then(t.store)
	}
}

// end waits for the last stores.
func (t *transfers) end() {
	for range min(2, len(t.turns)) {
		t.executor.await(t.stored)
	}
}

// next returns the turn and the half that a kind of task has come to, and counts it.
func (t *transfers) next(count *int) (r turn, half int) {
	n := *count
	*count++
	return t.turns[n], n % 2
}

func (r *round) shape() *step.Shape { return &r.executor.setup.Layout.Groups[r.group].Shape }

func (r *round) elems(pages []step.PageID) int { return len(pages) * r.shape().PageElems() }

func (t *transfers) startFetch() {
	r, half := t.next(&t.progress.fetch)
	if len(r.fetchFrom) > 0 {
		at := t.executor.now()
		t.fetches[half] = r.release(r.ReadPages(r.layer, r.fetchFrom, r.in[half][:r.elems(r.fetchFrom)]), at)
	}
}

func (t *transfers) awaitFetch() {
	r, half := t.next(&t.progress.fetched)
	r.await(t.fetches[half], r.fetchFrom)
}

func (t *transfers) startStore() {
	r, half := t.next(&t.progress.store)
	if len(r.storeTo) > 0 {
		at := t.executor.now()
		t.stores[half] = r.release(r.WritePages(r.layer, r.storeTo, r.out[half][:r.elems(r.storeTo)]), at)
	}
}

func (t *transfers) awaitStore() {
	r, half := t.next(&t.progress.stored)
	r.await(t.stores[half], r.storeTo)
}

func (r *round) await(sent request, pages []step.PageID) {
	if len(pages) > 0 {
		r.wait(call{request: sent, bytes: 2 * r.elems(pages)})
		r.report().Pages += len(pages)
	}
}
