package shapes

import (
	"context"
	"embed"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"go.uber.org/zap"

	"github.com/nearkv/nearkv/model"
	"github.com/nearkv/nearkv/model/hub"
)

//go:embed *.json
var files embed.FS

// Names lists the shapes: those with experts, and then the dense ones.
func Names() []string {
	withExperts := []string{"mixtral-8x7b", "qwen3.5-35b-a3b", "qwen3-30b-a3b", "gemma-4-26b-a4b", "gpt-oss-20b", "granite-3.1-1b-a400m"}
	return slices.Concat(withExperts, []string{"gemma-4-31b", "gemma-3-27b", "qwen3.5-27b", "ministral-3-8b", "gemma-4-e4b", "gemma-4-e2b"}, Dense())
}

// Dense lists the shapes of plain Llamas, from the most parameters to the fewest. The last is no
// published model: it is for rehearsals.
func Dense() []string {
	return []string{"llama-3-8b", "llama-2-7b", "llama-3.2-3b", "llama-3.2-1b", "smollm2-135m", "tiny"}
}

// Listed returns the names for a command's help, on indented lines.
func Listed() string {
	var lines []string
	for names := range slices.Chunk(Names(), 5) {
		lines = append(lines, strings.Join(names, ", "))
	}
	return "  " + strings.Join(lines, ",\n  ")
}

// Has reports whether a name is a shape's, with or without a tag.
func Has(name string) bool {
	name, _, _ = strings.Cut(name, ":")
	return slices.Contains(Names(), name)
}

// InFolder calls use with a model folder for a shape, and then removes the folder.
func InFolder(name string, use func(dir string) error) (err error) {
	name, tag, tagged := strings.Cut(name, ":")
	config, err := files.ReadFile(name + ".json")
	if err != nil {
		return fmt.Errorf("there is no built-in shape %q: use one of %s", name, strings.Join(Names(), ", "))
	}
	if tagged {
		config, err = quantise(config, tag)
		if err != nil {
			return err
		}
	}
	dir, err := os.MkdirTemp("", "nearkv-"+name+"-")
	if err != nil {
		return fmt.Errorf("%w: set TMPDIR to a folder that can be written", err)
	}
	defer func() { err = errors.Join(err, os.RemoveAll(dir)) }()
	if err := os.WriteFile(filepath.Join(dir, "config.json"), config, 0o600); err != nil {
		return err
	}
	return use(dir)
}

// Resolve calls use with the folder of a shape, or of any other model, whose weights it does not download.
func Resolve(ctx context.Context, name string, log *zap.Logger, use func(dir string) error) error {
	if Has(name) {
		return InFolder(name, use)
	}
	dir, err := hub.Resolve(ctx, name, hub.Options{Log: log})
	if err != nil {
		return fmt.Errorf("%w (the built-in shapes are %s)", err, strings.Join(Names(), ", "))
	}
	return use(dir)
}

// Read returns the configuration of a shape or of any other model, under a value of --quantization. It downloads no weights.
func Read(ctx context.Context, name, quantization string, log *zap.Logger) (config *model.Config, err error) {
	err = Resolve(ctx, name, log, func(dir string) (err error) {
		config, err = model.ReadConfig(dir)
		return err
	})
	if err != nil {
		return nil, err
	}
	config.Quantisation, err = config.Quantisation.WithFlag(quantization)
	return config, err
}

// Config returns a shape's configuration.
func Config(name string) (config *model.Config, err error) {
	err = InFolder(name, func(dir string) (err error) {
		config, err = model.ReadConfig(dir)
		return err
	})
	return config, err
}
