package wire

import (
	"bytes"
	"reflect"
	"slices"
	"testing"

	"google.golang.org/grpc/mem"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"
	"pgregory.net/rapid"

	"github.com/nearkv/nearkv/internal/step"
	pb "github.com/nearkv/nearkv/proto/nearkv/worker/v1"
)

func TestEncodeGivesProtobufsBytes(t *testing.T) {
	for _, size := range []int{0, 1, 120, 127, 128, 16380, 1 << 21} {
		data := bytes.Repeat([]byte{7}, size)
		want, err := proto.Marshal(&pb.LeaseRequest{Epoch: 9, Request: &pb.LeaseRequest_WritePages{
			WritePages: &pb.WritePages{Layer: 3, Pages: []uint32{1, 300}, Data: data},
		}})
		if err != nil {
			t.Fatal(err)
		}
		got := Encode(&pb.LeaseRequest{Epoch: 9}, KindWritePages, &pb.ReadPages{Layer: 3, Pages: []uint32{1, 300}}, mem.SliceBuffer(data))
		if !bytes.Equal(mem.BufferSlice(got).Materialize(), want) {
			t.Errorf("a tensor of %d bytes is encoded differently", size)
		}
		if size > 0 && &got[1].ReadOnlyData()[0] != &data[0] {
			t.Error("the tensor was copied")
		}
	}
}

// Fields in any order, repeated, unknown or cut short, in frames of any size.
func TestDecodeAgreesWithProtobuf(t *testing.T) {
	fields := func(t *rapid.T, numbers []protowire.Number, value *rapid.Generator[[]byte]) (b []byte) {
		for _, number := range rapid.SliceOfN(rapid.SampledFrom(numbers), 0, 3).Draw(t, "fields") {
			if number == 1 {
				b = protowire.AppendVarint(protowire.AppendTag(b, number, protowire.VarintType), rapid.Uint64().Draw(t, "varint"))
			} else {
				b = protowire.AppendBytes(protowire.AppendTag(b, number, protowire.BytesType), value.Draw(t, "value"))
			}
		}
		return b
	}
	body := rapid.Custom(func(t *rapid.T) []byte {
		return fields(t, []protowire.Number{tensorField, 1, 2, 20}, rapid.Map(rapid.IntRange(0, 300), func(n int) []byte { return bytes.Repeat([]byte{byte(n % 128)}, n) }))
	})
	rapid.Check(t, func(t *rapid.T) {
		data := fields(t, []protowire.Number{KindAttend, KindWritePages, KindReadPages, 1, 20}, body)
		data = data[:max(0, len(data)-rapid.SampledFrom([]int{0, 0, 0, 1, 5}).Draw(t, "cut"))]
		var frames mem.BufferSlice
		for frame := range slices.Chunk(data, rapid.IntRange(1, 100).Draw(t, "frame")) {
			frames = append(frames, mem.SliceBuffer(frame))
		}
		var got, want pb.LeaseRequest
		var tensor []byte
		in := WithTensor(&got, func(size int) ([]byte, error) {
			tensor = make([]byte, size)
			return tensor, nil
		})
		err, wantErr := in.decode(frames), proto.Unmarshal(data, &want)
		if m := got.GetAttend(); m != nil {
			m.Qkv = tensor
		} else if m := got.GetWritePages(); m != nil {
			m.Data = tensor
		}
		if (err == nil) != (wantErr == nil) || err == nil && !proto.Equal(&got, &want) {
			t.Fatalf("got %v, %v; want %v, %v", &got, err, &want, wantErr)
		}
	})
}

func TestOpenCarriesTheWholeLayout(t *testing.T) {
	for _, bfloat16 := range []bool{false, true} {
		full := step.Shape{Heads: 6, KVHeads: 2, HeadDim: 32, Format: step.KVInt8, BFloat16: bfloat16}
		windowed := step.Shape{Heads: 4, KVHeads: 1, HeadDim: 16, Window: 70, Scale: 0.3, Format: step.KVInt8, BFloat16: bfloat16}
		want, err := step.LayoutOf([]step.Group{{Shape: full, Layers: []int{1, 3}}, {Shape: windowed, Layers: []int{4, 0, 2}, Readers: 1}}, 2)
		if err != nil {
			t.Fatal(err)
		}
		if got, err := DecodeOpen(EncodeOpen(&step.Lease{Layout: want, MaxRows: 1})); err != nil || !reflect.DeepEqual(got, want) {
			t.Errorf("%+v arrived as %+v: %v", want, got, err)
		}
	}
}

// The codec measures only long requests, which a fuzzer seldom makes.
func TestMeasuringTakesAnyBytes(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		tags := rapid.SampledFrom([]byte{0, 1, 2, 4, 0x0a, 0x1a, 0x22, 0x80, 0xff})
		if err := measureRequest(rapid.SliceOf(tags).Draw(t, "request")); err != nil {
			t.Fatal(err)
		}
	})
}
