package wrapper

import (
	"regexp"
	"strings"
)

var (
	besideText = regexp.MustCompile(`^(model\.)?(language_model\.)*(vision_tower|vision_embedder|multi_modal_projector|audio_tower|embed_vision|embed_audio|visual|mtp)\.`)
	inMTP      = regexp.MustCompile(`^(model\.)?(language_model\.)*mtp\.`)
	// Wrappers are published with language_model.model or model.language_model. transformers 5 holds the second, and may save both at once.
	// Some of its versions save a Qwen3.5 with language_model three times over, and with the vision model inside it.
	inWrapper = regexp.MustCompile(`^(model\.)?(language_model\.)+(model\.)?`)
)

// Quantisers that take Gemma 4's experts apart may save them under vLLM's name for the module.
const experts, expertsInVLLM = ".experts.", ".moe.experts."

// IsText is false for the tensors of a wrapper's other models, such as its vision tower, or the head that drafts further tokens.
func IsText(tensor string) bool { return !besideText.MatchString(tensor) }

// IsMTP is true for the tensors of that head.
func IsMTP(tensor string) bool { return inMTP.MatchString(tensor) }

// TextName returns the name that a tensor has without a wrapper.
func TextName(tensor string) string {
	tensor = strings.Replace(tensor, expertsInVLLM, experts, 1)
	if IsMTP(tensor) {
		return inMTP.ReplaceAllString(tensor, "mtp.")
	}
	prefix := inWrapper.FindString(tensor)
	switch rest := tensor[len(prefix):]; {
	case prefix == "":
		return tensor
	case strings.HasPrefix(rest, "lm_head."):
		return rest
	default:
		return "model." + rest
	}
}

// Names returns what a wrapper's configuration may call one of its text model's modules.
func Names(module string) []string {
	inner := strings.Replace(module, "model.", "model.language_model.", 1)
	names := []string{module, "language_model." + module, inner}
	if strings.Contains(module, experts) {
		names = append(names, strings.Replace(inner, experts, expertsInVLLM, 1))
	}
	return names
}
