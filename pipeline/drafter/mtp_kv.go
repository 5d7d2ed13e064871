package drafter

import (
	"slices"

	"github.com/nearkv/nearkv/device"
	"github.com/nearkv/nearkv/internal/step"
)

// mtpKV is what an MTP head keeps of the sequences that run: KV of one layer, and the model's last few hidden states.
// When its pages run out, the sequence that has the most gives up its oldest.
type mtpKV struct {
	all       []mtpSequence
	sequences map[step.SequenceID]*mtpSequence
	unused    []*mtpSequence
	free      []step.PageID
}

type mtpSequence struct {
	// Its KV starts at this position, which is in the first slot of its first page.
	start int
	span  [1]step.Span

	hidden               device.Buffer // the states at some positions, of which the next chunk or draft follows one
	hiddenFrom, hiddenTo int
}

// newMTPKV divides hidden among so many sequences.
func newMTPKV(config *MTPConfig, hidden device.Buffer) *mtpKV {
	k := &mtpKV{all: make([]mtpSequence, config.Sequences), sequences: make(map[step.SequenceID]*mtpSequence, config.Sequences)}
	rows := hidden.Rows / config.Sequences
	for i := range k.all {
		s := &k.all[i]
		s.hidden = hidden.Slice(i*rows, rows)
		s.span[0].Pages = make([]step.PageID, 0, min(config.Pages, step.PagesFor(config.Setup.MaxContext)))
		k.unused = append(k.unused, s)
	}
	for page := config.Pages - 1; page >= 0; page-- {
		k.free = append(k.free, step.PageID(config.Setup.StreamPages+page))
	}
	return k
}

// follows reports whether the hidden state before a position is kept.
func (s *mtpSequence) follows(position int) bool {
	return s.hiddenFrom < position && position <= s.hiddenTo
}

func (s *mtpSequence) hiddenBefore(position int) device.Buffer {
	return s.hidden.Slice(s.hidden.Row+position-1-s.hiddenFrom, 1)
}

// open returns the sequence of a chunk, or nil if there is no room for another. If the
// hidden state before the chunk is not known, as after a cache hit, its KV starts anew at the chunk's second row.
func (k *mtpKV) open(chunk *step.Chunk) *mtpSequence {
	s := k.sequences[chunk.Sequence]
	if s != nil && s.follows(chunk.Position) {
		return s
	}
	k.release(chunk.Sequence)
	if len(k.unused) == 0 {
		return nil
	}
	s, k.unused = k.unused[len(k.unused)-1], k.unused[:len(k.unused)-1]
	s.start, s.hiddenFrom, s.hiddenTo = chunk.Position+1, 0, 0
	k.sequences[chunk.Sequence] = s
	return s
}

// reserve gives a sequence pages up to a position. That may move the start of any sequence.
func (k *mtpKV) reserve(s *mtpSequence, end int) {
	for span := &s.span[0]; s.start+span.End() < end; {
		if len(k.free) == 0 {
			k.freeOldest()
		}
		span.Pages, k.free = append(span.Pages, k.free[len(k.free)-1]), k.free[:len(k.free)-1]
	}
}

func (k *mtpKV) freeOldest() {
	longest := &k.all[0]
	for i := range k.all {
		if k.all[i].span[0].End() > longest.span[0].End() {
			longest = &k.all[i]
		}
	}
	span := &longest.span[0]
	k.free = append(k.free, span.Pages[0])
	span.Pages = slices.Delete(span.Pages, 0, 1)
	longest.start += step.PageTokens
}

func (k *mtpKV) release(id step.SequenceID) {
	s := k.sequences[id]
	if s == nil {
		return
	}
	k.free = append(k.free, s.span[0].Pages...)
	s.span[0].Pages = s.span[0].Pages[:0]
	delete(k.sequences, id)
	k.unused = append(k.unused, s)
}
