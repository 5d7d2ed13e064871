package client

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"runtime"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/mem"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/nearkv/nearkv/internal/host"
	"github.com/nearkv/nearkv/internal/step"
	workerv1 "github.com/nearkv/nearkv/proto/nearkv/worker/v1"
	"github.com/nearkv/nearkv/rworker/wire"
)

// grpcTransport is a client's stream. It opens the lease and notices its end, and
// carries the requests unless shared memory does.
//
// One goroutine sends, so that flow control never blocks the caller, and another
// receives, so that results land while the caller does something else. For held
// requests, those two are the worker's proxy.
type grpcTransport struct {
	*connection
	client *Client
	stream workerv1.WorkerService_LeaseClient

	queue          chan outgoing
	expected       [wire.MaxOutstanding]expectation // [request % MaxOutstanding]
	sent, answered atomic.Uint64
	answer         chan struct{} // holds a token after an answer

	// The caller's messages, kept for their memory.
	envelope workerv1.LeaseRequest
	step     workerv1.Step
	attend   workerv1.Attend
	pages    workerv1.ReadPages // without its tensor, a WritePages is encoded alike
	weights  workerv1.ReadWeights
}

type expectation struct {
	kind  wire.Kind
	layer uint32
	out   []byte
	held  bool
}

type outgoing struct {
	message wire.Outgoing
	ticket  uint64
	held    bool
}

func newGRPCTransport(c *Client) (*grpcTransport, error) {
	conn, err := connect(&c.lease)
	return &grpcTransport{connection: conn, client: c, queue: make(chan outgoing, wire.MaxOutstanding), answer: make(chan struct{}, 1)}, err
}

func (g *grpcTransport) open(open *workerv1.Open) (_ *workerv1.LeaseResponse, err error) {
	g.stream, err = workerv1.NewWorkerServiceClient(g.conn).Lease(g.client.ctx, grpc.MaxCallRecvMsgSize(g.client.limits.OutBytes+wire.MaxSmallBytes))
	if err != nil {
		return nil, g.explain(err)
	}
	return g.exchange(&workerv1.LeaseRequest{Request: &workerv1.LeaseRequest_Open{Open: open}})
}

// exchange makes one request, before start.
func (g *grpcTransport) exchange(request *workerv1.LeaseRequest) (*workerv1.LeaseResponse, error) {
	if err := g.stream.Send(request); err != nil && !errors.Is(err, io.EOF) { // after EOF, receiving says why
		return nil, withoutStatus(err)
	}
	response, err := g.stream.Recv()
	return response, withoutStatus(err)
}

// withoutStatus strips gRPC's wrapping from an error.
func withoutStatus(err error) error {
	if s, isStatus := status.FromError(err); isStatus && err != nil {
		return errors.New(s.Message())
	}
	return err
}

func (g *grpcTransport) start() {
	g.envelope.Epoch = g.client.opened.Epoch
	g.running.Go(g.write)
	g.running.Go(func() { g.client.end(g.read()) })
}

func (g *grpcTransport) Send(r *wire.Request) error {
	var body proto.Message
	switch r.Kind {
	case wire.KindStep:
		wire.EncodeStep(&g.step, r.Queries)
		g.step.Table = r.Table
		body = &g.step
	case wire.KindAttend:
		g.attend.Table, g.attend.Layer, g.attend.Spin = r.Table, r.Layer, r.Spin
		body = &g.attend
	case wire.KindReadWeights:
		g.weights.Table = r.Table
		body = &g.weights
	default:
		g.pages.Layer, g.pages.Pages = r.Layer, wire.AppendPages(g.pages.Pages[:0], r.Pages)
		body = &g.pages
	}
	g.expected[g.sent.Load()%wire.MaxOutstanding] = expectation{r.Kind, r.Layer, r.Out, r.Held}
	ticket := g.sent.Add(1)
	select {
	case g.queue <- outgoing{wire.Encode(&g.envelope, r.Kind, body, mem.SliceBuffer(r.In)), ticket, r.Held}:
	case <-g.client.ctx.Done():
	}
	return nil
}

func (g *grpcTransport) write() {
	for {
		select {
		case next := <-g.queue:
			if next.held {
				g.awaitRing(next.ticket)
			}
			if err := g.stream.SendMsg(next.message); err != nil {
				return // the stream has ended, and read reports why
			}
		case <-g.client.ctx.Done():
			return
		}
	}
}

// awaitRing returns once the device has written a held request's tensor, or the lease has ended.
func (g *grpcTransport) awaitRing(ticket uint64) {
	c := g.client
	rung := &step.SignalsIn(c.area).Rung
	host.Poll(wire.SpinFor(!c.noSpin.Load()), func() bool {
		if rung.Load() >= ticket || c.ctx.Err() != nil {
			return true
		}
		runtime.Gosched() // gRPC's goroutines may need this thread
		return false
	})
}

// read takes responses until the stream ends, and returns why it did.
func (g *grpcTransport) read() error {
	var response workerv1.LeaseResponse
	var wrong error
	in := wire.WithTensor(&response, func(size int) (out []byte, _ error) {
		out, wrong = g.match(&response, size)
		return out, wrong
	})
	for {
		if err := g.stream.RecvMsg(in); status.Code(err) == codes.Unavailable || errors.Is(err, io.EOF) {
			return fmt.Errorf("the connection broke: %w", withoutStatus(err))
		} else if err != nil {
			return cmp.Or(wrong, withoutStatus(err))
		}
		busy, attend, pages := &g.client.busy, int64(response.GetBusy().GetAttendNanos()), int64(response.GetBusy().GetPagesNanos())
		took := attend - busy.Attend.Swap(attend) + pages - busy.Pages.Swap(pages)
		if answered := g.answered.Load(); g.expected[answered%wire.MaxOutstanding].held {
			step.SignalsIn(g.client.area).Answer(step.Ticket(answered+1), time.Duration(took))
		}
		g.answered.Add(1)
		g.Wake()
	}
}

// match checks that a response answers the oldest request, and returns the place for its tensor.
func (g *grpcTransport) match(response *workerv1.LeaseResponse, size int) ([]byte, error) {
	sent, answered := g.Progress()
	if answered == sent {
		return nil, errors.New("it answered a request that was never made")
	}
	var matches bool
	want := &g.expected[answered%wire.MaxOutstanding]
	switch r := response.Response.(type) {
	case *workerv1.LeaseResponse_Stepped:
		matches = want.kind == wire.KindStep
	case *workerv1.LeaseResponse_Attended:
		matches = want.kind == wire.KindAttend && want.layer == r.Attended.Layer
	case *workerv1.LeaseResponse_PagesRead:
		matches = want.kind == wire.KindReadPages
	case *workerv1.LeaseResponse_PagesWritten:
		matches = want.kind == wire.KindWritePages
	case *workerv1.LeaseResponse_WeightsRead:
		matches = want.kind == wire.KindReadWeights
	}
	if !matches {
		return nil, fmt.Errorf("its answer to request %d is of the wrong kind or layer", answered+1)
	}
	if size != len(want.out) {
		return nil, wire.ErrResultSize(len(want.out), size)
	}
	return want.out, nil
}

func (g *grpcTransport) Poll() step.Ticket { return step.Ticket(g.answered.Load()) }

// Sleep never spins: gRPC's goroutines need the core.
func (g *grpcTransport) Sleep(step.Ticket, bool) { <-g.answer }

func (g *grpcTransport) Progress() (sent, answered uint64) {
	answered = g.answered.Load()
	return g.sent.Load(), answered
}

func (g *grpcTransport) Wake() {
	select {
	case g.answer <- struct{}{}:
	default:
	}
}
