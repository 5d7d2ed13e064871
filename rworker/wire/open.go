package wire

import (
	"errors"
	"fmt"
	"slices"

	"github.com/nearkv/nearkv/internal/step"
	workerv1 "github.com/nearkv/nearkv/proto/nearkv/worker/v1"
)

// KVFormats has the contract's name for each step.KVFormat.
var KVFormats = []workerv1.KvFormat{
	step.KVFloat16: workerv1.KvFormat_KV_FORMAT_UNSPECIFIED,
	step.KVInt8:    workerv1.KvFormat_KV_FORMAT_INT8,
	step.KVE4M3:    workerv1.KvFormat_KV_FORMAT_FP8_E4M3,
	step.KVE5M2:    workerv1.KvFormat_KV_FORMAT_FP8_E5M2,
}

// EncodeOpen returns the first request of a lease.
func EncodeOpen(lease *step.Lease) *workerv1.Open {
	open := &workerv1.Open{
		Version: Version, PageTokens: step.PageTokens, MaxRows: uint32(lease.MaxRows), SharedMemory: !lease.NoSharedMemory,
		Planes: uint32(lease.Layout.Planes), KvFormat: KVFormats[lease.Layout.Format()], Bfloat16: lease.Layout.Shape(0).BFloat16,
		SparseTokens: uint32(lease.Layout.SparseTokens()),
	}
	for _, g := range lease.Layout.Groups {
		group := &workerv1.Group{
			Heads: uint32(g.Heads), KvHeads: uint32(g.KVHeads), HeadDim: uint32(g.HeadDim), Window: uint32(min(g.Window, MaxPosition)), Scale: g.Scale,
			Readers: uint32(g.Readers),
		}
		for _, layer := range g.Layers {
			group.Layers = append(group.Layers, uint32(layer))
		}
		open.Groups = append(open.Groups, group)
	}
	return open
}

// DecodeOpen checks the first request of a lease, and returns the model's layout.
func DecodeOpen(open *workerv1.Open) (*step.Layout, error) {
	if open == nil {
		return nil, errors.New("the first request of a lease must be an Open")
	}
	if open.Version != Version { // first, since the other fields may mean something else
		return nil, VersionError{Scheduler: open.Version, Worker: Version}
	}
	switch {
	case open.PageTokens != step.PageTokens:
		return nil, fmt.Errorf("pages of %d tokens: this worker's have %d", open.PageTokens, step.PageTokens)
	case !slices.Contains(KVFormats, open.KvFormat):
		return nil, fmt.Errorf("this worker does not know KV format %d: upgrade it, or change --kv-cache-dtype", open.KvFormat)
	}
	if err := step.CheckSparseTokens(int(open.SparseTokens)); err != nil {
		return nil, err
	}
	var groups []step.Group
	for _, g := range open.Groups {
		group := step.Group{Readers: int(g.GetReaders()), Shape: step.Shape{
			Heads: int(g.GetHeads()), KVHeads: int(g.GetKvHeads()), HeadDim: int(g.GetHeadDim()), Window: int(g.GetWindow()), Scale: g.GetScale(),
			Format: step.KVFormat(slices.Index(KVFormats, open.KvFormat)), BFloat16: open.Bfloat16,
		}}
		for _, layer := range g.GetLayers() {
			group.Layers = append(group.Layers, int(layer))
		}
		groups = append(groups, group)
	}
	layout, err := step.LayoutOf(groups, int(open.Planes))
	if err != nil {
		return nil, err
	}
	cols := max(layout.Max((*step.Shape).QKVCols), layout.Max((*step.Shape).PartialCols))
	if limit := MaxTensorBytes / 4 / cols; open.MaxRows < 1 || int(open.MaxRows) > limit {
		return nil, fmt.Errorf("steps of %d rows: a message holds 1 to %d rows of this model, so lower --max-num-batched-tokens", open.MaxRows, limit)
	}
	return layout.Sparse(int(open.SparseTokens)), nil
}
