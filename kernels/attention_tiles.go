package kernels

import "github.com/nearkv/nearkv/internal/step"

// queryTile is the query vectors of one KV head that one kernel call takes.
type queryTile struct {
	first, height int
	whole, masked attendKernel // for a block that every row sees whole, and for any other
	ahead, pace   int          // its share of prefetching the next block: the first element, and the kernel's pace
}

// widenedKernels are for a whole block that several tiles read. The first tile leaves
// a float32 copy of it after the scores, and so spares the others the conversion.
type widenedKernels struct {
	write, read []attendKernel // [rows-1], for the heights that widenedHeight gives
}

// widenedDims is the dimensions that widened kernels take at a time.
const widenedDims = 32

// widen adds such kernels to a reader if there are any for the head size, and returns the scratch that it then needs.
func (r *reader) widen(kernels widenedKernels, dim int) (scratch int) {
	scratch = len(r.kernels) * step.PageTokens
	if kernels.write != nil && dim%widenedDims == 0 {
		r.widened = kernels
		scratch += 2 * step.PageTokens * dim
	}
	return scratch
}

// cut divides the query vectors of one KV head into tiles for the current reader.
func (a *Attention) cut(vectors int) {
	r, even := &a.reader, tile(vectors, len(a.reader.kernels))
	widens := even.count > 1 && r.widened.write != nil
	a.tiles = a.tiles[:0]
	for first := 0; first < vectors; {
		_, height := even.rows(len(a.tiles))
		whole := r.kernels
		if widens {
			height, whole = widenedHeight(vectors-first), r.widened.read
			if first == 0 {
				whole = r.widened.write
			}
		}
		a.tiles = append(a.tiles, queryTile{first: first, height: height, whole: whole[height-1], masked: r.kernels[height-1]})
		first += height
	}
	for i := range a.tiles {
		t := &a.tiles[i]
		t.ahead, t.pace = i*a.blockElems/len(a.tiles), ceilDiv(cacheLineBytes, len(a.tiles))
		if widens && i > 0 { // those that read the copy count the lines of an fp16 block
			t.pace = ceilDiv(t.pace*a.blockElems, 2*step.PageTokens*a.shape.HeadDim)
		}
	}
}

// widenedHeight returns the height of the next tile, if so many rows are left. Only tiles of 5 or 6 rows,
// or of 3 that read the copy, have the ten sums that keep two multiply-add units busy.
func widenedHeight(left int) int {
	switch left {
	case 3:
		return 3
	case 7:
		return 4
	case 5, 8, 10, 13: // six would leave rows that such tiles cannot fill
		return 5
	}
	return 6
}

// prefetchWithin keeps the tiles' prefetches inside the next block. The x86 kernels with little arithmetic ask for each line again,
// up to twice and retryBytes later each time. That starts before the block, which wastes bandwidth unless they have just read what is there.
func (a *Attention) prefetchWithin() {
	const retryBytes = 2048
	lead := retryBytes / 2
	if a.tiles[0].height*step.PageTokens*a.shape.HeadDim <= a.blockElems {
		lead *= 2
	}
	if a.set.prefetch == nil || lead >= a.blockElems {
		return
	}
	for i := range a.tiles {
		t := &a.tiles[i]
		t.ahead, t.pace = lead+t.ahead*(a.blockElems-lead)/a.blockElems, ceilDiv(t.pace*(a.blockElems-lead), a.blockElems)
	}
}
