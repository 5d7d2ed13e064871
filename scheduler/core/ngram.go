package core

import (
	"math/bits"

	"github.com/nearkv/nearkv/internal/step"
)

const (
	// ngramCandidates bounds the earlier places that one search compares.
	ngramCandidates = 16
	// ngramSlack is how many generated tokens the tables are sized for. More only share their entries, and every candidate is compared.
	ngramSlack = 4096
)

// ngramPriors is the acceptance that is expected before any is measured, after a match of under 4, 8 and 16 tokens, and of more.
var ngramPriors = [...]float64{0.2, 0.4, 0.6, 0.8}

// matchRates is acceptance by the length of the match.
type matchRates [len(ngramPriors)]acceptance

// ngram finds where a sequence's last tokens came before in it. What followed there is its draft.
// Each new token shows whether that would have been right, so acceptance is measured without verifying anything.
type ngram struct {
	latest  []int32 // [hash of the shortest n-gram]: the position after it, where it last came; or 0
	earlier []int32 // [such a position, modulo the length]: the one before, with the same hash
	indexed int     // leading tokens
	// The matched tokens before position source equal the last that were indexed.
	source, matched int
	rates           matchRates
}

func newNGram(prompt, limit int) *ngram {
	tokens := min(limit, prompt+ngramSlack)
	return &ngram{latest: make([]int32, 1<<bits.Len(uint(tokens/2))), earlier: make([]int32, tokens+1)}
}

func (n *ngram) before(position int) *int32 {
	if position >= len(n.earlier) {
		position %= len(n.earlier)
	}
	return &n.earlier[position]
}

func (n *ngram) class() int { return max(0, min(bits.Len(uint(n.matched))-2, len(ngramPriors)-1)) }

// acceptance returns that of the present match.
func (n *ngram) acceptance(all *matchRates) float64 {
	class := n.class()
	return n.rates[class].rate(all[class].rate(ngramPriors[class]))
}

// follow takes a sequence's new tokens, and adds to the rates of all sequences.
func (n *ngram) follow(s *Sequence, config *step.Speculation, all *matchRates) {
	for n.indexed < len(s.tokens) {
		if n.matched > 0 {
			hit := s.tokens[n.source] == s.tokens[n.indexed]
			n.rates[n.class()].count(hit, sequenceTrials)
			all[n.class()].count(hit, engineTrials)
			n.source++
			n.matched++
			if !hit {
				n.matched = 0
			}
		}
		n.indexed++
		if n.indexed < config.LookupMin {
			continue
		}
		latest := &n.latest[ngramHash(s.tokens[n.indexed-config.LookupMin:n.indexed])&uint32(len(n.latest)-1)]
		*n.before(n.indexed), *latest = *latest, int32(n.indexed)
		if n.indexed >= s.prompt && n.matched < config.LookupMax {
			n.search(s.tokens[:n.indexed], config)
		}
	}
}

func ngramHash(tokens []step.Token) (hash uint32) {
	for _, token := range tokens {
		hash = (hash ^ uint32(token)) * 0x9e3779b1
		hash ^= hash >> 15
	}
	return hash
}

// search looks for a longer match than the present one, and of equally long ones takes the latest.
func (n *ngram) search(tokens []step.Token, config *step.Speculation) {
	end := len(tokens)
	for i, at := 0, int(*n.before(end)); i < ngramCandidates && at > 0; i, at = i+1, int(*n.before(at)) {
		var matched int
		for matched < min(at, config.LookupMax) && tokens[at-1-matched] == tokens[end-1-matched] {
			matched++
		}
		if matched >= config.LookupMin && matched > n.matched {
			n.source, n.matched = at, matched
		}
	}
}

// draft fills in the tokens that followed the match. If those run out, they repeat.
func (n *ngram) draft(draft, tokens []step.Token) {
	for i := range draft {
		draft[i] = tokens[n.source+i%(len(tokens)-n.source)]
	}
}
