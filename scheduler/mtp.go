package scheduler

import (
	"fmt"

	"go.uber.org/zap"

	"github.com/nearkv/nearkv/internal/step"
	"github.com/nearkv/nearkv/model"
	"github.com/nearkv/nearkv/pipeline/drafter"
)

// This file sets up --speculative-config's method mtp.

// withMTP returns a model's configuration, with its head if that is asked for.
func (s *settings) withMTP(config *model.Config) (*model.Config, error) {
	if !s.speculation.Drafters.Has(step.MTP) {
		return config, nil
	}
	config, err := config.WithMTP()
	if err != nil {
		return nil, fmt.Errorf("--speculative-config: %w", err)
	}
	return config, nil
}

// carveMTP takes the head's pages out of the device's pool, so that it has room for as many tokens as the model has there.
func carveMTP(layout *step.Layout, pages int) (left, mtpPages int) {
	taken := (pages + layout.Planes) / (layout.Planes + 1)
	return pages - taken, taken * layout.Planes
}

func (l *loop) startMTP(s *settings, head *drafter.MTP, pages int) error {
	if err := head.Start(drafter.MTPConfig{Setup: l.setup, Sequences: s.MaxNumSeqs, Pages: pages}); err != nil {
		return fmt.Errorf("the device failed on the MTP head's first pass: %w", err)
	}
	l.log.Info("KV pool", zap.String("for", "MTP head"), zap.Int("tokens", pages*step.PageTokens))
	l.executor.Lead(head)
	l.core.Proposer = head
	return nil
}
