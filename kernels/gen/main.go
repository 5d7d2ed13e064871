// Command gen writes the amd64 assembly of package kernels. Each kernel is
// described once, over an instruction set's vector width and register count.
//
// It is a module of its own, so that users of nearkv do not depend on avo.
package main

import (
	"fmt"
	"go/format"
	"log"
	"os"
	"slices"
	"strings"

	. "github.com/mmcloughlin/avo/build"
)

// files are what the one argument can name. Output goes to the parent folder.
var files = map[string]func(){
	"attention": func() {
		for _, s := range isas {
			table(s.name+"Attend", "attendKernel", s.maxRows, s.attend)
		}
		tableOf("avx2AttendWideningx", "attendKernel", wideningRows, attendWidening)
		tableOf("avx2AttendWidenedx", "attendKernel", widenedRows, attendWidened)
		table("avx512AttendRoundedx", "attendKernel", avx512.maxRows, float16Pairs.attend)
	},
	"float8": func() {
		for _, f := range float8s {
			family := func(prefix string, w widener) { table(prefix+"Attend"+f.name+"x", "attendKernel", w.maxRows, w.attend) }
			family("avx2", f.throughFloat16AVX2())
			tableOf("avx2AttendWidening"+f.name+"x", "attendKernel", wideningRows, f.throughFloat16AVX2().attendWidening)
			family("avx512", f.throughFloat16AVX512())
			family("vbmi", f.throughBFloat16())
			table("vbmiAttendRounded"+f.name+"x", "attendKernel", avx512.maxRows, f.pairs().attend)
			f.round("avx2To" + f.name)
		}
	},
	"int8": func() {
		for _, s := range integerISAs {
			table(s.name+"AttendInt8x", "attendKernel", s.maxRows, s.attend)
		}
		int8Codec()
	},
	"matmul": func() {
		for _, s := range isas {
			for _, w := range s.weights {
				table(s.name+"MatMul"+w.name, "matMulKernel", s.maxRows, func(name string, rows int) { s.matMul(name, w, rows) })
			}
		}
	},
	"packed": func() {
		roundInputs()
		wordKernels()
		avx2.packedKernels()
	},
	"packed512": func() {
		avx512.packedKernels()
		vnniKernels()
	},
	"summary": func() {
		summaryDots()
		addPeak()
		keyMoments()
	},
	"vector": func() {
		for _, s := range isas {
			s.vectorKernels()
			s.multiplyAdd()
			s.deltaRule()
		}
		avx512.roundToBFloat16()
		avx2.copyRoundable()
		prefetchAll()
		losers()
	},
}

// tables is Go source that lists each family of kernels by its number of rows.
var tables strings.Builder

func table(family, kind string, maxRows int, kernel func(name string, rows int)) {
	heights := make([]int, maxRows)
	for i := range heights {
		heights[i] = i + 1
	}
	tableOf(family, kind, heights, kernel)
}

// tableOf is table for some numbers of rows. The others are nil.
func tableOf(family, kind string, heights []int, kernel func(name string, rows int)) {
	names := slices.Repeat([]string{"nil"}, slices.Max(heights))
	for _, rows := range heights {
		names[rows-1] = fmt.Sprint(family, rows)
		kernel(names[rows-1], rows)
	}
	fmt.Fprintf(&tables, "\nvar %s = []%s{%s}\n", family, kind, strings.Join(names, ", "))
}

func main() {
	name := os.Args[len(os.Args)-1]
	emit, ok := files[name]
	if !ok {
		log.Fatalf("unknown file %q", name)
	}
	stubs := "../" + name + "_gen_amd64.go"
	os.Args = []string{"gen", "-pkg", "kernels", "-out", "../" + name + "_gen_amd64.s", "-stubs", stubs}
	emit()
	Generate()
	source, err := os.ReadFile(stubs)
	if err == nil {
		source, err = format.Source(append(source, tables.String()...))
	}
	if err == nil {
		err = os.WriteFile(stubs, source, 0o644)
	}
	if err != nil {
		log.Fatal(err)
	}
}
