package rworker

import (
	"math"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/nearkv/nearkv/internal/host"
	"github.com/nearkv/nearkv/internal/step"
	pb "github.com/nearkv/nearkv/proto/nearkv/worker/v1"
	"github.com/nearkv/nearkv/rworker/shm"
	"github.com/nearkv/nearkv/rworker/wire"
)

// allocations returns the least of several counts, since a heartbeat may fall into any one.
func allocations(f func()) float64 {
	least := math.Inf(1)
	for try := 0; try < 20 && least > 0; try++ {
		least = min(least, testing.AllocsPerRun(5, f))
	}
	return least
}

// The worker is in this process, so its allocations count too.
func TestSharedMemoryAllocatesNothing(t *testing.T) {
	eachRoute(t, func(t *testing.T, r route) {
		if !r.shared {
			t.Skip("gRPC allocates for each message")
		}
		address, _ := start(t, "127.0.0.1:0")
		u := r.dial(t, terms(address))
		queries, ids := oneRow(64, 1), []step.PageID{2}
		queries[0].Weighs = true
		weights := u.floats(2)
		qkv, partials, src, dst := u.floats(shape.QKVCols()), u.floats(shape.PartialCols()), u.pages(1), u.pages(1)
		if allocs := allocations(func() {
			u.Begin(0, queries)
			u.Done(u.WritePages(0, ids, src))
			u.ReadPages(0, ids, dst)
			u.Attend(0, 0, qkv, partials)
			must(t, u.Wait(u.ReadWeights(0, weights)))
		}); allocs != 0 {
			t.Errorf("%v allocations", allocs)
		}
	})
}

func extent(offset, size uint64) shm.Extent { return shm.Extent{Offset: offset, Size: size} }

func TestMalformedDescriptorsEndOnlyTheLease(t *testing.T) {
	address, _ := start(t, "127.0.0.1:0")
	const outside, cut = "outside the shared memory", "in the middle of a query"
	for _, test := range []struct {
		text  string
		d     shm.Descriptor
		words []uint32
		sent  uint64
	}{
		{text: outside, d: shm.Descriptor{Kind: wire.KindAttend, In: extent(math.MaxUint64-3, 8)}},
		{text: outside, d: shm.Descriptor{Kind: wire.KindReadPages, Out: extent(1<<20+4<<30-2, 4)}},
		{text: outside, d: shm.Descriptor{Kind: wire.KindReadPages, Out: extent(1<<30, 2048)}, words: []uint32{0}},
		{text: outside, d: shm.Descriptor{Kind: wire.KindStep, Words: extent(0, math.MaxUint64-3)}},
		{text: outside, d: shm.Descriptor{Kind: wire.KindAttend, Out: extent(2, 4)}},
		{text: cut, d: shm.Descriptor{Kind: wire.KindStep}, words: []uint32{1, 0}},
		{text: cut, d: shm.Descriptor{Kind: wire.KindStep}, words: []uint32{1, 0, math.MaxUint32}},
		{text: cut, d: shm.Descriptor{Kind: wire.KindStep}, words: []uint32{1, 0, 1, 0, 0, 2, 5}},
		{text: cut, d: shm.Descriptor{Kind: wire.KindStep}, words: []uint32{1, 0, 1, 0, 0}},
		{text: "overwrite its input", d: shm.Descriptor{Kind: wire.KindAttend, In: extent(0, 8), Out: extent(4, 8)}},
		{text: "takes at most", d: shm.Descriptor{Kind: wire.KindStep, Words: extent(0, wire.MaxTableBytes+4)}},
		{text: "queries and spans", d: shm.Descriptor{Kind: wire.KindStep, Words: extent(0, 12*wire.MaxTableParts)}, words: []uint32{1, 0, wire.MaxTableParts}},
		{text: "takes only", d: shm.Descriptor{Kind: 99}},
		{text: "count of requests", sent: wire.MaxOutstanding},
	} {
		const areaBytes = 1 << 20
		stream, opened := openGenerated(t, address)
		region, err := shm.Offer(address, opened, areaBytes, wire.LimitsOf(layout, 4))
		must(t, err)
		share := &pb.Share{LayoutVersion: shm.LayoutVersion, AreaBytes: areaBytes}
		must(t, stream.Send(&pb.LeaseRequest{Epoch: opened.Epoch, Request: &pb.LeaseRequest_Share{Share: share}}))
		_, err = stream.Recv()
		must(t, err)
		test.d.Words.Size += 4 * uint64(copy(host.View[uint32](region.Area), test.words))
		region.Ring[0] = test.d
		region.Sent.Store(1 + test.sent)
		region.Requests.Ring()
		_, err = stream.Recv()
		wantError(t, err, test.text)
		region.Close()
	}
}

func TestTheFallBackToGRPCGivesItsReason(t *testing.T) {
	listener, name, err := shm.Listen(&net.TCPAddr{})
	must(t, err)
	defer func() { must(t, listener.Close()) }()
	refusal := &pb.LeaseResponse{Response: &pb.LeaseResponse_Shared{Shared: &pb.Shared{Refusal: "no, thanks"}}}
	for text, opened := range map[string]*pb.Opened{
		"not on this host":  {ShmSocket: name + "-elsewhere"},
		"cannot be reached": {ShmSocket: filepath.Join(t.TempDir(), "other")},
		"out of files":      {ShmRefusal: "out of files"},
		"no, thanks":        {ShmSocket: name},
	} {
		opened.Pages = 1
		c := dial(t, terms(scripted{opened: opened, answer: refusal}.start(t)))
		if c.Shared() || c.CPUs() != nil || len(c.Area()) != 1<<20 || !strings.Contains(c.String(), text) {
			t.Errorf("got %v, want gRPC because of %q", c, text)
		}
	}

	address, _ := start(t, "127.0.0.1:0")
	call := generated(t, address)
	response, err := call(&pb.LeaseRequest{Request: &pb.LeaseRequest_Share{Share: &pb.Share{LayoutVersion: 99}}})
	if err != nil || !strings.Contains(response.GetShared().GetRefusal(), "version 99") {
		t.Errorf("got %v, %v", response, err)
	}
	_, err = call(&pb.LeaseRequest{Request: &pb.LeaseRequest_ReadPages{ReadPages: &pb.ReadPages{}}})
	must(t, err)
}

func TestSharedMemoryLeavesNoFileOrMapping(t *testing.T) {
	dir := shortDir(t)
	t.Run("lease", func(t *testing.T) {
		address, _ := start(t, "unix:"+filepath.Join(dir, "w"))
		route{shared: true}.dial(t, terms(address))
		if files, _ := os.ReadDir(dir); len(files) != 1 {
			t.Errorf("the worker's folder has %v", files)
		}
	})
	if maps, err := os.ReadFile("/proc/self/maps"); err != nil || strings.Contains(string(maps), "memfd:nearkv-shm") {
		t.Errorf("the memory is still mapped, or %v", err)
	}
}
