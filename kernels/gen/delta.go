package main

import (
	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// deltaVectors is as in package kernels.
const deltaVectors = 4

// deltaRule emits vectorKernels.deltaRule. A strip's change and output stay in registers while it goes down the matrix twice.
func (s isa) deltaRule() {
	TEXT(s.name+"DeltaRule", NOSPLIT, "func(value, matrix, query, key []float32, stride int, ofValue, ofRecalled, decay, queryScale float32)")
	const change, output = 0, deltaVectors
	k, q, cell := s.v(8), s.v(9), s.v(10)
	ofValue, ofRecalled, decay, queryScale := s.scalar("ofValue", 11), s.scalar("ofRecalled", 12), s.scalar("decay", 13), s.scalar("queryScale", 14)
	base := func(name string) reg.Register { return Load(Param(name).Base(), GP64()) }
	value, matrix, query, key, stride := base("value"), base("matrix"), base("query"), base("key"), arg("stride")
	SHLQ(U8(2), stride)
	across := func(emit func(change, output reg.Physical, offset int)) {
		for i := range deltaVectors {
			emit(s.v(change+i), s.v(output+i), i*s.bytes())
		}
	}
	down := func(emit func(row, index reg.Register)) {
		row, index := copyOf(matrix), copyOf(U32(0))
		countDown(Load(Param("key").Len(), GP64()), 1, func() {
			VBROADCASTSS(Mem{Base: key, Index: index, Scale: 4}, k)
			emit(row, index)
			ADDQ(stride, row)
			INCQ(index)
		})
	}
	countDown(Load(Param("value").Len(), GP64()), deltaVectors*s.lanes, func() {
		across(func(change, output reg.Physical, _ int) {
			VXORPS(change, change, change)
			VXORPS(output, output, output)
		})
		down(func(row, _ reg.Register) {
			across(func(change, _ reg.Physical, offset int) { VFMADD231PS(at(row, offset), k, change) })
		})
		across(func(change, _ reg.Physical, offset int) {
			VMULPS(ofRecalled, change, change)
			VFMADD231PS(at(value, offset), ofValue, change)
		})
		down(func(row, index reg.Register) {
			VBROADCASTSS(Mem{Base: query, Index: index, Scale: 4}, q)
			across(func(change, output reg.Physical, offset int) {
				VMULPS(at(row, offset), decay, cell)
				VFMADD231PS(change, k, cell)
				VMOVUPS(cell, at(row, offset))
				VFMADD231PS(cell, q, output)
			})
		})
		across(func(_, output reg.Physical, offset int) {
			VMULPS(queryScale, output, output)
			VMOVUPS(output, at(value, offset))
		})
		ADDQ(U32(deltaVectors*s.bytes()), value)
		ADDQ(U32(deltaVectors*s.bytes()), matrix)
	})
	finish()
}
