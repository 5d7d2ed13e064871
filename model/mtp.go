package model

import (
	"errors"
	"fmt"

	"github.com/nearkv/nearkv/device"
	"github.com/nearkv/nearkv/model/network"
)

// This file is a checkpoint's head for multi-token prediction.

var errNoMTP = errors.New("the checkpoint has no MTP head: use one that kept its mtp tensors (nextn in GGUF), or another method in --speculative-config")

// WithMTP returns the configuration of the same model, with its MTP head.
func (c *Config) WithMTP() (*Config, error) {
	switch {
	case c.MTPLayers == 0:
		return nil, fmt.Errorf("this %s has no MTP head: only Qwen3.5 is published with one, so use another method", c.Architecture)
	case c.MTPLayers != 1:
		return nil, fmt.Errorf("mtp_num_hidden_layers is %d, and only a head of one layer is supported: use another method", c.MTPLayers)
	}
	with := *c
	with.LoadsMTP = true
	with.scratchCols = Dummy(&with, 0).ScratchCols
	return &with, nil
}

// MTPActivations returns room for so many rows of the MTP head. It is the first sub-batch's, so that must not be under way.
func (m *Model) MTPActivations(rows int) (_ network.Rows, logits device.Buffer) {
	s := m.SubBatches[0]
	h := &s.handOffs[m.MTP.Stages[0].Attention.Layer]
	return network.Rows{Hidden: s.Hidden.First(rows), QKV: h.QKV.First(rows), Attended: h.Attended.First(rows)}, m.logits.First(rows)
}
