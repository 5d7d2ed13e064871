package shm

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/nearkv/nearkv/internal/host"
	"github.com/nearkv/nearkv/internal/step"
	workerv1 "github.com/nearkv/nearkv/proto/nearkv/worker/v1"
	"github.com/nearkv/nearkv/rworker/wire"
)

// Handler is a worker's lease.
type Handler interface {
	// Handle checks a request and runs it.
	Handle(*workerv1.LeaseRequest, wire.Tensors) error
	// Busy returns the time in Attend requests so far, and in page reads and writes.
	Busy() (attend, pages time.Duration)
}

// Serve answers requests until ctx ends, the scheduler leaves or a request is invalid.
func Serve(ctx context.Context, r *Region, epoch uint64, handler Handler) error {
	woken := make(chan struct{})
	stop := context.AfterFunc(ctx, func() {
		r.Requests.Wake()
		close(woken)
	})
	defer func() {
		if !stop() {
			<-woken // before the memory goes
		}
	}()
	decoder := NewDecoder(r.data, epoch)
	var busy time.Duration
	for next := uint64(0); ; next++ {
		r.Requests.Wait(wire.SpinFor(r.spin.Load()), func() bool { return r.Sent.Load() != next || ctx.Err() != nil })
		if ctx.Err() != nil || r.ended.Load() {
			return nil
		}
		if sent := r.Sent.Load(); sent-next-1 >= wire.MaxOutstanding {
			return fmt.Errorf("the count of requests went from %d to %d", next, sent)
		}
		request, err := decoder.Decode(r.Ring[next%wire.MaxOutstanding], r.spin.Load())
		if err != nil {
			return err
		}
		held := decoder.current.Held != 0
		if held && len(r.Area) < step.SignalBytes {
			return errors.New("a request is held, but the area has no room for signals")
		}
		if held {
			rung := &step.SignalsIn(r.Area).Rung
			host.Poll(wire.SpinFor(r.spin.Load()), func() bool { return rung.Load() > next || r.ended.Load() || ctx.Err() != nil })
			if ctx.Err() != nil || r.ended.Load() {
				return nil
			}
		}
		if err := handler.Handle(request, decoder); err != nil {
			return err
		}
		attend, pages := handler.Busy()
		if held {
			step.SignalsIn(r.Area).Answer(step.Ticket(next+1), attend+pages-busy)
		}
		busy = attend + pages
		if decoder.current.Kind == wire.KindAttend {
			r.busy.Attend.Store(int64(attend))
		} else {
			r.busy.Pages.Store(int64(pages))
		}
		r.answered.Store(next + 1)
		r.answers.Ring()
	}
}

// Decoder turns descriptors into the requests that gRPC would have brought. The scheduler
// can change the memory at any time, so a request is copied out once, and only the copy is
// checked and used. Tensors stay where they are: no value in them is unsafe.
type Decoder struct {
	data    []byte
	current Descriptor
	words   []uint32
	spans   []*workerv1.Span // of all queries

	// The request, in memory that is reused.
	request workerv1.LeaseRequest
	step    workerv1.LeaseRequest_Step
	attend  workerv1.LeaseRequest_Attend
	read    workerv1.LeaseRequest_ReadPages
	write   workerv1.LeaseRequest_WritePages
	weights workerv1.LeaseRequest_ReadWeights
}

// NewDecoder returns a decoder for descriptors that point into data.
func NewDecoder(data []byte, epoch uint64) *Decoder {
	return &Decoder{data: data, request: workerv1.LeaseRequest{Epoch: epoch}}
}

// Input returns the tensor of the last request.
func (d *Decoder) Input() []byte { return d.current.In.Of(d.data) }

// Output returns the place for the result of the last request.
func (d *Decoder) Output(size int) ([]byte, error) {
	if d.current.Out.Size != uint64(size) {
		return nil, wire.ErrResultSize(int(d.current.Out.Size), size)
	}
	return d.current.Out.Of(d.data), nil
}

// Decode returns a request that is valid until the next call.
func (d *Decoder) Decode(next Descriptor, spin bool) (*workerv1.LeaseRequest, error) {
	if err := next.check(d.data); err != nil {
		return nil, err
	}
	d.current = next
	d.words = append(d.words[:0], host.View[uint32](next.Words.Of(d.data))...)
	switch next.Kind {
	case wire.KindStep:
		m := wire.Reuse(&d.step.Step)
		m.Table = next.Table
		d.request.Request = &d.step
		return &d.request, d.decodeWords(m)
	case wire.KindAttend:
		m := wire.Reuse(&d.attend.Attend)
		m.Table, m.Layer, m.Spin = next.Table, next.Layer, spin
		d.request.Request = &d.attend
	case wire.KindReadPages:
		m := wire.Reuse(&d.read.ReadPages)
		m.Layer, m.Pages = next.Layer, d.words
		d.request.Request = &d.read
	case wire.KindWritePages:
		m := wire.Reuse(&d.write.WritePages)
		m.Layer, m.Pages = next.Layer, d.words
		d.request.Request = &d.write
	case wire.KindReadWeights:
		wire.Reuse(&d.weights.ReadWeights).Table = next.Table
		d.request.Request = &d.weights
	default:
		d.request.Request = nil
	}
	return &d.request, nil
}

// check reports a descriptor that cannot safely be followed into data.
func (d *Descriptor) check(data []byte) error {
	elemBytes := uint64(2)
	if d.Kind == wire.KindAttend || d.Kind == wire.KindReadWeights {
		elemBytes = 4
	}
	if err := errors.Join(d.Words.check(data, 4), d.In.check(data, elemBytes), d.Out.check(data, elemBytes)); err != nil {
		return err
	}
	if d.Words.Size > wire.MaxTableBytes {
		return wire.ErrTableBytes(int(d.Words.Size))
	}
	if max(d.In.Offset, d.Out.Offset) < min(d.In.end(), d.Out.end()) {
		return errors.New("a request's result would overwrite its input")
	}
	return nil
}

var errTableCut = errors.New("a page table ends in the middle of a query")

// decodeWords fills a Step, whose pages then point into d.words.
func (d *Decoder) decodeWords(m *workerv1.Step) error {
	// What an earlier table left would keep outgrown arrays alive.
	for _, q := range m.Queries {
		q.Spans = nil
	}
	for _, span := range d.spans {
		span.Pages = nil
	}
	m.Queries, d.spans = m.Queries[:0], d.spans[:0]
	for words := d.words; len(words) > 0; {
		if len(words) < 3 || int(words[2]) > len(words)/3 {
			return errTableCut
		}
		first, spans := len(d.spans), int(words[2])
		if len(m.Queries)+1+first+spans > wire.MaxTableParts {
			return wire.ErrTableParts
		}
		m.Queries, d.spans = wire.Resize(m.Queries, len(m.Queries)+1), wire.Resize(d.spans, first+spans)
		q := wire.Reuse(&m.Queries[len(m.Queries)-1])
		q.Rows, q.Position, q.Spans = words[0]&^(weighsBit|decodesBit), words[1], d.spans[first:]
		q.Weighs, q.Decodes = words[0]&weighsBit != 0, words[0]&decodesBit != 0
		words = words[3:]
		for i := range q.Spans {
			if len(words) < 3 || int(words[2]) > len(words)-3 {
				return errTableCut
			}
			span, end := wire.Reuse(&q.Spans[i]), 3+int(words[2])
			span.Group, span.First, span.Pages = words[0], words[1], words[3:end]
			words = words[end:]
		}
	}
	return nil
}
