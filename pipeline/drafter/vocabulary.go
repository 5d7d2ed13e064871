package drafter

import "github.com/nearkv/nearkv/internal/step"

// vocabulary fits a request's tokens and sampling to the draft model, whose embedding may be padded to another size.
// What it returns is valid until the next reset.
type vocabulary struct {
	own, target int

	tokens    []step.Token
	samplings []step.Sampling
	edits     []step.Edit
	masks     []uint32
}

func (v *vocabulary) reset() {
	v.tokens, v.samplings, v.edits, v.masks = v.tokens[:0], v.samplings[:0], v.edits[:0], v.masks[:0]
}

// inputs returns tokens with the first id in place of any that the draft model lacks.
func (v *vocabulary) inputs(tokens []step.Token) []step.Token {
	first := len(v.tokens)
	for _, token := range tokens {
		if int(token) >= v.own {
			token = 0
		}
		v.tokens = append(v.tokens, token)
	}
	return v.tokens[first:]
}

// sampling returns the same draw, without log-probabilities.
func (v *vocabulary) sampling(of *step.Sampling) *step.Sampling {
	v.samplings = append(v.samplings, *of)
	s := &v.samplings[len(v.samplings)-1]
	s.Logprobs, s.TopLogprobs = false, 0
	if v.own < v.target {
		first := len(v.edits)
		for _, edit := range s.Edits {
			if int(edit.Token) < v.own {
				v.edits = append(v.edits, edit)
			}
		}
		s.Edits = v.edits[first:]
	}
	if words := (v.own + 31) / 32; s.Allowed != nil && len(s.Allowed) < words {
		first := len(v.masks)
		v.masks = append(v.masks, s.Allowed...)
		for range words - len(s.Allowed) {
			v.masks = append(v.masks, 0)
		}
		s.Allowed = v.masks[first:]
	}
	return s
}
