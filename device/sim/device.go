package sim

import (
	"errors"
	"time"

	"github.com/nearkv/nearkv/device"
	"github.com/nearkv/nearkv/internal/step"
)

// Device implements device.Device. Its draws do not depend on its input, so a row that is fed needs nothing.
// By itself it is a CPU, whose operations take the host's own time. A GPU is built on it.
type Device struct {
	Card                 // may change between steps
	LayerWeights float64 // of all layers, among which a measured device's dense time is divided
	Acceptance   float64 // the chance that a draft's token is right
	clock        *Clock
	config       device.Config
	stream       *stream // nil unless it is a GPU's
	sequences    int     // in the batches that have been begun since the host last planned

	matrices []matrix  // [device.Matrix]
	mixtures []mixture // [device.Experts-1]
	cols     []int     // [device.Buffer.ID]
	batches  []batch   // [batch index]
	current  *batch
}

type batch struct {
	*step.Batch
	reads []reads // [cache group]
}

// Open returns a simulated device.
func Open(card Card, clock *Clock, config device.Config) *Device {
	return &Device{Card: card, clock: clock, config: config, matrices: []matrix{nil}}
}

// AsGPU makes a GPU of a device whose card has Overheads.
func (d *Device) AsGPU() *GPU {
	d.stream = &stream{Overheads: d.Overheads, clock: d.clock, readings: make([]time.Duration, device.MaxStamps)}
	return &GPU{Device: d}
}

// spend is an operation, given its time without contention.
func (d *Device) spend(alone time.Duration) {
	if d.stream != nil {
		d.stream.kernel(alone)
	} else {
		d.clock.now = d.clock.after(d.clock.now, alone)
	}
}

// run is a kernel. A measured device's rates include all but those that they name.
func (d *Device) run(flops, bytes float64) {
	if d.Measured == nil {
		d.spend(d.clock.takes(&d.Processor, flops, bytes))
	}
}

// touch is a kernel that reads and writes each element of a buffer.
func (d *Device) touch(b device.Buffer) { d.run(0, 8*float64(b.Rows*d.cols[b.ID])) }

// cross is a kernel that reads or writes the host's memory.
func (d *Device) cross(bytes int) {
	switch {
	case bytes == 0:
	case d.Measured != nil:
		d.spend(d.clock.about(d.Measured.Copy + d.Measured.Page*float64(bytes)/(2*d.config.Layout.Mean((*step.Shape).PageElems))))
	default:
		d.run(0, float64(bytes)*d.Bytes/d.Bus)
	}
}

// handOff is the export or the merge, each of which is half of a hand-off.
func (d *Device) handOff(bytes int) {
	if m := d.Measured; m != nil && m.HandOff > 0 {
		d.spend(d.clock.about(m.HandOff/2 + m.HandOffByte*float64(bytes)))
	} else {
		d.cross(bytes)
	}
}

func (d *Device) Name() string { return "simulated " + d.Card.Name }
func (d *Device) Close() error { return nil }

func (d *Device) NewBuffer(rows, cols int, _ device.Use) (device.Buffer, error) {
	d.cols = append(d.cols, cols)
	return device.Buffer{ID: len(d.cols) - 1, Rows: rows}, nil
}

func (d *Device) NewView(of device.Buffer, _, cols int) device.Buffer {
	view, _ := d.NewBuffer(of.Rows, cols, device.Values)
	return view
}

func (d *Device) NewVector([]float32) (device.Vector, error) { return 1, nil }
func (d *Device) NewStaging(elems int) ([]float32, error)    { return make([]float32, elems), nil }
func (d *Device) Disown([]byte)                              {}
func (d *Device) Adopt([]byte) error                         { return nil }
func (d *Device) NewPages(_, _ int) error                    { return nil }

func (d *Device) SparePages(func() error) (int, error) {
	return 0, errors.New("a simulated device's KV pool has to be given")
}

func (d *Device) Begin(i int, b *step.Batch) {
	for len(d.batches) <= i {
		d.batches = append(d.batches, batch{})
	}
	d.batches[i].Batch = b
	d.Use(i)
	if s := d.stream; s != nil {
		if !s.uploaded {
			s.copy()
			s.uploaded = true
		}
		if !b.Streamed {
			d.sequences += len(b.Queries)
		}
	}
	d.current.reads = count(d.current.reads, d.config.Layout, b.Queries)
}

func (d *Device) Use(i int) {
	d.current = &d.batches[i]
	if b := d.current; d.stream != nil && (len(b.Sampled) != len(b.Tokens) || len(b.Tokens) > maxGraphRows) {
		d.stream.eager = true
	}
}

func (d *Device) Attend(_, _ device.Buffer, layer int) {
	d.spend(d.clock.attends(&d.Processor, d.config.Layout.Shape(layer), d.current.reads[d.config.Layout.GroupOf(layer)], 0))
	if d.stream != nil { // a second kernel combines the parts of split rows
		d.spend(d.Start)
	}
}

func (d *Device) Sample(logits device.Buffer) {
	d.touch(logits)
	d.draw(d.current.Batch)
	if d.stream != nil {
		d.stream.sampled = true
	}
}

func (d *Device) Embed(dst device.Buffer, _, _ device.Matrix)              { d.touch(dst) }
func (d *Device) Scale(rows device.Buffer, _ float32)                      { d.touch(rows) }
func (d *Device) SoftCap(rows device.Buffer, _ float32)                    { d.touch(rows) }
func (d *Device) NormValues(dst, _ device.Buffer, _ device.Vector, _ bool) { d.touch(dst) }
func (d *Device) Norm(dst, _ device.Buffer, _ device.Norm)                 { d.touch(dst) }
func (d *Device) Store(qkv device.Buffer, _ int, _ device.HeadNorms)       { d.touch(qkv) }
func (d *Device) Activate(_, src device.Buffer, _ device.Activation)       { d.touch(src) }
func (d *Device) Gather(dst, _ device.Buffer)                              { d.touch(dst) }
func (d *Device) Assign(dst, _ device.Buffer)                              { d.touch(dst) }
func (d *Device) Copy(dst, _ device.Buffer)                                { d.touch(dst) }
func (d *Device) Fold(out, _ device.Buffer, _ int, rows []int32)           { d.touch(out.First(len(rows))) }
func (d *Device) Export(_ []float32, src device.Buffer, rows []int32) {
	d.handOff(4 * len(rows) * d.cols[src.ID])
}
func (d *Device) Merge(out device.Buffer, _ int, _ []float32, rows []int32) {
	d.handOff(4 * len(rows) * d.cols[out.ID])
	d.readsHost(len(rows))
}

func (d *Device) ExportOperand(staging []float32, src device.Buffer, rows []int32) {
	d.Export(staging, src, rows)
}

func (d *Device) Add(dst device.Buffer, staging []float32, rows []int32) {
	d.Merge(dst, 0, staging, rows)
}

// readsHost is a kernel's wait for the first bytes from the host's memory, if it has any items to read.
func (d *Device) readsHost(items int) {
	if d.stream != nil && items > 0 {
		d.stream.free += d.BusRead
	}
}

// ReadPages is one kernel, as on the CUDA device. That makes a graph only of a
// list that recurs, which one with copies may not, so the step is priced without.
func (d *Device) ReadPages(_ []uint16, pages device.Pages) {
	if d.stream != nil && len(pages.IDs) > 0 {
		d.stream.eager = true
	}
	d.cross(2 * len(pages.IDs) * d.config.Layout.Shape(pages.Layer).PageElems())
}

func (d *Device) WritePages(staging []uint16, pages device.Pages) {
	d.ReadPages(staging, pages)
	d.readsHost(len(pages.IDs))
}

// A CPU's operations take their time as they are queued, so a task's turn has always come.

func (d *Device) Then(task func())        { task() }
func (d *Device) Await(task func())       { task() }
func (d *Device) Record() device.Event    { return 0 }
func (d *Device) Wait(device.Event) error { return nil }

func (d *Device) FinishAttention(out device.Buffer, _ int, sinks device.Vector) {
	if d.config.KVScales != nil || sinks != 0 {
		d.touch(out)
	}
}
