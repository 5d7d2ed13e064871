package wire

import (
	"slices"
	"sync/atomic"
	"time"

	"google.golang.org/protobuf/encoding/protowire"

	"github.com/nearkv/nearkv/internal/step"
	workerv1 "github.com/nearkv/nearkv/proto/nearkv/worker/v1"
)

// Kind is the number of a request's field in LeaseRequest, and of its response's in LeaseResponse.
type Kind = protowire.Number

// The requests of an open lease.
const (
	KindStep Kind = 4 + iota
	KindAttend
	KindReadPages
	KindWritePages
	KindReadWeights
)

// Request is what a scheduler hands to either transport.
type Request struct {
	Kind         Kind
	Table, Layer uint32
	Queries      []step.Query
	Pages        []step.PageID
	In, Out      []byte
	Spin         bool // both ends may spin while they wait
	Held         bool // it runs only once a device has rung for it: see step.Signals
}

// Tensors gives a worker a request's tensors, aligned for their elements, wherever the transport has them.
type Tensors interface {
	Input() []byte
	Output(size int) ([]byte, error)
}

// Busy is a worker's own time in a lease, in nanoseconds.
type Busy struct{ Attend, Pages atomic.Int64 }

// spinTime is how long a thread that may spin does so before it sleeps. It spans
// the gap between two layers, and a wake-up is about 1% of any longer wait.
const spinTime = 5 * time.Millisecond

// SpinFor returns how long a thread spins before it sleeps.
func SpinFor(spin bool) time.Duration {
	if spin {
		return spinTime
	}
	return 0
}

// Resize returns s with n elements, keeping those that it once had for reuse.
func Resize[T any](s []T, n int) []T {
	return slices.Grow(s[:cap(s)], max(0, n-cap(s)))[:n]
}

// Reuse returns the message at p, making it first if there is none.
func Reuse[T any](p **T) *T {
	if *p == nil {
		*p = new(T)
	}
	return *p
}

// EncodeStep fills a message, reusing its memory.
func EncodeStep(message *workerv1.Step, queries []step.Query) {
	message.Queries = Resize(message.Queries, len(queries))
	for i, query := range queries {
		q := Reuse(&message.Queries[i])
		q.Rows, q.Position, q.Spans = uint32(query.Rows), uint32(query.Position), Resize(q.Spans, len(query.Spans))
		q.Weighs, q.Decodes = query.Weighs, query.Decodes
		for j, span := range query.Spans {
			s := Reuse(&q.Spans[j])
			s.Group, s.First, s.Pages = uint32(span.Group), uint32(span.First), AppendPages(s.Pages[:0], span.Pages)
		}
	}
}

// AppendPages appends page ids as the contract has them.
func AppendPages(words []uint32, pages []step.PageID) []uint32 {
	for _, page := range pages {
		words = append(words, uint32(page))
	}
	return words
}
