// Package kernels computes on one thread: paged attention, matrix products,
// sampling and the small operations between them.
//
// Each kernel is a checked wrapper, a plain Go version that always compiles,
// and generated assembly for AVX2, AVX-512 and NEON, which leaves int8 KV, summarising keys and
// rounding to FP8 to plain Go. Kernels accumulate in float32, do not allocate and start no
// goroutines. A wrapper slices its operands before assembly sees them, so a
// caller's mistake panics instead of touching other memory. Go cannot preempt
// assembly, so each call into it covers one tile.
//
// Quantised weights have one layout, which [Packed] describes. packed_kernels.go has
// the contracts of the kernels that an instruction set provides for it.
//
// It is not part of the stable API, and may change.
package kernels

//go:generate go run -C gen . attention
//go:generate go run -C gen . float8
//go:generate go run -C gen . int8
//go:generate go run -C gen . matmul
//go:generate go run -C gen . packed
//go:generate go run -C gen . packed512
//go:generate go run -C gen . summary
//go:generate go run -C gen . vector
//go:generate go run -C gen ./neon
