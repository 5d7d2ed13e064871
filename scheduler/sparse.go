package scheduler

import (
	"errors"
	"fmt"

	"go.uber.org/zap"

	"github.com/nearkv/nearkv/internal/step"
)

// This file refuses sparse attention wherever it could have no effect.

// parseSparse runs after parsePlacement.
func (s *settings) parseSparse() error {
	var why string
	switch {
	case s.SparseAttentionTokens == 0:
		return nil
	case !s.spawns && len(s.addresses) == 0:
		why = "--workers is " + s.Workers
	case s.strategy == step.GPUOnly:
		why = "--strategy gpu-only keeps KV off them"
	case s.strategy == step.Stream:
		why = "--strategy stream attends on the device"
	case s.ratio == 0:
		why = "--offload-ratio 0 keeps KV off them"
	default:
		return step.CheckSparseTokens(s.SparseAttentionTokens)
	}
	return fmt.Errorf("--sparse-attention-tokens applies only to attention on workers, and %s: drop one of them", why)
}

// checkSparse runs once the model's layers and the longest context are known.
func (l *loop) checkSparse() error {
	switch tokens := l.setup.SparseTokens; {
	case tokens == 0:
		return nil
	case l.setup.WorkerLayout().SparseTokens() == 0:
		return errors.New("--sparse-attention-tokens applies only to layers without a sliding window, and this model has none: drop it")
	case tokens >= l.info.MaxModelLen:
		return fmt.Errorf("--sparse-attention-tokens %d would leave nothing out, since no request has over %d tokens: lower it, or drop it", tokens, l.info.MaxModelLen)
	}
	l.log.Warn("sparse attention is on, which is lossy: a generated token whose KV is on workers reads only a part of it", zap.Int("sparse_attention_tokens", l.setup.SparseTokens))
	return nil
}
