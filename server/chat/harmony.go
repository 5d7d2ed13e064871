package chat

import (
	"fmt"

	"github.com/ardanlabs/jinja"

	"github.com/nearkv/nearkv/model/tokenizer"
)

// fitHarmony rewrites marked messages so that gpt-oss's template shows them all. Left alone, it drops every system
// message but the first and every call but a message's first, and names each result after the latest call.
func (p *program) fitHarmony(messages []Message) (out []Message) {
	for len(messages) > 0 {
		m := messages[0]
		messages = messages[1:]
		switch {
		case m.Role == "system" && len(out) == 1 && out[0].Role == "system":
			out[0].Content += "\n\n" + m.Content
		case m.Role == "system" && len(out) > 0:
			m.Role = "user"
			out = append(out, m)
		case len(m.ToolCalls) > 0:
			n := 0
			for n < len(messages) && messages[n].Role == "tool" {
				n++
			}
			out = append(out, pairCalls(p.withPreamble(m), messages[:n])...)
			messages = messages[n:]
		default:
			out = append(out, m)
		}
	}
	return out
}

// withPreamble puts what the model said before a call after its reasoning, as it wrote it. The template refuses to be given both.
func (p *program) withPreamble(m Message) Message {
	if m.Content != "" && m.Reasoning != "" {
		m.Reasoning += p.markOwn("<|end|><|start|>assistant<|channel|>commentary<|message|>") + m.Content
		m.Content = ""
	}
	return m
}

// pairCalls gives each of a message's calls a message of its own, which its result follows.
// Results that have no call's id answer the remaining calls in order.
func pairCalls(m Message, results []Message) (out []Message) {
	calls := m.ToolCalls
	unanswered := map[string][]int{}
	for i, call := range calls {
		id := tokenizer.Escape(call.ID)
		unanswered[id] = append(unanswered[id], i)
	}
	answers, others := make([][]Message, len(calls)), []Message{}
	for _, result := range results {
		if open := unanswered[result.ToolCallID]; len(open) > 0 {
			answers[open[0]], unanswered[result.ToolCallID] = []Message{result}, open[1:]
		} else {
			others = append(others, result)
		}
	}
	for i := range calls {
		if answers[i] == nil && len(others) > 0 {
			answers[i], others = others[:1], others[1:]
		}
		m.ToolCalls = calls[i : i+1]
		out = append(append(out, m), answers[i]...)
		m.Content, m.Reasoning = "", ""
	}
	return append(out, others...)
}

// describe gives a tool without a description an empty one, since gpt-oss's template fails on it.
func describe(tool jinja.Value) {
	function, ok := tool.AsDict().Data["function"]
	if !ok || !function.IsDict() {
		return
	}
	if text, ok := function.AsDict().Data["description"]; !ok || !text.IsString() {
		function.AsDict().Set("description", jinja.NewString(""))
	}
}

// efforts has the nearest of gpt-oss's three efforts for each that an API has.
var efforts = map[string]string{
	"none": "low", "minimal": "low", "low": "low", "medium": "medium", "high": "high", "xhigh": "high", "max": "high",
}

// fitEffort gives reasoning_effort a value that gpt-oss was taught, since its template would show any.
// The model always reasons, so the least effort stands for none.
func fitEffort(vars map[string]jinja.Value) error {
	asked, given := vars["reasoning_effort"]
	if !given || asked.IsNone() {
		asked = jinja.NewString("medium")
		if thinks, ok := vars["enable_thinking"]; ok && str(thinks) == "False" {
			asked = jinja.NewString("none")
		}
	}
	effort, ok := efforts[str(asked)]
	if !ok {
		return fmt.Errorf("the reasoning effort is %.40q, which this model does not have: use low, medium or high", str(asked))
	}
	vars["reasoning_effort"] = jinja.NewString(effort)
	return nil
}
