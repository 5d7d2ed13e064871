package report

import (
	"fmt"
	"strings"

	"github.com/nearkv/nearkv/bench/device"
)

// kitFigures gathers what the kit's stages have measured.
type kitFigures struct {
	bench      *device.Result
	comparison *device.Comparison
	steps      []string
}

func (f *kitFigures) add(stage string, result []byte) error {
	switch kind, _, _ := strings.Cut(stage, "-"); kind {
	case "strategies":
		f.comparison = new(device.Comparison)
		return decode(result, f.comparison)
	case "bench", "peer": // a peer's result has the same keys
		r := new(device.Result)
		if err := decode(result, r); err != nil {
			return err
		}
		if stage == "bench" {
			f.bench = r
		}
		f.steps = append(f.steps, fmt.Sprintf("%s, %s: %s", stage, r.Model, stepTimes(r)))
	}
	return nil
}

func stepTimes(r *device.Result) string {
	var prefill, waits string
	if p := r.Prefill; p != nil {
		prefill = fmt.Sprintf("prefill of %d tokens %s ms", p.Tokens, number(p.Median))
	}
	var decodes []string
	for _, d := range r.Decode {
		// No target's line gives the share of a quantised model, which is for the bytes as they are encoded.
		share := when(r.Quantization != "", fmt.Sprintf(" (%.0f%% of the copy ceiling)", 100*d.Share))
		decodes = append(decodes, fmt.Sprintf("%s ms at batch %d%s", number(d.Median), d.Batch, share))
	}
	if r.Waits != nil {
		waits = r.Waits.Text()
	}
	return join("; ", prefill, when(len(decodes) > 0, "decode "+strings.Join(decodes, ", ")), when(r.DraftTokens > 0, "each row with a draft of "+count(r.DraftTokens, "token")), waits, when(r.Error != "", "incomplete: "+r.Error))
}

// lines lists each stage's step times, and then every target beside its figure.
func (f *kitFigures) lines() []string {
	return append(f.steps, device.Targets(f.bench, f.comparison)...)
}
