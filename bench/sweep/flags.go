package sweep

import (
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/nearkv/nearkv/internal/step"
)

// Flags that a server refuses unless it has workers.
var workerFlags = []string{"kv-memory", "token-file", "mtls-cert", "mtls-key", "mtls-ca"}

const sparseFlag = "sparse-attention-tokens"

// flagValue returns the last value of a flag, or "".
func flagValue(flags []Flag, name string) (value string) {
	for _, f := range flags {
		if f.Name == name {
			value = f.Value
		}
	}
	return value
}

// checkServeFlags refuses flags that would fight the sweep's own, or that no server would get.
func checkServeFlags(cfg Config) error {
	var errs []error
	for _, f := range cfg.ServeFlags {
		refuse := func(when bool, why string) {
			if when {
				errs = append(errs, fmt.Errorf("--%s after --: %s", f.Name, why))
			}
		}
		switch f.Name {
		case "strategy", "offload-ratio", "delay-depth", "device-kv-tokens":
			refuse(true, "it is one of the sweep's lists, so move it before --")
		case "host", "port", "ssl-certfile", "ssl-keyfile":
			refuse(true, "the sweep's servers speak HTTP on a free port of 127.0.0.1, so drop it")
		case "trace-out":
			refuse(true, "every server would overwrite the file, so trace one setting with `nearkv serve`")
		case "tpot-slo":
			refuse(!slices.Contains(cfg.Strategies, auto), "it guides only auto, so add that to --strategy")
		case "gpu-memory-utilization":
			refuse(!slices.Contains(cfg.DeviceKVTokens, 0), "it sizes only the default pool, so add 0 to --device-kv-tokens")
		case "workers":
			refuse(!strings.Contains(f.Value, ":"), "only addresses go there, so move it before --")
			refuse(cfg.Workers != nil, "it is also before --, so drop one of them")
			refuse(slices.ContainsFunc(cfg.Interference, func(n int) bool { return n > 0 }), "--interference can share cores only with child workers")
		}
	}
	return errors.Join(errs...)
}

// args returns a server's own flags, and those of the user's that apply to it.
func (e engine) args(user []Flag) []string {
	args := []string{"--strategy=" + e.strategy, "--offload-ratio=" + e.ratio, "--workers=" + e.workers.flag}
	args = append(args, "--"+speculationFlag+"="+e.speculation(user))
	if e.depth > 0 {
		args = append(args, "--delay-depth="+strconv.Itoa(e.depth))
	}
	if e.pool > 0 {
		args = append(args, "--device-kv-tokens="+strconv.Itoa(e.pool))
	}
	for _, f := range user {
		switch {
		case f.Name == "workers", f.Name == speculationFlag:
		case f.Name == "tpot-slo" && e.strategy != auto:
		case f.Name == "gpu-memory-utilization" && e.pool > 0:
		case e.workers.count == 0 && slices.Contains(workerFlags, f.Name):
		case e.workers.count == 0 && f.Name == "kv-cache-dtype" && f.Value == "int8": // which only workers store
		case f.Name == sparseFlag && (e.workers.count == 0 || e.strategy == step.Stream.String() || e.ratio == "0"): // no worker attends
		default:
			args = append(args, "--"+f.Name+"="+f.Value)
		}
	}
	return args
}
