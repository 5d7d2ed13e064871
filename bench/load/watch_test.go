package load

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"testing/synctest"
	"time"
)

// monitored is a scripted server with metrics. answer gets the scrape's number, from 0.
type monitored struct {
	scripted
	answer func(w http.ResponseWriter, n int)
	asked  []string
}

func (m *monitored) RoundTrip(req *http.Request) (*http.Response, error) {
	if req.Method != http.MethodGet || strings.HasSuffix(req.URL.Path, "/models") {
		return m.scripted.RoundTrip(req)
	}
	w := httptest.NewRecorder()
	m.answer(w, len(m.asked))
	m.asked = append(m.asked, req.URL.String())
	return w.Result(), req.Context().Err()
}

func cpuPage(device, worker, workerPool int) string {
	return fmt.Sprintf(`# TYPE nearkv_attention_tokens_total counter
nearkv_attention_tokens_total{place="device"} %d
nearkv_attention_tokens_total{place="worker"} %d
# TYPE nearkv_device_info gauge
nearkv_device_info{dtype="float16",name="the device"} 1
nearkv_kv_capacity_tokens{place="device"} 4096
nearkv_kv_capacity_tokens{place="worker"} %d
`, device, worker, workerPool)
}

// watched makes a run of 2.4 s, which has scrapes at 0, 1, 2 and 2.4 s.
func watched(t *testing.T, answer func(w http.ResponseWriter, n int)) (r *Result, serverJSON, text string) {
	synctest.Test(t, func(t *testing.T) {
		cfg := scriptedConfig()
		cfg.NumPrompts, cfg.MaxConcurrency = 12, 1
		var err error
		r, err = run(t.Context(), cfg, &monitored{answer: answer}, io.Discard)
		if err != nil {
			t.Fatal(err)
		}
	})
	if r.Err() != nil || r.DurationSeconds != 2.4 {
		t.Errorf("the metrics changed the run: %+v", r.Summary)
	}
	var keys map[string]json.RawMessage
	data, err := json.Marshal(r)
	var out strings.Builder
	if err != nil || json.Unmarshal(data, &keys) != nil || r.WriteText(&out) != nil {
		t.Fatalf("%s, %v", data, err)
	}
	text, _, _ = strings.Cut(out.String(), "Completed requests")
	return r, string(keys["server"]), text
}

func TestServerWithGPU(t *testing.T) {
	r, got, text := watched(t, func(w http.ResponseWriter, n int) {
		if n == 0 || n == 3 {
			time.Sleep(time.Second) // outside the run, so not part of its duration
		}
		say(w, cpuPage(9000+100*n, 50+300*n, 2_000_000)+fmt.Sprintf(`nearkv_gpu_info{driver_version="550.54",name="T4"} 1
nearkv_gpu_utilization_ratio %v
nearkv_gpu_power_watts %v
nearkv_gpu_power_limit_watts 70
nearkv_gpu_memory_used_bytes %d
nearkv_gpu_memory_total_bytes 1.7179869184e+10
nearkv_gpu_pcie_generation %d
nearkv_gpu_pcie_max_generation 4
nearkv_gpu_pcie_width_lanes 8
nearkv_gpu_pcie_max_width_lanes 16
nearkv_gpu_numa_node_info{node="10"} 1
nearkv_gpu_numa_node_info{node="2"} 1
`, []float64{0, 1, 1, 0.25}[n], []string{"9", "60", "NaN", "50"}[n], []int64{9, 3, 5, 4}[n]<<30, []int{1, 3, 3, 1}[n]))
	})
	const want = `{"device":"the device","dtype":"float16","device_kv_tokens":4096,"worker_kv_tokens":2000000,"offload_ratio":0.75,` +
		`"gpu":{"name":"T4","driver_version":"550.54","samples":3,"mean_utilization":0.75,"mean_power_watts":55,"power_limit_watts":70,` +
		`"peak_memory_used_bytes":5368709120,"memory_total_bytes":17179869184,` +
		`"pcie_generation":3,"pcie_max_generation":4,"pcie_width":8,"pcie_max_width":16,"numa_nodes":[2,10]}}`
	const wantText = `Device                        the device, float16
KV pools (tokens)             4096 on the device, 2000000 on workers
Offload ratio reached         0.750
GPU driver                    550.54
GPU utilisation               mean 75%
GPU power                     mean 55 W, limit 70 W
GPU memory                    peak 5.0 GiB, total 16.0 GiB
GPU PCIe link                 gen 3 x8, at most gen 4 x16
GPU NUMA nodes                2, 10

`
	if got != want || text != wantText || len(r.Warnings) > 0 {
		t.Errorf("got\n%s\n%s%q\nwant\n%s\n%s", got, text, r.Warnings, want, wantText)
	}
}

func TestDraftsOfNearkvAndOfVLLM(t *testing.T) {
	drafts := func(n int, engines ...string) (text string) {
		for _, series := range []struct {
			name, label string
			rate        int
		}{{"drafts", "", 10}, {"draft_tokens", "", 20}, {"accepted_tokens", "", 15}, {"accepted_tokens_per_pos", `,position="0"`, 10}, {"accepted_tokens_per_pos", `,position="1"`, 5}} {
			for _, engine := range engines {
				text += fmt.Sprintf("vllm:spec_decode_num_%s_total{engine=%q%s} %d\n", series.name, engine, series.label, 1000+n*series.rate/len(engines))
			}
		}
		return text
	}
	for name, page := range map[string]func(int) string{
		"nearkv": func(n int) string {
			return cpuPage(0, 250*n, 64) + fmt.Sprintln("nearkv_worker_kv_tokens_read_total", 100*n) + drafts(2*n, "0")
		},
		"vLLM": func(n int) string { return drafts(2*n, "0", "1") },
	} {
		r, server, _ := watched(t, func(w http.ResponseWriter, n int) { say(w, page(n)) })
		data, _ := json.Marshal(r)
		var text strings.Builder
		_ = r.WriteText(&text)
		const want = `"spec_decode_num_drafts":60,"spec_decode_draft_tokens":120,"spec_decode_accepted_tokens":90,"spec_decode_acceptance_rate":75,` +
			`"spec_decode_acceptance_length":2.5,"spec_decode_per_position_acceptance_rates":[1,0.5]`
		if !strings.Contains(string(data), want) || !strings.Contains(text.String(), "75.0% of 120") || !strings.Contains(text.String(), "models loop") {
			t.Errorf("%s:\n%s\n%s", name, data, &text)
		}
		if name == "nearkv" && !strings.Contains(server, `"tokens_per_worker_read":2.5`) || name == "vLLM" && server != "null" {
			t.Errorf("%s: %s", name, server)
		}
	}
}

func TestServerFigures(t *testing.T) {
	steady := func(n int) string { return cpuPage(100*n, 100*n, 64) }
	for name, c := range map[string]struct {
		page                func(n int) string // "" is a 503
		json, text, warning string
	}{
		"no GPU":     {page: steady, json: `"offload_ratio":0.5,"gpu":null}`, text: "0.500\n\n"},
		"no offload": {page: func(n int) string { return cpuPage(n, 7, 0) }, json: `"worker_kv_tokens":0,"offload_ratio":0,`},
		"step times": {
			page: func(n int) string {
				return steady(n) + fmt.Sprintf("nearkv_device_seconds_total{state=\"busy\"} %d\nnearkv_device_seconds_total{state=\"waiting\"} %d\n"+
					"nearkv_device_seconds_total{state=\"idle\"} %d\nnearkv_worker_seconds_total %d\nnearkv_transfer_seconds_total 9\n", 50+3*n, 7+n, 4*n, 2*n)
			},
			json: `"step_seconds":{"device_busy":9,"device_waiting":3,"device_idle":12,"workers":6,"transfer":0}`, text: "device busy 9.00, waiting 3.00, idle 12.00",
		},
		"no decode": {page: func(int) string { return steady(1) }, json: `"offload_ratio":null`, text: "reached         unknown"},
		"few readings": {
			page: func(n int) string { return steady(n) + "nearkv_gpu_info 1\nnearkv_gpu_utilization_ratio 0\n" },
			json: `"gpu":{"samples":3,"mean_utilization":0}`, text: "mean 0%\nGPU power                     unknown",
		},
		"a control character": {page: func(n int) string { return strings.Replace(steady(n), "the ", "the\x1b", 1) }, json: `the\u001bdevice`, text: "the device"},
		"a lost worker":       {page: func(n int) string { return cpuPage(n, n, 64>>(n/2)) }, json: `"worker_kv_tokens":64`, warning: "from 64 to 32 tokens"},
		"counters go back":    {page: func(n int) string { return steady([]int{1, 2, 0, 5}[n]) }, json: `"offload_ratio":null`, warning: "restarted"},
		"a new process": {
			page: func(n int) string { return steady(n) + fmt.Sprintln("process_start_time_seconds", 1000+n/2*60) },
			json: `"offload_ratio":null`, warning: "restarted",
		},
		"the last is missed": {
			page: func(n int) string { return []string{steady(0), steady(1), steady(2), ""}[n] },
			json: `"offload_ratio":0.5`, warning: "1 of 3 readings of /metrics failed (HTTP 503",
		},
		"the first is missed": {page: func(int) string { return "" }, json: "null", warning: "names no device or KV pool"},
		"malformed":           {page: func(n int) string { return steady(n) + "x{\n" }, json: "null", warning: "parsing error in line 8"},
		"too large":           {page: func(n int) string { return steady(n) + strings.Repeat("\n", maxPageBytes) }, json: "null", warning: "larger than 16 MiB"},
	} {
		r, got, text := watched(t, func(w http.ResponseWriter, n int) {
			if c.page(n) == "" {
				w.WriteHeader(http.StatusServiceUnavailable)
			}
			say(w, c.page(n))
		})
		warnings := strings.Join(r.Warnings, "\n")
		if !strings.Contains(got, c.json) || (r.Server == nil) != (c.json == "null") || !strings.Contains(text, c.text) ||
			!strings.Contains(warnings, c.warning) || (warnings == "") != (c.warning == "") {
			t.Errorf("%s: got\n%s\n%s%s", name, got, text, warnings)
		}
	}
}

func TestOtherServersAreAskedOnce(t *testing.T) {
	for name, answer := range map[string]func(http.ResponseWriter){
		"no page":    func(w http.ResponseWriter) { w.WriteHeader(http.StatusNotFound) },
		"vLLM":       func(w http.ResponseWriter) { say(w, "vllm:num_requests_running 1\n") },
		"a web page": func(w http.ResponseWriter) { say(w, "<html>") },
		"a mention":  func(w http.ResponseWriter) { say(w, "# nearkv_device_info\nup 1\n") },
		"a redirect": func(w http.ResponseWriter) { w.Header().Set("Location", "/metrics/"); w.WriteHeader(307) },
	} {
		asked := 0
		r, got, text := watched(t, func(w http.ResponseWriter, _ int) { asked++; answer(w) })
		if got != "null" || text != "" || len(r.Warnings) > 0 || asked != 1 {
			t.Errorf("%s: %s, %q and %q after %d scrapes", name, got, text, r.Warnings, asked)
		}
	}
}

func TestMetricsAddress(t *testing.T) {
	for _, c := range [][3]string{
		{"http://h.test:1/v1", "chat", "http://h.test:1/metrics"},
		{"http://h.test/v1", "/completions", "http://h.test/metrics"},
		{"https://h.test/a", "/b/v1/completions", "https://h.test/a/b/metrics"},
		{"http://v1", "/completions", "http://v1/metrics"},
	} {
		synctest.Test(t, func(t *testing.T) {
			cfg, server := scriptedConfig(), &monitored{answer: func(http.ResponseWriter, int) {}}
			cfg.BaseURL, cfg.Endpoint, cfg.NumPrompts = c[0], c[1], 1
			if _, err := run(t.Context(), cfg, server, io.Discard); err != nil || strings.Join(server.asked, " ") != c[2] {
				t.Errorf("%q: asked %q, %v", c, server.asked, err)
			}
		})
	}
}

func TestInterruptedRunNamesItsServer(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithTimeout(t.Context(), 700*time.Millisecond)
		defer cancel()
		cfg := scriptedConfig()
		cfg.MaxConcurrency = 1
		r, err := run(ctx, cfg, &monitored{answer: func(w http.ResponseWriter, n int) { say(w, cpuPage(0, n, 64)) }}, io.Discard)
		if err != nil || !r.Interrupted || r.Server == nil || orZero(r.Server.OffloadRatio) != 1 || len(r.Warnings) > 0 {
			t.Errorf("%+v, %v", r, err)
		}
	})
}

func TestSparseAttentionIsNamed(t *testing.T) {
	_, got, text := watched(t, func(w http.ResponseWriter, n int) { say(w, cpuPage(n, n, 64)+"nearkv_sparse_attention_tokens 4096\n") })
	if !strings.Contains(got, `"sparse_attention_tokens":4096`) || !strings.Contains(text, "sparse attention to 4096 tokens (lossy)") {
		t.Errorf("got\n%s\n%s", got, text)
	}
}
