package network

import (
	"cmp"
	"math"
	"slices"

	"github.com/nearkv/nearkv/device"
	"github.com/nearkv/nearkv/internal/step"
	"github.com/nearkv/nearkv/model/weights"
)

// Role says what the output of a projection or a norm is for. It only scales
// random weights, so that at any size and depth the residual stream stays near 1,
// a few keys take most of attention's weight, and logits have a deviation near 2.
type Role uint8

// The roles.
const (
	Inner    Role = iota // none of those below
	Scores               // queries or keys
	Residual             // it is added to the residual stream
	Logits               // the input of the head
)

// gain returns the factor by which a role's random weights multiply their input's deviation.
func (l *Loader) gain(role Role) float64 {
	const scoreDeviation, logitDeviation = 3, 2
	switch role {
	case Scores:
		return math.Sqrt(scoreDeviation)
	case Residual:
		return 1 / math.Sqrt(float64(l.Config.Layers))
	case Logits:
		return logitDeviation / math.Sqrt(float64(l.Config.Hidden))
	}
	return 1
}

// Projection describes the tensors Name.weight and, if Bias is set, Name.bias.
type Projection struct {
	Name            string
	Outputs, Inputs int
	Bias            bool
	Layout          weights.Layout
	Role            Role
	Alternating     bool // as in weights.Tensor
}

// Linear loads projections of one input as one, with their outputs side by side. All have a bias, or none does.
func (l *Loader) Linear(parts ...Projection) device.Linear {
	var stacked weights.Stacked
	var biases []step.Matrix
	for _, p := range parts {
		stacked = append(stacked, l.readProjection(p, weights.Dense))
		biases = append(biases, l.readBiases(p)...)
		l.inventory.LayerParameters += p.parameters()
	}
	return device.Linear{Weight: l.newMatrix(stacked), Bias: l.newVector(biases...)}
}

// SplitLinear is Linear for projections without biases, of which the first gives two results in turns, so many outputs at a time.
// The second of those is apart, and has a matrix of its own.
func (l *Loader) SplitLinear(turn int, first Projection, others ...Projection) (joined, apart device.Linear) {
	both := l.readProjection(first, weights.Dense)
	result := func(which int) step.Matrix {
		return weights.SelectRows(both, first.Outputs/2, func(row int) int { return (row/turn*2+which)*turn + row%turn })
	}
	stacked := weights.Stacked{result(0)}
	l.inventory.LayerParameters += first.parameters()
	for _, p := range others {
		stacked = append(stacked, l.readProjection(p, weights.Dense))
		l.inventory.LayerParameters += p.parameters()
	}
	return device.Linear{Weight: l.newMatrix(stacked)}, device.Linear{Weight: l.newMatrix(result(1))}
}

func (p Projection) parameters() int64 { return int64(p.Outputs) * int64(p.Inputs) }

func (l *Loader) readProjection(p Projection, kind weights.Kind) step.Matrix {
	return l.read(weights.Tensor{
		Name: p.Name + ".weight", Rows: p.Outputs, Cols: p.Inputs, Layout: p.Layout, Alternating: p.Alternating, Kind: kind,
		Deviation: l.gain(p.Role) / math.Sqrt(float64(p.Inputs)),
	})
}

// readBiases returns those that the projections have.
func (l *Loader) readBiases(parts ...Projection) (biases []step.Matrix) {
	for _, p := range parts {
		if p.Bias {
			biases = append(biases, l.read(weights.Tensor{
				Name: p.Name + ".bias", Rows: 1, Cols: p.Outputs, Layout: weights.Vector, Alternating: p.Alternating, Deviation: l.gain(p.Role) / 10,
			}))
		}
	}
	return biases
}

// Sinks loads the tensor name, which has a score for each head.
func (l *Loader) Sinks(name string) device.Vector {
	return l.newVector(l.readVector(name, l.Config.Heads, 4, 2)) // near a usual log-sum-exp
}

// RMSNorm loads name.weight.
func (l *Loader) RMSNorm(name string, size int, role Role) device.Norm {
	return l.DividedRMSNorm(name, size, role, 1)
}

// DividedRMSNorm is RMSNorm with its output divided by a number.
func (l *Loader) DividedRMSNorm(name string, size int, role Role, divisor float32) device.Norm {
	return l.Norm(NormWeight{Name: name + ".weight", Size: size, Role: role, Divisor: divisor})
}

// NormWeight describes the tensor of an RMS norm.
type NormWeight struct {
	Name    string
	Size    int
	Role    Role
	Divisor float32 // of the norm's output; 0 stands for 1
	LessOne bool    // as in weights.Tensor
}

// Norm loads an RMS norm.
func (l *Loader) Norm(w NormWeight) device.Norm {
	t := weights.Tensor{Name: w.Name, Rows: 1, Cols: w.Size, Layout: weights.Vector, LessOne: w.LessOne, Mean: l.gain(w.Role), Deviation: 0.1}
	if w.Role == Logits { // Weights of both signs keep a tied head from always predicting its own input.
		t.Mean, t.Deviation = 0, t.Mean
	}
	return device.Norm{Weight: l.newVector(divided{l.read(t), cmp.Or(w.Divisor, 1)})}
}

// Ones returns the weight of an RMS norm that has none of its own.
func (l *Loader) Ones(size int) (v device.Vector) {
	if l.allocates() {
		v, l.err = l.memory.NewVector(slices.Repeat([]float32{1}, size))
	}
	return v
}

// Factors loads the tensor name, whose values are for the host. They are all 1 while it only takes the inventory.
func (l *Loader) Factors(name string, size int) []float32 {
	values := l.readVector(name, size, 1, 0.1)
	if !l.allocates() {
		return slices.Repeat([]float32{1}, size)
	}
	return join([]step.Matrix{values})
}

type divided struct {
	step.Matrix
	divisor float32
}

func (m divided) ReadRow(row int, dst []float32) {
	m.Matrix.ReadRow(row, dst)
	for i := range dst {
		dst[i] /= m.divisor
	}
}

// LayerNorm loads name.weight and name.bias.
func (l *Loader) LayerNorm(name string, size int, role Role) device.Norm {
	norm := l.RMSNorm(name, size, role)
	norm.Bias = l.newVector(l.readVector(name+".bias", size, 0, l.gain(role)/10))
	return norm
}

func (l *Loader) readVector(name string, size int, mean, deviation float64) step.Matrix {
	return l.read(weights.Tensor{Name: name, Rows: 1, Cols: size, Layout: weights.Vector, Mean: mean, Deviation: deviation})
}

// Table loads the tensor name: a row of the residual stream for each token or position.
func (l *Loader) Table(name string, rows int) device.Matrix {
	return l.newMatrix(l.read(weights.Tensor{Name: name, Rows: rows, Cols: l.Config.Hidden, Kind: weights.Table, Deviation: 1}))
}

// LayerTable loads the tensor name: for each token, the inputs of all layers.
func (l *Loader) LayerTable(name string, rows, cols int) device.Matrix {
	l.inventory.IdleParameters += int64(rows-1) * int64(cols)
	return l.newMatrix(l.read(weights.Tensor{Name: name, Rows: rows, Cols: cols, Kind: weights.LayerTable, Deviation: 1}))
}

// Embeddings loads the token embedding and the output head. As in transformers, a tied matrix
// may be stored under either name or both, and if the two differ they are not tied after all.
func (l *Loader) Embeddings(embedding, head string) (device.Matrix, device.Linear) {
	c := l.Config
	if !c.Tied || l.Stores(embedding) && l.Stores(head) && !l.source.Same(embedding, head) {
		return l.Table(embedding, c.Vocab), device.Linear{Weight: l.Table(head, c.Vocab)}
	}
	if l.Stores(head) && !l.Stores(embedding) {
		embedding = head
	}
	delete(l.unused, head)
	tied := l.Table(embedding, c.Vocab)
	return tied, device.Linear{Weight: tied}
}
