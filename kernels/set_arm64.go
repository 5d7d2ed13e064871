package kernels

import (
	"github.com/nearkv/nearkv/internal/host"
	"github.com/nearkv/nearkv/internal/step"
)

func assembly(isa host.ISA) *Set {
	switch isa {
	case host.NEON:
		return &Set{
			isa: isa, lanes: 8, // a vector is two registers
			attend: neonAttend, int8: plainInt8, packed: neonPacked(),
			summary: summaryKernels{dots: neonSummaryDots, addPeak: neonAddPeak, keyMoments: plainSummary.keyMoments},
			float8: []float8Kernels{
				{format: step.KVE4M3, dims: 16, attend: neonAttendE4M3x, shrink: e4m3Shrink, round: plainFloat8(step.KVE4M3).round},
				{format: step.KVE5M2, dims: 16, attend: neonAttendE5M2x, shrink: 1, round: plainFloat8(step.KVE5M2).round},
			},
			matMul: [3]matMulFormat{
				step.Float32:  {kernels: neonMatMulFloat32x},
				step.Float16:  {kernels: neonMatMulFloat16x},
				step.BFloat16: {kernels: neonMatMulBFloat16x},
			},
			vectorKernels: vectorKernels{
				moments: neonMoments, normalize: neonNormalize, blend: neonBlend, rotate: neonRotate, multiplyAdd: neonMultiplyAdd,
				gate: neonGate, max: neonMax, exp2: neonExp2, toFloat16: neonToFloat16, read: neonRead,
			},
		}
	case host.NEONBF16:
		set := assembly(host.NEON)
		set.isa = isa
		set.toBFloat16 = neonToBFloat16
		set.matMul[step.BFloat16] = matMulFormat{kernels: neonMatMulBFloat16Dotx, packing: pairedSteps}
		return set
	}
	return nil
}
