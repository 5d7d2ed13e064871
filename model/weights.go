package model

import (
	"errors"
	"fmt"
	"math"
	"slices"

	"github.com/nearkv/nearkv/internal/quant"
	"github.com/nearkv/nearkv/model/network"
	"github.com/nearkv/nearkv/model/weights"
	"github.com/nearkv/nearkv/model/wrapper"
)

// Weights is a model's tensors, which may be read until Close.
type Weights struct {
	network.Inventory
	source weights.Source
}

// Open maps a folder's safetensors files and checks them against a configuration.
func Open(dir string, c *Config) (*Weights, error) {
	source, err := weights.Open(dir, &c.Quantisation, c.LoadsMTP)
	if err != nil {
		return nil, err
	}
	if c.LoadsMTP && !slices.ContainsFunc(source.Names(), wrapper.IsMTP) {
		return nil, errors.Join(fmt.Errorf("%s: %w", dir, errNoMTP), source.Close())
	}
	inventory, err := network.Inspect(c.builder, &c.Config, source)
	if err != nil {
		return nil, errors.Join(fmt.Errorf("%s: %w", dir, err), source.Close())
	}
	return &Weights{inventory, source}, nil
}

// Dummy returns random weights that depend only on the configuration and the seed, and take no memory.
func Dummy(c *Config, seed uint64) *Weights {
	source := weights.RandomQuantised(c.DType, seed, c.dummyEncoding)
	inventory, _ := network.Inspect(c.builder, &c.Config, source) // A random source has every tensor.
	return &Weights{inventory, source}
}

// dummyEncoding says whether and how the model would have a matrix quantised.
func (c *Config) dummyEncoding(t weights.Tensor) (quant.Encoding, bool) {
	if c.mix != "" {
		return c.mix.encoding(&c.Config, t)
	}
	scheme, ok := c.Quantisation.Scheme(t.Name)
	return scheme.Encoding, ok
}

// Close unmaps the files. Calling it again does nothing.
func (w *Weights) Close() error { return w.source.Close() }

// Excess is a weight that is NaN or too large.
type Excess struct {
	Where string // the tensor's name
	Value float32
}

// FirstExcess returns the first weight whose magnitude is not below limit, or nil if
// there is none. It may read every weight, so it is for explaining a failure.
// Matrices have that limit; vectors, which devices keep in float32, must only be finite.
func (w *Weights) FirstExcess(limit float64) *Excess {
	for _, t := range w.Tensors {
		limit, row := limit, make([]float32, t.Cols)
		if t.Layout == weights.Vector {
			limit = math.Inf(1)
		}
		for i := range t.Rows {
			t.Values.ReadRow(i, row)
			if j := slices.IndexFunc(row, func(x float32) bool { return !(math.Abs(float64(x)) < limit) }); j >= 0 {
				return &Excess{t.Name, row[j]}
			}
		}
	}
	return nil
}
