package hub

import (
	"fmt"
	"net/http"
	"net/http/httputil"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"
)

var withWeights = Options{Weights: true}

func TestLayout(t *testing.T) {
	for _, mirror := range []bool{false, true} {
		t.Run(fmt.Sprint("mirror=", mirror), func(t *testing.T) {
			model := smallModel()
			h := newHub(t, model)
			h.mirror = mirror
			dir := wantModel(t, withWeights, model)

			root := filepath.Join(os.Getenv("HF_HOME"), "hub", "models--owner--model")
			if want := filepath.Join(root, "snapshots", h.main); dir != want {
				t.Errorf("folder %s, want %s", dir, want)
			}
			for name, text := range model {
				if target, _ := os.Readlink(filepath.Join(dir, name)); target != "../../blobs/"+hashFor(name, text) {
					t.Errorf("%s links to %q", name, target)
				}
			}
			if ref, _ := os.ReadFile(filepath.Join(root, "refs", "main")); string(ref) != h.main {
				t.Errorf("refs/main holds %q", ref)
			}
			if marked := isFile(filepath.Join(root, ".no_exist", h.main, "chat_template.jinja")); marked == mirror {
				t.Errorf("marked absent: %v; only the hub's own word should be recorded", marked)
			}

			gets, all := len(h.seen("GET")), len(h.seen(""))
			wantModel(t, withWeights, model)
			if len(h.seen("GET")) != gets {
				t.Error("a second call downloaded again")
			}
			if more := h.seen("")[all:]; !mirror && len(more) != 2 {
				t.Errorf("a second call should cost one redirected request, got %q", more)
			}
		})
	}
}

func TestWithoutWeights(t *testing.T) {
	newHub(t, smallModel())
	want := smallModel()
	delete(want, weightsFile)
	wantModel(t, Options{}, want)
	t.Setenv("HF_HUB_OFFLINE", "1")
	wantModel(t, Options{}, want)
	wantError(t, id, withWeights, "lacks model.safetensors")
}

func TestTekkenIsFetchedOnlyInPlaceOfTheTokenizer(t *testing.T) {
	model := smallModel()
	model["tekken.json"] = `{"config": {}}`
	h := newHub(t, model)
	wantModel(t, withWeights, smallModel())
	if asked := h.seen("HEAD tekken.json"); len(asked) > 0 {
		t.Errorf("beside tokenizer.json, got %q", asked)
	}
	delete(model, "tokenizer.json")
	newHub(t, model)
	wantModel(t, withWeights, model)
}

func TestShards(t *testing.T) {
	model := shardedModel("a.safetensors", "b #2?.safetensors", "sub/c.safetensors")
	h := newHub(t, model)
	dir := wantModel(t, withWeights, model)
	if gets := h.seen("cdn GET"); len(gets) != 3 {
		t.Errorf("want each shard once, got %q", gets)
	}
	t.Setenv("HF_HUB_OFFLINE", "true")
	wantModel(t, withWeights, model)
	must(t, os.Remove(filepath.Join(dir, "sub/c.safetensors")))
	wantError(t, id, withWeights, "lacks sub/c.safetensors")
}

func TestAShardOfOnlyVisionWeightsIsNotFetched(t *testing.T) {
	model := shardedModel("text.safetensors", "vision.safetensors")
	model[indexFile] = `{"weight_map": {"language_model.model.norm.weight": "text.safetensors", "vision_tower.a": "text.safetensors",
		"vision_tower.b": "vision.safetensors", "model.multi_modal_projector.c": "vision.safetensors"}}`
	h := newHub(t, model)
	dir, err := Resolve(t.Context(), id, withWeights)
	must(t, err)
	if gets := h.seen("cdn GET"); len(gets) != 1 || !isFile(filepath.Join(dir, "text.safetensors")) {
		t.Errorf("want only the text model's shard, got %q", gets)
	}
	t.Setenv("HF_HUB_OFFLINE", "true")
	_, err = Resolve(t.Context(), id, withWeights)
	must(t, err)
}

func TestAnMTPHeadsShardIsFetchedOnlyIfAskedFor(t *testing.T) {
	for _, text := range []string{"text.safetensors", weightsFile} {
		model := shardedModel(text, "mtp.safetensors")
		model[indexFile] = `{"weight_map": {"model.norm.weight": "` + text + `", "mtp.fc.weight": "mtp.safetensors"}}`
		newHub(t, model)
		for _, asked := range []bool{false, true} {
			dir, err := Resolve(t.Context(), id, Options{Weights: true, MTP: asked})
			must(t, err)
			if isFile(filepath.Join(dir, "mtp.safetensors")) != asked {
				t.Errorf("beside %s, asked is %v", text, asked)
			}
		}
	}
}

func TestShardsStayInSnapshot(t *testing.T) {
	for _, name := range []string{"../x.safetensors", "a/../../x.safetensors", filepath.Join(t.TempDir(), "x.safetensors"), "", "."} {
		h := newHub(t, shardedModel(name))
		wantError(t, id, withWeights, "not a path inside the repository")
		if got := h.seen("cdn"); len(got) > 0 {
			t.Errorf("shard %q was fetched: %q", name, got)
		}
	}
}

func TestOneCommitWhileMainMoves(t *testing.T) {
	first, second := smallModel(), smallModel()
	second["tokenizer.json"], second[weightsFile] = "new tokenizer", "new weights"
	h := newHub(t, first)
	pinned := h.main
	h.setHook(func(http.ResponseWriter, *http.Request, string) bool { h.push(second); return false })
	h.mirror = true
	wantModel(t, withWeights, first)
	h.setHook(nil)
	wantModel(t, withWeights, second)
	wantModel(t, Options{Revision: pinned}, first)
	if gets := h.seen("GET " + configFile); len(gets) != 1 {
		t.Errorf("a file that two commits share was fetched %d times", len(gets))
	}
}

func TestRevisions(t *testing.T) {
	h := newHub(t, smallModel())
	wantModel(t, Options{Weights: true, Revision: "refs/pr/1"}, smallModel())
	before := len(h.seen(""))
	wantModel(t, Options{Weights: true, Revision: h.main}, smallModel())
	t.Setenv("HF_HUB_OFFLINE", "1")
	wantModel(t, Options{Weights: true, Revision: "refs/pr/1"}, smallModel())
	wantError(t, id, withWeights, "no copy of revision main")
	if more := h.seen("")[before:]; len(more) > 0 {
		t.Errorf("a cached commit and offline mode need no hub, got %q", more)
	}
}

func TestRenamedRepoAndToken(t *testing.T) {
	h := newHub(t, smallModel())
	t.Setenv("HF_TOKEN", "hf_secret")
	dir, err := Resolve(t.Context(), "owner/old-name", withWeights)
	must(t, err)
	if !isFile(filepath.Join(dir, weightsFile)) || len(h.seen("cdn")) == 0 {
		t.Error("the weights did not come from the CDN")
	}
	for _, r := range h.seen("") {
		if strings.HasSuffix(r, "Bearer hf_secret") == strings.HasPrefix(r, "cdn") {
			t.Errorf("the hub should get the token and the CDN should not: %q", r)
		}
	}
}

func TestProxy(t *testing.T) {
	h := newHub(t, smallModel())
	target, err := url.Parse(h.URL)
	must(t, err)
	proxied.Store(httputil.NewSingleHostReverseProxy(target))
	t.Setenv("HF_ENDPOINT", "http://hub.test") // a name that only the proxy knows
	wantModel(t, withWeights, smallModel())
}

func TestCachedCopyWhenHubFails(t *testing.T) {
	for name, failure := range map[string]hook{
		"dead":  hangUp,
		"busy":  func(w http.ResponseWriter, _ *http.Request, _ string) bool { return refuse(w, 503, "") },
		"gated": func(w http.ResponseWriter, _ *http.Request, _ string) bool { return refuse(w, 401, "GatedRepo") },
		"midway": func(w http.ResponseWriter, r *http.Request, name string) bool {
			return name == weightsFile && hangUp(w, r, name)
		},
	} {
		t.Run(name, func(t *testing.T) {
			h := newHub(t, smallModel())
			wantModel(t, withWeights, smallModel())
			h.push(files{configFile: "{}", weightsFile: "newer"})
			h.setHook(failure)
			for range 2 { // the failed update must not spoil the copy
				core, logs := observer.New(zap.WarnLevel)
				wantModel(t, Options{Weights: true, Log: zap.New(core)}, smallModel())
				if logs.Len() != 1 || logs.FilterMessageSnippet("using the cached copy").Len() != 1 {
					t.Errorf("warnings: %v", logs.All())
				}
			}
		})
	}
}

func TestOfflineNamesUnknownFiles(t *testing.T) {
	newHub(t, smallModel())
	dir := wantModel(t, withWeights, smallModel())
	must(t, os.Remove(filepath.Join(dir, "tokenizer.json")))
	t.Setenv("HF_HUB_OFFLINE", "1")
	var out strings.Builder
	_, err := Resolve(t.Context(), id, Options{Progress: &out})
	if err != nil || !strings.Contains(out.String(), "has no tokenizer.json;") {
		t.Errorf("got %q, %v", &out, err)
	}
}

func TestHubErrors(t *testing.T) {
	answer := func(status int, code string) hook {
		return func(w http.ResponseWriter, _ *http.Request, _ string) bool { return refuse(w, status, code) }
	}
	lacksShard := shardedModel("a.safetensors", "b.safetensors")
	delete(lacksShard, "b.safetensors")
	for _, c := range []struct {
		model, revision string
		files           files
		hook            hook
		want            string
	}{
		{"models/lama", "", smallModel(), nil, "there is no folder models/lama, and http"},
		{id, "v9", smallModel(), nil, `no revision "v9"`},
		{id, "../x", smallModel(), nil, "not a branch, tag or commit"},
		{id, "", smallModel(), answer(403, "GatedRepo"), "is gated: accept its terms"},
		{id, "", smallModel(), answer(404, ""), "no such model"},
		{id, "", smallModel(), answer(200, ""), "gave no commit, hash and size"},
		{id, "", smallModel(), answer(502, ""), "HTTP 502"},
		{id, "", smallModel(), hangUp, "check the network"},
		{id, "", files{"adapter_config.json": "x"}, nil, "has no config.json"},
		{id, "", files{configFile: "{}", "pytorch_model.bin": "x"}, nil, "safetensors weights"},
		{id, "", files{configFile: "{}", indexFile: "<html>"}, nil, "not a JSON index"},
		{id, "", shardedModel(), nil, "lists no shards"},
		{id, "", lacksShard, nil, "lists b.safetensors, which the repository lacks"},
	} {
		newHub(t, c.files).setHook(c.hook)
		wantError(t, c.model, Options{Weights: true, Revision: c.revision}, c.want)
	}

	h := newHub(t, smallModel())
	must(t, writeFile(h.cache.dir, "in the way"))
	wantError(t, id, withWeights, "set HF_HOME to a writable folder")
}

func TestFolders(t *testing.T) {
	h := newHub(t, smallModel())
	t.Chdir(t.TempDir())
	must(t, writeFile(id+"/config.json", "{}"))
	must(t, os.MkdirAll("entry/snapshots", dirMode))
	if dir, err := Resolve(t.Context(), id, withWeights); dir != id || err != nil {
		t.Errorf("a folder should win over the id of the same name: %q, %v", dir, err)
	}
	wantError(t, id, Options{Revision: "v1"}, "cannot apply")
	for model, want := range map[string]string{
		"":                         "there is no folder",
		"./typo":                   "there is no folder",
		"a/b/c":                    "there is no folder",
		"a--b":                     "there is no folder",
		id + "/config.json":        "is a file",
		"owner":                    "has no config.json",
		"entry":                    "is a cache entry",
		h.URL + "/" + id + "/tree": "is a URL",
	} {
		wantError(t, model, withWeights, want)
	}
	if got := h.seen(""); len(got) > 0 {
		t.Errorf("paths were sent to the hub: %q", got)
	}
}

func TestTheTemplateForToolsIsFetched(t *testing.T) {
	model := smallModel()
	model["chat_template.json"], model["processor_config.json"] = "older", "oldest"
	model["chat_template.jinja"], model["additional_chat_templates/tool_use.jinja"] = "plain", "with tools"
	newHub(t, model)
	wantModel(t, withWeights, model)
}
