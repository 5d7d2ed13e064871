package kvstore

import (
	"github.com/nearkv/nearkv/internal/host"
	"github.com/nearkv/nearkv/internal/step"
)

// Arena holds the bytes of a place's pages, as step.Layout says, outside the Go
// heap and on huge pages. Memory is committed as pages are first written.
type Arena struct {
	layout  *step.Layout
	elems   []uint16
	release func() error
	pages   int
}

// NewArena reserves the given number of pages, each on the NUMA node of the thread that first writes it.
func NewArena(layout *step.Layout, pages int) (*Arena, error) {
	memory, err := host.Map(int64(pages) * layout.PageBytes())
	if err != nil {
		return nil, err
	}
	return ArenaIn(layout, memory.Bytes, memory.Close), nil
}

// ArenaIn lays pages out in memory that the caller has placed. Close calls release.
func ArenaIn(layout *step.Layout, memory []byte, release func() error) *Arena {
	return &Arena{layout: layout, elems: host.View[uint16](memory), release: release, pages: int(int64(len(memory)) / layout.PageBytes())}
}

// Layout returns how the pages are laid out.
func (a *Arena) Layout() *step.Layout { return a.layout }

// Pages returns the number of pages.
func (a *Arena) Pages() int { return a.pages }

// Layer returns one layer of every page, each its shape's PageStride after the last.
func (a *Arena) Layer(layer int) []uint16 {
	shape := a.layout.Shape(layer)
	plane, before := a.layout.Locate(layer)
	size := a.pages * shape.PageStride()
	return a.elems[plane*size:][min(size, before*shape.StoredElems()):size:size]
}

// Page returns one layer of one page, without any summary.
func (a *Arena) Page(layer int, page step.PageID) []uint16 {
	shape := a.layout.Shape(layer)
	return a.Layer(layer)[int(page)*shape.PageStride():][:shape.PageElems()]
}

// Close returns the memory to the system.
func (a *Arena) Close() error { return a.release() }
