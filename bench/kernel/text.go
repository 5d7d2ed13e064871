package kernel

import (
	"context"
	"fmt"
	"io"
	"slices"

	"github.com/nearkv/nearkv/bench/results"
	"github.com/nearkv/nearkv/internal/host"
)

// Run measures decode attention beside a plain read, and writes a report to out.
func Run(ctx context.Context, cfg Config, out io.Writer) error {
	return writeRows(ctx, cfg, cfg.JSON, out, measureRows, func(row Row) (header, lines string) {
		header = fmt.Sprintf("Measured on %s: %s kernels for %s, %s of %s KV a pass, contexts of %d tokens.\n\n"+
			"head size  group  threads  attention GB/s  read GB/s  of the read limit  of the FMA peak",
			row.CPU, row.ISA, row.DType, host.FormatBytes(row.KVBytes), row.KVDType, row.Context)
		lines = fmt.Sprintf("%9d  %5d  %7d  %14.1f  %9.1f  %16.0f%%  %14.0f%%",
			row.HeadDim, row.Group, row.Threads, row.KVRate, row.ReadRate, 100*row.KVRate/row.ReadRate, 100*row.Rate/row.PeakRate)
		if slices.Max(cfg.Positions) > 1 {
			header += "  positions  time / one's"
			lines += fmt.Sprintf("  %9d  %12.2f", row.Positions, row.OverOne)
		}
		if row.Float16TokenRate > 0 {
			header += "  tokens held / fp16's  tokens a second / fp16's"
			lines += fmt.Sprintf("  %20.2f  %24.2f", float64(row.Float16KVBytes)/float64(row.KVBytes), row.TokenRate/row.Float16TokenRate)
		}
		return header, lines + "\n"
	})
}

// RunShared measures decode attention over shared pages beside distinct ones, and writes a report to out.
func RunShared(ctx context.Context, cfg SharedConfig, out io.Writer) error {
	return writeRows(ctx, cfg, cfg.JSON, out, measureShared, func(row SharedRow) (header, lines string) {
		header = fmt.Sprintf("Measured on %s: %s kernels for %s, %s KV, %d sequences that share %d tokens and own %d each.\n\n"+
			"head size  group  threads  distinct ms  shared ms  speed-up  GFLOP/s  FMA peak  of the peak",
			row.CPU, row.ISA, row.DType, row.KVDType, row.Sequences, row.SharedTokens, row.OwnTokens)
		return header, fmt.Sprintf("%9d  %5d  %7d  %11.2f  %9.2f  %7.2fx  %7.1f  %8.1f  %10.0f%%\n", row.HeadDim, row.Group, row.Threads,
			row.DistinctMs, row.SharedMs, row.DistinctMs/row.SharedMs, row.SharedRate, row.PeakRate, 100*row.SharedRate/row.PeakRate)
	})
}

// RunBatches measures decode attention on batches of several shapes, and through a worker, and writes a report to out.
func RunBatches(ctx context.Context, cfg BatchesConfig, out io.Writer) error {
	return writeRows(ctx, cfg, cfg.JSON, out, measureBatches, func(row BatchesRow) (header, lines string) {
		line := func(b Batch, rate, base float64, of string) {
			lines += fmt.Sprintf("%9d  %5d  %7d  %9d  %7d  %6d  %14.1f  %3.0f%% of %s\n",
				row.HeadDim, row.Group, row.Threads, b.Sequences, b.Context, b.Layers, rate, 100*rate/base, of)
		}
		for _, b := range row.Batches {
			line(b, b.KVRate, row.Batches[0].KVRate, "the first batch")
		}
		last := row.Batches[len(row.Batches)-1]
		line(last, row.WorkerRate, last.KVRate, "the bare kernel, through a worker")
		return fmt.Sprintf("Measured on %s: %s kernels for %s, at least %s of %s KV a pass.\n\n"+
			"head size  group  threads  sequences   tokens  layers  attention GB/s", row.CPU, row.ISA, row.DType, host.FormatBytes(cfg.KVBytes), row.KVDType), lines
	})
}

// RunSparse measures sparse attention beside full attention, and writes a report to out.
func RunSparse(ctx context.Context, cfg SparseConfig, out io.Writer) error {
	return writeRows(ctx, cfg, cfg.JSON, out, measureSparse, func(row SparseRow) (header, lines string) {
		header = fmt.Sprintf("Measured on %s: %s kernels for %s, %s KV, sparse attention to %d of %d tokens.\n\n"+
			"head size  group  threads  sequences  full ms  weighing pages  sparse ms  speed-up",
			row.CPU, row.ISA, row.DType, row.KVDType, row.SparseTokens, row.Context)
		return header, fmt.Sprintf("%9d  %5d  %7d  %9d  %7.2f  %+13.1f%%  %9.2f  %7.2fx\n", row.HeadDim, row.Group, row.Threads,
			row.Sequences, row.FullMs, 100*(row.WeighedMs/row.FullMs-1), row.SparseMs, row.FullMs/row.SparseMs)
	})
}

// writeRows writes a benchmark's rows as they end, under the first one's header, or all at once as JSON.
func writeRows[C, R any](ctx context.Context, cfg C, asJSON bool, out io.Writer,
	run func(context.Context, C, func(R) error) error, format func(R) (header, lines string),
) error {
	var rows []R
	err := run(ctx, cfg, func(row R) error {
		rows = append(rows, row)
		if asJSON {
			return nil
		}
		header, lines := format(row)
		if len(rows) == 1 {
			lines = header + "\n" + lines
		}
		_, err := io.WriteString(out, lines)
		return err
	})
	if err != nil || !asJSON {
		return err
	}
	return results.WriteJSON(out, rows)
}
