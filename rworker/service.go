package rworker

import (
	"context"
	"errors"
	"io"
	"net"
	"runtime"
	"runtime/debug"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/status"

	"github.com/nearkv/nearkv/internal/host"
	"github.com/nearkv/nearkv/kernels"
	workerv1 "github.com/nearkv/nearkv/proto/nearkv/worker/v1"
	"github.com/nearkv/nearkv/rworker/shm"
	"github.com/nearkv/nearkv/rworker/wire"
)

// handover is how long a new scheduler waits for the lease of one that has just gone.
const handover = time.Second

// service hands out the worker's one lease.
type service struct {
	workerv1.UnimplementedWorkerServiceServer
	set *kernels.Set
	*placement
	address    net.Addr
	log        *zap.Logger
	refusalLog *zap.Logger // sampled, since anybody can cause a line
	counters   counters

	leased   chan struct{} // full while a lease is held
	freed    chan struct{} // holds a token after one has ended
	draining chan struct{} // closed when the worker wants its lease back
}

func newService(set *kernels.Set, place *placement, address net.Addr, log *zap.Logger) *service {
	sample := zap.WrapCore(func(core zapcore.Core) zapcore.Core { return zapcore.NewSamplerWithOptions(core, time.Minute, 20, 0) })
	return &service{
		set: set, placement: place, address: address, log: log, refusalLog: log.WithOptions(sample),
		leased: make(chan struct{}, 1), freed: make(chan struct{}, 1), draining: make(chan struct{}),
	}
}

func (s *service) refused(reason refusal, from net.Addr, err error) {
	s.counters.refusals[reason].Add(1)
	s.refusalLog.Warn("refused: "+reason.String(), zap.Stringer("peer", from), zap.Error(err))
}

func (s *service) drains() bool {
	select {
	case <-s.draining:
		return true
	default:
		return false
	}
}

// drain returns once there is no lease, and can be no other, or ctx or the time has ended.
func (s *service) drain(ctx context.Context, timeout time.Duration) {
	close(s.draining)
	s.log.Info("worker draining", zap.Bool("leased", len(s.leased) > 0))
	select {
	case s.leased <- struct{}{}:
	case <-ctx.Done():
	case <-time.After(timeout):
		s.log.Warn("the scheduler did not end its lease within --drain-timeout, and loses the KV that is still here")
	}
}

// freeWhenIdle returns an ended lease's tables and buffers to the system, unless another
// lease soon wants them. An idle process would keep them for minutes.
func (s *service) freeWhenIdle(ctx context.Context) {
	var due <-chan time.Time
	for {
		select {
		case <-ctx.Done():
			return
		case <-s.freed:
			due = time.After(handover)
		case <-due:
			if len(s.leased) == 0 {
				runtime.GC() // a pool takes two collections to empty
				debug.FreeOSMemory()
			}
		}
	}
}

func (s *service) Lease(stream workerv1.WorkerService_LeaseServer) error {
	request := new(workerv1.LeaseRequest)
	if err := receive(stream, wire.WithoutTensor(request)); err != nil {
		return err
	}
	from, _ := peer.FromContext(stream.Context()) // a server always sets it
	refuse := func(reason refusal, code codes.Code, err error) error {
		s.refused(reason, from.Addr, err)
		return status.Error(code, err.Error())
	}
	layout, err := wire.DecodeOpen(request.GetOpen())
	if errors.As(err, new(wire.VersionError)) {
		return refuse(refusedVersion, codes.InvalidArgument, err)
	}
	if err != nil {
		return refuse(refusedInvalid, codes.InvalidArgument, err)
	}
	limits := limitsOf(layout, int(request.GetOpen().MaxRows))
	pages, err := limits.pages(s.kvBytes, len(s.cpus))
	if err != nil {
		return refuse(refusedMemory, codes.ResourceExhausted, err)
	}
	select {
	case s.leased <- struct{}{}:
		defer func() { <-s.leased }()
	case <-s.draining:
	case <-stream.Context().Done():
		return stream.Context().Err()
	case <-time.After(handover):
		return refuse(refusedLeased, codes.FailedPrecondition, errors.New("the worker is leased by another scheduler"))
	}
	if s.drains() {
		return refuse(refusedDraining, codes.Unavailable, errors.New("the worker is draining, and takes no new lease"))
	}
	var opened bool
	err = withLease(s.set, s.placement, layout, pages, limits.Rows, func(l *lease) error {
		opened = true
		l.counters = &s.counters
		defer context.AfterFunc(stream.Context(), func() { l.abandoned.Store(true) })()
		caller(stream.Context()).lease(limits.backlogBytes())
		s.counters.leases.Add(1)
		s.counters.kvTokens.Store(int64(layout.PoolTokens(pages)))
		s.log.Info("lease opened", zap.Stringer("peer", from.Addr), zap.Int("kv_tokens", layout.PoolTokens(pages)), zap.Stringer("kv_cache_dtype", layout.Format()),
			zap.Int("sparse_attention_tokens", layout.SparseTokens()))
		if excess := limits.excessBytes(s.kvBytes, len(s.cpus)); excess > 0 {
			s.log.Warn("buffers for steps of this size take a part of --kv-memory: a lower --max-num-batched-tokens leaves more for KV",
				zap.String("buffers", host.FormatBytes(excess)))
		}
		return s.serve(newResponder(stream, l), request.GetOpen())
	})
	if !opened {
		return refuse(refusedMemory, codes.ResourceExhausted, err)
	}
	return s.ended(err)
}

// ended records the end of a lease whose memory is free, and returns its status.
func (s *service) ended(err error) error {
	switch code := status.Code(err); {
	case errors.Is(err, io.EOF) || code == codes.Canceled || code == codes.Unavailable:
		err = nil
	case code == codes.InvalidArgument || code == codes.Internal: // the latter, if it could not be decoded
		s.counters.failures.Add(1)
	}
	s.counters.kvTokens.Store(0)
	s.log.Info("lease ended", zap.Error(err))
	select {
	case s.freed <- struct{}{}:
	default:
	}
	return err
}

// invalid returns the status of a request that failed.
func invalid(err error) error {
	if errors.Is(err, errAbandoned) {
		return status.Error(codes.Canceled, err.Error())
	}
	return status.Error(codes.InvalidArgument, err.Error())
}

// serve answers a lease's requests, on thread 0 of its team.
func (s *service) serve(r *responder, open *workerv1.Open) error {
	shared, err := s.answerOpen(r, open)
	if shared != nil {
		defer shared.Close()
	}
	if err != nil {
		return err
	}
	if shared != nil {
		s.log.Info("lease moved to shared memory")
		if err := shm.Serve(r.stream.Context(), shared, r.lease.epoch, r.lease); err != nil {
			return invalid(err)
		}
		return nil
	}
	for {
		if err := r.respond(); err != nil {
			return err
		}
		if err := r.receive(); err != nil {
			return err
		}
	}
}

// answerOpen answers the Open, and a Share if one follows. It returns the shared
// memory, or else leaves the next request in r.
func (s *service) answerOpen(r *responder, open *workerv1.Open) (*shm.Region, error) {
	opened := &workerv1.Opened{
		Version: wire.Version, Epoch: r.lease.epoch, Pages: uint32(r.lease.arena.Pages()),
		Threads: uint32(len(s.cpus)), Isa: s.set.ISA().String(),
	}
	if open.SharedMemory {
		listener, name, err := shm.Listen(s.address)
		if err == nil {
			defer func() { _ = listener.Close() }()
			opened.ShmSocket = name
			return s.offerSharedMemory(r, opened, listener)
		}
		opened.ShmRefusal = err.Error()
	}
	return nil, r.exchange(&workerv1.LeaseResponse{Response: &workerv1.LeaseResponse_Opened{Opened: opened}})
}

func (s *service) offerSharedMemory(r *responder, opened *workerv1.Opened, listener *net.UnixListener) (*shm.Region, error) {
	err := r.exchange(&workerv1.LeaseResponse{Response: &workerv1.LeaseResponse_Opened{Opened: opened}})
	if err != nil || r.request.GetShare() == nil || r.request.Epoch != opened.Epoch {
		return nil, err
	}
	shared := new(workerv1.Shared)
	response := &workerv1.LeaseResponse{Response: &workerv1.LeaseResponse_Shared{Shared: shared}}
	memory, err := shm.Accept(listener, opened.Epoch, r.request.GetShare(), r.lease.limits.Limits)
	_ = listener.Close() // now, so that a worker which is killed later leaves no file
	if err != nil {
		s.log.Warn("shared memory refused", zap.Error(err))
		shared.Refusal = err.Error()
		return nil, r.exchange(response)
	}
	for _, cpu := range s.cpus {
		shared.Cpus = append(shared.Cpus, uint32(cpu))
	}
	return memory, r.stream.Send(response)
}
