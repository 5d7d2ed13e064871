package main

import (
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"
	"time"

	"github.com/nearkv/nearkv/cmd/nearkv/vllm"
	"github.com/nearkv/nearkv/model/testmodel"
)

func parseServe(args ...string) (vllm.Line, error) { return vllm.Parse(args, serveCommand().Flags()) }

// flags.txt comes from vLLM's real parser.
func TestEveryFlagOfVLLMIsClassified(t *testing.T) {
	text, err := os.ReadFile("vllm/testdata/flags.txt")
	must(t, err)
	rows := strings.Split(strings.TrimSpace(string(text)), "\n")
	if len(rows) < 300 {
		t.Fatalf("only %d flags", len(rows))
	}
	for _, row := range rows {
		fields := strings.Split(row, "\t")
		count, byDefault, spellings := fields[0], fields[1], strings.Fields(fields[2])
		if spellings[0] == "--config" || spellings[0] == "--model" {
			continue
		} else if spellings[0] == "--allowed-origins" {
			count = "+" // it takes bare origins too
		}
		for _, spelling := range spellings {
			name, negative := strings.CutPrefix(spelling, "!")
			// MODEL is found only if the flag takes as many words as it does in vLLM.
			args := map[string][]string{"0": {name, "m"}, "1": {name, "1", "m"}, "?": {name, "1", "m"}, "+": {"m", name, "1", "2"}}[count]
			line, err := parseServe(args...)
			if line.Model != "m" || strings.Contains(fmt.Sprint(err), "unknown flag") || strings.Contains(fmt.Sprint(err), "MODEL") {
				t.Errorf("%q: the model is %q, %v", args, line.Model, err)
			}
			// A flag at its default asks for nothing new.
			if byDefault == "?" || count == "0" && negative != (byDefault == "False") {
				continue
			} else if count != "0" {
				name += "=" + byDefault
			}
			if _, err := parseServe("m", name); err != nil {
				t.Errorf("%s is vLLM's default: %v", name, err)
			}
		}
	}
}

func expectSettings(t *testing.T, args []string, want string) {
	t.Helper()
	line, err := parseServe(args...)
	got := line.Model
	for _, s := range line.Settings {
		got += " " + s.Name + "=" + s.Value
	}
	if err != nil || got != want {
		t.Errorf("%q\n got %s (%v)\nwant %s", args, got, err, want)
	}
}

func TestArgparseForms(t *testing.T) {
	for line, want := range map[string]string{
		"--model m --max_num_seqs=4 -tp 1 -O3 -cc.mode=3 -O 2":             "m max-num-seqs=4",
		"--trust-remote-code m --served-model-name a b --port 1":           "m served-model-name=a served-model-name=b port=1",
		"m --api-key -k1 k2 -tp=1 --api-key None":                          "m api-key=-k1 api-key=k2 api-key=None",
		"m --max-model-len -1 --revision None --hf-token --load-format hf": "m max-model-len=-1",
		"m --no-enforce-eager --disable-prefix-caching":                    "m enforce-eager=false enable-prefix-caching=false",
		"m --disable-log-requests --enable-chunked-prefill True":           "m enable-log-requests=false",
		"m --tensor-parallel 1 --gpu-memory-util 0.5":                      "m gpu-memory-utilization=0.5",
		"m -tp 2 -tp 1 --port 1 --port 2":                                  "m port=2",
		"m --tokenizer m --revision r --tokenizer-revision r":              "m revision=r",
		"--port 1 -- -m": "-m port=1",

		`m --log-level error --logging-config {"log_level":"DEBUG","formatter":"json"}`:                     "m log-level=DEBUG log-format=json log-level=error",
		"m --structured-outputs-config.backend xgrammar --structured-outputs-config.reasoning_parser qwen3": "m reasoning-parser=qwen3",
		"m --override_generation_config.top_p 0.5 --override-generation-config.max_new_tokens=1K":           `m override-generation-config={"top_p":0.5,"max_new_tokens":1024}`,
		"m --default-chat-template-kwargs.z.0 False --default-chat-template-kwargs.a+ x,y":                  `m default-chat-template-kwargs={"z":{"0":false},"a":["x","y"]}`,
	} {
		expectSettings(t, strings.Fields(line), want)
	}
}

func TestSpeculationHasVLLMsSpellings(t *testing.T) {
	const want = `m speculative-config={"method":"ngram","num_speculative_tokens":3}`
	for _, line := range []string{
		`m -sc {"method":"ngram","num_speculative_tokens":3}`,
		"m --speculative-config.method ngram --speculative_config.num-speculative-tokens=3",
		"m -sc.method ngram --spec-tokens 3 --spec-model None",
		"m -sc None --spec-method ngram --spec-tokens 3",
		"m --spec-tokens 9 --spec-method ngram --spec-tokens 3",
		"m --config " + configFile(t, "speculative-config:\n  method: ngram\n  num_speculative_tokens: 3\n"),
		"m --spec-tokens 3 --config " + configFile(t, `speculative_config: '{"method": "ngram"}'`),
		"m --config " + configFile(t, "spec-method: ngram\nspeculative-config.num_speculative_tokens: 3\n"),
	} {
		expectSettings(t, strings.Fields(line), want)
	}
	for _, line := range []string{"m -sc none", "m -sc None", "m -sc {} -sc None", "m --config " + configFile(t, "speculative-config: None\n")} {
		expectSettings(t, strings.Fields(line), "m speculative-config=none")
	}
	expectSettings(t, strings.Fields("m --spec-model 123"), `m speculative-config={"model":"123"}`)
	expectSettings(t, strings.Fields("m --speculative-model [ngram] --ngram-prompt-lookup-max 4 --speculative-draft-tensor-parallel-size 1"),
		`m speculative-config={"model":"[ngram]","prompt_lookup_max":4}`)
	for line, want := range map[string]string{
		"m -sc.method ngram --spec-method self": "given another way too",
		"m -sc none --spec-tokens 3":            "not a JSON object",
		"m --spec-tokens three":                 "not a whole number",
	} {
		if _, err := parseServe(strings.Fields(line)...); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s gave %v: want %q", line, err, want)
		}
	}
}

func TestTokenCounts(t *testing.T) {
	const bad = -1
	for text, want := range map[string]int{
		"8k": 8000, "8K": 8192, "25.6k": 25600, "1M": 1 << 20, "4_096": 4096, "010": 10, "auto": 0, "-1": 0,
		"1.5K": bad, "8kb": bad, "8,192": bad, "0": bad, "-2": bad, "": bad, "99999999999T": bad,
	} {
		var o serveOptions
		if _, err := vllm.Parse([]string{"--max-model-len", text}, o.command().Flags()); (err != nil) != (want == bad) || o.engine.MaxModelLen != max(want, 0) {
			t.Errorf("%q gives %d, %v", text, o.engine.MaxModelLen, err)
		}
	}
}

func configFile(t *testing.T, text string) string {
	path := filepath.Join(t.TempDir(), "config.yaml")
	must(t, os.WriteFile(path, []byte(text), 0o600))
	return path
}

func TestTheCommandLineWinsOverTheConfigFile(t *testing.T) {
	const text = `# a comment
model: from-file
port: 6379
tensor_parallel_size: 4
served-model-name: [a, b]
api-key: 0123
enforce-eager: yes
enable-lora: false
revision:
default-chat-template-kwargs:
  z: no
  a: ["no", 2024-01-02]
`
	const kwargs = `default-chat-template-kwargs={"z":false,"a":["no","2024-01-02"]}`
	for _, saved := range []string{text, "\ufeff" + strings.ReplaceAll(text, "\n", "\r\n")} {
		path := configFile(t, saved)
		expectSettings(t, []string{"-tp", "1", "--config", path},
			"from-file port=6379 served-model-name=a served-model-name=b api-key=0123 enforce-eager=true "+kwargs)
		expectSettings(t, []string{"m", "--port", "1", "--config=" + path, "-tp", "1", "--served-model-name", "c", "--no-enforce-eager"},
			"m api-key=0123 "+kwargs+" port=1 served-model-name=c enforce-eager=false")
	}
}

func TestBadConfigFiles(t *testing.T) {
	for text, want := range map[string]string{
		"":                                "it is empty",
		"--port 1":                        "a flag on each line",
		"port: 1\nport: 2":                "already defined",
		"port: 1\n---\nport: 2":           "more than one",
		"a: &a [*a]":                      "contains itself",
		"port: 1\nprot: 2":                "line 2: unknown flag: --prot",
		"port: many":                      `line 1: port "many"`,
		"port: [1, 2]":                    "takes one value",
		"api-key:":                        "api-key is empty",
		"enforce-eager: maybe":            "true or false",
		"config: other.yaml":              "only on the command line",
		"\ntensor-parallel-size: 2":       "line 2: tensor-parallel-size 2: a server uses one GPU",
		"logging-config: {colour: green}": "unknown flag",
	} {
		if _, err := parseServe("m", "--config", configFile(t, text)); !strings.Contains(fmt.Sprint(err), want) {
			t.Errorf("%q: %v", text, err)
		}
	}
}

func TestEveryRefusalComesAtOnceAndBeforeAnyDownload(t *testing.T) {
	hub := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) { t.Errorf("it fetched %s", r.URL) }))
	defer hub.Close()
	t.Setenv("HF_ENDPOINT", hub.URL)
	t.Setenv("VLLM_USE_MODELSCOPE", "True")
	t.Setenv("VLLM_BATCH_INVARIANT", "1")
	_, err := run(t, "serve some/model -tp 2 -q bitsandbytes --enable-lora --no-enable-chunked-prefill --ssl-cert-reqs 2 --tokenizer other/model "+
		"--nonsense 1 --max 3 --max-model-len 8x --kv-cache-dtype nvfp4 --tool-call-parser nothing --log-level loud --allowed-origins [*] "+
		"--structured-outputs-config.disable_any_whitespace true --enable-logging-iteration-details --chat-template missing.jinja "+
		`--default-chat-template-kwargs {"tools":1} --ssl-certfile cert --api-key= --shutdown-timeout -1 --scheduling-policy lifo `+
		"--max-num-seqs 0 --max-num-queued-reqs 0 --port")
	for _, want := range []string{
		"-tp 2: a server uses one GPU", "--quantization bitsandbytes is not supported", "--enable-lora: ", "--no-enable-chunked-prefill: ", "--ssl-cert-reqs 2: ",
		"--tokenizer other/model: ", "unknown flag: --nonsense", "--max is the start of several", `--max-model-len "8x"`, `"nvfp4"`, `"nothing"`,
		`"loud"`, "[*] is not a JSON list", "disable_any_whitespace: ", "--port needs a value", "unset VLLM_USE_MODELSCOPE",
		"unset VLLM_BATCH_INVARIANT", "--enable-logging-iteration-details: ", "missing.jinja", `cannot set "tools"`, "go together",
		"key is empty", "cannot be negative", `"lifo"`, "--max-num-seqs must", "--max-num-queued-reqs must",
	} {
		if !strings.Contains(fmt.Sprint(err), want) {
			t.Errorf("%q is missing from: %v", want, err)
		}
	}
}

func TestFlagsReachTheConfigurations(t *testing.T) {
	var o serveOptions
	cmd := o.command()
	line, err := vllm.Parse(strings.Fields(`m --port 0 --seed 0 --served-model-name a b --reasoning-parser qwen3 --enable-log-requests
		--allowed-origins ["https://a.example","https://b.example"] https://c.example --download-dir d --hf-token t
		--override-generation-config {"top_k":5} --default-chat-template-kwargs {"x":1} --max-num-batched-tokens 1K
		--enable-log-outputs --sse-keep-alive-interval 3 --scheduling-policy fcfs`), cmd.Flags())
	must(t, err)
	must(t, o.complete(cmd, line.Model))
	s, e := o.server, o.engine
	got := []any{s.Seed, s.ServedModelName, s.ModelAliases, s.ReasoningParser, s.EnableLogRequests, s.AllowedOrigins,
		s.OverrideGenerationConfig, s.DefaultChatTemplateKwargs, e.Model, e.DownloadDir, e.HFToken, e.MaxNumBatchedTokens, s.EnableLogOutputs, s.SSEKeepAliveInterval, s.SchedulingPolicy}
	want := []any{new(int64(0)), "a", []string{"b"}, "qwen3", true, []string{"https://a.example", "https://b.example", "https://c.example"},
		`{"top_k":5}`, `{"x":1}`, "m", "d", "t", 1024, true, 3 * time.Second, "fcfs"}
	if !reflect.DeepEqual(got, want) {
		t.Errorf("got %v", got)
	}
}

// The first line is from vLLM's guide to Kubernetes. The second has flags that most others use.
func TestLinesFromGuidesServe(t *testing.T) {
	for _, line := range []string{
		"--trust-remote-code --enable-chunked-prefill --max_num_batched_tokens 1024",
		"--swap-space 16 --disable-log-requests --tensor-parallel-size 1 --gpu-memory-utilization 0.9",
	} {
		p := serve(t, append([]string{testmodel.Named(t, "llama").Dir}, strings.Fields(line)...)...)
		response, err := p.post(t.Context(), `{"prompt": [1, 2], "max_tokens": 2}`)
		must(t, err)
		body, err := io.ReadAll(response.Body)
		_ = response.Body.Close()
		if err != nil || response.StatusCode != http.StatusOK {
			t.Errorf("%s: %s, %v", line, body, err)
		}
	}
}

func TestWhatAServerLogsOfItsFlags(t *testing.T) {
	const pod = "KUBERNETES_SERVICE_HOST=127.0.0.1"
	for _, c := range []struct {
		variable, flags, text string
		want                  bool
	}{
		{pod, "", "Service and probes cannot reach", true},
		{pod, "--host 127.0.0.1", "Service and probes", false},
		{"KUBERNETES_SERVICE_HOST=", "", "Service and probes", false},
		{"VLLM_CPU_KVCACHE_SPACE=40", "", "VLLM_CPU_KVCACHE_SPACE", true},
		{"VLLM_LOGGING_LEVEL=WARNING", "--swap-space 4", "--swap-space", false},
		{"VLLM_LOGGING_LEVEL=WARNING", "--swap-space 4 --log-level INFO --logging-config.formatter json", `"flags":["--swap-space"]}` + "\n{", true},
		{"VLLM_LOGGING_LEVEL=DEBUG", "--enable-log-requests --max-log-len 0", "logged whole", true},
		{"VLLM_LOGGING_LEVEL=INFO", "--enable-log-requests --max-log-len 0", "logged whole", false},
		{"VLLM_LOGGING_LEVEL=INFO", "--enable-log-outputs --max-log-len 0", "logged whole", true},
	} {
		cmd := nearkv(t, strings.Fields("serve ./missing --port 0 "+c.flags)...)
		cmd.Env = append(cmd.Env, c.variable)
		if log, _ := cmd.CombinedOutput(); strings.Contains(string(log), c.text) != c.want {
			t.Errorf("%s %s:\n%s", c.variable, c.flags, log)
		}
	}
}

func TestServeHelpIsShort(t *testing.T) {
	for _, line := range []string{"serve --help", "serve m -tp 2 -h", "serve --help=all", "help serve"} {
		if out, err := run(t, line); err != nil || !strings.Contains(out, "--offload-ratio") || strings.Count(out, "\n") > 70 {
			t.Errorf("%s: %v\n%s", line, err, out)
		}
	}
}
