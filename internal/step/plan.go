package step

import "strconv"

// Place names where pages live: the device, or worker n-1.
type Place int32

// Device is the place of the device's own pages.
const Device Place = 0

func (p Place) String() string {
	if p == Device {
		return "device"
	}
	return "w" + strconv.Itoa(int(p)-1)
}

// Span is a run of a sequence's tokens in one place, in the layers of one cache group. Its last pages
// may be reserved for tokens that are not stored yet. A list of spans is ordered by group, and then by position.
type Span struct {
	Place Place
	Group int32
	First int // position of the first page's first token; a multiple of PageTokens
	Pages []PageID
}

// End returns the position after the span's last page.
func (s *Span) End() int { return s.First + len(s.Pages)*PageTokens }

// Held returns how many of the positions from to to-1 the span holds.
func (s *Span) Held(from, to int) int { return max(0, min(to, s.End())-max(from, s.First)) }

// Pairs returns how many pairs there are of a row, from a position on, and a token of the span
// that it sees, within half a token a row.
func (s *Span) Pairs(position, rows, window int) float64 {
	pairs := s.pairsBefore(position+rows) - s.pairsBefore(position)
	if window > 0 {
		pairs -= s.pairsBefore(position+rows-window) - s.pairsBefore(position-window)
	}
	return pairs
}

// pairsBefore is Pairs for all the rows before a position, without a window. A row's own token counts half.
func (s *Span) pairsBefore(position int) float64 {
	held := float64(s.Held(0, position))
	return held * (held/2 + float64(max(0, position-s.End())))
}

// Cut returns the parts of the span before and after a position, which is a multiple of PageTokens.
func (s Span) Cut(position int) (before, after Span) {
	n := s.Held(0, position) / PageTokens
	before, after = s, s
	before.Pages, after.Pages = s.Pages[:n], s.Pages[n:]
	after.First += n * PageTokens
	return before, after
}

// InGroup returns the spans of one group.
func InGroup(spans []Span, group int) []Span {
	for len(spans) > 0 && int(spans[0].Group) < group {
		spans = spans[1:]
	}
	for len(spans) > 0 && int(spans[len(spans)-1].Group) > group {
		spans = spans[:len(spans)-1]
	}
	return spans
}

// Held returns how many of the positions from to to-1 the spans of one group hold.
func Held(spans []Span, from, to int) (tokens int) {
	for i := range spans {
		tokens += spans[i].Held(from, to)
	}
	return tokens
}

// SequenceID names a sequence for as long as its engine runs.
type SequenceID uint64

// Chunk is one sequence's share of a step.
type Chunk struct {
	Sequence SequenceID
	Position int // of Tokens[0]; every earlier token is stored
	Tokens   []Token
	Spans    []Span    // in each group, they cover every position that a row sees
	Sampling *Sampling // set when the last row yields a token
	Given    []Token   // the tokens that follow the leading rows, to be scored
	ScoreTop int32     // the most likely tokens to list with each of them
	States   States    // if the model has recurrent layers
	Draft    *Draft    // nil unless it has a part in speculation
	MayDraft bool      // its sequence may have drafts

	// Fed says that its one token is not known yet: the step that is running draws it, for the chunk at Source in its plan.
	Fed    bool
	Source int

	// These are for the controller.
	Decodes bool // its tokens were generated or drafted, rather than given
	Passed  int  // steps that have run without it, since it last did
	Flex    bool // the latency target does not apply to it

	// These follow from its decision.
	SubBatch int  // 0, or for a chunk that decodes, 1: the second sub-batch, or the delayed rows
	Streamed bool // its spans on workers are attended on the device, through the stream buffer; sub-batch 0 only
}

// Sampled returns the number of rows whose logits are needed.
func (c *Chunk) Sampled() int {
	if c.Sampling != nil {
		return len(c.Given) + 1 + c.Drafted()
	}
	return len(c.Given)
}

// Drafted returns how many of the chunk's last tokens are a draft.
func (c *Chunk) Drafted() int {
	if c.Draft == nil {
		return 0
	}
	return c.Draft.Tokens
}

// Offloaded reports whether the chunk uses a span on a worker.
func (c *Chunk) Offloaded() bool {
	for i := range c.Spans {
		if c.Spans[i].Place != Device && c.Reaches(&c.Spans[i]) {
			return true
		}
	}
	return false
}

// Reaches reports whether the chunk uses a span, which may be reserved for later chunks.
func (c *Chunk) Reaches(span *Span) bool { return span.First < c.Position+len(c.Tokens) }

// SubBatches is the number of sub-batches that a step can have.
const SubBatches = 2

// Move copies a span from one place to another; between two workers, through the stream buffer. Its sequence, which may have several, has no chunk meanwhile.
type Move struct {
	Sequence SequenceID
	From, To Span
	Void     int // tokens at the end of the last page that have no KV yet
}

// Plan is the work of one step.
type Plan struct {
	Strategy Strategy
	Chunks   []Chunk
	Moves    []Move
	// Saves copy idle pages from the device, before anything else in the step writes
	// to them. They belong to no sequence, and have no result.
	Saves []Move
	// Fetches copy pages to the device, as resident pages, after the saves and before any row is stored. They have no result.
	Fetches []Move
	Probe   bool // time the workers, which have had no work for a while
	Stalled bool // a worker has to wait for its cores: nobody spins, and a probe keeps it busy for longer
}

// Outcome says what became of a chunk.
type Outcome uint8

// The outcomes of a chunk.
const (
	Done   Outcome = iota // its KV is stored in every layer
	Parked                // it is still under way; a later step reports it again
	Failed                // a place that holds its KV was lost, so it stored nothing
)

// Result reports on one chunk or move.
type Result struct {
	Sequence SequenceID
	Outcome  Outcome
	Sample   *Sample  // for a done chunk with Sampling; valid until the next step
	Scores   []Sample // likewise, one for each of its Given
	Draws    []Sample // likewise, one after each token of its draft. Sample is then the draw before the first
}

// Query is a chunk as one place sees it: consecutive rows, and the spans that the place holds.
// A layer uses the spans of its group. A row whose position falls in one is appended
// to it, and each row then attends to those of their tokens that it sees.
type Query struct {
	Row, Rows int // in the matrices that the attention call is given
	Position  int // of the first row
	Spans     []Span

	// No real device heeds these.
	Weighs  bool // add up the share of attention that each page gets from the first row
	Decodes bool // the rows are generated tokens or drafts, at most MaxDecodeRows, and not a prompt
	Guesses bool // its last row guesses a token of a draft

	// Resident, if a device's query has any, is where the rows are appended instead. It includes Spans.
	Resident []Span
}

// Stores returns the spans to which the query's rows are appended.
func (q *Query) Stores() []Span {
	if len(q.Resident) > 0 {
		return q.Resident
	}
	return q.Spans
}

// MaxDecodeRows is the most rows of a query that decodes: a token, its draft, and any tokens that a recurrent state has yet to go through.
const MaxDecodeRows = 1 + MaxDraft

// Visible returns the range of positions that some row of the query can see.
func (q *Query) Visible(window int) (from, to int) {
	return FirstVisible(q.Position, window), q.Position + q.Rows
}

// PieceVectors is the number of query vectors, rows times heads, that a piece
// may have. A single row may always have all its heads.
const PieceVectors = 96

// Piece is the part of a query that one kernel call computes. Its spans are of one group.
type Piece struct {
	Query
	KVHead, KVHeads int
	From, To        int // it reads only these positions
	Window          int
	Scattered       bool // the memory before each of its blocks is of no use to it
}

// Feed gives a row the token that the last batch of an index drew, for one of its sampled rows.
type Feed struct{ Row, Batch, Sampled int32 }

// Batch is a plan laid out in rows, as a device runs it.
type Batch struct {
	// Streamed says that the queries' pages are those of the device's stream buffer, which
	// every layer uses in turn. Such a batch has queries for only some of its rows.
	Streamed bool

	Tokens    []Token // [row]
	Positions []int32 // [row]
	Queries   []Query // one for each chunk, with the device's spans, if any
	Runs      []Run   // likewise, if the model has recurrent layers
	Feeds     []Feed  // rows whose tokens are still on the device; only a device.Autonomous gets any

	Sampled  []int32    // the rows that yield a token
	Sampling []Sampling // [sampled row]
	Samples  []Sample   // [sampled row]; the device fills it
}
