package cpu

import (
	"slices"

	"github.com/nearkv/nearkv/device"
	"github.com/nearkv/nearkv/internal/host"
	"github.com/nearkv/nearkv/internal/step"
	"github.com/nearkv/nearkv/kernels"
	"github.com/nearkv/nearkv/kernels/attend"
)

const (
	// A task should outweigh the cost of claiming it and of moving its rows between cores.
	minTaskElems = 8 << 10
	// A product's task keeps its weights in L2 while every row passes over them.
	maxTaskWeightBytes = 256 << 10
	tasksPerThread     = 4
	// With few rows, a product reads its weights once, and nothing has prefetched the start of a task's.
	maxStreamingRows      = 32
	maxStreamingTaskBytes = 2 << 20
)

// op is a queued operation. Its units, rows or panels, are divided evenly among
// its tasks. run is a plain function, so queueing allocates nothing.
type op struct {
	run          func(d *Device, o *op, from, to, thread int)
	units, tasks int

	dst, src   step.Rows
	other      step.Rows // a second source
	rows       int
	narrow     int // the columns of dst, if it is narrow
	indices    []int32
	packed     []uint16
	pages      []step.PageID
	partial    []device.PartialPage
	tables     [2]matrix
	part       *part
	vectors    [3][]float32
	flag       bool
	activation device.Activation
	factor     float32
	call       attend.Call
	mix        mixCall
	delta      deltaCall
	shape      *step.Shape
	rope       *step.Rope
	batch      *batchState
	task       func()
}

func (d *Device) run(o *op, task, thread int) {
	o.run(d, o, task*o.units/o.tasks, (task+1)*o.units/o.tasks, thread)
}

func (d *Device) submit(o op, units, tasks int) {
	o.units = units
	o.tasks = min(units, tasks)
	o.batch = d.batch
	d.team.Submit(o, o.tasks)
}

// eachRow queues an operation whose units are rows.
func (d *Device) eachRow(o op, rows int) {
	d.submit(o, rows, min(ceilDiv(rows*max(o.dst.Cols, o.narrow), minTaskElems), d.team.Threads()*tasksPerThread))
}

// Begin implements device.Queue.
func (d *Device) Begin(i int, batch *step.Batch) {
	for len(d.batches) <= i {
		d.batches = append(d.batches, &batchState{attention: attend.NewRunner(d.set, d.config.Layout, d.arena, d.team.Threads()), angles: make([]step.Rows, len(d.ropes))})
	}
	d.Use(i)
	d.batch.Batch = batch
	d.batch.attention.Plan(batch.Queries)
	if batch.Streamed {
		return
	}
	for i, rope := range d.ropes {
		table, cols := &d.batch.angles[i], 2*len(rope.InvFreq)
		size := len(batch.Positions) * cols
		*table = step.Packed(slices.Grow(table.Data[:0], size)[:size], cols)
		d.eachRow(op{run: angles, dst: *table, rope: rope}, len(batch.Positions))
	}
}

// Use implements device.Queue.
func (d *Device) Use(i int) { d.batch = d.batches[i] }

// Embed implements device.Queue.
func (d *Device) Embed(dst device.Buffer, tokens, positions device.Matrix) {
	d.eachRow(op{run: embed, dst: d.buffers[dst.ID], tables: [2]matrix{d.matrices[tokens], d.matrices[positions]}}, dst.Rows)
}

// Scale implements device.Queue.
func (d *Device) Scale(rows device.Buffer, factor float32) {
	d.eachRow(op{run: scaleRows, dst: d.buffers[rows.ID], factor: factor}, rows.Rows)
}

// SoftCap implements device.Queue.
func (d *Device) SoftCap(rows device.Buffer, limit float32) {
	d.eachRow(op{run: softCap, dst: d.buffers[rows.ID], factor: limit}, rows.Rows)
}

// Assign implements device.Queue.
func (d *Device) Assign(dst, src device.Buffer) {
	d.eachRow(op{run: assign, dst: d.buffers[dst.ID], narrow: d.narrow[dst.ID], src: d.buffers[src.ID]}, dst.Rows)
}

// NormValues implements device.Queue.
func (d *Device) NormValues(dst, src device.Buffer, weight device.Vector, add bool) {
	o := op{run: norm, dst: d.buffers[dst.ID], src: d.buffers[src.ID], vectors: [3][]float32{d.vectors[weight]}}
	if add {
		o.run = addNorm
	}
	d.eachRow(o, dst.Rows)
}

// Norm implements device.Queue.
func (d *Device) Norm(dst, src device.Buffer, n device.Norm) {
	vectors := [3][]float32{d.vectors[n.Weight], d.vectors[n.Bias]}
	d.eachRow(op{run: norm, dst: d.buffers[dst.ID], narrow: d.narrow[dst.ID], src: d.buffers[src.ID], vectors: vectors}, dst.Rows)
}

// MatMul implements device.Queue.
func (d *Device) MatMul(dst, src device.Buffer, linear device.Linear, add bool) {
	var prepared *kernels.Packed // the part that d.prepared is for
	m := d.matrices[linear.Weight]
	for i := range m {
		p := &m[i]
		o := op{dst: d.buffers[dst.ID], src: d.buffers[src.ID], rows: dst.Rows, flag: add, part: p}
		o.dst.Data = o.dst.Data[p.first:]
		if linear.Bias != 0 {
			o.vectors[0] = d.vectors[linear.Bias][p.first:]
		}
		if p.packed == nil {
			d.multiplyWeights(o, d.narrow[src.ID] > 0)
			continue
		}
		if prepared == nil || !prepared.SharesInput(p.packed, dst.Rows) {
			prepared = p.packed
			d.eachRow(op{run: prepare, dst: o.src, rows: dst.Rows, part: p}, dst.Rows)
		}
		o.run = matMulPacked
		d.eachPanel(o, p.packed.Panels(), p.packed.PanelBytes())
	}
}

// multiplyWeights queues the product of a part that is not quantised.
func (d *Device) multiplyWeights(o op, srcIsNarrow bool) {
	weights := o.part.weights
	if d.set.Narrows(d.config.DType) && !srcIsNarrow {
		_, inputs := weights.Shape()
		d.eachRow(op{run: narrow, dst: d.narrowed, narrow: inputs, src: o.src}, o.rows)
		o.src = d.narrowed
	}
	if !o.part.ragged {
		o.run = matMul
		d.eachPanel(o, weights.Panels(), weights.PanelBytes())
		return
	}
	d.eachPanel(op{run: matMul, dst: d.ragged, src: o.src, rows: o.rows, part: o.part}, weights.Panels(), weights.PanelBytes())
	o.run, o.src = placeRagged, d.ragged
	d.eachRow(o, o.rows)
}

// eachPanel queues a product.
func (d *Device) eachPanel(o op, panels, panelBytes int) {
	threads, size := d.team.Threads(), panels*panelBytes
	rounds := max(tasksPerThread, ceilDiv(size, threads*maxTaskWeightBytes))
	if o.rows <= maxStreamingRows {
		rounds = ceilDiv(size, threads*maxStreamingTaskBytes)
	}
	d.submit(o, panels, threads*rounds)
}

// Store implements device.Queue.
func (d *Device) Store(qkv device.Buffer, layer int, norms device.HeadNorms) {
	if rope := d.ropeOf[layer]; rope >= 0 && !d.batch.Streamed {
		d.eachRow(op{
			run: rotate, dst: d.buffers[qkv.ID], src: d.batch.angles[rope], shape: d.config.Layout.Shape(layer), rope: d.ropes[rope],
			vectors: [3][]float32{d.vectors[norms.Q], d.vectors[norms.K], d.vectors[norms.V]}, flag: norms.KeysAsValues,
		}, qkv.Rows)
	}
	if d.config.KVScales != nil && !d.batch.Streamed {
		d.scale(scaleQKV, qkv, layer)
	}
	d.attend(attend.Call{Phase: attend.Append, Layer: layer, QKV: d.buffers[qkv.ID]})
}

// FinishAttention implements device.Queue.
func (d *Device) FinishAttention(out device.Buffer, layer int, sinks device.Vector) {
	if d.config.KVScales != nil {
		d.scale(unscale, out, layer)
	}
	if sinks != 0 {
		d.eachRow(op{run: addSinks, dst: d.buffers[out.ID], shape: d.config.Layout.Shape(layer), vectors: [3][]float32{d.vectors[sinks]}}, out.Rows)
	}
}

func (d *Device) scale(run func(d *Device, o *op, from, to, thread int), rows device.Buffer, layer int) {
	scales := d.config.KVScales[layer]
	d.eachRow(op{run: run, dst: d.buffers[rows.ID], shape: d.config.Layout.Shape(layer), vectors: [3][]float32{scales.Key, scales.Value}}, rows.Rows)
}

// Attend implements device.Queue.
func (d *Device) Attend(out, qkv device.Buffer, layer int) {
	for _, phase := range [...]attend.Phase{attend.Attend, attend.Merge} {
		d.attend(attend.Call{Phase: phase, Layer: layer, QKV: d.buffers[qkv.ID], Out: d.buffers[out.ID]})
	}
}

func (d *Device) attend(call attend.Call) {
	if d.batch.Streamed {
		call.Pages = d.stream
	}
	tasks := d.batch.attention.Tasks(&call)
	d.submit(op{run: attention, call: call}, tasks, tasks)
}

// Export implements device.Queue.
func (d *Device) Export(staging []float32, src device.Buffer, rows []int32) {
	from := d.buffers[src.ID]
	d.eachRow(op{run: gather, dst: step.Packed(staging, from.Cols), src: from, indices: rows}, len(rows))
}

// ExportOperand implements device.Queue.
func (d *Device) ExportOperand(staging []float32, src device.Buffer, rows []int32) {
	if cols := d.narrow[src.ID]; cols > 0 {
		d.eachRow(op{run: gatherNarrow, dst: step.Packed(staging, cols), src: d.buffers[src.ID], indices: rows}, len(rows))
	} else {
		d.Export(staging, src, rows)
	}
}

// Add implements device.Queue.
func (d *Device) Add(dst device.Buffer, staging []float32, rows []int32) {
	to := d.buffers[dst.ID]
	d.eachRow(op{run: addRows, dst: to, src: step.Packed(staging, to.Cols), indices: rows}, len(rows))
}

// Merge implements device.Queue.
func (d *Device) Merge(out device.Buffer, layer int, staging []float32, rows []int32) {
	to := d.buffers[out.ID]
	d.eachRow(op{run: merge, shape: d.config.Layout.Shape(layer), dst: to, src: step.Packed(staging, to.Cols), indices: rows}, len(rows))
}

// Fold implements device.Queue.
func (d *Device) Fold(out, src device.Buffer, layer int, rows []int32) {
	d.eachRow(op{run: merge, shape: d.config.Layout.Shape(layer), dst: d.buffers[out.ID], src: d.buffers[src.ID], indices: rows, flag: true}, len(rows))
}

// Activate implements device.Queue.
func (d *Device) Activate(dst, src device.Buffer, activation device.Activation) {
	d.eachRow(op{run: activate, dst: d.buffers[dst.ID], narrow: d.narrow[dst.ID], src: d.buffers[src.ID], activation: activation}, dst.Rows)
}

// Gate implements device.Queue.
func (d *Device) Gate(dst, src, gates device.Buffer, add bool) {
	d.eachRow(op{run: gate, dst: d.buffers[dst.ID], narrow: d.narrow[dst.ID], src: d.buffers[src.ID], other: d.buffers[gates.ID], flag: add}, dst.Rows)
}

// Gather implements device.Queue.
func (d *Device) Gather(dst, src device.Buffer) {
	d.eachRow(op{run: gather, dst: d.buffers[dst.ID], src: d.buffers[src.ID], indices: d.batch.Sampled}, dst.Rows)
}

// Copy implements device.Queue.
func (d *Device) Copy(dst, src device.Buffer) {
	d.eachRow(op{run: copyRows, dst: d.buffers[dst.ID].From(dst.Row), src: d.buffers[src.ID].From(src.Row)}, dst.Rows)
}

// ReadPages implements device.Queue.
func (d *Device) ReadPages(staging []uint16, pages device.Pages) { d.copyPages(staging, pages, false) }

// WritePages implements device.Queue.
func (d *Device) WritePages(staging []uint16, pages device.Pages) { d.copyPages(staging, pages, true) }

func (d *Device) copyPages(staging []uint16, pages device.Pages, write bool) {
	o := op{run: copyPages, packed: staging, pages: pages.IDs, partial: pages.Partial, shape: d.config.Layout.Shape(pages.Layer), flag: write}
	o.call.Pages = d.pages(pages.Layer, pages.Buffered)
	d.submit(o, len(pages.IDs), d.team.Threads())
}

// Sample implements device.Queue.
func (d *Device) Sample(logits device.Buffer) {
	d.submit(op{run: sample, src: d.buffers[logits.ID]}, logits.Rows, logits.Rows)
}

// Then implements device.Queue.
func (d *Device) Then(task func()) { d.submit(op{run: call, task: task}, 1, 1) }

// Await implements device.Queue. While one of the device's threads waits in a task,
// the others spin, which they may do only on cores of their own.
func (d *Device) Await(task func()) {
	if d.pinned {
		d.Then(task)
		return
	}
	d.team.Wait(d.team.Flush())
	task()
}

// Record implements device.Queue.
func (d *Device) Record() device.Event { return device.Event(d.team.Flush()) }

// Wait implements device.Queue.
func (d *Device) Wait(event device.Event) error {
	d.team.Wait(host.Ticket(event))
	return nil
}
