package network

import (
	"context"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/nearkv/nearkv/device"
	"github.com/nearkv/nearkv/internal/quant"
	"github.com/nearkv/nearkv/internal/step"
	"github.com/nearkv/nearkv/model/checkpoint"
	"github.com/nearkv/nearkv/model/weights"
)

// Loader takes tensors from a source to a device. It keeps the first error, and
// does nothing after it, so a family checks none.
type Loader struct {
	Config *checkpoint.Config

	ctx       context.Context
	source    weights.Source
	stored    []string        // the source's tensors, in order
	unused    map[string]bool // those that nobody has asked for yet
	memory    device.Memory   // nil while it only takes the inventory
	rows      int
	inventory Inventory
	hasDType  bool // a matrix has given the inventory its DType
	err       error
}

// Inventory is what a network takes.
type Inventory struct {
	Tensors         []Tensor   // in the order of loading
	DType           step.DType // of the matrices that are neither quantised nor routers: float32 if they differ, and the configuration's if there are none
	Parameters      int64      // in all matrices
	LayerParameters int64      // in those of the layers that a token goes through
	IdleParameters  int64      // in the experts that a token does not choose, and in other tokens' per-layer embeddings
	Quantised       map[quant.Encoding]Amount
	ScratchCols     int            // of all scratch buffers together, with what a device needs to mix experts
	KVScales        []ScaleTensors // [layer]
}

// Amount is some weights, and their size on a device.
type Amount struct{ Parameters, Bytes int64 }

// AllQuantised sums up the quantised matrices.
func (i *Inventory) AllQuantised() (all Amount) {
	for _, some := range i.Quantised {
		all.Parameters += some.Parameters
		all.Bytes += some.Bytes
	}
	return all
}

// Encodings returns those of the quantised matrices, in the order of loading.
func (i *Inventory) Encodings() (encodings []quant.Encoding) {
	for _, t := range i.Tensors {
		if m, ok := t.Values.(quant.Matrix); ok && !slices.Contains(encodings, m.Encoding()) {
			encodings = append(encodings, m.Encoding())
		}
	}
	return encodings
}

// Tensor is a tensor that was read.
type Tensor struct {
	weights.Tensor
	Values step.Matrix
}

// Inspect checks a source against a network, without a device, and reads no values.
func Inspect(b Builder, c *checkpoint.Config, source weights.Source) (Inventory, error) {
	l := NewLoader(context.Background(), c, source, nil, 0)
	b.Build(l)
	return l.inventory, l.err
}

// NewLoader returns a loader whose scratch buffers have the given rows.
func NewLoader(ctx context.Context, c *checkpoint.Config, source weights.Source, memory device.Memory, rows int) *Loader {
	l := &Loader{Config: c, ctx: ctx, source: source, stored: source.Names(), unused: map[string]bool{}, memory: memory, rows: rows}
	l.inventory.DType, l.inventory.Quantised = c.DType, map[quant.Encoding]Amount{}
	for _, name := range l.stored {
		l.unused[name] = true
	}
	return l
}

// Err returns the first error.
func (l *Loader) Err() error { return l.err }

// Stores reports whether the checkpoint has a tensor.
func (l *Loader) Stores(name string) bool {
	_, found := slices.BinarySearch(l.stored, name)
	return found
}

// RefuseUnused catches biases, layers and scales that config.json does not mention. Tensors
// outside the decoder, such as a value head, have no part in the logits, and neither do derived
// ones: the masks and frequencies that older checkpoints store.
func (l *Loader) RefuseUnused(inDecoder, derived *regexp.Regexp) {
	for _, name := range l.stored {
		if l.err == nil && l.unused[name] && inDecoder.MatchString(name) && !derived.MatchString(name) {
			l.err = fmt.Errorf("the tensor %s has no place in the model that config.json describes: %s", name, weights.UseOneModel)
		}
	}
}

// Ignore lets the checkpoint have tensors whose names start in one of these ways, though nothing reads them.
func (l *Loader) Ignore(starts ...string) {
	for _, start := range starts {
		i, _ := slices.BinarySearch(l.stored, start)
		for ; i < len(l.stored) && strings.HasPrefix(l.stored[i], start); i++ {
			delete(l.unused, l.stored[i])
		}
	}
}

// Scratch returns a buffer for use within a stage. Layers can share one.
func (l *Loader) Scratch(cols int, use device.Use) device.Buffer {
	l.inventory.ScratchCols += cols
	return l.Buffer(l.rows, cols, use)
}

// Buffer returns a buffer of any size.
func (l *Loader) Buffer(rows, cols int, use device.Use) (b device.Buffer) {
	if l.allocates() {
		b, l.err = l.memory.NewBuffer(rows, cols, use)
	}
	return b
}

// View returns some columns of a buffer.
func (l *Loader) View(of device.Buffer, first, cols int) (view device.Buffer) {
	if l.allocates() {
		view = l.memory.NewView(of, first, cols)
	}
	return view
}

// Slice divides a buffer that has so many columns for each layer.
func (l *Loader) Slice(all device.Buffer, cols int) *Sliced {
	s := &Sliced{All: all}
	for layer := range l.Config.Layers {
		s.Layers = append(s.Layers, l.View(all, layer*cols, cols))
	}
	return s
}

func (l *Loader) allocates() bool { return l.err == nil && l.memory != nil }

// read returns a tensor, and adds it to the inventory.
func (l *Loader) read(t weights.Tensor) (values step.Matrix) {
	if l.err == nil {
		l.err = l.ctx.Err()
	}
	if l.err != nil {
		return nil
	}
	var dtype step.DType
	values, dtype, l.err = l.source.Read(t)
	if t.Alternating && l.err == nil {
		values = t.Separate(values)
	}
	delete(l.unused, t.Name)
	all := &l.inventory
	all.Tensors = append(all.Tensors, Tensor{t, values})
	if t.Layout == weights.Vector {
		return values
	}
	parameters := int64(t.Rows) * int64(t.Cols)
	if m, ok := values.(quant.Matrix); ok {
		before := all.Quantised[m.Encoding()]
		all.Quantised[m.Encoding()] = Amount{before.Parameters + parameters, before.Bytes + m.Encoding().Bytes(t.Rows, t.Cols)}
	} else if t.Kind != weights.Router { // GGUF widens a router to float32, whatever the model's format
		if l.hasDType && dtype != all.DType {
			dtype = step.Float32
		}
		all.DType, l.hasDType = dtype, true
	}
	all.Parameters += parameters
	return values
}

func (l *Loader) newMatrix(values step.Matrix) (m device.Matrix) {
	if l.allocates() {
		m, l.err = l.memory.NewMatrix(values)
		l.dropPages()
	}
	return m
}

func (l *Loader) dropPages() {
	if files, ok := l.source.(weights.Mapped); ok {
		files.DropPages()
	}
}

// newVector joins tensors of one row each. Of none, it makes no vector.
func (l *Loader) newVector(parts ...step.Matrix) (v device.Vector) {
	if !l.allocates() || len(parts) == 0 {
		return 0
	}
	v, l.err = l.memory.NewVector(join(parts))
	return v
}

func join(vectors []step.Matrix) (values []float32) {
	for _, v := range vectors {
		_, cols := v.Shape()
		row := make([]float32, cols)
		v.ReadRow(0, row)
		values = append(values, row...)
	}
	return values
}
