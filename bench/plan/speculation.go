package plan

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"strconv"
	"strings"

	"github.com/nearkv/nearkv/internal/step"
	"github.com/nearkv/nearkv/model"
)

const noSpeculation = "none"

// speculation is the drafts that a plan assumes. The zero value is none.
type speculation struct {
	method     string
	config     string // as --speculative-config takes it
	acceptance float64
}

// newSpeculation checks what only a plan has to. The engine checks the rest.
func newSpeculation(cfg Config) (s speculation, err error) {
	text, rate := strings.TrimSpace(cfg.SpeculativeConfig), cfg.AcceptanceRate
	isDefault := text == "" || text == "auto"
	switch {
	case rate == nil && (isDefault || text == noSpeculation):
		return s, nil
	case rate == nil:
		return s, errors.New("--speculative-config needs an --acceptance-rate to assume, such as 0.85: only real weights and text can measure one")
	case !(*rate >= 0 && *rate <= 1):
		return s, fmt.Errorf("--acceptance-rate %v is out of range: use 0 to 1", *rate)
	case text == noSpeculation:
		return s, errors.New("--acceptance-rate is for drafts, and --speculative-config none has none: drop one of them")
	case isDefault:
		text = `{"method":"self"}`
	}
	var compact bytes.Buffer
	var keys struct{ Method string }
	if json.Compact(&compact, []byte(text)) != nil || json.Unmarshal(compact.Bytes(), &keys) != nil {
		return s, fmt.Errorf(`--speculative-config: %q is not a JSON object such as '{"method": "self"}'`, text)
	}
	if keys.Method != step.Self.String() && keys.Method != step.NGram.String() && keys.Method != step.MTP.String() {
		return s, fmt.Errorf(`--speculative-config: a plan cannot price the method %q: name one of self, ngram and mtp, for which --acceptance-rate then stands`, keys.Method)
	}
	return speculation{keys.Method, compact.String(), *rate}, nil
}

// withHead returns a model with the MTP head that the drafts need, if they need one.
func (s speculation) withHead(m *model.Config) (*model.Config, error) {
	if s.method != step.MTP.String() {
		return m, nil
	}
	m, err := m.WithMTP()
	if err != nil {
		return nil, fmt.Errorf("--speculative-config: %w", err)
	}
	return m, nil
}

// of returns a run's --speculative-config. Only sequences that workers attend draft for themselves, but any run has the other drafts.
func (s speculation) of(r *run) string {
	ratio, err := strconv.ParseFloat(r.ratio, 64)
	workersAttend := r.workers > 0 && r.strategy != step.Stream.String() && (err != nil || ratio > 0)
	if s.method == "" || s.method == step.Self.String() && !workersAttend {
		return noSpeculation
	}
	return s.config
}

// String is for the head of a plan.
func (s speculation) String() string {
	if s.method == "" {
		return "none"
	}
	return fmt.Sprintf("%s drafts, with an ASSUMED acceptance rate of %v", s.method, s.acceptance)
}

func (s speculation) note() string {
	if s.method == "" {
		return "No speculation is predicted. By default a server under auto speculates where that pays: give --acceptance-rate to predict it."
	}
	note := fmt.Sprintf("The acceptance rate is assumed, not measured: each token of a draft is accepted with a chance of %v, if those before it are. ", s.acceptance)
	if s.method == step.NGram.String() {
		return note + "Every step is taken to find an n-gram, and gpu-only has the same drafts."
	}
	if s.method == step.MTP.String() {
		return note + "The weights and the KV include the MTP head's, and gpu-only has the same drafts."
	}
	return note + "Only sequences on workers draft for themselves, so gpu-only does not."
}
