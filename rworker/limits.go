package rworker

import (
	"fmt"
	"math"

	"github.com/nearkv/nearkv/internal/host"
	"github.com/nearkv/nearkv/internal/step"
	"github.com/nearkv/nearkv/kernels"
	"github.com/nearkv/nearkv/kernels/attend"
	"github.com/nearkv/nearkv/rworker/wire"
)

// This file bounds what a lease can make a worker hold beside its KV. The Open fixes the size of
// everything, the worst case is added up then, and what passes an allowance comes out of --kv-memory.

const (
	allowanceBytes = 1 << 30
	minSharedRows  = 1024
	maxSharedRows  = 8192
	maxSharedParts = 1 << 16
	spareSums      = 1 << 20
)

// limits adds the worker's own sizes to those that both ends know.
type limits struct{ wire.Limits }

func limitsOf(layout *step.Layout, rows int) limits { return limits{wire.LimitsOf(layout, rows)} }

// backlogBytes has room for the largest request, all that flow control lets follow it, and short frames.
func (l limits) backlogBytes() int {
	return max(l.InBytes, wire.MaxTableBytes) + 2*wire.FlowControlBytes
}

func (l limits) sharing() attend.SharingLimit {
	return attend.SharingLimit{Rows: min(max(2*l.Rows, minSharedRows), maxSharedRows), Parts: maxSharedParts}
}

// weighedSums bounds a table's weighed pages times heads. Only queries with pages in common can pass it.
func (l limits) weighedSums(pages int) int {
	return spareSums + pages*l.Layout.Max(func(s *step.Shape) int { return s.Heads })
}

// choosingPages bounds the rows times pages of a table's sparse queries. Only queries with pages in common can pass it.
func (l limits) choosingPages(pages int) int {
	return step.MaxDecodeRows * (pages + kernels.ScoredTogether)
}

// choosingBytes returns what sparse attention adds to a table, in one cache group.
func (l limits) choosingBytes(shape *step.Shape, pages, threads int) int {
	const choiceBytes = 512 // with its piece
	if shape.SparseTokens == 0 {
		return 0
	}
	perPage := 5 * (shape.Heads + 2*shape.KVHeads + 1) // scores, chosen pages and their indices, and the query's pages
	perThread := 5*l.choosingPages(pages) + 8*(shape.Heads+step.PageTokens)*shape.HeadDim
	perRow := choiceBytes*shape.KVHeads + 20*shape.Heads*shape.HeadDim // and its scorer
	return perPage*l.choosingPages(pages) + l.Rows*perRow + threads*perThread
}

// bufferBytes returns the most that a lease holds beside its KV. The factors allow for arrays that grow by appending.
func (l limits) bufferBytes(kvBytes int64, threads int) int64 {
	const (
		tablePartBytes  = 256 // a query or a span, as a message and in both tables
		pieceBytes      = 256 // a plan's tasks, for one row and one KV head
		sharedPartBytes = 192
		labelBytes      = 16
		// A step is cut into four pieces for each thread, each with a partial result, which is allocated twice
		// over. A thread also has queries, sums and a copy of shared queries.
		threadPieces = 4*2 + 4
	)
	sharedRows := l.sharing().Rows

	// Over gRPC, a tensor is in frames and in place, and a few results are on their way. Shared memory takes less.
	transport := 4*(l.InBytes+l.OutBytes) + 2*wire.FlowControlBytes
	// A table is in frames, in one piece, and decoded, where a byte can become a page of four.
	tables := 6*wire.MaxTableBytes + step.Tables*5*wire.MaxTablePages + tablePartBytes*wire.MaxTableParts
	perTable := 2 * 4 * sharedRows * l.Layout.Max((*step.Shape).PartialCols) // partial results
	perTable += 15 * l.weighedSums(int(kvBytes/l.Layout.PageBytes()))        // weights, and running sums
	for _, g := range l.Layout.Groups {
		plan := pieceBytes*(l.Rows+sharedRows)*(g.KVHeads+1) + sharedPartBytes*maxSharedParts + labelBytes*int(kvBytes/l.Layout.PageBytes())
		scratch := threads * threadPieces * 4 * max(step.PieceVectors, g.Heads) * (g.HeadDim + 16)
		perTable += plan + scratch + l.choosingBytes(&g.Shape, int(kvBytes/l.Layout.PageBytes()), threads)
	}
	return int64(transport + tables + step.Tables*perTable)
}

// excessBytes returns the part of kvBytes that is set aside for buffers.
func (l limits) excessBytes(kvBytes int64, threads int) int64 {
	return max(0, l.bufferBytes(kvBytes, threads)-allowanceBytes)
}

// ExcessBytes returns how much of a worker's --kv-memory a lease would set aside for buffers.
func ExcessBytes(lease *step.Lease, kvBytes int64, threads int) int64 {
	return limitsOf(lease.Layout, lease.MaxRows).excessBytes(kvBytes, threads)
}

// pages returns the size of the lease's pool.
func (l limits) pages(kvBytes int64, threads int) (int, error) {
	excess, page := l.excessBytes(kvBytes, threads), step.PageTokens*l.Layout.TokenBytes() // in every group
	switch {
	case kvBytes < page:
		return 0, fmt.Errorf("a page of this model takes %s, and the worker has %s: raise --kv-memory", host.FormatBytes(page), host.FormatBytes(kvBytes))
	case kvBytes-excess < page:
		return 0, fmt.Errorf("buffers for steps of %d rows of this model take %s of the worker's %s, which leaves no page: raise --kv-memory, or lower --max-num-batched-tokens",
			l.Rows, host.FormatBytes(excess), host.FormatBytes(kvBytes))
	}
	return int(min((kvBytes-excess)/l.Layout.PageBytes(), math.MaxInt32)), nil
}
