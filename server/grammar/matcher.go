package grammar

import (
	"errors"
	"fmt"
	"slices"
)

var errNoToken = errors.New("no token can continue the constrained output: " +
	"the vocabulary lacks a byte that it needs, or has it only in a stop token")

// A Matcher follows one output through a grammar. One goroutine at a time may use it.
//
// A mask has bit t%32 of word t/32 set if token t may come next. It belongs to
// the matcher, and is valid until the next Advance.
type Matcher struct {
	grammar        *Grammar
	ends           []int32
	machine        *machine
	threads, spare []thread
	view           view
	mask           []uint32
	masked         bool // mask is that of threads
}

// NewMatcher starts an output. The tokens in ends finish it: they are allowed
// exactly when the text is complete, whatever their bytes.
func (g *Grammar) NewMatcher(ends []int32) *Matcher {
	m := &Matcher{
		grammar: g,
		ends:    slices.DeleteFunc(slices.Clone(ends), func(id int32) bool { return id < 0 || int(id) >= g.vocabulary.size }),
		machine: newMachine(g.program),
		view:    view{numbers: map[[2]int32]int32{}},
		mask:    make([]uint32, g.vocabulary.words),
	}
	m.moveTo(m.machine.start(g.start))
	return m
}

// Fork returns a matcher at the same place in the output, which can go on without changing m. It takes the
// memory of reuse, which is nil or another fork. One goroutine at a time may use a matcher and all its forks.
func (m *Matcher) Fork(reuse *Matcher) *Matcher {
	if reuse == nil {
		reuse = &Matcher{view: view{numbers: map[[2]int32]int32{}}, mask: make([]uint32, len(m.mask))}
	}
	reuse.grammar, reuse.ends, reuse.machine, reuse.masked = m.grammar, m.ends, m.machine, false
	reuse.threads = append(reuse.threads[:0], m.threads...)
	reuse.view.key = append(reuse.view.key[:0], m.view.key...)
	return reuse
}

func (m *Matcher) moveTo(threads []thread) {
	m.threads, m.spare, m.masked = threads, m.threads, false
	m.view.take(m.grammar, m.machine, threads)
}

// Advance appends a token to the output. If the token is not allowed, it
// returns an error and changes nothing.
func (m *Matcher) Advance(token int32) error {
	if slices.Contains(m.ends, token) {
		if !m.Complete() {
			return fmt.Errorf("token %d ends the output before the grammar is satisfied", token)
		}
		m.moveTo(append(m.spare[:0], thread{node: accept}))
		return nil
	}
	tokens := m.grammar.vocabulary.tokens
	if token < 0 || int(token) >= len(tokens) || len(tokens[token]) == 0 {
		return fmt.Errorf("the grammar does not allow token %d, which has no text", token)
	}
	threads := m.threads
	for _, b := range tokens[token] {
		m.spare = m.machine.step(m.spare, threads, b)
		threads = m.spare
		if len(threads) == 0 {
			return fmt.Errorf("the grammar does not allow token %d (%q) here", token, tokens[token])
		}
	}
	m.moveTo(threads)
	return nil
}

// TryMask returns the mask if it is cached. It neither computes, waits for a
// computation nor allocates.
func (m *Matcher) TryMask() ([]uint32, bool) {
	if !m.masked {
		set, cached := m.grammar.vocabulary.masks.get(m.view.key)
		if !cached {
			return nil, false
		}
		usable := m.fill(set)
		if !usable {
			return nil, false
		}
	}
	return m.mask, true
}

// Mask returns the mask, and computes it if need be. It allows at least one
// token, unless the text is complete and the matcher has no ends.
func (m *Matcher) Mask() ([]uint32, error) {
	if mask, ok := m.TryMask(); ok {
		return mask, nil
	}
	set, err := m.grammar.allowed(m.view.key)
	if err != nil {
		return nil, err
	}
	usable := m.fill(set)
	if !usable {
		return nil, errNoToken
	}
	return m.mask, nil
}

// fill makes the mask from the grammar's tokens and the matcher's ends, and
// reports whether the output can go on or stop.
func (m *Matcher) fill(set tokenSet) bool {
	set.copyTo(m.mask)
	complete := m.Complete()
	for _, id := range m.ends {
		if complete {
			m.mask[id/32] |= 1 << (id % 32)
		} else {
			m.mask[id/32] &^= 1 << (id % 32)
		}
	}
	m.masked = complete || slices.ContainsFunc(m.mask, func(word uint32) bool { return word != 0 })
	return m.masked
}

// Complete reports whether the text so far is a whole sentence.
func (m *Matcher) Complete() bool { return m.threads[0].node == accept }

// Finished reports whether the text is complete and nothing can follow it.
func (m *Matcher) Finished() bool { return m.Complete() && len(m.threads) == 1 }
