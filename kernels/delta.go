package kernels

import "math"

// Multiply sets dst to x times y. dst may be either.
func (s *Set) Multiply(dst, x, y []float32) {
	x, y = x[:len(dst)], y[:len(dst)]
	n := s.whole(len(dst))
	s.normalize(dst[:n], x, y, 0, 1)
	plainVector.normalize(dst[n:], x[n:], y[n:], 0, 1)
}

// SiLU replaces each x by x * sigmoid(x).
func (s *Set) SiLU(x []float32) {
	for i := 0; i < len(x); i += len(ones) {
		s.SwiGLU(x[i:min(len(x), i+len(ones))], x[i:], ones[:])
	}
}

// Sigmoid returns 1 / (1 + exp(-x)).
func Sigmoid(x float32) float32 { return float32(1 / (1 + math.Exp(-float64(x)))) }

// Softplus returns log(1 + exp(x)).
func Softplus(x float32) float64 {
	return max(float64(x), 0) + math.Log1p(math.Exp(-math.Abs(float64(x))))
}

// InverseLength returns 1 over the root of eps plus the sum of x's squares.
func (s *Set) InverseLength(x []float32, eps float32) float32 {
	n := s.whole(len(x))
	_, squares := s.moments(x[:n], 0)
	_, rest := plainVector.moments(x[n:], 0)
	return float32(1 / math.Sqrt(float64(squares+rest+eps)))
}

// DeltaToken is what one token brings to one head of a Gated DeltaNet.
type DeltaToken struct {
	Query, Key           []float32
	QueryScale, KeyScale float32
	Decay, Strength      float32
}

// deltaVectors is the width of the strips of a matrix that vectorKernels.deltaRule takes.
const deltaVectors = 4

// DeltaRule takes a token through a head's matrix, [key][value], and replaces its value by its output. change is room for a value.
func (s *Set) DeltaRule(matrix, value, change []float32, t *DeltaToken) {
	dim, done := len(value), 0
	matrix, query := matrix[:len(t.Key)*dim], t.Query[:len(t.Key)]
	if s.deltaRule != nil {
		done = dim - dim%(deltaVectors*s.lanes)
		ofValue := t.Strength * t.KeyScale
		s.deltaRule(value[:done], matrix, query, t.Key, dim, ofValue, -ofValue*t.Decay*t.KeyScale, t.Decay, t.QueryScale)
	}
	if done == dim {
		return
	}
	matrix, value, change = matrix[done:], value[done:], change[done:dim]
	s.Blend(change, value, value, t.Strength, 0)
	for i, k := range t.Key {
		s.Blend(change, change, matrix[i*dim:], 1, -t.Strength*t.Decay*t.KeyScale*k)
	}
	clear(value)
	for i, k := range t.Key {
		row := matrix[i*dim:][:len(value)]
		s.Blend(row, row, change, t.Decay, t.KeyScale*k)
		s.Blend(value, value, row, 1, t.QueryScale*query[i])
	}
}
