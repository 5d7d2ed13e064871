package model

import (
	"fmt"
	"slices"

	"github.com/nearkv/nearkv/device"
	"github.com/nearkv/nearkv/internal/step"
	"github.com/nearkv/nearkv/model/network"
)

// HasKVScales reports whether the checkpoint was calibrated for FP8 KV.
func (w *Weights) HasKVScales() bool {
	return slices.ContainsFunc(w.KVScales, network.ScaleTensors.Stored)
}

// WithKVFormat returns a described device whose pool is fp16 or FP8. Only FP8 takes the checkpoint's scales.
func WithKVFormat(config device.Config, format step.KVFormat, w *Weights) (device.Config, error) {
	config.Layout = config.Layout.As(format)
	if format.Float8() == nil || !w.HasKVScales() {
		return config, nil
	}
	for layer := range w.KVScales {
		scales, err := w.KVScales[config.Layout.Source(layer)].Read(w.source, config.Layout.Shape(layer).KVHeads)
		if err != nil {
			return device.Config{}, fmt.Errorf("--kv-cache-dtype %v cannot use the checkpoint's scales, so calibrate it again or drop the flag: %w", format, err)
		}
		config.KVScales = append(config.KVScales, scales)
	}
	return config, nil
}
