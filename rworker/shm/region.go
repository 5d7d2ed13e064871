package shm

import (
	"errors"
	"fmt"
	"os"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/nearkv/nearkv/internal/host"
	"github.com/nearkv/nearkv/rworker/wire"
)

// This file is the layout of the memory: a header, the tensor area, and
// then staging, for page tables, page lists and copies of other tensors.

const (
	// LayoutVersion changes with this file. Ends that differ in it fall back to gRPC.
	LayoutVersion = 3
	// MaxAreaBytes bounds the tensor area.
	MaxAreaBytes = 1 << 40
	// headerBytes starts the area on a page boundary, whatever the size of a page.
	headerBytes = 128 << 10
	// stagingBytes holds the largest request of any lease. The memfd is sparse, so only what is used costs memory.
	stagingBytes = 4 << 30
	lineBytes    = 64

	memfdName = "nearkv-shm"
)

// Header gives each writer cache lines of its own.
type Header struct {
	// The scheduler writes these.
	Sent atomic.Uint64
	spin atomic.Bool
	_    [2*lineBytes - 12]byte

	// The worker writes these. The scheduler spins on the first, and would take its line back between two stores.
	answered atomic.Uint64
	_        [2*lineBytes - 8]byte
	busy     wire.Busy
	_        [2*lineBytes - 16]byte

	// These change only when somebody sleeps, or the lease ends.
	Requests, answers host.Bell
	ended             atomic.Bool
	_                 [2*lineBytes - 20]byte

	Ring [wire.MaxOutstanding]Descriptor // [request % MaxOutstanding]
}

var _ [headerBytes - unsafe.Sizeof(Header{})]byte // the header fits

// Descriptor is a request, in one cache line.
//
// The words of a page read or write are its pages. Those of a Step are, for each
// query, its rows and flags, position and number of spans, and then, for each span, its
// group, first position, number of pages and pages.
type Descriptor struct {
	Kind           wire.Kind
	Table, Layer   uint32
	Held           uint32 // if not 0, it waits for the step.Signals at the start of the area
	Words, In, Out Extent
}

// A query's flags are the top bits of its rows.
const (
	weighsBit  = 1 << 31
	decodesBit = 1 << 30
)

// Extent is a range of bytes, counted from the start of the area.
type Extent struct{ Offset, Size uint64 }

func (e Extent) end() uint64 { return e.Offset + e.Size }

// Of returns the extent's part of data.
func (e Extent) Of(data []byte) []byte { return data[e.Offset:e.end():e.end()] }

// check reports an extent that is not whole, aligned elements within data.
func (e Extent) check(data []byte, elemBytes uint64) error {
	if e.Size > min(wire.MaxMessageBytes, uint64(len(data))) || e.Offset > uint64(len(data))-e.Size || (e.Offset|e.Size)%elemBytes != 0 {
		return fmt.Errorf("%d bytes at offset %d are misaligned, too many, or outside the shared memory", e.Size, e.Offset)
	}
	return nil
}

// Region is one process's mapping of the memory.
type Region struct {
	*Header
	Area    []byte // for tensors
	data    []byte // the area, then staging
	mapping []byte
}

func alignUp(size uint64) uint64 { return (size + lineBytes - 1) &^ (lineBytes - 1) }

func regionBytes(areaBytes uint64) int64 {
	return int64(headerBytes + alignUp(areaBytes) + stagingBytes)
}

// newMemfd returns the file for a new region.
func newMemfd(areaBytes uint64) (*os.File, error) {
	fd, err := unix.MemfdCreate(memfdName, unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	if err != nil {
		return nil, fmt.Errorf("memfd_create: %w", err)
	}
	file := os.NewFile(uintptr(fd), memfdName)
	err = file.Truncate(regionBytes(areaBytes))
	if err == nil {
		_, err = unix.FcntlInt(uintptr(fd), unix.F_ADD_SEALS, unix.F_SEAL_SHRINK|unix.F_SEAL_GROW|unix.F_SEAL_SEAL)
	}
	if err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return file, nil
}

// mapRegion maps a file that cannot shrink, since touching what was cut off would kill the process.
// Touching any other page allocates it, so only the area and the staging of one largest request are in reach.
func mapRegion(file *os.File, areaBytes uint64, limits wire.Limits) (*Region, error) {
	if seals, err := unix.FcntlInt(file.Fd(), unix.F_GET_SEALS, 0); err != nil || seals&unix.F_SEAL_SHRINK == 0 {
		return nil, errors.New("the memory is not sealed against shrinking")
	}
	// So would touching a huge page when the system has none left.
	if system := new(unix.Statfs_t); unix.Fstatfs(int(file.Fd()), system) != nil || system.Type != unix.TMPFS_MAGIC {
		return nil, errors.New("the memory is not an ordinary memfd")
	}
	info, err := file.Stat()
	if err != nil {
		return nil, err
	}
	if areaBytes > MaxAreaBytes || info.Size() != regionBytes(areaBytes) {
		return nil, fmt.Errorf("memory of %d bytes does not suit an area of %d", info.Size(), areaBytes)
	}
	mapping, err := unix.Mmap(int(file.Fd()), 0, int(info.Size()), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	if err != nil {
		return nil, fmt.Errorf("map %s of shared memory: %w", host.FormatBytes(info.Size()), err)
	}
	_ = unix.Madvise(mapping, unix.MADV_DONTDUMP) // a core dump would fill in the whole sparse file
	usableBytes := alignUp(uint64(limits.InBytes)) + alignUp(uint64(limits.OutBytes)) + wire.MaxTableBytes
	data := mapping[headerBytes:][:alignUp(areaBytes)+usableBytes]
	return &Region{Header: (*Header)(unsafe.Pointer(&mapping[0])), Area: data[:areaBytes:areaBytes], data: data, mapping: mapping}, nil
}

// Close unmaps the memory.
func (r *Region) Close() { _ = unix.Munmap(r.mapping) } // fails only for memory that is not mapped
