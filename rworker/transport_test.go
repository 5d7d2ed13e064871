package rworker

import (
	"math"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"
	"unsafe"

	"github.com/nearkv/nearkv/internal/host"
	"github.com/nearkv/nearkv/internal/step"
	"github.com/nearkv/nearkv/rworker/client"
	"github.com/nearkv/nearkv/rworker/wire"
)

// route is one way for requests to reach a worker.
type route struct {
	name                  string
	shared, spin, outside bool
}

var routes = []route{
	{name: "grpc"},
	{name: "grpc-outside", outside: true, spin: true},
	{name: "shm", shared: true},
	{name: "shm-spinning", shared: true, spin: true},
	{name: "shm-outside", shared: true, outside: true},
}

func eachRoute(t *testing.T, test func(*testing.T, route)) {
	for _, r := range routes {
		t.Run(r.name, func(t *testing.T) { test(t, r) })
	}
}

// user is a client with an allocator for its tensors.
type user struct {
	*client.Client
	free []byte // of the area, or nil to allocate outside it
}

func (r route) dial(t *testing.T, lease step.Lease) *user {
	t.Helper()
	lease.NoSharedMemory, lease.Spin = !r.shared, r.spin
	u := &user{Client: dial(t, lease)}
	if u.Shared() != r.shared || (u.CPUs() != nil) != r.shared || strings.Contains(u.String(), "over shared memory") != r.shared {
		t.Fatalf("%v has CPUs %v", u, u.CPUs())
	}
	if area := u.Area(); len(area) != lease.AreaBytes || uintptr(unsafe.Pointer(unsafe.SliceData(area)))%uintptr(os.Getpagesize()) != 0 {
		t.Fatalf("an area of %d bytes at %p", len(area), area)
	}
	if !r.outside {
		u.free = u.Area()
	}
	return u
}

func (u *user) floats(n int) []float32 {
	if u.free == nil {
		return make([]float32, n)
	}
	tensor := u.free[:4*n]
	u.free = u.free[4*n:]
	return host.View[float32](tensor)
}

func (u *user) pages(n int) []uint16 { return host.View[uint16](u.floats(n * shape.PageElems() / 2)) }

// oneRow has the page in the first cache group, and one that is four away in the second.
func oneRow(position int, page step.PageID) []step.Query {
	return []step.Query{{Rows: 1, Position: position, Spans: []step.Span{{First: 64, Pages: []step.PageID{page}}, {Group: 1, First: 64, Pages: []step.PageID{page ^ 4}}}}}
}

// attend starts a layer for a row whose query and key are zero, so that the output
// is the mean of the visible values. check compares that, and their number.
func (u *user) attend(t *testing.T, table, layer int, value float32) (check func(mean float32, tokens float64)) {
	qkv, out := u.floats(shape.QKVCols()), u.floats(shape.PartialCols())
	qkv[len(qkv)-1], out[shape.HeadDim-1] = value, 99
	ticket := u.Attend(table, layer, qkv, out)
	return func(wantMean float32, wantTokens float64) {
		t.Helper()
		must(t, u.Wait(ticket))
		mean, tokens := out[shape.HeadDim-1], math.Round(math.Exp(float64(out[len(out)-1])))
		if !(math.Abs(float64(mean-wantMean)) < 1e-5) || tokens != wantTokens {
			t.Errorf("got %v over %v tokens, want %v over %v", mean, tokens, wantMean, wantTokens)
		}
	}
}

func TestAppendAttendAndCopy(t *testing.T) {
	eachRoute(t, func(t *testing.T, r route) {
		for _, listen := range []string{"127.0.0.1:0", "unix:" + filepath.Join(shortDir(t), "w")} {
			address, _ := start(t, listen)
			u := r.dial(t, terms(address))
			check := func(layer, position int, page step.PageID, value, wantMean float32, wantTokens float64) {
				t.Helper()
				u.Begin(0, oneRow(position, page))
				u.attend(t, 0, layer, value)(wantMean, wantTokens)
			}
			check(0, 63, 5, 9, 0, 0) // before the span
			check(0, 64, 5, 1, 1, 1)
			check(0, 65, 5, 3, 2, 2)
			check(1, 64, 5, 1, 1, 1)
			check(1, 65, 5, 3, 3, 1) // a window of one
			attending, copying := u.Busy()
			if attending <= 0 || copying != 0 {
				t.Errorf("busy for %v and %v after only attending", attending, copying)
			}

			page := u.pages(1)
			must(t, u.Wait(u.ReadPages(0, []step.PageID{5}, page)))
			must(t, u.Wait(u.WritePages(0, []step.PageID{2}, page)))
			if now, copying := u.Busy(); now != attending || copying <= 0 {
				t.Errorf("busy for %v and %v after copying, and %v before", now, copying, attending)
			}
			u.SetSpin(!r.spin)
			check(0, 66, 2, 8, 4, 3)

			u.Begin(0, []step.Query{{Rows: 1}}) // without spans
			u.attend(t, 0, 0, 1)(0, 0)
		}
	})
}

func TestTablesAreIndependentAndLast(t *testing.T) {
	eachRoute(t, func(t *testing.T, r route) {
		address, _ := start(t, "127.0.0.1:0")
		u := r.dial(t, terms(address))
		queries := oneRow(64, 1)
		u.Begin(0, queries)
		queries[0].Spans[0].Pages[0] = 2 // Begin has not kept it
		u.Begin(1, queries)
		a, b := u.attend(t, 0, 0, 1), u.attend(t, 1, 0, 5)
		u.Begin(0, oneRow(65, 1))
		c, d := u.attend(t, 0, 0, 3), u.attend(t, 1, 1, 7)
		d(7, 1)
		c(2, 2)
		b(5, 1)
		a(1, 1)
	})
}

// Many more requests than fit the ring, of mixed sizes, waited for at random.
func TestRequestsRunInOrder(t *testing.T) {
	eachRoute(t, func(t *testing.T, r route) {
		address, _ := start(t, "127.0.0.1:0")
		lease := terms(address)
		lease.AreaBytes = 32 << 20
		u, rng := r.dial(t, lease), rand.New(rand.NewPCG(1, 2))
		var stored [testPages]uint16
		var got, want [][]uint16
		var last step.Ticket
		ids := make([]step.PageID, 4)
		for i := range 3 * wire.MaxOutstanding {
			ids = ids[:rng.IntN(5)]
			data, expected, write := u.pages(len(ids)), []uint16(nil), rng.IntN(2) == 0
			for j := range ids {
				ids[j] = step.PageID(rng.IntN(testPages))
				if write {
					stored[ids[j]] = uint16(4*i + j)
				}
				expected = append(expected, slices.Repeat([]uint16{stored[ids[j]]}, shape.PageElems())...)
			}
			if write {
				copy(data, expected)
				last = u.WritePages(1, ids, data)
			} else {
				last = u.ReadPages(1, ids, data)
			}
			got, want = append(got, data), append(want, expected)
			if i < wire.MaxOutstanding && rng.IntN(8) == 0 {
				must(t, u.Wait(last-min(last, step.Ticket(rng.IntN(16)))))
			}
		}
		for !u.Done(last) {
			time.Sleep(time.Millisecond)
		}
		must(t, u.Err())
		for i := range got {
			if !slices.Equal(got[i], want[i]) {
				t.Fatalf("request %d has the wrong data", i)
			}
		}
	})
}

func TestALeaseIsExclusiveAndLeavesNothingBehind(t *testing.T) {
	eachRoute(t, func(t *testing.T, r route) {
		address, _ := start(t, "127.0.0.1:0")
		first := r.dial(t, terms(address))
		first.Begin(0, oneRow(64, 0))
		first.attend(t, 0, 0, 7)(7, 1)
		if !r.outside && !r.spin { // a refusal takes a second
			_, err := client.Dial(t.Context(), terms(address))
			wantError(t, err, "leased by another scheduler")
		}
		first.Close()

		second := r.dial(t, terms(address))
		page := second.pages(1)
		must(t, second.Wait(second.ReadPages(0, []step.PageID{0}, page)))
		if slices.Max(page) != 0 || slices.Max(second.Area()) != 0 {
			t.Error("the second lease has the first one's KV or area")
		}
	})
}

func TestInvalidRequestsEndOnlyTheLease(t *testing.T) {
	tables := func(queries ...step.Query) func(*user) { return func(u *user) { u.Begin(0, queries) } }
	spans := func(spans ...step.Span) func(*user) { return tables(step.Query{Rows: 1, Spans: spans}) }
	eachRoute(t, func(t *testing.T, r route) {
		address, _ := start(t, "127.0.0.1:0")
		for text, request := range map[string]func(*user){
			"page 8 is beyond":           spans(step.Span{Pages: []step.PageID{testPages}}),
			"inside a page":              spans(step.Span{First: 3}),
			"before the previous one":    spans(step.Span{Pages: []step.PageID{1, 2}}, step.Span{First: 32}),
			"group 2, of a model with 2": spans(step.Span{Group: 2}),
			"group 4294967295, of":       spans(step.Span{Group: -1}),
			"after one in group 1":       spans(step.Span{Group: 1}, step.Span{First: 32}),
			"previous one ends at 32":    spans(step.Span{}, step.Span{Group: 1, Pages: []step.PageID{1}}, step.Span{Group: 1}),
			"ends at position":           spans(step.Span{First: wire.MaxPosition, Pages: []step.PageID{1}}),
			"no rows":                    tables(step.Query{}),
			"the lease allows 4":         tables(step.Query{Rows: 3}, step.Query{Rows: 2}),
			"it decodes 34 rows":         tables(step.Query{Rows: 34, Decodes: true}),
			"table 4 of":                 func(u *user) { u.ReadWeights(4, nil) },
			"room for 28 bytes":          func(u *user) { u.ReadWeights(0, u.floats(7)) },
			"5 queries":                  tables(make([]step.Query, 5)...),
			"beyond the limit":           tables(step.Query{Rows: 1, Position: -1}),
			"table 2 of":                 func(u *user) { u.Begin(2, nil) },
			"table 3 of":                 func(u *user) { u.Attend(3, 0, nil, nil) },
			"layer 2 of":                 func(u *user) { u.Attend(0, 2, nil, nil) },
			"20 bytes of QKV":            func(u *user) { u.Attend(0, 0, u.floats(5), nil) },
			"room for 12 bytes":          func(u *user) { u.Attend(0, 0, nil, u.floats(3)) },
			"room for 2048 bytes":        func(u *user) { u.ReadPages(0, []step.PageID{1, 2}, u.pages(1)) },
			"layer 9 of":                 func(u *user) { u.ReadPages(9, nil, nil) },
			"page 4294967295 is beyond":  func(u *user) { u.ReadPages(0, []step.PageID{-1}, u.pages(1)) },
			"6 bytes of data":            func(u *user) { u.WritePages(0, []step.PageID{1}, u.pages(1)[:3]) },
		} {
			u := r.dial(t, terms(address))
			request(u)
			wantError(t, u.Wait(u.ReadPages(0, nil, nil)), text)
			if later := u.Attend(0, 0, nil, nil); !u.Done(later) {
				t.Error("a request after the end is not done")
			}
			wantError(t, u.Wait(0), text)
			u.Close()
			wantError(t, u.Err(), text)
		}
	})
}

func TestALargeStepAndNoDeadlineAfterIt(t *testing.T) {
	eachRoute(t, func(t *testing.T, r route) {
		address, _ := start(t, "127.0.0.1:0")
		lease := terms(address)
		lease.MaxRows, lease.AreaBytes = 40_000, 16<<20 // over gRPC's default of 4 MiB, both ways
		u := r.dial(t, lease)
		u.Begin(1, []step.Query{{Rows: lease.MaxRows}})
		out := u.floats(lease.MaxRows * shape.PartialCols())
		must(t, u.Wait(u.Attend(1, 0, u.floats(lease.MaxRows*shape.QKVCols()), out)))
		if last := out[len(out)-1]; !math.IsInf(float64(last), -1) {
			t.Errorf("the last log-sum-exp is %v", last)
		}
		u.Close()

		lease.Timeout = 300 * time.Millisecond
		u = r.dial(t, lease)
		must(t, u.Wait(u.ReadPages(0, nil, nil)))
		time.Sleep(3 * lease.Timeout / 2)
		must(t, u.Wait(u.ReadPages(0, nil, nil)))
	})
}

// Each way for a lease to end while the worker is frozen, with more sent to it than any buffer holds.
func TestWaitIsReleased(t *testing.T) {
	eachRoute(t, func(t *testing.T, r route) {
		address, process := startProcess(t)
		for _, text := range []string{"no answer within", "was closed", "connection broke"} {
			lease := terms(address)
			lease.Timeout = time.Hour
			if text == "no answer within" {
				lease.Timeout = 500 * time.Millisecond
			}
			u := r.dial(t, lease)
			freeze(t, process)
			data, ids := u.pages(64), make([]step.PageID, 64)
			var ticket step.Ticket
			for range 256 {
				u.Begin(0, nil)
				ticket = u.WritePages(0, ids, data)
			}
			switch text {
			case "was closed":
				time.AfterFunc(20*time.Millisecond, u.End)
			case "connection broke":
				time.AfterFunc(20*time.Millisecond, func() { _ = process.Kill() })
			}
			wantError(t, u.Wait(ticket), text)
			clear(data) // a race, if anything still reads it
			u.Close()
			_ = process.Signal(syscall.SIGCONT) // unless it was killed
		}
	})
}

func TestTheEndIsNoticedWithoutAWait(t *testing.T) {
	eachRoute(t, func(t *testing.T, r route) {
		address, stop := start(t, "127.0.0.1:0")
		idle := r.dial(t, terms(address))
		stop()
		<-idle.Ended()
		wantError(t, idle.Err(), "connection broke")

		address, process := startProcess(t)
		lease := terms(address)
		lease.Timeout = 300 * time.Millisecond
		u := r.dial(t, lease)
		freeze(t, process)
		for ticket := u.ReadPages(0, nil, nil); !u.Done(ticket); {
			time.Sleep(time.Millisecond)
		}
		wantError(t, u.Err(), "no answer within")
	})
}
