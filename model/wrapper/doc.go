// Package wrapper knows the names of tensors and files in a checkpoint that joins a text model to
// a vision or audio model. Only the text model is downloaded and loaded.
//
// It is not part of the stable API, and may change.
package wrapper
