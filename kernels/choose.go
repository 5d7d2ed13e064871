package kernels

import (
	"slices"

	"github.com/nearkv/nearkv/internal/host"
	"github.com/nearkv/nearkv/internal/step"
)

// Chooser is one thread's scratch for choosing pages by their scores.
type Chooser struct {
	Set  *Set
	ties []uint32
}

// Choose fills chosen with the indices, in order, of the best of the pages that scores has columns for.
// It takes at least one. Its rows are the heads of a group, and are overwritten. A page is as good as the sum of its shares of each
// head's softmax over the pages, so a head that looks at few pages outweighs one that looks at all.
func (c *Chooser) Choose(chosen []int32, scores step.Rows, heads int) {
	s, total := c.Set, scores.Row(0)
	n := s.whole(len(total))
	for head := range heads {
		x := scores.Row(head)
		top := plainVector.max(x[n:], s.max(x[:n], noScore))
		factor := 1 / (s.exp2(x[:n], x, top, 1) + plainVector.exp2(x[n:], x[n:], top, 1))
		s.Blend(total, x, total, factor, min(1, float32(head)))
	}
	// Numbers that are not negative are ordered as their bits are.
	keys := host.View[uint32](total)
	least, ties := c.threshold(keys, len(chosen))
	found := 0
	for i := 0; found < len(chosen); i++ {
		chosen[found] = int32(i)
		if keys[i] > least {
			found++
		}
		if keys[i] == least && ties > 0 {
			found++
			ties--
		}
	}
}

// threshold returns the least of the k greatest keys, and how many of those equal it. It finds a few bits at a time.
func (c *Chooser) threshold(keys []uint32, k int) (least uint32, ties int) {
	c.ties = slices.Grow(c.ties[:0], len(keys))
	var counts [1 << 9]int32
	for _, shift := range [...]uint{23, 14, 5, 0} {
		clear(counts[:])
		for _, key := range keys {
			counts[key>>shift%uint32(len(counts))]++
		}
		digit := uint32(len(counts) - 1)
		for ; int(counts[digit]) < k; digit-- {
			k -= int(counts[digit])
		}
		same, n := c.ties[:len(keys)], 0
		for _, key := range keys {
			same[n] = key
			if key>>shift%uint32(len(counts)) == digit {
				n++
			}
		}
		keys = same[:n]
		if n == 1 {
			break
		}
	}
	return keys[0], k
}
