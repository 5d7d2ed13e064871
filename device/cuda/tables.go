package cuda

import (
	"slices"
	"unsafe"

	"github.com/nearkv/nearkv/device/cuda/driver"
	"github.com/nearkv/nearkv/internal/step"
)

const (
	maxGraphRows = 256 // beyond it, launches are a small part of a step
	// tableBytesPerRow is room for a long context and a mask, so that tables rarely move and graphs stay of use.
	tableBytesPerRow = 64 << 10
	tableAlignment   = 16
)

// bucketOf returns the rows that a decode step is padded to. It never passes the
// next multiple of padding, so every buffer has room.
func bucketOf(rows int) int {
	switch {
	case rows <= 2:
		return rows
	case rows <= 4:
		return 4
	case rows <= 32:
		return roundUp(rows, 8)
	case rows <= 128:
		return roundUp(rows, 16)
	}
	return roundUp(rows, 32)
}

// batchState is a batch, and the tables that are all that kernels know of it.
//
// The tables go to the device in one copy. In a padded batch, where the first of them lie depends only on the bucket.
// Pages, edits and masks, whose numbers vary, come last, and the others index them from where that part begins.
type batchState struct {
	*step.Batch
	padded bool // it is a decode step, whose launches repeat

	at       driver.Ptr // room for the tables
	capacity int

	sampled, draws, variable, drawn driver.Ptr
	angles                          []driver.Ptr // [rope]; the device fills these
	groups                          []groupTables

	// These keep their memory from step to step.
	rowList     []row
	sampledList []int32
	drawList    []draw
	editList    []edit
	maskList    []uint32
}

// groupTables is what the layers of one cache group know of a batch.
type groupTables struct {
	rows, counts, attend, combine driver.Ptr

	split splitter
}

func (d *Device) newBatch() *batchState {
	t := &batchState{angles: make([]driver.Ptr, len(d.ropes))}
	for i := range d.config.Layout.Groups {
		t.groups = append(t.groups, groupTables{split: newSplitter(d.config.Layout, i, d.gpu.SMs)})
	}
	return t
}

// tables returns what a layer knows of the batch in use.
func (d *Device) tables(layer int) *groupTables {
	return &d.batch.groups[d.config.Layout.GroupOf(layer)]
}

// allocateSubBatch gives a batch that is not streamed the memory that its kernels write.
func (d *Device) allocateSubBatch(index int) (err error) {
	t := d.newBatch()
	d.batches = append(d.batches, t)
	t.drawn = d.drawn + driver.Ptr(d.drawnIndex(index, 0)*drawnBytes)
	for i, rope := range d.ropes {
		t.angles[i], err = d.gpu.Alloc(int64(roundUp(d.config.MaxRows, padding) * 2 * len(rope.InvFreq) * 4))
		if err != nil {
			return err
		}
	}
	d.reserve(t, min(d.config.MaxSampled, maxGraphRows)*tableBytesPerRow)
	return d.err
}

// reserve gives a batch's tables room for so many bytes.
func (d *Device) reserve(t *batchState, bytes int) {
	if t.at != 0 {
		d.flush()
		d.gpu.WaitStream(d.compute)
		d.gpu.Free(t.at)
	}
	at, err := d.gpu.Alloc(int64(bytes))
	if err != nil {
		d.err = err
	}
	t.at, t.capacity = at, bytes
}

// Begin implements device.Queue.
func (d *Device) Begin(i int, batch *step.Batch) {
	d.gpu.Enter()
	defer d.gpu.Leave()
	for len(d.batches) <= i {
		d.batches = append(d.batches, d.newBatch())
	}
	t, rows := d.batches[i], len(batch.Tokens)
	t.Batch = batch
	t.padded = !d.options.Eager && !batch.Streamed && len(batch.Sampled) == rows && rows <= maxGraphRows
	d.Use(i)
	t.listDraws(batch, d.padRows(len(batch.Sampled)), d.config.Vocab)
	for group := range t.groups {
		t.groups[group].split.build(batch.Queries)
	}
	d.listVariable(t)
	d.listFixed(t)
	if size := len(d.fixed) + len(d.variable); size > t.capacity {
		d.reserve(t, 2*size)
		d.listFixed(t)
	}
	d.fixed = append(d.fixed, d.variable...)
	d.upload(t.at, d.fixed)
}

// listVariable lays out the tables whose lengths vary, and has the others index them there.
func (d *Device) listVariable(t *batchState) {
	d.variable = d.variable[:0]
	for group := range t.groups {
		split := &t.groups[group].split
		first := appendIndexed(&d.variable, split.pages)
		for i := range split.attend {
			split.attend[i].First += first
		}
	}
	edits, masks := appendIndexed(&d.variable, t.editList), appendIndexed(&d.variable, t.maskList)
	for i := range t.drawList {
		entry := &t.drawList[i]
		entry.Edit += edits
		if entry.Mask >= 0 {
			entry.Mask += masks
		}
	}
}

// appendIndexed appends entries, and returns the index of the first, if all of the bytes were such entries.
func appendIndexed[T any](bytes *[]byte, entries []T) int32 {
	size := int(unsafe.Sizeof(entries[0]))
	first := ceilDiv(len(*bytes), size)
	*bytes = append(grow(*bytes, first*size), asBytes(entries)...)
	return int32(first)
}

// grow returns bytes at a length that is no shorter. What it adds may hold anything.
func grow(bytes []byte, length int) []byte { return slices.Grow(bytes, length-len(bytes))[:length] }

// listFixed lays out the other tables, and notes where they will be.
func (d *Device) listFixed(t *batchState) {
	d.fixed = d.fixed[:0]
	place := func(entries []byte, room int) driver.Ptr {
		start := len(d.fixed)
		d.fixed = grow(append(d.fixed, entries...), roundUp(start+max(room, len(entries)), tableAlignment))
		return t.at + driver.Ptr(start)
	}
	rows := d.padRows(len(t.Tokens))
	for group := range t.groups {
		g := &t.groups[group]
		t.listRows(t.Batch, group, rows)
		for _, feed := range t.Feeds {
			t.rowList[feed.Row].Token = ^int32(d.drawnIndex(int(feed.Batch), int(feed.Sampled)))
		}
		var attend, combine int
		if t.padded {
			attend, combine = g.split.bounds(rows)
		}
		counts := [1]tileCounts{{Attend: int32(len(g.split.attend)), Combine: int32(len(g.split.combine))}}
		g.rows, g.counts = place(asBytes(t.rowList), 0), place(asBytes(counts[:]), 0)
		g.attend = place(asBytes(g.split.attend), attend*int(unsafe.Sizeof(tile{})))
		g.combine = place(asBytes(g.split.combine), combine*int(unsafe.Sizeof(tile{})))
	}
	t.sampled, t.draws = place(asBytes(t.sampledList), 0), place(asBytes(t.drawList), 0)
	t.variable = place(nil, 0)
}

// Use implements device.Queue.
func (d *Device) Use(i int) { d.batch = d.batches[i] }

// padRows returns the rows that a kernel covers: in a padded batch, all of the bucket.
func (d *Device) padRows(rows int) int {
	if d.batch.padded {
		return bucketOf(rows)
	}
	return rows
}

func (t *batchState) listRows(batch *step.Batch, group, bucket int) {
	t.rowList = t.rowList[:0]
	for i, token := range batch.Tokens {
		t.rowList = append(t.rowList, row{Token: token, Position: batch.Positions[i], Page: -1})
	}
	for len(t.rowList) < bucket {
		t.rowList = append(t.rowList, row{Page: -1})
	}
	for _, q := range batch.Queries {
		for _, span := range step.InGroup(q.Stores(), group) {
			for position := max(q.Position, span.First); position < min(q.Position+q.Rows, span.End()); position++ {
				t.rowList[q.Row+position-q.Position].Page = int32(span.Pages[(position-span.First)/step.PageTokens])
			}
		}
	}
}

func (t *batchState) listDraws(batch *step.Batch, bucket, vocab int) {
	t.sampledList = append(t.sampledList[:0], batch.Sampled...)
	t.drawList, t.editList, t.maskList = t.drawList[:0], t.editList[:0], t.maskList[:0]
	for i := range batch.Sampling {
		s := &batch.Sampling[i]
		entry := draw{
			Seed: s.Seed, Temperature: s.Temperature, MinP: s.MinP, TopP: s.TopP, TopK: s.TopK, Position: batch.Positions[batch.Sampled[i]],
			Mask: -1, Edit: int32(len(t.editList)), Edits: int32(len(s.Edits)),
		}
		if s.Logprobs {
			entry.TopLogprobs = min(s.TopLogprobs, int32(vocab))
		}
		if s.Allowed != nil {
			entry.Mask = int32(len(t.maskList))
			t.maskList = append(t.maskList, s.Allowed[:ceilDiv(vocab, 32)]...)
		}
		t.drawList = append(t.drawList, entry)
		t.editList = append(t.editList, s.Edits...)
	}
	for len(t.drawList) < bucket {
		t.drawList = append(t.drawList, draw{Mask: -1})
		t.sampledList = append(t.sampledList, 0)
	}
}
