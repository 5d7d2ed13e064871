package core

import (
	"cmp"
	"maps"
	"math"
	"slices"

	"github.com/nearkv/nearkv/internal/step"
)

// penalties keeps one answer's edits to the logits up to date, without going over them for each token.
type penalties struct {
	request  *Request
	biases   []step.Edit  // the request's, which all its answers share
	repeated []step.Token // the prompt's tokens, in order and once each, if repeating them is penalised
	ends     []step.Token // those that MinTokens holds back

	edits  []step.Edit                // biases and repeated in order of token, and then the others
	sorted int                        // how many of edits are in order
	edited map[step.Token]editedToken // by this answer; nil until it is about to run
}

type editedToken struct {
	index     int32 // in edits
	generated bool
}

// biases returns the edits of the tokens that the model suppresses, and over those of LogitBias, in order of token.
func (m *Model) biases(r *Request) []step.Edit {
	biases := map[step.Token]float64{}
	for _, token := range m.defaults.Suppressed {
		if token >= 0 && int(token) < m.Info.Vocab { // No other could be drawn.
			biases[token] = math.Inf(-1)
		}
	}
	maps.Copy(biases, r.LogitBias)
	edits := make([]step.Edit, len(biases))
	for i, token := range slices.Sorted(maps.Keys(biases)) {
		edits[i] = step.Edit{Token: token, Penalty: 1, Bias: float32(biases[token])}
	}
	return edits
}

func (r *Request) penalises() bool {
	return r.PresencePenalty != 0 || r.FrequencyPenalty != 0 || r.RepetitionPenalty != 1
}

// editsVary reports whether an answer's edits change from token to token. If not, they are the request's biases.
func (r *Request) editsVary() bool { return r.penalises() || r.MinTokens > 0 }

// current returns the edits for the next token. They can be as many as the vocabulary
// has tokens, so they are not made while the answer waits.
func (p *penalties) current() []step.Edit {
	if p.edited != nil {
		return p.edits
	}
	p.edits = merge(p.biases, p.repeated, float32(p.request.RepetitionPenalty))
	p.sorted, p.edited = len(p.edits), map[step.Token]editedToken{}
	for i := 0; p.request.MinTokens > 0 && i < len(p.ends); i++ {
		p.edit(p.ends[i]).Bias = float32(math.Inf(-1))
	}
	return p.edits
}

// merge returns a copy of biases in which each of repeated has a penalty. All three are in order of token.
func merge(biases []step.Edit, repeated []step.Token, penalty float32) []step.Edit {
	const spare = 256 // for the tokens that the answer adds, so that the first does not copy the rest again
	edits := make([]step.Edit, 0, len(biases)+len(repeated)+spare)
	for _, token := range repeated {
		before, biased := findEdit(biases, token)
		edits = append(edits, biases[:before]...)
		biases = biases[before:]
		edit := step.Edit{Token: token, Penalty: penalty}
		if biased {
			edit.Bias, biases = biases[0].Bias, biases[1:]
		}
		edits = append(edits, edit)
	}
	return append(edits, biases...)
}

func findEdit(sorted []step.Edit, token step.Token) (index int, found bool) {
	return slices.BinarySearchFunc(sorted, token, func(e step.Edit, t step.Token) int { return cmp.Compare(e.Token, t) })
}

// find returns the index of a token's edit, if it has one.
func (p *penalties) find(token step.Token) (index int, found bool) {
	if e, ok := p.edited[token]; ok {
		return int(e.index), true
	}
	return findEdit(p.edits[:p.sorted], token)
}

func (p *penalties) edit(token step.Token) *step.Edit {
	index, found := p.find(token)
	if !found {
		index = len(p.edits)
		p.edits = append(p.edits, step.Edit{Token: token, Penalty: 1})
	}
	p.edited[token] = editedToken{int32(index), p.edited[token].generated}
	return &p.edits[index]
}

// count takes the answer's latest token, and how many it has now.
func (p *penalties) count(token step.Token, generated int) {
	if p.request.penalises() {
		edit := p.edit(token)
		e := p.edited[token]
		p.penalise(edit, e.generated)
		p.edited[token] = editedToken{e.index, true}
	}
	p.releaseEnds(p.edits, generated)
}

// countDraft is count for a draft's last token. It changes only edits, which is a copy of those before that token.
func (p *penalties) countDraft(edits []step.Edit, draft []step.Token, generated int) []step.Edit {
	if p.request.penalises() {
		token := draft[len(draft)-1]
		index, found := p.find(token)
		if !found { // it is among those that the draft has added, or follows them
			index = len(p.edits)
			for index < len(edits) && edits[index].Token != token {
				index++
			}
		}
		if index == len(edits) {
			edits = append(edits, step.Edit{Token: token, Penalty: 1})
		}
		p.penalise(&edits[index], p.edited[token].generated || slices.Contains(draft[:len(draft)-1], token))
	}
	p.releaseEnds(edits, generated)
	return edits
}

// penalise changes a token's edit for one more use of it.
func (p *penalties) penalise(edit *step.Edit, generatedBefore bool) {
	r := p.request
	edit.Penalty, edit.Bias = float32(r.RepetitionPenalty), edit.Bias-float32(r.FrequencyPenalty)
	if !generatedBefore {
		edit.Bias -= float32(r.PresencePenalty)
	}
}

// releaseEnds stops holding back the tokens that end the answer, if it has just reached MinTokens.
func (p *penalties) releaseEnds(edits []step.Edit, generated int) {
	for i := 0; generated == p.request.MinTokens && i < len(p.ends); i++ {
		edit := &edits[p.edited[p.ends[i]].index]
		edit.Bias = 0
		if index, biased := findEdit(p.biases, edit.Token); biased {
			edit.Bias = p.biases[index].Bias
		}
	}
}

// forbids reports whether the model suppresses a token.
func (p *penalties) forbids(token step.Token) bool {
	index, biased := findEdit(p.biases, token)
	return biased && math.IsInf(float64(p.biases[index].Bias), -1)
}
