package kit_test

import (
	"cmp"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
)

// unpack returns the folder of the kit that `make test-gpu-kit` has built.
func unpack(t *testing.T) string {
	archive := os.Getenv("NEARKV_GPU_KIT")
	if archive == "" {
		t.Skip("`make test-gpu-kit` runs this")
	}
	dir := filepath.Join(t.TempDir(), "a folder")
	must(t, os.Mkdir(dir, 0o700))
	must(t, exec.Command("tar", "-xJf", archive, "-C", dir).Run())
	return filepath.Join(dir, "gpu-kit")
}

func TestTheKitRunsToItsEndOnTheStandIn(t *testing.T) {
	kit := unpack(t)
	r := finish(t, command(t, filepath.Join(kit, "run.sh"), "--tiny"))
	r.expect(t, 3, "partial", "host:passed ceilings:passed kernels:passed kernels-own-matmul:passed bench:passed bench-hand-off:passed "+
		"transformers:skipped bench-quantised:passed bench-fp8:passed bench-speculation:passed bench-eager:passed bench-own-matmul:passed peer-transformers:skipped peer-vllm:skipped strategies:passed")
	for _, target := range []string{"target of 80%", "target of 70%", "target of under 5%", "target of 1.5x"} {
		if _, last, _ := strings.Cut(r.console, "== report"); !strings.Contains(last, target) || !strings.Contains(r.page, target) {
			t.Errorf("the report lacks %q\n%s", target, last)
		}
	}
	commit, err := os.ReadFile(filepath.Join(kit, "COMMIT"))
	must(t, err)
	if r.Version != 1 || !r.Tiny || !strings.Contains(r.Device, "stand-in") || r.Commit+"\n" != string(commit) {
		t.Errorf("version %d, tiny %v, on %q at %q", r.Version, r.Tiny, r.Device, r.Commit)
	}
	for _, want := range []string{"not a GPU", r.Commit, "Where a step&#39;s time goes", "stage transformers: skipped"} {
		if !strings.Contains(r.page, want) {
			t.Errorf("the report lacks %q\n%s", want, r.console)
		}
	}
	for _, s := range r.Stages {
		ok := s.Seconds > 0 && s.Commit == r.Commit
		switch name, _, _ := strings.Cut(s.Name, "-"); name {
		case "host":
			ok = ok && strings.Contains(s.Output, "MemTotal") && strings.Contains(s.Output, "program: nearkv\n")
		case "ceilings":
			ok = ok && s.Result.Ceilings["copy_gb_per_s"] > 0 && s.Result.Ceilings["matmul_tflop_per_s"] > 0
		case "kernels":
			ok = ok && strings.Contains(s.Output, "--- PASS: TestConformance/products") && strings.Contains(s.Output, "--- PASS: TestServes")
		case "transformers", "peer":
			ok = ok && strings.Contains(s.Reason, "python3")
		case "strategies":
			ok = ok && s.Result.Hardware == "stand-in" && len(s.Result.Runs) == 14 && strings.Count(s.Output, "; not judged") == 3
			for _, run := range s.Result.Runs { // a busy host may slow any run but the first with a pool
				ok = ok && (run.Status == "cut_short" || run.Status == "complete" && run.Ratio > 0 && run.tookItsStrategy())
			}
		case "bench":
			batches := cmp.Or(map[string]int{"bench": 6, "bench-hand-off": 2, "bench-speculation": 2}[s.Name], 3)
			waits := s.Result.Waits
			ok = ok && s.Result.TopP == 0.9 && strings.HasPrefix(s.Result.KVFormat, "fp8") == (s.Name == "bench-fp8") &&
				(waits.Idle > 0 && waits.RoundTrip > 0) == (s.Name == "bench-hand-off")
			ok = ok && (s.Result.Quantization != "") == (s.Name == "bench-quantised")
			// A verdict on a target is no number, and would not have been read.
			ok = ok && s.Result.Hardware == "stand-in" && s.Result.Prefill["tflop_per_s"] > 0 &&
				len(s.Result.Decode) == batches && s.Result.Decode[batches-1]["gb_per_s"] > 0 &&
				s.Result.Eager == (s.Name == "bench-eager") && strings.Contains(s.Result.Device, "own matmul") == (s.Name == "bench-own-matmul")
		}
		if !ok {
			t.Errorf("%+v", s)
		}
	}
}

func TestTheKitOnLesserHosts(t *testing.T) {
	kit := unpack(t)
	run := func(env string, stages ...string) results {
		cmd := command(t, filepath.Join(kit, "run.sh"), append(stages, "--tiny")...)
		cmd.Env = append(cmd.Env, env)
		return finish(t, cmd)
	}
	r := run("STANDIN_INIT_ERROR=100", "host", "kernels", "bench")
	r.expect(t, 1, "failed", "host:failed kernels:failed bench:failed")
	if !strings.Contains(r.page, "stage kernels: failed") {
		t.Errorf("the report lacks the failure\n%s", r.console)
	}
	run("NEARKV_LIBCUBLAS=none", "kernels", "bench").expect(t, 3, "partial", "kernels:skipped bench:degraded")
	r = run("STANDIN_NO_REGISTER=1", "bench-hand-off")
	r.expect(t, 3, "partial", "bench-hand-off:degraded")
	if !strings.Contains(r.Stages[0].Reason, "cuMemHostRegister") || !strings.Contains(r.page, "cuMemHostRegister") {
		t.Errorf("the refusal is hidden\n%s", r.console)
	}

	must(t, os.WriteFile(filepath.Join(kit, "nearkv"), []byte("#!/bin/sh\nexit 1\n"), 0o700)) // as under an older glibc
	r = run("STANDIN_GPU=t4", "host", "bench")
	r.expect(t, 0, "passed", "host:passed bench:passed")
	if !strings.Contains(r.Stages[0].Output, "program: nearkv-nocgo") || r.Stages[1].Result.DType != "float16" {
		t.Errorf("%+v", r.Stages)
	}
}
