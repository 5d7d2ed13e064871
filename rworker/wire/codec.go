package wire

import (
	"encoding/binary"
	"fmt"
	"math/bits"
	"slices"
	"sync"

	"google.golang.org/grpc/mem"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"

	workerv1 "github.com/nearkv/nearkv/proto/nearkv/worker/v1"
)

// tensorField is the number of the tensor in every message that has one.
const tensorField = 15

// Codec is the ordinary protobuf encoding. Beside generated messages it takes
// Outgoing and *Incoming, whose tensors stay out of protobuf's hands: one is sent
// from where it lies, and received by one copy to where it belongs.
type Codec struct{}

// Outgoing is a message that is encoded already.
type Outgoing mem.BufferSlice

// Incoming receives a message without its tensor.
type Incoming struct {
	message  proto.Message
	carriers []Kind                         // the message's fields that have a tensor
	place    func(size int) ([]byte, error) // where the tensor goes, even an empty one; message is set by then
	most     int                            // bytes of the message without its tensor
	size     int                            // of the last message, with it
	head     []byte
	reader   mem.Reader
}

// WithTensor receives a LeaseRequest or a LeaseResponse. place returns where its tensor goes.
func WithTensor(message proto.Message, place func(size int) ([]byte, error)) *Incoming {
	in := &Incoming{message: message, carriers: []Kind{KindAttend, KindWritePages}, place: place, most: MaxTableBytes}
	if _, ok := message.(*workerv1.LeaseResponse); ok {
		in.carriers = []Kind{KindAttend, KindReadPages, KindReadWeights}
	}
	return in
}

// WithoutTensor receives a message of at most MaxSmallBytes.
func WithoutTensor(message proto.Message) *Incoming {
	return &Incoming{message: message, most: MaxSmallBytes, place: func(int) ([]byte, error) { return nil, nil }}
}

// Size returns the bytes of the last message, with its tensor.
func (in *Incoming) Size() int { return in.size }

func (Codec) Name() string { return "proto" }

func (Codec) Marshal(v any) (mem.BufferSlice, error) {
	if encoded, ok := v.(Outgoing); ok {
		return mem.BufferSlice(encoded), nil
	}
	data, err := proto.Marshal(v.(proto.Message))
	return mem.BufferSlice{mem.SliceBuffer(data)}, err
}

func (Codec) Unmarshal(data mem.BufferSlice, v any) error {
	if in, ok := v.(*Incoming); ok {
		return in.decode(data)
	}
	if data.Len() > MaxSmallBytes {
		return errHeadBytes(data.Len(), MaxSmallBytes)
	}
	return proto.Unmarshal(data.Materialize(), v.(proto.Message))
}

func errHeadBytes(size, most int) error {
	return fmt.Errorf("a message of %d bytes, not counting a tensor that ends it: it takes at most %d", size, most)
}

func unmarshal(encoded []byte, message proto.Message) error {
	// A short request cannot pass a limit: a query or a span takes two bytes.
	if _, ok := message.(*workerv1.LeaseRequest); ok && len(encoded) > 2*MaxTableParts {
		if err := measureRequest(encoded); err != nil {
			return err
		}
	}
	return proto.Unmarshal(encoded, message)
}

// Encode returns the bytes that protobuf would give for envelope, with body in
// the given field, and the tensor in body. It takes over the tensor, and keeps neither message.
func Encode(envelope proto.Message, field Kind, body proto.Message, tensor mem.Buffer) Outgoing {
	size := proto.Size(body)
	head := Buffers.Get(proto.Size(envelope) + size + 4*binary.MaxVarintLen64)
	if tensor.Len() > 0 {
		size += protowire.SizeTag(tensorField) + protowire.SizeBytes(tensor.Len())
	}
	// Marshalling fails only on strings that are not UTF-8, and these messages have no strings.
	options := proto.MarshalOptions{UseCachedSize: true}
	b, _ := options.MarshalAppend((*head)[:0], envelope)
	b = protowire.AppendVarint(protowire.AppendTag(b, field, protowire.BytesType), uint64(size))
	b, _ = options.MarshalAppend(b, body)
	if tensor.Len() > 0 {
		b = protowire.AppendVarint(protowire.AppendTag(b, tensorField, protowire.BytesType), uint64(tensor.Len()))
	}
	*head = b
	return Outgoing{mem.NewBuffer(head, Buffers), tensor}
}

func (in *Incoming) decode(data mem.BufferSlice) error {
	total := data.Len()
	in.size = total
	in.reader.Reset(data)
	defer func() { _ = in.reader.Close() }() // never fails
	outer, inner := in.lastField(total), field{}
	if slices.Contains(in.carriers, outer.number) {
		inner = in.lastField(total)
	}
	if inner.number != tensorField {
		return in.decodeWhole(data, total)
	}
	if inner.tag > in.most {
		return errHeadBytes(inner.tag, in.most)
	}
	// Cut the tensor off, and shorten the field around it. A varint may be padded, so its width stays.
	in.head = Resize(in.head, inner.tag)
	data.CopyTo(in.head)
	for i, size := outer.length, inner.tag-outer.value; i < outer.value; i, size = i+1, size>>7 {
		in.head[i] = in.head[i]&0x80 | byte(size&0x7f)
	}
	if err := unmarshal(in.head, in.message); err != nil {
		return err
	}
	tensor, err := in.place(total - inner.value)
	if err == nil && len(tensor) > 0 {
		_, err = in.reader.Read(tensor)
	}
	return err
}

// decodeWhole takes a message that does not end in a tensor. Protobuf allows its fields in any order.
func (in *Incoming) decodeWhole(data mem.BufferSlice, total int) error {
	if total > in.most {
		return errHeadBytes(total, in.most)
	}
	in.head = Resize(in.head, total)
	data.CopyTo(in.head)
	if err := unmarshal(in.head, in.message); err != nil {
		return err
	}
	var tensors [3][]byte // at most one is set
	switch m := in.message.(type) {
	case *workerv1.LeaseRequest:
		tensors = [3][]byte{m.GetAttend().GetQkv(), m.GetWritePages().GetData()}
	case *workerv1.LeaseResponse:
		tensors = [3][]byte{m.GetAttended().GetPartials(), m.GetPagesRead().GetData(), m.GetWeightsRead().GetWeights()}
	}
	tensor, err := in.place(len(tensors[0]) + len(tensors[1]) + len(tensors[2]))
	for _, t := range tensors {
		copy(tensor, t)
	}
	return err
}

// field locates the parts of a length-delimited field in a message.
type field struct {
	number             protowire.Number
	tag, length, value int
}

// lastField moves the reader to the value of the length-delimited field that
// ends the message. It returns the zero field if there is none, and leaves it to
// protobuf to say what may be wrong.
func (in *Incoming) lastField(total int) field {
	r := &in.reader
	for {
		f := field{tag: total - r.Remaining()}
		tag, err := binary.ReadUvarint(r)
		number, wireType := protowire.DecodeTag(tag)
		f.number, f.length = number, total-r.Remaining()
		var skip uint64
		switch {
		case err != nil:
		case wireType == protowire.VarintType:
			_, err = binary.ReadUvarint(r)
		case wireType == protowire.Fixed64Type:
			skip = 8
		case wireType == protowire.BytesType:
			skip, err = binary.ReadUvarint(r)
			if err == nil && skip == uint64(r.Remaining()) {
				f.value = total - r.Remaining()
				return f
			}
		default:
			return field{}
		}
		if err != nil || skip > uint64(r.Remaining()) {
			return field{}
		}
		_, _ = r.Discard(int(skip)) // that much remains
	}
}

// Buffers holds frames and tensors for reuse.
var Buffers = new(pool)

// pool has a size for every doubling, and clears nothing. gRPC's own has no size
// between 32 KiB and 1 MiB, where a decode step's tensors lie, and clears every buffer.
type pool struct{ sizes [bits.UintSize]sync.Pool }

// minBufferBytes is above the size that gRPC leaves to the garbage collector.
const minBufferBytes = 2 << 10

// Get returns a buffer of which the caller must overwrite every byte.
func (p *pool) Get(size int) *[]byte {
	class := bits.Len(uint(max(size, minBufferBytes) - 1))
	buffer, ok := p.sizes[class].Get().(*[]byte)
	if !ok {
		buffer = new(make([]byte, 1<<class))
	}
	*buffer = (*buffer)[:size]
	return buffer
}

func (p *pool) Put(buffer *[]byte) {
	if cap(*buffer) >= minBufferBytes {
		p.sizes[bits.Len(uint(cap(*buffer)))-1].Put(buffer)
	}
}
