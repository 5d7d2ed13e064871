package load

import (
	"fmt"
	"math"
	"strconv"
)

const (
	draftsMetric = "vllm:spec_decode_num_drafts_total"

	loopWarning = "drafts were accepted on random prompts, on which models loop, so real text may be slower: compare servers with --speculative-config none"
)

// Drafts is what a server's speculation came to during a run, under the keys of vLLM's benchmark.
type Drafts struct {
	Verified int `json:"spec_decode_num_drafts"`
	Tokens   int `json:"spec_decode_draft_tokens"`
	Accepted int `json:"spec_decode_accepted_tokens"`

	Percent    float64   `json:"spec_decode_acceptance_rate"`               // of the tokens
	Length     float64   `json:"spec_decode_acceptance_length"`             // the tokens that a draft gave, with the one that would have come without it
	ByPosition []float64 `json:"spec_decode_per_position_acceptance_rates"` // shares of the drafts
}

// NewDrafts derives the rates from the counts. It returns nil if no draft was verified.
func NewDrafts(verified, tokens, accepted int, byPosition []uint64) *Drafts {
	if verified <= 0 || tokens <= 0 || accepted < 0 {
		return nil
	}
	d := &Drafts{
		Verified: verified, Tokens: tokens, Accepted: accepted, ByPosition: []float64{},
		Percent: 100 * float64(accepted) / float64(tokens), Length: 1 + float64(accepted)/float64(verified),
	}
	for _, n := range byPosition {
		d.ByPosition = append(d.ByPosition, float64(n)/float64(verified))
	}
	return d
}

// draftsBetween returns the drafts between two readings, of nearkv or of vLLM.
func draftsBetween(from, to page) *Drafts {
	rise := func(name, position string) int { return int(to.sum(name, position) - from.sum(name, position)) }
	const perPosition = "vllm:spec_decode_num_accepted_tokens_per_pos_total"
	var byPosition []uint64
	for _, text := range to.labels(perPosition, "position") {
		if position, err := strconv.Atoi(text); err == nil && position == len(byPosition) {
			byPosition = append(byPosition, uint64(max(0, rise(perPosition, text))))
		}
	}
	return NewDrafts(rise(draftsMetric, ""), rise("vllm:spec_decode_num_draft_tokens_total", ""), rise("vllm:spec_decode_num_accepted_tokens_total", ""), byPosition)
}

// sum adds up a counter's series at a position in the draft, or at "" if it has no such label. vLLM has one for each engine.
func (p page) sum(name, position string) (total float64) {
	for _, m := range p[name].GetMetric() {
		if x := m.GetCounter().GetValue() + m.GetUntyped().GetValue(); label(m, "position") == position && !math.IsNaN(x) && !math.IsInf(x, 0) {
			total += x
		}
	}
	return total
}

func (d *Drafts) draftLines() []string {
	return []string{
		fmt.Sprintf("%-30s%10d", "Drafts", d.Verified),
		fmt.Sprintf("%-30s%10d  %.1f%% of %d", "Accepted draft tokens", d.Accepted, d.Percent, d.Tokens),
		fmt.Sprintf("%-30s%10.2f", "Tokens for each draft", d.Length),
	}
}
