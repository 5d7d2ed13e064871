package hub

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"os"
	"path/filepath"
	"slices"

	"golang.org/x/sync/errgroup"

	"github.com/nearkv/nearkv/model/wrapper"
)

const (
	configFile  = "config.json"
	weightsFile = "model.safetensors"
	indexFile   = "model.safetensors.index.json"

	tokenizerFile = "tokenizer.json"
	tekkenFile    = "tekken.json" // Mistral's, which is read only in its place

	maxIndexBytes = 256 << 20
)

// optionalFiles are what nearkv usually reads beside the configuration and the weights.
var optionalFiles = []string{
	"generation_config.json", tokenizerFile, "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json",
	"chat_template.jinja", "additional_chat_templates/tool_use.jinja",
}

// quantisationFiles are optional too, as are wrapper.ProcessorFiles. Few models have one, so a cache that knows nothing of them is not worth a warning.
var quantisationFiles = []string{"hf_quant_config.json", "quantize_config.json", "quant_config.json"}

// unusableError is the verdict of Options.Check.
type unusableError struct{ error }

// update completes the snapshot of the commit that the revision names now, and
// returns its folder.
func (r *repo) update(ctx context.Context) (dir string, err error) {
	commit := r.revision
	if !commitPattern.MatchString(commit) || !r.cache.has(commit, configFile) {
		config, err := r.head(ctx, r.revision, configFile, attemptsUnless(r.usable != ""))
		if refusal, _ := errors.AsType[statusError](err); refusal.status == http.StatusNotFound {
			err = cmp.Or(r.suggestTags(ctx), err)
		}
		if err != nil {
			return "", err
		}
		commit = config.commit
	}
	absent, err := r.fetch(ctx, commit, "config and tokenizer", slices.Concat([]string{configFile}, optionalFiles, quantisationFiles, wrapper.ProcessorFiles))
	if err != nil {
		return "", err
	}
	if slices.Contains(absent, configFile) {
		return "", fmt.Errorf("%s names commit %s but does not serve it: check HF_ENDPOINT", r.endpoint.Redacted(), commit)
	}
	if slices.Contains(absent, tokenizerFile) {
		if _, err := r.fetch(ctx, commit, "tokenizer", []string{tekkenFile}); err != nil {
			return "", err
		}
	}
	if r.weights && r.check != nil {
		if err := r.check(r.cache.snapshot(commit)); err != nil {
			return "", unusableError{err}
		}
	}
	if r.weights {
		if err := r.fetchWeights(ctx, commit); err != nil {
			return "", err
		}
	}
	if r.weights && r.mtp {
		if err := r.fetchMTP(ctx, commit); err != nil {
			return "", err
		}
	}
	return r.cache.snapshot(commit), r.cache.setCommit(r.revision, commit)
}

func attemptsUnless(haveCopy bool) int {
	if haveCopy {
		return 1
	}
	return maxAttempts
}

// fetchWeights prefers the single file to the index, as transformers does.
func (r *repo) fetchWeights(ctx context.Context, commit string) error {
	absent, err := r.fetch(ctx, commit, "weights", []string{weightsFile})
	if err != nil || len(absent) == 0 {
		return err
	}
	absent, err = r.fetch(ctx, commit, "weight index", []string{indexFile})
	if err != nil {
		return err
	}
	if len(absent) > 0 {
		return cmp.Or(r.suggestTags(ctx), fmt.Errorf("it has neither %s nor %s: choose a repository with safetensors weights, or convert these", weightsFile, indexFile))
	}
	shards, err := readShards(r.cache.snapshot(commit))
	if err != nil {
		return err
	}
	absent, err = r.fetch(ctx, commit, "weights", shards)
	if len(absent) > 0 {
		return fmt.Errorf("%s lists %s, which the repository lacks: try another revision", indexFile, absent[0])
	}
	return err
}

// fetchMTP fetches any shards that the index has for an MTP head. Whoever opens the weights finds out if there is none.
func (r *repo) fetchMTP(ctx context.Context, commit string) error {
	absent, err := r.fetch(ctx, commit, "weight index", []string{indexFile})
	if err != nil || len(absent) > 0 {
		return err
	}
	shards, err := readShardsOf(r.cache.snapshot(commit), wrapper.IsMTP)
	if err == nil {
		_, err = r.fetch(ctx, commit, "MTP head", shards)
	}
	return err
}

// fetch downloads the named files that the snapshot lacks, and returns the
// names that the commit does not have.
func (r *repo) fetch(ctx context.Context, commit, what string, names []string) (absent []string, err error) {
	files := make([]remoteFile, len(names))
	group, groupCtx := errgroup.WithContext(ctx)
	group.SetLimit(2 * parallelFiles)
	for i, name := range names {
		if r.cache.has(commit, name) || r.cache.knownAbsent(commit, name) {
			continue
		}
		group.Go(func() (err error) {
			files[i], err = r.head(groupCtx, commit, name, attemptsUnless(r.usable == commit))
			refusal, _ := errors.AsType[statusError](err)
			switch {
			case refusal.code == "EntryNotFound":
				_ = r.cache.markAbsent(commit, name) // only saves a request, and the cache may be read-only
				return nil
			case refusal.status == http.StatusNotFound && refusal.code == "":
				return nil // a mirror may get the file later, and a mark would hide it for good
			}
			return err
		})
	}
	if err := group.Wait(); err != nil {
		return nil, err
	}
	files = slices.DeleteFunc(files, func(f remoteFile) bool { return f.name == "" })
	if err := r.download(ctx, what, files); err != nil {
		return nil, err
	}
	return slices.DeleteFunc(slices.Clone(names), func(name string) bool { return r.cache.has(commit, name) }), nil
}

// checkCached fails unless the commit's snapshot can be used without the hub.
// It returns the optional files about which the cache knows nothing. They
// cannot disqualify a copy, since Python's whole-repository download does not
// record which files are absent.
func (r *repo) checkCached(commit string) (unknown []string, err error) {
	if commit == "" {
		return nil, fmt.Errorf("the cache at %s has no copy of revision %s", r.cacheDir, r.revision)
	}
	required := []string{configFile}
	switch {
	case !r.weights:
	case r.cache.has(commit, weightsFile) || !r.cache.has(commit, indexFile):
		required = append(required, weightsFile)
	default:
		shards, err := readShards(r.cache.snapshot(commit))
		if err != nil {
			return nil, err
		}
		required = append(required, shards...)
		if r.mtp {
			shards, err = readShardsOf(r.cache.snapshot(commit), wrapper.IsMTP)
			if err != nil {
				return nil, err
			}
			required = append(required, shards...)
		}
	}
	for _, name := range required {
		if !r.cache.has(commit, name) {
			return nil, fmt.Errorf("the copy in %s lacks %s", r.cacheDir, name)
		}
	}
	for _, name := range optionalFiles {
		if !r.cache.has(commit, name) && !r.cache.knownAbsent(commit, name) {
			unknown = append(unknown, name)
		}
	}
	return unknown, nil
}

// readShards returns the distinct files that the index in dir lists for the text model.
func readShards(dir string) ([]string, error) {
	shards, err := readShardsOf(dir, wrapper.IsText)
	if err == nil && len(shards) == 0 {
		return nil, fmt.Errorf("%s lists no shards under weight_map", indexFile)
	}
	return shards, err
}

func readShardsOf(dir string, wanted func(tensor string) bool) ([]string, error) {
	f, err := os.Open(filepath.Join(dir, indexFile))
	if err != nil {
		return nil, err
	}
	defer func() { _ = f.Close() }()
	var index struct {
		WeightMap map[string]string `json:"weight_map"`
	}
	if err := json.NewDecoder(io.LimitReader(f, maxIndexBytes)).Decode(&index); err != nil {
		return nil, fmt.Errorf("%s is not a JSON index of at most %d MiB: %w", indexFile, maxIndexBytes>>20, err)
	}
	maps.DeleteFunc(index.WeightMap, func(tensor, _ string) bool { return !wanted(tensor) })
	shards := slices.Compact(slices.Sorted(maps.Values(index.WeightMap)))
	for _, name := range shards {
		if !isPlainPath(name) {
			return nil, fmt.Errorf("%s lists the shard %q, which is not a path inside the repository", indexFile, name)
		}
	}
	return shards, nil
}
