package shm

import (
	"errors"
	"slices"
	"sync/atomic"
	"unsafe"

	"github.com/nearkv/nearkv/internal/host"
	"github.com/nearkv/nearkv/internal/step"
	"github.com/nearkv/nearkv/rworker/wire"
)

// Sender is the scheduler's end. One goroutine at a time may use it, but for Progress and Wake.
type Sender struct {
	region  *Region
	busy    *wire.Busy
	staging staging
	pending [wire.MaxOutstanding]pending // [request % MaxOutstanding]
	issued  uint64
	retired uint64
	ended   atomic.Bool // unlike the header's, out of the worker's reach
}

// pending is what remains to be done when a request has been answered.
type pending struct {
	staged Extent // to free
	result Extent // to copy to out, which is outside the area
	out    []byte
}

// NewSender returns a sender that copies the worker's times to busy.
func NewSender(r *Region, busy *wire.Busy) *Sender {
	first := alignUp(uint64(len(r.Area)))
	within := Extent{first, uint64(len(r.data)) - first}
	return &Sender{region: r, busy: busy, staging: staging{within: within, used: make([]Extent, 0, wire.MaxOutstanding)}}
}

// locate returns where a tensor lies in the area, or else how much staging it needs.
func (s *Sender) locate(tensor []byte) (e Extent, need uint64) {
	if len(tensor) == 0 {
		return Extent{}, 0
	}
	e = Extent{uint64(uintptr(unsafe.Pointer(&tensor[0])) - uintptr(unsafe.Pointer(&s.region.data[0]))), uint64(len(tensor))}
	if area := uint64(len(s.region.Area)); e.Offset < area && e.end() <= area {
		return e, 0
	}
	return e, alignUp(e.Size)
}

// Send starts a request, and keeps only its tensors. It waits if staging is full.
func (s *Sender) Send(r *wire.Request) error {
	d := Descriptor{Kind: r.Kind, Table: r.Table, Layer: r.Layer, Words: Extent{Size: 4 * uint64(countWords(r))}}
	if d.Words.Size > wire.MaxTableBytes {
		return wire.ErrTableBytes(int(d.Words.Size))
	}
	if r.Held {
		d.Held = 1
	}
	var needIn, needOut uint64
	d.In, needIn = s.locate(r.In)
	d.Out, needOut = s.locate(r.Out)
	if r.Held && needIn+needOut > 0 {
		return errors.New("the tensors of a held request must lie in the area")
	}
	staged, err := s.reserve(alignUp(d.Words.Size)+needIn+needOut, r.Spin)
	if err != nil {
		return err
	}
	shared, p := s.region, pending{staged: staged}
	d.Words.Offset = staged.Offset
	AppendWords(host.View[uint32](d.Words.Of(shared.data))[:0], r)
	if needIn > 0 {
		d.In.Offset = staged.Offset + alignUp(d.Words.Size)
		copy(d.In.Of(shared.data), r.In)
	}
	if needOut > 0 {
		d.Out.Offset = staged.end() - needOut
		p.result, p.out = d.Out, r.Out
	}
	s.pending[s.issued%wire.MaxOutstanding] = p
	shared.Ring[s.issued%wire.MaxOutstanding] = d
	s.issued++
	if r.Spin != shared.spin.Load() {
		shared.spin.Store(r.Spin)
	}
	shared.Sent.Store(s.issued)
	shared.Requests.Ring()
	return nil
}

var errEnded = errors.New("the lease has ended")

// reserve takes so many bytes of staging, once earlier requests have freed enough.
func (s *Sender) reserve(size uint64, spin bool) (Extent, error) {
	for {
		if e, ok := s.staging.take(size); ok {
			return e, nil
		}
		s.Sleep(step.Ticket(s.retired+1), spin)
		if s.ended.Load() {
			return Extent{}, errEnded
		}
		s.Poll()
	}
}

func countWords(r *wire.Request) int {
	words := len(r.Pages) + 3*len(r.Queries)
	for _, query := range r.Queries {
		for _, span := range query.Spans {
			words += 3 + len(span.Pages)
		}
	}
	return words
}

// AppendWords appends the words that a request's Descriptor points to.
func AppendWords(words []uint32, r *wire.Request) []uint32 {
	for _, query := range r.Queries {
		rows := min(uint32(query.Rows), decodesBit-1) // no lease allows that many
		if query.Weighs {
			rows |= weighsBit
		}
		if query.Decodes {
			rows |= decodesBit
		}
		words = append(words, rows, uint32(query.Position), uint32(len(query.Spans)))
		for _, span := range query.Spans {
			words = wire.AppendPages(append(words, uint32(span.Group), uint32(span.First), uint32(len(span.Pages))), span.Pages)
		}
	}
	return wire.AppendPages(words, r.Pages)
}

// Poll copies out the staged results that have come, and returns the last ticket that is done.
func (s *Sender) Poll() step.Ticket {
	if answered := min(s.region.answered.Load(), s.issued); answered > s.retired {
		for ; s.retired < answered; s.retired++ {
			p := &s.pending[s.retired%wire.MaxOutstanding]
			copy(p.out, p.result.Of(s.region.data))
			s.staging.free(p.staged)
			p.out = nil
		}
		s.busy.Attend.Store(s.region.busy.Attend.Load())
		s.busy.Pages.Store(s.region.busy.Pages.Load())
	}
	return step.Ticket(s.retired)
}

// Sleep returns when the ticket has been answered, or after Wake.
func (s *Sender) Sleep(ticket step.Ticket, spin bool) {
	s.region.answers.Wait(wire.SpinFor(spin), func() bool { return s.region.answered.Load() >= uint64(ticket) || s.ended.Load() })
}

// Progress returns the numbers of requests sent and answered.
func (s *Sender) Progress() (sent, answered uint64) {
	answered = s.region.answered.Load()
	return s.region.Sent.Load(), answered
}

// Wake ends every Sleep, for good: the lease has ended.
func (s *Sender) Wake() {
	s.ended.Store(true)
	s.region.ended.Store(true) // the worker starts no more requests, even before it sees the stream end
	s.region.answers.Wake()
}

// staging hands out the lowest free range. Unlike a ring, that keeps to the few
// pages which are committed and cached already.
type staging struct {
	within Extent
	used   []Extent // in order of offset
}

// take reports false if there is no room.
func (s *staging) take(size uint64) (Extent, bool) {
	e := Extent{s.within.Offset, size}
	if size == 0 {
		return e, true
	}
	i := 0
	for ; i < len(s.used) && e.end() > s.used[i].Offset; i++ {
		e.Offset = s.used[i].end()
	}
	if e.end() > s.within.end() {
		return Extent{}, false
	}
	s.used = slices.Insert(s.used, i, e)
	return e, true
}

func (s *staging) free(e Extent) {
	if e.Size > 0 {
		i := slices.Index(s.used, e)
		s.used = slices.Delete(s.used, i, i+1)
	}
}
