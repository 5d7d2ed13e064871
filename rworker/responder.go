package rworker

import (
	"google.golang.org/grpc/mem"

	"github.com/nearkv/nearkv/internal/host"
	workerv1 "github.com/nearkv/nearkv/proto/nearkv/worker/v1"
	"github.com/nearkv/nearkv/rworker/wire"
)

// responder is the worker's end of a stream.
type responder struct {
	stream  workerv1.WorkerService_LeaseServer
	lease   *lease
	request workerv1.LeaseRequest
	in      []byte  // the request's tensor
	out     *[]byte // the response's, from results
	results *results

	incoming *wire.Incoming
	envelope workerv1.LeaseResponse
	attended workerv1.Attended
}

func newResponder(stream workerv1.WorkerService_LeaseServer, l *lease) *responder {
	r := &responder{stream: stream, lease: l, results: newResults(l.limits.OutBytes), envelope: workerv1.LeaseResponse{Busy: new(workerv1.Busy)}}
	r.incoming = wire.WithTensor(&r.request, func(size int) ([]byte, error) {
		if size > l.limits.InBytes {
			return nil, wire.ErrTensorBytes(size, l.limits.InBytes)
		}
		// Allocated as float32, for their alignment.
		r.in = host.View[byte](wire.Resize(host.View[float32](r.in[:cap(r.in)]), (size+3)/4))[:size]
		return r.in, nil
	})
	return r
}

func (r *responder) receive() error { return receive(r.stream, r.incoming) }

// exchange sends a response that has no tensor, and receives the next request.
func (r *responder) exchange(response *workerv1.LeaseResponse) error {
	if err := r.stream.Send(response); err != nil {
		return err
	}
	return r.receive()
}

func (r *responder) Input() []byte { return r.in }

func (r *responder) Output(size int) ([]byte, error) {
	r.out = r.results.Get(size)
	return *r.out, nil
}

// respond runs the request that was received last, and sends its response.
func (r *responder) respond() error {
	if err := r.lease.Handle(&r.request, r); err != nil {
		return invalid(err)
	}
	var tensor mem.Buffer = mem.SliceBuffer(nil)
	if r.out != nil {
		tensor = mem.NewBuffer(r.out, r.results)
		r.out = nil
	}
	r.envelope.Busy.AttendNanos, r.envelope.Busy.PagesNanos = uint64(r.lease.attending), uint64(r.lease.copying)
	r.attended.Layer = r.request.GetAttend().GetLayer() // every other response is empty, but for its tensor
	return r.stream.SendMsg(wire.Encode(&r.envelope, requestKind(&r.request), &r.attended, tensor))
}

func requestKind(request *workerv1.LeaseRequest) wire.Kind {
	switch request.Request.(type) {
	case *workerv1.LeaseRequest_Step:
		return wire.KindStep
	case *workerv1.LeaseRequest_Attend:
		return wire.KindAttend
	case *workerv1.LeaseRequest_ReadPages:
		return wire.KindReadPages
	case *workerv1.LeaseRequest_ReadWeights:
		return wire.KindReadWeights
	default:
		return wire.KindWritePages
	}
}

// results lends a lease the buffers for its answers. It keeps the large ones itself,
// because a sync.Pool may keep one of each size for every CPU.
type results struct {
	most int // bytes in one
	free chan *[]byte
}

const (
	largeResultBytes = 2 << 20
	resultsOnTheWay  = 3 // one is being sent, one waits for it, and one is being computed
)

func newResults(most int) *results {
	return &results{most: most, free: make(chan *[]byte, resultsOnTheWay)}
}

// Get returns a buffer of which the caller must overwrite every byte.
func (r *results) Get(size int) *[]byte {
	if size <= largeResultBytes {
		return wire.Buffers.Get(size)
	}
	select {
	case buffer := <-r.free:
		if cap(*buffer) >= size {
			*buffer = (*buffer)[:size]
			return buffer
		}
	default:
	}
	return new(make([]byte, size, max(size, min(2*size, r.most))))
}

func (r *results) Put(buffer *[]byte) {
	if cap(*buffer) <= largeResultBytes {
		wire.Buffers.Put(buffer)
		return
	}
	select {
	case r.free <- buffer:
	default:
	}
}
