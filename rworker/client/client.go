package client

import (
	"context"
	"errors"
	"fmt"
	"math"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nearkv/nearkv/internal/host"
	"github.com/nearkv/nearkv/internal/step"
	workerv1 "github.com/nearkv/nearkv/proto/nearkv/worker/v1"
	"github.com/nearkv/nearkv/rworker/shm"
	"github.com/nearkv/nearkv/rworker/wire"
)

// checksPerTimeout bounds how late a missed deadline is noticed.
const checksPerTimeout = 32

// Client is a scheduler's lease on one worker. Requests return at once, and run
// on the worker in order. A request owns its tensors until its ticket is done.
//
// Any failure, a missed deadline or a silence included, ends the lease for good,
// and its pages are then void. Once Wait, Done or Err has shown that, nothing
// touches the caller's memory, except that a worker which was in the middle of a
// request may still write to a shared area. No later lease has that area.
//
// One goroutine at a time may make requests and wait for them. Err, End, Ended,
// Draining, Busy, SetSpin and SuspendSpin are safe for any.
type Client struct {
	lease        step.Lease
	limits       wire.Limits
	opened       *workerv1.Opened
	grpc         *grpcTransport
	transport    transport
	request      wire.Request // the one being made
	issued, done step.Ticket  // the last that was given out, and the last that was seen to be done
	area         []byte
	free         func() // unmaps it
	cpus         host.CPUs
	whyGRPC      error // why requests do not go through shared memory

	spin, noSpin atomic.Bool
	busy         wire.Busy

	holds   bool                             // see Hold
	signals atomic.Pointer[step.Signals]     // nil until a request has been held
	held    [wire.MaxOutstanding]atomic.Bool // [ticket % MaxOutstanding]

	ctx     context.Context // ends with the lease
	end     context.CancelCauseFunc
	err     atomic.Pointer[error] // set once ctx has ended and nothing touches the caller's memory
	ended   chan struct{}         // closed after that
	release sync.Once

	draining chan struct{}
}

// transport carries requests to a worker: over gRPC, or through shared memory.
type transport interface {
	// Send keeps only the request's tensors. Fewer than wire.MaxOutstanding requests are outstanding.
	Send(*wire.Request) error
	// Poll returns the last ticket that is done.
	Poll() step.Ticket
	// Sleep returns when the ticket may be done, or the lease has ended.
	Sleep(ticket step.Ticket, spin bool)
	// Progress returns the numbers of requests sent and answered. It is safe for any goroutine.
	Progress() (sent, answered uint64)
	// Wake ends a Sleep, after the lease has ended. It is safe for any goroutine.
	Wake()
}

// Dial leases a worker. ctx bounds only the dialling.
func Dial(ctx context.Context, lease step.Lease) (*Client, error) {
	if lease.AreaBytes < 0 || lease.AreaBytes > shm.MaxAreaBytes || lease.Timeout <= 0 {
		return nil, fmt.Errorf("a lease needs a timeout above 0 and an area of 0 to %d bytes, and has %v and %d", shm.MaxAreaBytes, lease.Timeout, lease.AreaBytes)
	}
	c := &Client{lease: lease, limits: wire.LimitsOf(lease.Layout, lease.MaxRows), ended: make(chan struct{}), draining: make(chan struct{}), free: func() {}}
	c.spin.Store(lease.Spin)
	c.ctx, c.end = context.WithCancelCause(context.Background())
	var err error
	c.grpc, err = newGRPCTransport(c)
	if err != nil {
		return nil, err
	}
	c.transport = c.grpc
	c.grpc.running.Go(c.exchangeHeartbeats)
	c.grpc.running.Go(c.watchForSilence)
	deadline := time.AfterFunc(lease.Timeout, c.timeOut)
	cancel := context.AfterFunc(ctx, func() { c.end(ctx.Err()) })
	if err := c.open(); err != nil {
		c.end(err)
	}
	deadline.Stop()
	cancel()
	err = context.Cause(c.ctx)
	if err == nil {
		c.grpc.start()
	}
	go c.supervise()
	if err != nil {
		c.Close()
		return nil, fmt.Errorf("lease the worker at %s: %w", lease.Address, err)
	}
	return c, nil
}

func (c *Client) open() error {
	response, err := c.grpc.open(wire.EncodeOpen(&c.lease))
	if err != nil {
		return err
	}
	c.opened = response.GetOpened()
	if err := wire.CheckWorkerVersion(c.opened.GetVersion()); err != nil {
		return err
	}
	if c.Pages() < 1 || c.Pages() > math.MaxInt32 {
		return fmt.Errorf("it offered %d pages", c.Pages())
	}
	c.whyGRPC = c.share()
	if c.Shared() {
		return nil
	}
	memory, err := host.Map(int64(c.lease.AreaBytes))
	if err != nil {
		return err
	}
	c.area, c.free = memory.Bytes, func() { _ = memory.Close() } // fails only for memory that is not mapped
	return nil
}

// share tries to move a new lease to shared memory. If it cannot, it returns why,
// and the lease goes on over gRPC, unless it has ended.
func (c *Client) share() error {
	if c.lease.NoSharedMemory {
		return errors.New("shared memory is turned off")
	}
	areaBytes := uint64(c.lease.AreaBytes)
	region, err := shm.Offer(c.lease.Address, c.opened, areaBytes, c.limits)
	if err != nil {
		return err
	}
	response, err := c.grpc.exchange(&workerv1.LeaseRequest{Epoch: c.opened.Epoch, Request: &workerv1.LeaseRequest_Share{
		Share: &workerv1.Share{LayoutVersion: shm.LayoutVersion, AreaBytes: areaBytes},
	}})
	shared := response.GetShared()
	if err == nil && shared == nil {
		err = errors.New("its answer to Share is of the wrong kind")
	}
	if err != nil {
		region.Close()
		c.end(err)
		return err
	}
	if shared.Refusal != "" {
		region.Close()
		return fmt.Errorf("the worker refused shared memory: %s", shared.Refusal)
	}
	for _, cpu := range shared.Cpus {
		c.cpus = append(c.cpus, int(cpu))
	}
	c.transport = shm.NewSender(region, &c.busy)
	c.area, c.free = region.Area, region.Close
	return nil
}

func (c *Client) timeOut() {
	c.end(fmt.Errorf("no answer within %v (--worker-timeout)", c.lease.Timeout))
}

// supervise enforces the deadline, whether or not anybody waits, and winds the
// lease up when it ends. Sampling progress keeps clocks and timers out of requests.
func (c *Client) supervise() {
	tick := max(time.Millisecond, c.lease.Timeout/checksPerTimeout)
	ticker := time.NewTicker(tick)
	defer ticker.Stop()
	var oldest uint64        // the first unanswered request, when one was last seen
	var waited time.Duration // counted in ticks, so that a pause of this process is not held against the worker
	for c.ctx.Err() == nil {
		select {
		case <-c.ctx.Done():
		case <-ticker.C:
			switch sent, answered := c.transport.Progress(); {
			case answered > sent:
				c.end(fmt.Errorf("it answered %d requests out of %d", answered, sent))
			case answered == sent:
			case c.awaitsDevice(answered + 1):
				waited = 0
			case answered >= oldest:
				oldest, waited = answered+1, 0
			default:
				waited += tick
				if waited >= c.lease.Timeout {
					c.timeOut()
				}
			}
		}
	}
	c.grpc.close()
	c.err.Store(new(context.Cause(c.ctx)))
	c.transport.Wake()
	c.releaseDevice()
	close(c.ended)
}

// awaitsDevice reports whether a request is held, and has not been rung for. That time is not the worker's.
func (c *Client) awaitsDevice(ticket uint64) bool {
	return c.held[ticket%wire.MaxOutstanding].Load() && c.signals.Load().Rung.Load() < ticket
}

// releaseDevice ends a device's waits for answers, now and later, if the lease has ended.
func (c *Client) releaseDevice() {
	if signals := c.signals.Load(); signals != nil && c.Err() != nil {
		signals.Ended.Store(1)
	}
}

// Hold says whether later attention, and reads and writes of pages, wait for a device to ring for them. If so, the
// area starts with the step.Signals, and their tensors lie in the rest of it.
func (c *Client) Hold(hold bool) {
	c.holds = hold
	if hold && c.signals.Load() == nil {
		c.signals.Store(step.SignalsIn(c.area))
		c.releaseDevice()
	}
}

// Pages returns the number of pages that the worker holds.
func (c *Client) Pages() int { return int(c.opened.GetPages()) }

// Area returns Lease.AreaBytes of page-aligned memory, which is valid until Close.
// Shared memory does not copy a tensor that lies inside it.
func (c *Client) Area() []byte { return c.area }

// Shared reports whether requests take the shared-memory transport.
func (c *Client) Shared() bool { return c.whyGRPC == nil }

// CPUs returns the worker's cores if shared memory shows it to be on this host, or else nil.
func (c *Client) CPUs() host.CPUs { return c.cpus }

// ISA names the instruction set of the worker's kernels.
func (c *Client) ISA() string { return c.opened.Isa }

// String describes the worker, and says which transport it is on, and why.
func (c *Client) String() string {
	over := "shared memory"
	if !c.Shared() {
		over = "gRPC, because " + c.whyGRPC.Error()
	}
	return fmt.Sprintf("%s (%s, threads: %d, over %s)", c.lease.Address, c.opened.Isa, c.opened.Threads, over)
}

// SetSpin changes Lease.Spin, from the next request on.
func (c *Client) SetSpin(spin bool) { c.spin.Store(spin) }

// SuspendSpin suspends spinning, which on a contended core only uses up the thread's turn.
func (c *Client) SuspendSpin(suspend bool) { c.noSpin.Store(suspend) }

func (c *Client) spins() bool { return c.spin.Load() && !c.noSpin.Load() }

// Busy returns the worker's own time in Attend requests, and in page reads and
// writes. It covers at least the tickets that Wait or Done has shown to be done.
func (c *Client) Busy() (attend, pages time.Duration) {
	return time.Duration(c.busy.Attend.Load()), time.Duration(c.busy.Pages.Load())
}

// Begin sets one of the worker's page tables, which lasts until it is set again.
// The queries' rows must be consecutive from 0. It does not keep queries.
func (c *Client) Begin(table int, queries []step.Query) {
	c.submit(wire.Request{Kind: wire.KindStep, Table: uint32(table), Queries: queries})
}

// Attend runs one layer for the rows of a table.
func (c *Client) Attend(table, layer int, qkv, partials []float32) step.Ticket {
	return c.submit(wire.Request{Kind: wire.KindAttend, Table: uint32(table), Layer: uint32(layer), In: host.View[byte](qkv), Out: host.View[byte](partials)})
}

// ReadPages copies one layer of some pages to dst. It does not keep pages.
func (c *Client) ReadPages(layer int, pages []step.PageID, dst []uint16) step.Ticket {
	return c.submit(wire.Request{Kind: wire.KindReadPages, Layer: uint32(layer), Pages: pages, Out: host.View[byte](dst)})
}

// WritePages replaces one layer of some pages with src. It does not keep pages.
func (c *Client) WritePages(layer int, pages []step.PageID, src []uint16) step.Ticket {
	return c.submit(wire.Request{Kind: wire.KindWritePages, Layer: uint32(layer), Pages: pages, In: host.View[byte](src)})
}

// ReadWeights copies to dst the attention that a table's pages have drawn since Begin: for each query with Weighs, and
// each of its spans, a number for each page. dst must have just that many. The request is never held, so dst may lie anywhere.
func (c *Client) ReadWeights(table int, dst []float32) step.Ticket {
	return c.submit(wire.Request{Kind: wire.KindReadWeights, Table: uint32(table), Out: host.View[byte](dst)})
}

func (c *Client) submit(r wire.Request) step.Ticket {
	if len(r.In) > c.limits.InBytes {
		c.fail(wire.ErrTensorBytes(len(r.In), c.limits.InBytes))
	}
	if len(r.Out) > c.limits.OutBytes {
		c.fail(wire.ErrTensorBytes(len(r.Out), c.limits.OutBytes))
	}
	c.issued++
	if c.issued > wire.MaxOutstanding {
		_ = c.Wait(c.issued - wire.MaxOutstanding) // an error is sticky
	}
	if c.Err() == nil {
		c.request = r
		c.request.Spin = c.spins()
		c.request.Held = c.holds && r.Kind != wire.KindStep && r.Kind != wire.KindReadWeights
		c.held[c.issued%wire.MaxOutstanding].Store(c.request.Held)
		if err := c.transport.Send(&c.request); err != nil {
			c.fail(err)
		}
		c.request = wire.Request{}
	}
	return c.issued
}

// Done reports, without blocking, whether the request and all before it have
// finished, or the lease has ended.
func (c *Client) Done(ticket step.Ticket) bool {
	if c.done < ticket && c.Err() == nil {
		c.done = c.transport.Poll()
	}
	return c.done >= ticket || c.Err() != nil
}

// Wait waits for the request and all before it, and returns Err.
func (c *Client) Wait(ticket step.Ticket) error {
	if ticket > c.issued {
		panic(fmt.Sprintf("wait for ticket %d, but the last is %d", ticket, c.issued))
	}
	for !c.Done(ticket) {
		c.transport.Sleep(ticket, c.spins())
	}
	return c.Err()
}

// Err returns why the lease ended, or nil while it lasts.
func (c *Client) Err() error {
	if err := c.err.Load(); err != nil {
		return *err
	}
	return nil
}

// Ended is closed once Err is not nil.
func (c *Client) Ended() <-chan struct{} { return c.ended }

// Draining is closed once the worker has asked to be let go. The lease works as
// before, until it is ended or the worker's --drain-timeout has passed.
func (c *Client) Draining() <-chan struct{} { return c.draining }

// End ends the lease, and releases a goroutine that is in Wait.
func (c *Client) End() { c.fail(errors.New("the lease was closed")) }

// fail ends the lease, and returns once Err says so. The first reason counts.
func (c *Client) fail(reason error) {
	c.end(reason)
	<-c.ended
}

// Close ends the lease and frees the area. Nobody may be using the client or the area.
func (c *Client) Close() {
	c.End()
	c.release.Do(c.free)
}
