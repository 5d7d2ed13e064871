package gguf

import (
	"encoding/binary"
	"fmt"
	"io"
	"math"
	"os"
	"slices"
	"strconv"
	"strings"
)

// HeaderSuffix follows the name of a file that holds only the header of the file so named.
// That is enough for all but the weights.
const HeaderSuffix = ".header"

// MaxExperts bounds the experts of a layer.
const MaxExperts = 1 << 10

const ropeDivisorsName = "rope_freqs.weight"

// Model is what the headers of a file, or of all parts of a split one, describe.
type Model struct {
	Metadata
	Paths   []string           // [part]
	Config  Object             // as config.json would be
	Tensors map[string]*Tensor // by transformers' names

	family          *family
	layers, headDim int
	experts         int
	globalLayer     int // one of Gemma 4's that stores KV
	ropeDivisors    *Tensor
	draftLayers     int              // after the others: an MTP head's
	merged          map[string]merge // by stored module
}

// Is reports whether a model's path is to be read as GGUF: it is a file, where other checkpoints are folders.
func Is(path string) bool {
	info, err := os.Stat(path)
	return err == nil && info.Mode().IsRegular()
}

// HasMagic reports whether a regular file starts as GGUF does.
func HasMagic(path string) bool {
	f, err := os.Open(path)
	if err != nil {
		return false
	}
	defer func() { _ = f.Close() }()
	var start [len(magic)]byte
	_, _ = io.ReadFull(f, start[:]) // What is not read does not match.
	return string(start[:]) == magic
}

// ReadFile reads one file's header, and checks that the file is whole.
func ReadFile(path string) (*Header, error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer func() { _ = f.Close() }()
	info, err := f.Stat()
	if err != nil {
		return nil, err
	}
	h, err := ReadHeader(f, info.Size())
	if err == nil && !strings.HasSuffix(path, HeaderSuffix) {
		err = h.CheckSize(info.Size())
	}
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return h, nil
}

// Read reads the model in a file, or in the split files of which it is the first.
func Read(path string) (*Model, error) { return ReadWith(path, ReadFile) }

// ReadWith is Read for files that may be elsewhere. It refuses what it can before it asks for the next header.
func ReadWith(path string, header func(path string) (*Header, error)) (*Model, error) {
	first, err := header(path)
	if err != nil {
		return nil, err
	}
	m, err := newModel(path, first.Metadata)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	stored := map[string]*Tensor{}
	for part, name := range m.Paths {
		h := first
		if part > 0 {
			h, err = header(name)
		}
		if err != nil {
			return nil, fmt.Errorf("part %d of %d of the model: %w", part+1, len(m.Paths), err)
		}
		if err := m.addPart(part, h, stored); err != nil {
			return nil, fmt.Errorf("%s: %w", name, err)
		}
	}
	if total, err := m.integer("split.tensors.count", len(stored)); err != nil || total != len(stored) {
		return nil, fmt.Errorf("%s: its parts hold %d tensors, which is not its split.tensors.count: download all parts from one revision", path, len(stored))
	}
	if err := m.completeConfig(stored); err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return m, nil
}

func newModel(path string, metadata Metadata) (m *Model, err error) {
	m = &Model{Metadata: metadata, Paths: []string{path}, Tensors: map[string]*Tensor{}}
	parts, err := m.integer("split.count", 1)
	if err != nil {
		return nil, err
	}
	if parts > 1 {
		m.Paths = Parts(path)
		if len(m.Paths) != parts {
			return nil, fmt.Errorf("it is one of %d parts, whose names must end as in -00001-of-%05d.gguf: rename them", parts, parts)
		}
		if m.Paths[0] != path {
			return nil, fmt.Errorf("it is a later part of a split model: give %s", m.Paths[0])
		}
	}
	var architecture string
	architecture, m.family, err = m.Metadata.family()
	if err != nil {
		return nil, err
	}
	return m, m.readConfig(architecture)
}

func (m *Model) addPart(part int, h *Header, stored map[string]*Tensor) error {
	if number, err := h.integer("split.no", 0); err != nil || number != part {
		return fmt.Errorf("its split.no does not make it part %d: download all parts from one revision", part+1)
	}
	for i := range h.Tensors {
		t := &h.Tensors[i]
		t.Part = part
		module, layer, _ := splitName(t.Name)
		index, _ := strconv.Atoi(layer)
		name, isMTP := m.family.rename(t.Name, m.layers), index >= m.layers && index < m.layers+m.draftLayers
		if isMTP {
			name = m.mtpName(t.Name)
		}
		switch {
		case stored[t.Name] != nil:
			return fmt.Errorf("the tensor %q comes twice: download the model again", t.Name)
		case t.Name == ropeDivisorsName && m.family.rotary:
			if t.Type.Name != "F32" || !slices.Equal(t.Shape, []int{m.headDim / 2}) {
				return fmt.Errorf("the tensor %s is %s of shape %v, but must be F32 of shape [%d]: convert the model again", t.Name, t.Type.Name, t.Shape, m.headDim/2)
			}
			m.ropeDivisors = t
		case isMTP && name == "":
		case m.merged[module] != merge{}:
			if err := m.addMerged(t, m.merged[module]); err != nil {
				return err
			}
		case name == "":
			return fmt.Errorf("the tensor %q has no place in a %s model of %d layers: use a model without it", t.Name, m.family.modelType, m.layers)
		case strings.Contains(name, eachExpert):
			if err := m.addExperts(name, t); err != nil {
				return err
			}
		default:
			m.Tensors[name] = t
		}
		stored[t.Name] = t
	}
	return nil
}

// addExperts adds a tensor that holds all of a layer's experts, as one for each.
func (m *Model) addExperts(name string, t *Tensor) error {
	if isBias := strings.HasSuffix(name, ".bias"); len(t.Shape) != 3 && !isBias || t.Shape[0] != m.experts {
		return fmt.Errorf("the tensor %s has shape %v, but must be a matrix for each of %d experts: convert the model again", t.Name, t.Shape, m.experts)
	}
	size := t.Size / int64(m.experts)
	for i := range m.experts {
		own := *t
		own.Shape, own.Offset, own.Size = t.Shape[1:], t.Offset+int64(i)*size, size
		m.Tensors[strings.Replace(name, eachExpert, strconv.Itoa(i), 1)] = &own
	}
	return nil
}

// HeaderOnly reports whether the files hold no values.
func (m *Model) HeaderOnly() bool { return strings.HasSuffix(m.Paths[0], HeaderSuffix) }

// RopeDivisors returns what divides each rotary frequency, which is how GGUF stores Llama 3's scaling.
// It returns nil if there is none, or if the files hold no values.
func (m *Model) RopeDivisors() ([]float32, error) {
	t := m.ropeDivisors
	if t == nil || m.HeaderOnly() {
		return nil, nil
	}
	f, err := os.Open(m.Paths[t.Part])
	if err != nil {
		return nil, err
	}
	defer func() { _ = f.Close() }()
	divisors := make([]float32, t.Shape[0])
	if err := binary.Read(io.NewSectionReader(f, t.Offset, t.Size), binary.LittleEndian, divisors); err != nil {
		return nil, fmt.Errorf("%s: read the tensor %s: %w", f.Name(), t.Name, err)
	}
	for _, x := range divisors {
		if !(x >= 1e-6 && x <= math.MaxFloat32) {
			return nil, fmt.Errorf("%s: the tensor %s holds %v, but must be positive: convert the model again", f.Name(), t.Name, x)
		}
	}
	return divisors, nil
}
