package weights

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/edsrzf/mmap-go"
	"golang.org/x/sys/unix"

	"github.com/nearkv/nearkv/internal/step"
	"github.com/nearkv/nearkv/model/checkpoint"
	"github.com/nearkv/nearkv/model/gguf"
	"github.com/nearkv/nearkv/model/wrapper"
)

const (
	singleFile = "model.safetensors"
	indexFile  = "model.safetensors.index.json"
)

// files is the mapped safetensors files of one checkpoint.
type files struct {
	mappings []mmap.MMap
	tensors  map[string]*entry
	withMTP  bool
}

// Open maps a folder's safetensors files, whose matrices are quantised as their configuration says; or a GGUF model.
// Only withMTP does it need the files of an MTP head.
func Open(dir string, q *checkpoint.Quantisation, withMTP bool) (Source, error) {
	if gguf.Is(dir) {
		return openGGUF(dir)
	}
	names, err := shardNames(dir, withMTP)
	if err != nil {
		return nil, err
	}
	f := &files{tensors: map[string]*entry{}, withMTP: withMTP}
	for _, name := range names {
		if err := f.add(filepath.Join(dir, name)); err != nil {
			return nil, errors.Join(err, f.Close())
		}
	}
	if q.Method == checkpoint.Unquantised {
		return f, nil
	}
	return newQuantised(f, q), nil
}

// shardNames prefers a single file to an index, as transformers does. Quantisers may leave an MTP head in a shard beside that file.
func shardNames(dir string, withMTP bool) ([]string, error) {
	exists := func(name string) bool {
		_, err := os.Lstat(filepath.Join(dir, name))
		return err == nil
	}
	single := exists(singleFile)
	if single && (!withMTP || !exists(indexFile)) {
		return []string{singleFile}, nil
	}
	var index struct {
		WeightMap map[string]string `json:"weight_map"`
	}
	path := filepath.Join(dir, indexFile)
	if err := checkpoint.ReadJSON(path, &index); errors.Is(err, fs.ErrNotExist) {
		return nil, explainNoWeights(dir)
	} else if err != nil {
		return nil, err
	}
	var names []string
	if single {
		names = append(names, singleFile)
	}
	for tensor, shard := range index.WeightMap {
		// Beside a single file, the index may be left over from shards that were merged.
		if wrapper.IsText(tensor) && !single || withMTP && wrapper.IsMTP(tensor) && (!single || exists(shard)) {
			names = append(names, shard)
		}
	}
	slices.Sort(names)
	names = slices.Compact(names)
	if len(names) == 0 {
		return nil, fmt.Errorf("%s has no weight_map: download it again", path)
	}
	for _, name := range names {
		if !filepath.IsLocal(name) {
			return nil, fmt.Errorf("%s names the shard %q, which is outside its folder: keep the shards beside it", path, name)
		}
	}
	return names, nil
}

func explainNoWeights(dir string) error {
	entries, err := os.ReadDir(dir)
	if err != nil {
		return err
	}
	const pickle = "PyTorch pickles are not supported: convert them with save_pretrained in transformers"
	for _, other := range []struct{ suffix, advice string }{
		{".safetensors", "if it is a shard, download the index too; if it is the whole model, rename it"},
		{".gguf", "to serve a GGUF model, give the path of its file"},
		{".bin", pickle}, {".pth", pickle}, {".pt", pickle},
	} {
		for _, entry := range entries {
			if strings.HasSuffix(entry.Name(), other.suffix) {
				return fmt.Errorf("%s has %s but neither %s nor %s: %s", dir, entry.Name(), singleFile, indexFile, other.advice)
			}
		}
	}
	return fmt.Errorf("%s has neither %s nor %s: download the weights, or use --load-format dummy", dir, singleFile, indexFile)
}

func (f *files) add(path string) error {
	data, err := mapFile(path)
	if err != nil {
		return err
	}
	f.mappings = append(f.mappings, data)
	if err := checkpoint.RefuseLFSPointer(path, data); err != nil {
		return err
	}
	entries, err := parseFile(data)
	if err != nil {
		return fmt.Errorf("%s %w: download it again", path, err)
	}
	for _, stored := range entries {
		if !wrapper.IsText(stored.name) && (!f.withMTP || !wrapper.IsMTP(stored.name)) {
			continue
		}
		for name, t := range byExpert(stored) {
			name = wrapper.TextName(name)
			if _, twice := f.tensors[name]; twice {
				return fmt.Errorf("%s repeats the tensor %s of another shard: download all shards from one revision", path, t.name)
			}
			f.tensors[name] = t
		}
	}
	return nil
}

func mapFile(path string) (mmap.MMap, error) {
	info, err := os.Stat(path)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return nil, fmt.Errorf("%s is missing: download it again", path)
	case err != nil:
		return nil, err
	case !info.Mode().IsRegular():
		return nil, fmt.Errorf("%s is not a regular file: put the weights in its place", path)
	case info.Size() <= 8:
		return nil, fmt.Errorf("%s is truncated, at %d bytes: download it again", path, info.Size())
	}
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer func() { _ = file.Close() }()
	data, err := mmap.Map(file, mmap.RDONLY, 0)
	if err != nil {
		return nil, fmt.Errorf("map %s: %w", path, err)
	}
	return data, nil
}

func (f *files) Names() []string { return slices.Sorted(maps.Keys(f.tensors)) }

func (f *files) Same(a, b string) bool {
	x, y := f.tensors[a], f.tensors[b]
	return slices.Equal(x.Shape, y.Shape) && bytes.Equal(x.data, y.data)
}

func (f *files) Read(want Tensor) (step.Matrix, step.DType, error) {
	shape := []int{want.Rows, want.Cols}
	switch want.Layout {
	case Vector:
		shape = shape[1:]
		if want.Taps > 0 {
			shape = []int{want.Cols / want.Taps, 1, want.Taps}
		}
	case Transposed:
		slices.Reverse(shape)
	}
	t, found := f.tensors[want.Name]
	if !found {
		return nil, 0, f.explainMissing(want.Name)
	}
	dtype, supported := dtypes[t.Type]
	switch {
	case !supported:
		return nil, 0, fmt.Errorf("the tensor %s is %s, but config.json does not say how it is quantised: %s", t.name, t.Type, UseOneModel)
	case want.Layout == Broadcast:
		return broadcast(want, t.data, dtype)
	case !slices.Equal(t.Shape, shape):
		return nil, 0, fmt.Errorf("the tensor %s has shape %v, but config.json implies %v: %s", t.name, t.Shape, shape, UseOneModel)
	case want.LessOne: // whose zeros are no sign of a hole
		return plusOne{stored{t.data, dtype, want.Rows, want.Cols}}, dtype, nil
	case isEmptyNorm(want, t.data):
		return nil, 0, errEmptyNorm(t.name)
	case want.Layout == Transposed:
		return transposed{stored{t.data, dtype, want.Cols, want.Rows}}, dtype, nil
	}
	return stored{t.data, dtype, want.Rows, want.Cols}, dtype, nil
}

type plusOne struct{ stored }

func (m plusOne) ReadRow(row int, dst []float32) {
	m.stored.ReadRow(row, dst)
	for i := range dst[:m.cols] {
		dst[i]++
	}
}

func (f *files) explainMissing(name string) error {
	for _, part := range codeParts {
		if t := f.tensors[strings.TrimSuffix(name, "weight")+part]; t != nil {
			return fmt.Errorf("the tensor %s is quantised, but config.json does not say how: %s", t.name, UseOneModel)
		}
	}
	return fmt.Errorf("the tensor %s is missing: %s", name, UseOneModel)
}

func broadcast(want Tensor, data []byte, dtype step.DType) (step.Matrix, step.DType, error) {
	numbers := len(data) / dtype.Bytes()
	if numbers != 1 && numbers != want.Cols {
		return nil, 0, fmt.Errorf("the tensor %s has %d numbers, but config.json implies 1 or %d", want.Name, numbers, want.Cols)
	}
	return stored{bytes.Repeat(data, want.Cols/numbers), dtype, 1, want.Cols}, dtype, nil
}

// DropPages implements Mapped.
func (f *files) DropPages() {
	for _, m := range f.mappings {
		_ = unix.Madvise(m, unix.MADV_DONTNEED) // It only saves memory.
	}
}

func (f *files) Close() error {
	var err error
	for _, m := range f.mappings {
		err = errors.Join(err, m.Unmap())
	}
	f.mappings = nil
	return err
}
