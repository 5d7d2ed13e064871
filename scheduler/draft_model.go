package scheduler

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"

	"go.uber.org/zap"

	"github.com/nearkv/nearkv/device"
	"github.com/nearkv/nearkv/internal/host"
	"github.com/nearkv/nearkv/internal/step"
	"github.com/nearkv/nearkv/model"
	"github.com/nearkv/nearkv/model/checkpoint"
	"github.com/nearkv/nearkv/model/tokenizer"
	"github.com/nearkv/nearkv/pipeline/drafter"
	"github.com/nearkv/nearkv/pipeline/executor"
)

// This file sets up the second model of --speculative-config's method draft_model.

const (
	// draftKVShare is the most of the device's spare memory that the draft model's pool takes by default.
	draftKVShare = 0.25
	// warmDrafts is the sequences for which graphs are captured at start. Drafts seldom pay for more.
	warmDrafts = 32
)

// draftModelConfig is the keys of --speculative-config that describe a draft model. Those before KVTokens are vLLM's.
type draftModelConfig struct {
	Revision       string `json:"revision"`
	Quantization   string `json:"quantization"`
	MaxModelLen    int    `json:"max_model_len"`
	EnforceEager   *bool  `json:"enforce_eager"`
	TensorParallel *int   `json:"draft_tensor_parallel_size"`

	KVTokens int `json:"draft_kv_tokens"`
}

func (c draftModelConfig) check(drafters step.Drafters, name string) error {
	if c.TensorParallel != nil && *c.TensorParallel != 1 {
		return fmt.Errorf("draft_tensor_parallel_size is %d, but nearkv uses one device: use 1", *c.TensorParallel)
	}
	c.TensorParallel = nil
	switch used := drafters.Has(step.DraftModel); {
	case used && name == "":
		return errors.New("the method draft_model needs a model: give a Hugging Face id, a folder or a GGUF file")
	case !used && name != "":
		return errors.New("model is for the method draft_model")
	case !used && c != draftModelConfig{}:
		return errors.New("revision, quantization, max_model_len, enforce_eager and draft_kv_tokens are for the method draft_model")
	}
	return errors.Join(
		checkpoint.CheckQuantisationFlag(c.Quantization),
		within("max_model_len", c.MaxModelLen, 2, maxTokens), within("draft_kv_tokens", c.KVTokens, 4*step.PageTokens, maxTokens))
}

// draftModel is a draft model on its device.
type draftModel struct {
	*Engine // which never runs, and has no core
	device  device.Device
	config  *model.Config
	flags   *settings // as if it were the served model
}

// loadDraftModel comes before the served model is loaded, so that whatever is sized by the device's free memory allows for it.
func (e *Engine) loadDraftModel(ctx context.Context, s *settings, dir string, target *model.Config) (err error) {
	if !s.speculation.Drafters.Has(step.DraftModel) {
		return nil
	}
	d := &draftModel{Engine: &Engine{}, flags: s.forDraftModel()}
	d.log = d.flags.Log
	d.info.Dir, d.config, err = findModel(ctx, d.flags)
	if err == nil {
		err = d.check(s, dir, target)
	}
	if err == nil {
		d.backend, err = e.backend.Second(d.flags.EnforceEager, d.log)
	}
	var m *model.Model
	if err == nil {
		d.device, m, err = d.loadModel(ctx, d.flags, d.config, d.Engine)
	}
	if err != nil {
		return fmt.Errorf("--speculative-config: the draft model %s: %w", d.flags.Model, err)
	}
	d.info.MaxModelLen = min(cmp.Or(s.MaxModelLen, target.DefaultContext), cmp.Or(s.speculation.draft.MaxModelLen, d.config.DefaultContext))
	d.setup = &step.Setup{
		Layout: m.Layout, MaxRows: s.MaxNumBatchedTokens, MaxSampled: s.maxSampled(), MaxContext: d.info.MaxModelLen, HeadShare: m.HeadShare, DeviceOnly: true,
	}
	d.executor = executor.New(d.setup, d.device, m, stopwatch())
	e.draftModel = d
	return nil
}

func (s *settings) forDraftModel() *settings {
	d, keys := *s, &s.speculation.draft
	d.Model, d.Revision, d.Quantization = s.speculation.model, keys.Revision, keys.Quantization
	d.EnforceEager = *cmp.Or(keys.EnforceEager, &s.EnforceEager)
	d.LoadFormat, d.MaxModelLen, d.experts = "auto", 0, expertSettings{}
	d.Log = s.Log.With(zap.String("for", "draft model"))
	return &d
}

func (d *draftModel) check(s *settings, targetDir string, target *model.Config) error {
	if d.config.Delta.Layers > 0 {
		return errors.New("it has a recurrent state, out of which a rejected draft cannot be taken: choose a model with attention alone")
	}
	if tokens := s.speculation.draft.MaxModelLen; tokens > d.config.MaxPositions {
		return fmt.Errorf("max_model_len %d is beyond the %d positions that it was made for", tokens, d.config.MaxPositions)
	}
	own, err := tokenizer.Load(d.info.Dir)
	var served *tokenizer.Tokenizer
	if err == nil {
		served, err = tokenizer.Load(targetDir)
	}
	switch {
	case errors.Is(err, fs.ErrNotExist) && d.config.Vocab == target.Vocab:
		return nil
	case errors.Is(err, fs.ErrNotExist):
		return fmt.Errorf("it has %d ids and %s has %d, and without both tokenizers they cannot be compared: %w", d.config.Vocab, s.Model, target.Vocab, err)
	case err != nil:
		return err
	}
	if id, differs := firstDifference(own, served, min(d.config.Vocab, target.Vocab)); differs {
		return fmt.Errorf("its tokenizer is not that of %s, since id %d is %q in it and %q there: choose a model of the same family", s.Model, id, own.Bytes(id), served.Bytes(id))
	}
	return nil
}

// firstDifference compares the ordinary tokens of two tokenizers. Models of one family often name their added tokens differently.
func firstDifference(a, b *tokenizer.Tokenizer, ids int) (id step.Token, differs bool) {
	added := map[step.Token]bool{}
	for _, t := range []*tokenizer.Tokenizer{a, b} {
		for _, token := range t.Added() {
			added[token.ID] = true
		}
	}
	for id := range step.Token(ids) {
		if x, y := a.Bytes(id), b.Bytes(id); x != nil && y != nil && !added[id] && !bytes.Equal(x, y) {
			return id, true
		}
	}
	return 0, false
}

// start takes the draft model's pool and graphs, just before the served model's pool takes what is left.
func (d *draftModel) start(ctx context.Context, s *settings, target *loop) (step.Proposer, error) {
	pages, fix, err := d.poolPages(s, target)
	if err != nil {
		return nil, err
	}
	if err := d.device.NewPages(pages, 0); err != nil {
		return nil, fmt.Errorf("%w: %s", err, fix)
	}
	layout := d.setup.Layout
	d.log.Info("KV pool", zap.Int("tokens", layout.PoolTokens(pages)), zap.String("size", host.FormatBytes(int64(pages)*d.backend.PageBytes(layout))),
		zap.Int("max_model_len", d.info.MaxModelLen))
	if err := d.selfTest(d.flags, d.config); err != nil {
		return nil, err
	}
	if err := d.executor.Warm(ctx, min(s.MaxNumSeqs, warmDrafts), false); err != nil {
		return nil, err
	}
	return drafter.New(drafter.Config{Setup: d.setup, Pages: pages, Vocab: d.config.Vocab, TargetVocab: target.info.Vocab}, d.executor, stopwatch())
}

// poolPages gives the draft model as many tokens as the served one has on the device, within draftKVShare. fix says how to ask for fewer.
func (d *draftModel) poolPages(s *settings, target *loop) (pages int, fix string, err error) {
	layout := d.setup.Layout
	if tokens := s.speculation.draft.KVTokens; tokens != 0 {
		return layout.PoolPages(tokens), "lower draft_kv_tokens", nil
	}
	pages = layout.PoolPages(s.DeviceKVTokens)
	if pages == 0 {
		spare, err := d.device.SparePages(func() error { return errors.Join(target.executor.Rehearse(), d.executor.Rehearse()) })
		if err != nil {
			return 0, "", err
		}
		tokenBytes := func(l *step.Layout) float64 { return float64(d.backend.PageBytes(l)) * float64(len(l.Groups)) }
		pages = int(float64(spare) * min(draftKVShare, tokenBytes(layout)/(tokenBytes(layout)+tokenBytes(target.setup.Layout))))
	}
	useful := layout.PoolPages(min(maxTokens, s.MaxNumSeqs*(d.info.MaxModelLen+drafter.GrowingTokens+step.PageTokens)))
	return max(len(layout.Groups), min(pages, useful)), "set draft_kv_tokens", nil
}
