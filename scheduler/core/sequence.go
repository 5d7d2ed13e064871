package core

import (
	"slices"

	"github.com/nearkv/nearkv/internal/step"
)

// Sequence is one request, from its arrival to its end. The fields that every step
// reads come first: with thousands running, a step's time is the cache lines that it touches.
// It fills seven exactly, so each one that is allocated starts on a line.
type Sequence struct {
	tokens   []step.Token // prompt, then output
	stored   int          // leading tokens whose KV exists
	room     int          // leading tokens that every group has had pages for
	inFlight int          // rows in steps that have not reported on them
	spans    []step.Span  // where the KV that it still needs lives, and room for more
	moving   *move        // the copy that is being made of its pages

	prompt, limit int             // tokens at the start, and at most
	id            step.SequenceID // rises with arrival
	passed        int32           // steps since it last ran
	state         step.StateID    // while it runs, if the model has recurrent layers
	named         int             // leading pages that the prefix cache knows of
	unscored      int             // tokens at the prompt's end that score has yet to get
	sink          step.Sink
	cached        int32  // tokens of the prompt that it found in the cache
	ahead         int32  // of its rows in flight, those in the later of two steps
	plannedIn     uint32 // the low bits of the number of the last step that it was scheduled for
	chunk         int32  // its index in that step's work
	ended         bool
	void          bool // its rows in flight follow some that failed, so their results are dropped
	runs          bool // it is not waiting
	offloaded     bool // boundForWorkers, as placement has counted it
	mayCallTool   bool // it has toolCalls
	awaitsTool    bool // it has generated one of toolCalls
	streamed      bool // its first rows in flight attend on the device, wherever their KV is
	aheadStreamed bool // likewise, those ahead
	private       bool // its pages stay out of the prefix cache
	ignoreEOS     bool
	flex          bool
	cancelled     bool
	admitted      bool // at least once
	scoreTop      int8
	repeats       uint8 // accepted draft tokens that its state has yet to go through, before its last token
	guide         step.Guide
	drafts        *drafts // nil if it never speculates

	toolCalls   []step.Token
	tier        Tier
	heldPages   int32           // by its spans, as placement has counted them
	pages       [][]step.PageID // [group][page of the sequence]; backs the spans
	movedAt     uint64          // the step in which it last changed places
	keys        []step.Key      // the salt's, and then one for each full page of tokens, as far as they were needed
	sampling    step.Sampling
	priority    int
	startedAs   uint64 // the number of its latest admission
	onAdmission func()
	score       func(*step.Sample)
	follows     lead
	shared      sharedPrefix
}

// NewSequence takes a valid request that may grow to limit tokens. It needs nothing of a core,
// so a request's own goroutine can copy and hash a prompt while steps go on.
func (c *Config) NewSequence(request *step.Request, limit int) *Sequence {
	s := &Sequence{
		tokens: slices.Clone(request.Prompt), prompt: len(request.Prompt), limit: limit,
		sampling: request.Sampling, ignoreEOS: request.IgnoreEOS, sink: request.Sink,
		keys: []step.Key{step.RootKey(request.CacheSalt)}, toolCalls: request.ToolCalls, mayCallTool: len(request.ToolCalls) > 0,
		priority: request.Priority, flex: request.Flex, guide: request.Guide, onAdmission: request.Admitted,
		score: request.Score, scoreTop: int8(request.ScoreTop),
	}
	if s.score != nil {
		s.unscored = s.prompt - 1
	}
	if pages := s.prompt / step.PageTokens; c.Caches {
		s.keys = slices.Grow(s.keys, pages)
		s.key(pages - 1)
	}
	return s
}

// next returns the position of the first row that is neither stored nor in flight.
func (s *Sequence) next() int { return s.stored + s.inFlight }

// length counts the known tokens, and one that a step is drawing.
func (s *Sequence) length() int { return max(len(s.tokens), s.next()+1) }

// backlog returns the rows that can be scheduled.
func (s *Sequence) backlog() int { return s.length() - s.next() }

func (s *Sequence) generated() int { return len(s.tokens) - s.prompt }

// reusablePages returns how many leading pages may come from the prefix cache. The
// last token never does, nor one before an unscored token: their logits are needed.
func (s *Sequence) reusablePages() int { return (len(s.tokens) - 1 - s.unscored) / step.PageTokens }

// busy reports whether a step is using the sequence's pages.
func (s *Sequence) busy() bool { return s.inFlight > 0 || s.moving != nil }

// decodesFrom returns the first position from which its rows count as decoding.
func (s *Sequence) decodesFrom() int { return max(len(s.tokens)-1-int(s.repeats), s.prompt) }

// decoding reports whether the only tokens left to store are those that its last step generated.
func (s *Sequence) decoding() bool { return s.stored < len(s.tokens) && s.stored >= s.decodesFrom() }

// decodesNext reports whether that is so once its rows in flight are done.
func (s *Sequence) decodesNext() bool { return s.next() >= s.decodesFrom() }

func (s *Sequence) holds(t Tier) bool {
	for i := range s.spans {
		if t.has(s.spans[i].Place) {
			return true
		}
	}
	return false
}

// boundForWorkers reports whether the sequence has KV on a worker, or will once its move has ended, and is still open.
func (s *Sequence) boundForWorkers() bool {
	if s.ended {
		return false
	}
	if s.moving != nil {
		return s.moving.to != step.Device
	}
	return s.holds(OnWorkers)
}

// startChunk describes the sequence's next rows, which are in flight from now on.
func (s *Sequence) startChunk(chunk *step.Chunk, rows int) {
	first := s.next()
	chunk.Sequence = s.id
	chunk.Position = first
	if first < len(s.tokens) {
		chunk.Tokens = s.tokens[first:][:rows]
	} else {
		chunk.Tokens = unknownToken
		chunk.Fed = true
	}
	chunk.Spans = s.spans
	chunk.Decodes = s.decodesNext()
	chunk.Passed = int(s.passed)
	chunk.Flex = s.flex
	if s.unscored > 0 && first < s.prompt {
		chunk.Given = s.tokens[first+1 : min(first+1+rows, s.prompt)]
		chunk.ScoreTop = int32(s.scoreTop)
	}
	if rows == s.backlog() {
		chunk.Sampling = &s.sampling
	}
	if s.inFlight > 0 {
		s.ahead = int32(rows)
	}
	if s.drafts != nil {
		s.drafts.step, chunk.MayDraft = step.Draft{}, true
	}
	s.inFlight += rows
	s.passed = 0
}

// stream notes that the chunk which was started last attends on the device.
func (s *Sequence) stream() {
	if s.ahead > 0 {
		s.aheadStreamed = true
	} else {
		s.streamed = true
	}
}

// withdrawChunk undoes startChunk, for a chunk that sits its step out.
func (s *Sequence) withdrawChunk(chunk *step.Chunk) {
	s.inFlight -= len(chunk.Tokens)
	s.ahead = 0
	s.passed = int32(chunk.Passed + 1)
}

// endChunk takes the earliest chunk out of flight, and returns its rows.
func (s *Sequence) endChunk() (rows int, streamed bool) {
	rows, streamed = s.inFlight-int(s.ahead), s.streamed
	s.inFlight, s.streamed = int(s.ahead), s.aheadStreamed
	s.ahead, s.aheadStreamed = 0, false
	return rows, streamed
}

// prepare makes room for the longest that the sequence can get, so that decoding does not allocate.
func (s *Sequence) prepare(groups int) {
	pages := step.PagesFor(s.limit)
	s.tokens = slices.Grow(s.tokens, s.limit-len(s.tokens))
	s.keys = slices.Grow(s.keys, 1+pages-len(s.keys))
	s.spans = slices.Grow(s.spans, groups*(2+pages/stripePages))
	for len(s.pages) < groups {
		s.pages = append(s.pages, make([]step.PageID, pages))
	}
}

// key returns the name of a page that its tokens fill.
func (s *Sequence) key(page int) *step.Key {
	for n := len(s.keys); n <= page+1; n++ {
		s.keys = append(s.keys, s.keys[n-1].Next(s.tokens[(n-1)*step.PageTokens:]))
	}
	return &s.keys[page+1]
}

// shares reports whether a newcomer could take so many leading pages from another sequence.
func (s *Sequence) shares(other *Sequence, pages int) bool {
	return pages <= min(s.reusablePages(), len(other.tokens)/step.PageTokens) && *other.key(pages - 1) == *s.key(pages - 1)
}

// takeScores passes on the scores of the rows from position first, less those that are
// being recomputed. It reports whether their logits were finite.
func (s *Sequence) takeScores(first int, scores []step.Sample) bool {
	for i := range scores {
		if scores[i].NonFinite {
			return false
		}
		if first+i+1 == s.prompt-s.unscored {
			s.score(&scores[i])
			s.unscored--
		}
	}
	return true
}
