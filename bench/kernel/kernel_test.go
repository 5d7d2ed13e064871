package kernel

import (
	"bytes"
	"encoding/json"
	"errors"
	"math"
	"strings"
	"testing"
)

func TestKernelReportsEveryRow(t *testing.T) {
	cfg := DefaultConfig()
	cfg.KVBytes, cfg.Context, cfg.Threads, cfg.JSON = 1<<20, 100, []int{1}, true
	var out bytes.Buffer
	if err := Run(t.Context(), cfg, &out); err != nil {
		t.Fatal(err)
	}
	var rows []map[string]any
	if err := json.Unmarshal(out.Bytes(), &rows); err != nil || len(rows) != 6 {
		t.Fatalf("%v: %s", err, &out)
	}
	for i, row := range rows {
		if row["isa"] == nil || row["kv_dtype"] != "fp16" || row["threads"] != 1.0 || row["kv_bytes"].(float64) < 1<<20 ||
			row["group"] != float64(cfg.Groups[i%3]) || row["head_dim"] != float64(cfg.HeadDims[i/3]) ||
			!(row["kv_gb_per_s"].(float64) > 0 && row["read_gb_per_s"].(float64) > 0) {
			t.Errorf("row %d: %v", i, row)
		}
	}

	for _, format := range []string{"int8", "fp8_e4m3"} {
		out.Reset()
		cfg.KVCacheDType, cfg.Groups, cfg.HeadDims = format, []int{4}, []int{64}
		if err := errors.Join(Run(t.Context(), cfg, &out), json.Unmarshal(out.Bytes(), &rows)); err != nil {
			t.Fatal(err)
		}
		if row := rows[0]; row["kv_dtype"] != format || row["fp16_kv_bytes"].(float64) < 1.8*row["kv_bytes"].(float64) ||
			!(row["tokens_per_s"].(float64) > 0 && row["fp16_tokens_per_s"].(float64) > 0) {
			t.Errorf("%s: %v", format, row)
		}
	}

	cfg.Threads = []int{1 << 20}
	if err := Run(t.Context(), cfg, &out); err == nil || !strings.Contains(err.Error(), "--threads") {
		t.Errorf("more threads than cores gave %v", err)
	}
}

func TestKernelComparesPositionsWithOne(t *testing.T) {
	cfg := DefaultConfig()
	cfg.KVBytes, cfg.Context, cfg.Threads, cfg.Rounds, cfg.JSON = 1<<20, 100, []int{1}, 1, true
	cfg.Groups, cfg.HeadDims, cfg.Positions = []int{4}, []int{64}, []int{1, 5}
	var out bytes.Buffer
	var rows []Row
	if err := errors.Join(Run(t.Context(), cfg, &out), json.Unmarshal(out.Bytes(), &rows)); err != nil {
		t.Fatal(err)
	}
	for i, seen := range []float64{1, 4.9} { // the five rows see 96 to 100 tokens
		row := rows[i]
		operations := 1e9 * row.Rate / row.TokenRate
		if row.Positions != cfg.Positions[i] || (row.OverOne == 1) != (i == 0) || !(math.Abs(operations-seen*4*32*64) < 1) {
			t.Errorf("%v operations for each token: %+v", operations, row)
		}
	}
	cfg.Context = 4
	if err := Run(t.Context(), cfg, &out); err == nil || !strings.Contains(err.Error(), "--positions") {
		t.Errorf("more positions than tokens gave %v", err)
	}
}

func TestBatchesFillTheirMemoryAndReachAWorker(t *testing.T) {
	cfg := DefaultBatchesConfig()
	cfg.Batches, cfg.KVBytes, cfg.Rounds, cfg.Threads, cfg.JSON = []string{"1x600", " 3X50"}, 2<<20, 2, []int{1}, true
	var out bytes.Buffer
	var rows []struct {
		Batches []map[string]float64
		Worker  float64 `json:"worker_kv_gb_per_s"`
	}
	if err := errors.Join(RunBatches(t.Context(), cfg, &out), json.Unmarshal(out.Bytes(), &rows)); err != nil {
		t.Fatal(err)
	}
	if len(rows) != 1 || len(rows[0].Batches) != 2 || !(rows[0].Worker > 0) {
		t.Fatalf("%s", &out)
	}
	for i, layers := range []float64{1, 4} {
		if b := rows[0].Batches[i]; b["layers"] != layers || b["kv_bytes"] != layers*b["sequences"]*b["context_tokens"]*4096 || !(b["kv_gb_per_s"] > 0) {
			t.Errorf("batch %d: %v", i, b)
		}
	}
	for _, batch := range []string{"32", "32*1024", "0x5", "2x3x4"} {
		cfg.Batches = []string{batch}
		if err := RunBatches(t.Context(), cfg, &out); err == nil || !strings.Contains(err.Error(), "SEQUENCESxTOKENS") {
			t.Errorf("%s gave %v", batch, err)
		}
	}
}

func TestSparseIsMeasuredBesideFull(t *testing.T) {
	cfg := DefaultSparseConfig()
	cfg.KVBytes, cfg.Context, cfg.SparseTokens, cfg.Rounds, cfg.Threads, cfg.JSON = 1<<20, 700, 256, 1, []int{1}, true
	var out bytes.Buffer
	var rows []SparseRow
	if err := errors.Join(RunSparse(t.Context(), cfg, &out), json.Unmarshal(out.Bytes(), &rows)); err != nil || len(rows) != 6 ||
		rows[0].SparseTokens != 256 || !(min(rows[0].FullMs, rows[0].WeighedMs, rows[0].SparseMs) > 0) {
		t.Errorf("%v: %s", err, &out)
	}
	cfg.Context = 256
	if err := RunSparse(t.Context(), cfg, &out); err == nil || !strings.Contains(err.Error(), "--sparse-attention-tokens") {
		t.Errorf("as many tokens as the context gave %v", err)
	}
}
