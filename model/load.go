package model

import (
	"context"
	"fmt"

	"github.com/nearkv/nearkv/device"
	"github.com/nearkv/nearkv/internal/step"
	"github.com/nearkv/nearkv/model/network"
)

// Model is a network whose weights and activations are on one device.
type Model struct {
	*network.Network
	Layout            *step.Layout
	Delta             step.DeltaShape
	Vocab, HiddenCols int
	// HeadShare is the weights of the output head, over those of all layers that a token goes through. It counts
	// parameters, and not encoded bytes: it splits a measured time, and the split matters most in steps that arithmetic bounds.
	HeadShare float64
	// SubBatches can be at different stages. The second holds only rows that decode.
	SubBatches [step.SubBatches]*SubBatch

	queue           device.Queue
	sampled, logits device.Buffer // the head's input and output
}

// Describe returns what a device must know to run a model on up to maxRows rows,
// of which up to maxSampled yield a token, beside as many delayed rows.
func Describe(c *Config, dtype step.DType, maxRows, maxSampled int) (device.Config, error) {
	config := device.Config{DType: dtype, Vocab: c.Vocab, MaxRows: maxRows + maxSampled, MaxSampled: maxSampled, NormEps: c.StreamEps()}
	config.Routing, config.Delta = c.routing(), c.Delta
	var shapes []step.Shape
	for _, a := range c.Attention {
		a.BFloat16 = dtype == step.BFloat16
		shapes, config.Ropes = append(shapes, a.Shape), append(config.Ropes, a.Rope)
	}
	layout, err := step.NewLayoutWithReaders(shapes, c.Readers)
	if err != nil {
		return device.Config{}, fmt.Errorf("unsupported model shape: %w", err)
	}
	config.Layout = layout
	return config, nil
}

func (c *Config) routing() device.Routing {
	return device.Routing{Experts: c.Experts.Count, Chosen: c.Experts.Chosen, Renormalised: c.Experts.Renormalised, GeGLU: c.Experts.GeGLU}
}

// Load copies weights to a device that was opened with config, and allocates its activations.
func Load(ctx context.Context, dev device.Device, config device.Config, c *Config, w *Weights) (*Model, error) {
	l := network.NewLoader(ctx, &c.Config, w.source, dev, config.MaxRows)
	m := &Model{
		Layout:     config.Layout,
		Delta:      c.Delta,
		Vocab:      c.Vocab,
		HiddenCols: c.Hidden,
		HeadShare:  float64(c.Vocab*c.Hidden) / float64(c.LayerParameters),
		queue:      dev,
		sampled:    l.Buffer(config.MaxSampled, c.Hidden, device.Values|device.Operand),
		logits:     l.Buffer(config.MaxSampled, c.Vocab, device.Values),
	}
	for i, rows := range [step.SubBatches]int{config.MaxRows, config.MaxSampled} {
		m.SubBatches[i] = newSubBatch(m, l, i, rows)
	}
	m.Network = c.builder.Build(l)
	if err := l.Err(); err != nil {
		return nil, fmt.Errorf("load the model on %s: %w", dev.Name(), err)
	}
	return m, nil
}
