package sweep

import (
	"cmp"
	"strings"

	"github.com/tidwall/gjson"
	"github.com/tidwall/sjson"
)

const speculationFlag, noSpeculation = "speculative-config", "none"

// speculation returns a server's --speculative-config. A model loops on random prompts, and drafts then raise
// its throughput. So there are none unless the user asks, and then gpu-only has all those that need no worker.
func (e engine) speculation(user []Flag) string {
	config := cmp.Or(strings.TrimSpace(flagValue(user, speculationFlag)), noSpeculation)
	if config == auto { // which by itself would apply only to the strategy auto
		config = `{"method":"auto"}`
	}
	switch {
	case config == noSpeculation || e.workers.count > 0 && e.ratio != "0":
		return config
	case gjson.Get(config, "method").String() == "self":
		return noSpeculation
	}
	without, err := sjson.Delete(config, "resident_tokens")
	if err != nil { // the server names the mistake
		return config
	}
	return without
}
