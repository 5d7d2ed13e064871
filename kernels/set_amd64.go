package kernels

import (
	"math"

	"github.com/klauspost/cpuid/v2"

	"github.com/nearkv/nearkv/internal/host"
	"github.com/nearkv/nearkv/internal/step"
)

func assembly(isa host.ISA) *Set {
	switch isa {
	case host.AVX2:
		return &Set{
			isa: isa, lanes: 8, attend: avx2Attend, int8: assemblyInt8(avx2AttendInt8x),
			float8: assemblyFloat8(isa), packed: avx2Packed, summary: avx2Summary,
			widened: widenedKernels{write: avx2AttendWideningx, read: avx2AttendWidenedx},
			matMul: [3]matMulFormat{
				step.Float32:  {kernels: avx2MatMulFloat32x},
				step.Float16:  {kernels: avx2MatMulFloat16x},
				step.BFloat16: {kernels: avx2MatMulBFloat16x, packing: pairedColumns},
			},
			vectorKernels: vectorKernels{
				moments: avx2Moments, normalize: avx2Normalize, blend: avx2Blend, rotate: avx2Rotate, multiplyAdd: avx2MultiplyAdd,
				gate: avx2Gate, max: avx2Max, exp2: avx2Exp2, toFloat16: avx2ToFloat16, read: avx2Read, prefetch: x86Prefetch,
				copyRoundable: avx2CopyRoundable, deltaRule: avx2DeltaRule,
			},
			prefetchesNear: cpuid.CPU.VendorID == cpuid.AMD && cpuid.CPU.Family == 0x17,
		}
	case host.AVX512:
		return &Set{
			isa: isa, lanes: 16, attend: avx512Attend, int8: assemblyInt8(avx512AttendInt8x),
			float8: assemblyFloat8(isa), packed: avx512Packed, summary: avx2Summary,
			matMul: [3]matMulFormat{
				step.Float32:  {kernels: avx512MatMulFloat32x},
				step.Float16:  {kernels: avx512MatMulFloat16x},
				step.BFloat16: {kernels: avx512MatMulBFloat16x, packing: pairedColumns},
			},
			vectorKernels: vectorKernels{
				moments: avx512Moments, normalize: avx512Normalize, blend: avx512Blend, rotate: avx512Rotate, multiplyAdd: avx512MultiplyAdd,
				gate: avx512Gate, max: avx512Max, exp2: avx512Exp2, toFloat16: avx512ToFloat16, read: avx512Read, prefetch: x86Prefetch,
				copyRoundable: avx2CopyRoundable, losers: avx512Losers, deltaRule: avx512DeltaRule,
			},
		}
	case host.AVX512VNNI:
		set := assembly(host.AVX512)
		set.isa = isa
		set.int8.attend = vnniAttendInt8x
		set.packed = vnniPacked()
		set.float8 = assemblyFloat8(isa)
		return set
	case host.AVX512BF16:
		set := assembly(host.AVX512VNNI)
		set.isa = isa
		set.toBFloat16 = avx512ToBFloat16
		set.rounded = avx512AttendRoundedx
		set.float8 = assemblyFloat8(isa)
		set.matMul[step.BFloat16] = matMulFormat{kernels: avx512MatMulBFloat16Dotx, packing: pairedSteps}
		return set
	}
	return nil
}

// assemblyFloat8 rounds with AVX2 in every set.
func assemblyFloat8(isa host.ISA) (all []float8Kernels) {
	add := func(format step.KVFormat, round func(dst []byte, x []float32), shrink float32, avx2, widening, avx512, vbmi, rounded []attendKernel) {
		// Cascade Lake and Cooper Lake have no VBMI.
		if (isa == host.AVX512VNNI || isa == host.AVX512BF16) && cpuid.CPU.Supports(cpuid.AVX512VBMI) {
			if isa != host.AVX512BF16 {
				rounded = nil
			}
			all = append(all, float8Kernels{format: format, dims: 32, attend: vbmi, shrink: 1, rounded: rounded, round: round})
		} else if isa != host.AVX2 {
			all = append(all, float8Kernels{format: format, dims: 32, attend: avx512, shrink: shrink, round: round})
		}
		widened := widenedKernels{write: widening, read: avx2AttendWidenedx}
		all = append(all, float8Kernels{format: format, dims: 16, attend: avx2, widened: widened, shrink: shrink, round: round})
	}
	add(step.KVE4M3, avx2ToE4M3, e4m3Shrink, avx2AttendE4M3x, avx2AttendWideningE4M3x, avx512AttendE4M3x, vbmiAttendE4M3x, vbmiAttendRoundedE4M3x)
	add(step.KVE5M2, avx2ToE5M2, 1, avx2AttendE5M2x, avx2AttendWideningE5M2x, avx512AttendE5M2x, vbmiAttendE5M2x, vbmiAttendRoundedE5M2x)
	return all
}

// assemblyInt8 converts with AVX2 in every set: wider vectors would only wait for memory.
func assemblyInt8(attend []attendKernel) int8Kernels {
	return int8Kernels{
		attend: attend, boundKeys: avx2BoundKeys, encodeKeys: avx2EncodeKeys, decodeKeys: avx2DecodeKeys,
		fitKey: avx2FitKey, boundCodes: avx2BoundCodes, shiftCodes: avx2ShiftCodes,
		encodeValues: avx2EncodeValues, decodeValues: avx2DecodeValues,
	}
}

var avx2Summary = summaryKernels{dots: avx2SummaryDots, addPeak: avx2AddPeak, keyMoments: avx2KeyMoments}

var avx2Packed = packedKernels{
	width: 16, aheadBytes: 1024, round: avx2Round, scales: avx2Scales, unpack: avx2Unpack, products: avx2Products,
	expand: avx2Expand, expandFloat8: avx2ExpandFloat8, floats: avx2MatMulFloat32x, finish: avx2Finish, words: avx2Words(),
	splitRows: 6, signedSplitRows: 2,
}

func avx2Words() *wordKernels {
	k := &wordKernels{
		round: avx2RoundToWords, widen: avx2WidenToWords, products: avx2Wordsx, offsetProducts: avx2WordsOffsetsx,
		signedRows: math.MaxInt,
	}
	if cpuid.CPU.VendorID == cpuid.AMD && cpuid.CPU.Family <= 0x17 { // up to Zen 2, which multiplies integers in one unit only
		k.signedRows = 9
	}
	return k
}
