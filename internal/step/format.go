package step

import (
	"fmt"

	"github.com/nearkv/nearkv/internal/half"
)

// KVFormat is how pages are stored.
type KVFormat uint8

// The formats. Package kernels defines the layout of int8.
const (
	KVFloat16 KVFormat = iota
	KVInt8
	KVE4M3
	KVE5M2
)

func (f KVFormat) String() string { return [...]string{"float16", "int8", "fp8_e4m3", "fp8_e5m2"}[f] }

// Float8 returns the numbers of an FP8 format, and nil for any other.
func (f KVFormat) Float8() *half.Float8 {
	return [...]*half.Float8{KVE4M3: half.E4M3, KVE5M2: half.E5M2}[f]
}

// OnDevice returns the format that the device stores, and in which pages travel, when workers store this one.
func (f KVFormat) OnDevice() KVFormat {
	if f == KVInt8 {
		return KVFloat16
	}
	return f
}

// OnDevice returns the layout that the device has, and in which pages travel, when workers have this one.
func (l *Layout) OnDevice() *Layout { return l.Sparse(0).As(l.Format().OnDevice()) }

// KVScales are what one layer's keys and values are divided by before they are rounded to FP8.
type KVScales struct {
	Key, Value []float32 // [KV head]
}

// ParseKVFormat reads the flag --kv-cache-dtype.
func ParseKVFormat(name string) (KVFormat, error) {
	switch name {
	case "", "auto", KVFloat16.String():
		return KVFloat16, nil
	case KVInt8.String():
		return KVInt8, nil
	case "fp8", KVE4M3.String():
		return KVE4M3, nil
	case KVE5M2.String():
		return KVE5M2, nil
	case "bfloat16":
		return 0, fmt.Errorf("--kv-cache-dtype %q is not available, since 16-bit KV is float16 with every --dtype: use auto", name)
	}
	return 0, fmt.Errorf("--kv-cache-dtype %q is not available: use one of auto, float16, fp8, fp8_e4m3, fp8_e5m2, int8", name)
}

// As returns the shape in another format.
func (s Shape) As(format KVFormat) *Shape {
	s.Format = format
	return &s
}

// int8BlockElems counts a 32-bit scale for each key channel, the keys in pairs
// of channels, a 16-bit scale for each token's values, and the values.
func (s *Shape) int8BlockElems() int {
	return 2*s.HeadDim + (s.HeadDim+1)/2*PageTokens + PageTokens + PageTokens/2*s.HeadDim
}

// Pad repeats the first token of one layer of an fp16 page over all but the given
// number of tokens. An int8 worker fits its scales to a whole page, and would
// otherwise fit them to what the page's last owner left there.
func (s *Shape) Pad(page []uint16, tokens int) {
	dim := s.HeadDim
	for head := range s.KVHeads {
		block := page[head*2*PageTokens*dim:]
		for d := range dim {
			channel := block[d*PageTokens:][:PageTokens]
			for token := tokens; token < PageTokens; token++ {
				channel[token] = channel[0]
			}
		}
		values := block[PageTokens*dim:]
		for token := tokens; token < PageTokens; token++ {
			copy(values[token*dim:], values[:dim])
		}
	}
}
