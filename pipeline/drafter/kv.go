package drafter

import (
	"slices"

	"github.com/nearkv/nearkv/internal/step"
	"github.com/nearkv/nearkv/kvstore"
)

// GrowingTokens is the room that a newcomer has to leave for each sequence, itself included, so that none soon loses all that it has read.
const GrowingTokens = 2 * step.PageTokens

// kv is the draft model's pages, and the sequences that have them. A layer with a window keeps all of a sequence's.
type kv struct {
	groups    int
	pool      *kvstore.Pool
	sequences map[step.SequenceID]*sequence
	unused    []*sequence // whose memory the next ones take
}

// sequence is what the draft model has stored of a request.
type sequence struct {
	stored  int          // leading tokens of the request
	guessed []step.Token // stored after those, from its last draft
	spans   []step.Span  // [group]
}

func newKV(groups, pages int) kv {
	return kv{groups: groups, pool: kvstore.NewPool(step.PageID(pages)), sequences: map[step.SequenceID]*sequence{}}
}

// admits reports whether there is room for another sequence, of so many tokens.
func (k *kv) admits(tokens int) bool {
	return k.groups*step.PagesFor(tokens+GrowingTokens*(len(k.sequences)+1)) <= k.pool.Room()
}

// reserve returns a sequence with pages for so many tokens. If the pool lacks those, it frees the sequence's and returns nil.
func (k *kv) reserve(p *step.Proposal, tokens int) *sequence {
	s := k.sequences[p.Sequence]
	if s == nil {
		if !k.admits(len(p.Tokens)) { // another has come since it was offered
			return nil
		}
		s = k.add(p)
	}
	more := max(0, step.PagesFor(tokens)-len(s.spans[0].Pages))
	if more*k.groups > k.pool.Room() {
		k.release(p.Sequence)
		return nil
	}
	for i := 0; i < k.groups && more > 0; i++ {
		s.spans[i].Pages = k.pool.Extend(s.spans[i].Pages, more)
	}
	return s
}

// add makes room for the longest that a sequence can get, so that drafting does not allocate.
func (k *kv) add(p *step.Proposal) *sequence {
	if len(k.unused) == 0 {
		k.unused = append(k.unused, &sequence{guessed: make([]step.Token, 0, step.MaxDraft), spans: make([]step.Span, k.groups)})
	}
	s := k.unused[len(k.unused)-1]
	k.unused = k.unused[:len(k.unused)-1]
	s.stored, s.guessed = 0, s.guessed[:0]
	for i := range s.spans {
		s.spans[i] = step.Span{Group: int32(i), Pages: slices.Grow(s.spans[i].Pages[:0], step.PagesFor(p.Limit))}
	}
	k.sequences[p.Sequence] = s
	return s
}

func (k *kv) release(id step.SequenceID) {
	s := k.sequences[id]
	if s == nil {
		return
	}
	for _, span := range s.spans {
		k.pool.Release(span.Pages, 0)
	}
	delete(k.sequences, id)
	k.unused = append(k.unused, s)
}

// rewind keeps the guesses that the request's tokens have confirmed. The last of those tokens is always read, since a draft starts from its logits.
func (s *sequence) rewind(tokens []step.Token) {
	for _, guess := range s.guessed {
		if s.stored == len(tokens) || tokens[s.stored] != guess {
			break
		}
		s.stored++
	}
	s.stored, s.guessed = min(s.stored, len(tokens)-1), s.guessed[:0]
}
