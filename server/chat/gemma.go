package chat

import (
	"fmt"
	"strings"
)

// fitGemma4 keeps what the model said before a call in its place. Left alone, the template shows it after the
// call's result, and ends the turn there. Only its newer revisions can join two messages in one turn.
func (p *program) fitGemma4(messages []Message) (out []Message, err error) {
	called := false // the latest message that is no result has calls
	for _, m := range messages {
		if m.Role == "tool" && !called {
			return nil, fmt.Errorf("messages[%d] is a tool's result that follows no call, which the model's chat template would drop: "+
				"put the assistant's message with the call before it", m.index)
		}
		called = m.Role == "tool" || len(m.ToolCalls) > 0
		if len(m.ToolCalls) > 0 && m.Content != "" && p.names["continues_into_next"] {
			said := m
			said.ToolCalls, m.Content, m.Reasoning = nil, "", ""
			out = append(out, said)
		}
		out = append(out, m)
	}
	return out, nil
}

// reopenGemma4 starts the model's turn where an older revision has ended one, and opened none.
func (p *program) reopenGemma4(prompt string) string {
	if strings.HasSuffix(prompt, p.markOwn("<turn|>\n")) {
		return prompt + p.markOwn("<|turn>model\n")
	}
	return prompt
}
