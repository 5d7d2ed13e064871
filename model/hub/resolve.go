package hub

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"go.uber.org/zap"

	"github.com/nearkv/nearkv/model/gguf"
)

// Options says what to fetch, and where to report.
type Options struct {
	Revision string      // a branch, tag or commit; "" means main
	CacheDir string      // --download-dir; "" leaves it to the environment
	Token    string      // --hf-token; "" leaves it to the environment
	Weights  bool        // false fetches only the config and tokenizer files, or a GGUF model's headers
	MTP      bool        // with Weights, also fetches the shards of a head for multi-token prediction
	Progress io.Writer   // gets a bar if it is a terminal, else occasional lines; may be nil
	Log      *zap.Logger // gets warnings; if nil, they go to Progress
	// Check, if set, judges a folder that has the configuration, or a GGUF model's headers, before any weights are downloaded.
	Check func(dir string) error
}

var idPattern = regexp.MustCompile(`^(\w[\w.-]*/)?\w[\w.-]*$`)

// Resolve returns the path of a model: a folder, or a GGUF file. If model names one, that is
// the answer. Otherwise it is a Hugging Face id, and whatever the cache lacks is
// downloaded. When that fails and the cache has a complete copy, Resolve warns
// and returns the copy. After an id or a folder, :TAG chooses one of its GGUF models.
func Resolve(ctx context.Context, model string, opts Options) (path string, err error) {
	info, err := os.Stat(model)
	tag := ""
	if i := strings.LastIndexByte(model, ':'); err != nil && i > 0 && i < len(model)-1 && !strings.Contains(model, "://") {
		model, tag = model[:i], model[i+1:]
		info, err = os.Stat(model)
	}
	isID := idPattern.MatchString(model) && !strings.Contains(model, "--") && !strings.Contains(model, "..")
	switch {
	case err == nil && opts.Revision != "":
		return "", fmt.Errorf("%s is on this machine, so revision %q cannot apply: leave the revision out", model, opts.Revision)
	case err == nil && info.IsDir():
		return findInFolder(model, tag)
	case err == nil && tag != "":
		return "", fmt.Errorf("%s is a file, so the tag %s cannot apply: leave the tag out", model, tag)
	case err == nil && gguf.Is(model) && (gguf.HasSuffix(model) || gguf.HasMagic(model)):
		return model, nil
	case err == nil:
		return "", fmt.Errorf("%s is a file, and not GGUF: give the folder that holds config.json and the safetensors weights", model)
	case strings.Contains(model, "://"):
		return "", fmt.Errorf("%s is a URL: give the model's id, such as openai-community/gpt2, and set HF_ENDPOINT for another hub", model)
	case errors.Is(err, fs.ErrNotExist) && tag == "" && gguf.HasSuffix(model):
		return "", fmt.Errorf("there is no file %s: check the path, or for a file on Hugging Face give OWNER/REPOSITORY:%s", model, filepath.Base(model))
	case isID:
		r, err := newRepo(model, opts)
		if err != nil {
			return "", err
		}
		r.tag = tag
		return r.resolve(ctx)
	case errors.Is(err, fs.ErrNotExist):
		return "", fmt.Errorf("there is no folder %q, and that is not a Hugging Face id such as openai-community/gpt2: check the path", model)
	}
	return "", fmt.Errorf("cannot open the model folder: %w", err)
}

// findInFolder returns the folder itself, unless there is a tag or its only weights are GGUF.
func findInFolder(dir, tag string) (string, error) {
	files := filesIn(dir)
	hasConfig := slices.Contains(files, configFile)
	hasSafetensors := slices.ContainsFunc(files, func(name string) bool { return strings.HasSuffix(name, ".safetensors") })
	if tag != "" || len(gguf.Models(files)) > 0 && (!hasConfig || !hasSafetensors) {
		name, err := choose(dir, files, tag)
		if err != nil {
			return "", err
		}
		return filepath.Join(dir, name), nil
	}
	if _, err := os.Stat(filepath.Join(dir, configFile)); err == nil {
		return dir, nil
	} else if !errors.Is(err, fs.ErrNotExist) {
		return "", err
	}
	if info, err := os.Stat(filepath.Join(dir, "snapshots")); err == nil && info.IsDir() {
		return "", fmt.Errorf("%s is a cache entry: give the model's id, or one of the folders in its snapshots folder", dir)
	}
	return "", fmt.Errorf("the folder %s has no config.json: give the folder of a Hugging Face checkpoint, or a GGUF file", dir)
}

// repo is one revision of one repository, on the hub and in the cache.
type repo struct {
	client
	cache    cache
	revision string
	tag      string // chooses a GGUF model; "" means the safetensors one
	weights  bool
	mtp      bool
	check    func(dir string) error
	// usable is the commit of a complete cached copy, or "". With one at hand, a dead or busy hub must not delay the start.
	usable string
}

func newRepo(id string, opts Options) (*repo, error) {
	s, err := readSettings(opts.CacheDir)
	if err != nil {
		return nil, err
	}
	r := &repo{
		client:   client{settings: s, id: id, console: &console{id: id, w: opts.Progress, log: opts.Log, noProgress: s.noProgress}},
		cache:    newCache(s.cacheDir, id),
		revision: cmp.Or(opts.Revision, "main"),
		weights:  opts.Weights,
		mtp:      opts.MTP,
		check:    opts.Check,
	}
	r.cache.noSymlinks = s.noSymlinks
	if !isPlainPath(r.revision) {
		return nil, fmt.Errorf("revision %q is not a branch, tag or commit", r.revision)
	}
	if s.offline == "" {
		r.token, r.tokenSource, err = s.readToken(opts.Token)
	}
	return r, err
}

func (r *repo) resolve(ctx context.Context) (string, error) {
	cached := r.cache.commit(r.revision)
	var unknown []string
	var cacheErr error
	copyPath, update := r.cache.snapshot(cached), r.update
	if r.tag == "" {
		unknown, cacheErr = r.checkCached(cached)
	} else {
		copyPath, cacheErr = r.cachedGGUF(cached)
		update = r.updateGGUF
	}
	if files := filesIn(r.cache.snapshot(cached)); cacheErr != nil && r.offline != "" && cached != "" && len(gguf.Models(files)) > 0 {
		return "", fmt.Errorf("%s is set, and %w: unset it, or for what is cached %s", r.offline, cacheErr, adviseTags(r.id, files))
	}
	if cacheErr == nil {
		r.usable = cached
	} else if r.offline != "" {
		return "", fmt.Errorf("there is no folder %s, and %s is set, but %w: unset it to download the model", r.id, r.offline, cacheErr)
	}
	if r.offline == "" {
		r.transport = http.DefaultTransport.(*http.Transport).Clone()
		defer r.transport.CloseIdleConnections()
		path, err := update(ctx)
		switch {
		case err == nil:
			return path, nil
		case ctx.Err() != nil:
			return "", fmt.Errorf("fetching %s was interrupted, and will resume on the next run: %w", r.id, ctx.Err())
		case errors.As(err, new(unusableError)):
			return "", err
		case cacheErr != nil:
			return "", r.explain(err)
		}
		r.console.warn(fmt.Sprintf("using the cached copy of commit %.8s, since it cannot be checked or updated: %v", cached, err))
	}
	if len(unknown) > 0 {
		r.console.warn("the cached copy has no " + strings.Join(unknown, ", ") + "; only the hub can tell whether the model does")
	}
	return copyPath, nil
}

// explain adds the likely fix to a failure of update.
func (r *repo) explain(err error) error {
	hub := r.endpoint.Redacted()
	login := "set HF_TOKEN to a token that can read it"
	if r.token != "" {
		login = "check that the token in " + r.tokenSource + " is valid and can read it"
	} else if r.onlyGivenToken {
		login = "give --hf-token a token that can read it, or unset HF_HUB_DISABLE_IMPLICIT_TOKEN"
	}
	failure, transient := errors.AsType[transientError](err)
	_, local := errors.AsType[*fs.PathError](err)
	_, link := errors.AsType[*os.LinkError](err)
	refusal, _ := errors.AsType[statusError](err)
	switch {
	case failure.rateLimited && r.token == "":
		return fmt.Errorf("%s limits the rate of requests (%w): try again later, or give --hf-token a token, which has a limit of its own", hub, err)
	case failure.rateLimited:
		return fmt.Errorf("%s limits the rate of requests (%w): try again later", hub, err)
	case transient:
		return fmt.Errorf("there is no folder or complete cached copy of %s, and %s failed (%w): check the network, HTTPS_PROXY and HF_ENDPOINT; a download resumes where it stopped", r.id, hub, err)
	case local, link:
		return fmt.Errorf("cannot store %s (%w): set HF_HOME to a writable folder with room, or give one to --download-dir", r.id, err)
	case refusal.code == "GatedRepo":
		return fmt.Errorf("%s is gated: accept its terms at %s/%s, and %s", r.id, hub, r.id, login)
	case refusal.code == "RevisionNotFound":
		return fmt.Errorf("%s has no revision %q: give one of its branches, tags or commits", r.id, r.revision)
	case refusal.code == "EntryNotFound" && refusal.name == configFile:
		return fmt.Errorf("%s has no config.json: give a checkpoint in the transformers format or GGUF, not an adapter", r.id)
	case refusal.status == http.StatusUnauthorized, refusal.status == http.StatusForbidden, refusal.status == http.StatusNotFound:
		return fmt.Errorf("there is no folder %s, and %s offers no such model at revision %s (%w): check the spelling; if it is private or gated, %s", r.id, hub, r.revision, err, login)
	}
	return fmt.Errorf("fetching %s: %w", r.id, err)
}

// isPlainPath reports whether name stays below the folder it is joined to.
func isPlainPath(name string) bool {
	return fs.ValidPath(name) && name != "." && !strings.ContainsRune(name, 0)
}
