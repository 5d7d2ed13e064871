package step

import "time"

// Costs is a calibration: the seconds that each unit of work takes. The executor measures them, and the controller predicts with them.
type Costs struct {
	Device  []float64   `json:"device"`
	Workers [][]float64 `json:"workers"`
	Links   [][]float64 `json:"links"`
	// Experts is the share of each dense cost in which the host's cores run experts. It is nil if they have none.
	Experts []float64 `json:"experts,omitempty"`
}

// The units of a device's costs. After them come the dense layers of a whole step,
// at 1, 2, 4... rows; between those, the cost is linear.
const (
	DeviceToken = iota
	DevicePair
	DevicePage
	DeviceHandOff // exporting, signalling and merging for one worker in one layer, beside the bytes
	DeviceSample
	DeviceHandOffByte
	DeviceCopy // of some pages of one layer, to or from a worker, beside the pages
	DeviceDense
)

// The units of a worker's costs.
const (
	WorkerCall = iota
	WorkerToken
	WorkerPair
	WorkerPage
	WorkerUnits
)

// The units of a link's costs.
const (
	LinkCall = iota
	LinkByte
	LinkUnits
)

const (
	// ProbeEvery is how long workers may go untimed before they are probed.
	ProbeEvery = 500 * time.Millisecond
	// TimeSlices is longer than the operating system lets one of several threads run.
	// Less than this is no stall, and a probe lasts twice as long, so as to meet one.
	TimeSlices = 10 * time.Millisecond
)

// Reads is the attention in one place, in a mean layer.
type Reads struct {
	Tokens  float64 // context tokens of rows that decode, which memory bounds
	Pairs   float64 // of a row of a prompt or a draft and a token, which arithmetic bounds
	Skipped float64 // how many more Tokens exact attention would have read
}

// Add counts what the rows from a position on read of a span. For a worker's attention, the layout is the worker's.
func (r *Reads) Add(l *Layout, span *Span, position, rows int, decodes bool) {
	if g := &l.Groups[span.Group]; decodes && g.Chooses(position+rows-1) {
		tokens := g.SparseReads(span, position, rows)
		r.Tokens += g.Share * float64(tokens)
		r.Skipped += g.Share * float64(span.Held(0, position+rows)-tokens)
	} else if decodes {
		tokens := g.Share * float64(span.Held(FirstVisible(position, g.Window), position+rows))
		r.Tokens += tokens
		r.Pairs += float64(rows-1) * tokens
	} else {
		r.Pairs += g.Share * span.Pairs(position, rows, g.Window)
	}
}

// AddDraft counts the rows of a draft that follow a row with the given reads. They read nothing more, and
// so cost only arithmetic, unless attention is sparse: then each reads pages of its own choice.
func (r *Reads) AddDraft(first Reads, rows float64) {
	if first.Skipped == 0 {
		r.Pairs += rows * first.Tokens
	} else {
		r.Tokens += rows * first.Tokens
		r.Skipped -= rows * first.Tokens
	}
}

// RowBytes returns what crosses a link, both ways, for one row in one layer.
func (s *Shape) RowBytes() int { return 4 * (s.QKVCols() + s.PartialCols()) }
