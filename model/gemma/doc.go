// Package gemma is Google's Gemma 3 and Gemma 4. Both have a norm after attention and after the MLP as well as
// before them, GeGLU, and five windowed layers to each global one, with a rotary embedding for each kind.
// Gemma 4 adds a norm of the values, a factor after each layer, and larger heads in the global layers, whose
// values may be made from their keys. It may have experts beside each MLP. E2B and E4B give each
// layer an embedding of its own, and their last layers attend to the KV of earlier ones.
//
// Activations pass the range of float16. The residual stream and every product's sums are float32 on any
// device, and device.GeGLU and Assign cover the operands that no norm bounds.
//
// A key's default is that of the family's configuration class in transformers.
//
// It is not part of the stable API, and may change.
package gemma
