package chat

import (
	"cmp"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/ardanlabs/jinja"

	"github.com/nearkv/nearkv/model/tokenizer"
	"github.com/nearkv/nearkv/server/answer"
)

// Message is one turn of a conversation. Fields after Content are optional.
type Message struct {
	Role, Content, Name string // Role is system, user, assistant or tool
	Reasoning           string // an assistant's, which the template gets as reasoning_content
	ToolCalls           []ToolCall
	ToolCallID          string // the call that a tool's message answers

	index int // in the conversation, for errors
}

// ToolCall is a call that the assistant made. The template gets Arguments
// parsed, with "" as {}, or as a string if it is not JSON.
type ToolCall struct{ ID, Name, Arguments string }

// Conversation is all that a template renders.
type Conversation struct {
	Messages  []Message
	Tools     [][]byte // each the JSON of {"type": "function", "function": {...}}
	Variables []byte   // chat_template_kwargs: a JSON object, or nil

	NoGenerationPrompt bool // do not open the assistant's turn
	ContinueFinal      bool // end inside the final message, which implies NoGenerationPrompt
}

var errDropsCalls = errors.New("has tool calls, which the model's chat template would drop: " +
	"start the server with a --chat-template that renders tool_calls")

// reserved are the names that Variables cannot set, besides our own functions.
var reserved = []string{
	"messages", "tools", "add_generation_prompt", "continue_final_message", "chat_template", "tokenize",
	"raise_exception", "strftime_now", "namespace", "range", "dict", "cycler", "joiner",
}

// variables returns c as the template sees it. Nothing is shared between
// renderings, because the engine lets a template change lists and dicts.
func (p *program) variables(c *Conversation) (map[string]jinja.Value, error) {
	vars := map[string]jinja.Value{
		"add_generation_prompt": jinja.NewBool(!c.NoGenerationPrompt && !c.ContinueFinal),
		"tools":                 jinja.None(),
		"documents":             jinja.None(),
	}
	var err error
	vars["messages"], err = p.messages(c)
	if err != nil {
		return nil, err
	}
	tools := make([]jinja.Value, len(c.Tools))
	for i, tool := range c.Tools {
		tools[i], err = parseObject(tool, tokenizer.Escape)
		if err != nil {
			return nil, fmt.Errorf("tools[%d] %w", i, err)
		}
		if p.format == answer.Harmony {
			describe(tools[i])
		}
		vars["tools"] = jinja.NewList(tools)
	}
	if err := setVariables(vars, defaultsFlag, p.defaults, p.markOwn); err != nil {
		return nil, err
	}
	err = setVariables(vars, "chat_template_kwargs", c.Variables, tokenizer.Escape)
	if err == nil && p.format == answer.Harmony {
		err = fitEffort(vars)
	}
	return vars, err
}

const defaultsFlag = "--default-chat-template-kwargs"

// CheckDefaults checks default variables, which are a JSON object or nil.
func CheckDefaults(variables []byte) error {
	return setVariables(map[string]jinja.Value{}, defaultsFlag, variables, tokenizer.Escape)
}

// setVariables copies a JSON object, which may be nil, into vars.
func setVariables(vars map[string]jinja.Value, origin string, object []byte, mark func(string) string) error {
	if len(object) == 0 {
		return nil
	}
	extra, err := parseObject(object, mark)
	if err != nil {
		return fmt.Errorf("%s %w", origin, err)
	}
	for _, name := range extra.AsDict().Keys {
		if slices.Contains(reserved, name) || strings.HasPrefix(name, ours) {
			return fmt.Errorf("%s cannot set %.60q, which the server provides: remove it", origin, name)
		}
		vars[name] = extra.AsDict().Data[name]
	}
	return nil
}

func (p *program) messages(c *Conversation) (jinja.Value, error) {
	if len(c.Messages) == 0 {
		return jinja.None(), errors.New("messages is empty: send at least one")
	}
	marked := make([]Message, len(c.Messages))
	for i, m := range c.Messages {
		if c.ContinueFinal && i == len(marked)-1 {
			m.Content += continueMark
		}
		m.index = i
		marked[i] = p.markMessage(m)
	}
	if p.format == answer.Mistral && !strings.Contains(p.source, "tool_call_id") && !c.ContinueFinal {
		orderResults(marked)
	}
	if p.format == answer.Harmony {
		marked = p.fitHarmony(marked)
	}
	var err error
	if p.format == answer.Gemma4 {
		marked, err = p.fitGemma4(marked)
	}
	if err != nil {
		return jinja.None(), err
	}
	list := make([]jinja.Value, len(marked))
	for i, m := range marked {
		list[i], err = p.message(m)
		if err != nil {
			return jinja.None(), fmt.Errorf("messages[%d] %w", m.index, err)
		}
	}
	return jinja.NewList(list), nil
}

// markMessage returns m with marked text in place of its strings, other than its calls'.
func (p *program) markMessage(m Message) Message {
	mark := tokenizer.Escape
	switch m.Role {
	case "assistant":
		mark = p.markAnswer
	case "system":
		mark = p.markSystem
	}
	m.Content, m.Reasoning = mark(m.Content), mark(m.Reasoning)
	m.Role = tokenizer.Escape(m.Role)
	m.Name = tokenizer.Escape(m.Name)
	m.ToolCallID = tokenizer.Escape(m.ToolCallID)
	return m
}

func (p *program) message(m Message) (jinja.Value, error) {
	message := jinja.NewDict()
	fields := message.AsDict()
	setText(fields, "thinking", m.Reasoning) // transformers adds this older name
	setText(fields, "role", m.Role)
	fields.Set("content", jinja.NewString(m.Content))
	if p.chunks && m.Reasoning != "" {
		fields.Set("content", jinja.NewList([]jinja.Value{chunk("thinking", m.Reasoning), chunk("text", m.Content)}))
	}
	setText(fields, "name", m.Name)
	setText(fields, "reasoning_content", m.Reasoning)
	setText(fields, "tool_call_id", p.callID(m.ToolCallID))
	if len(m.ToolCalls) == 0 {
		return message, nil
	}
	if !p.names["tool_calls"] && strings.Contains(p.source, graniteCalls) {
		fields.Set("content", jinja.NewString(m.Content+p.markOwn(graniteCalls)+tokenizer.Escape(callsAsList(m.ToolCalls))))
		return message, nil
	}
	if !p.names["tool_calls"] {
		return message, errDropsCalls
	}
	calls := make([]jinja.Value, len(m.ToolCalls))
	for i, call := range m.ToolCalls {
		arguments, err := parseArguments(call.Arguments)
		if err != nil {
			return message, fmt.Errorf("has a call of %.60q whose JSON %w", call.Name, err)
		}
		function := jinja.NewDict()
		function.AsDict().Set("name", jinja.NewString(tokenizer.Escape(call.Name)))
		function.AsDict().Set("arguments", arguments)
		calls[i] = jinja.NewDict()
		setText(calls[i].AsDict(), "id", p.callID(tokenizer.Escape(call.ID)))
		setText(calls[i].AsDict(), "type", "function")
		calls[i].AsDict().Set("function", function)
	}
	fields.Set("tool_calls", jinja.NewList(calls))
	return message, nil
}

// graniteCalls starts a Granite's calls. Its template teaches that, but shows only a message's content, so earlier calls go there.
const graniteCalls = "<|tool_call|>"

// callsAsList writes calls as Granite does.
func callsAsList(calls []ToolCall) string {
	items := make([]string, len(calls))
	for i, call := range calls {
		name, _ := json.Marshal(call.Name) // A string cannot fail.
		arguments := []byte(cmp.Or(call.Arguments, "{}"))
		if !json.Valid(arguments) {
			arguments, _ = json.Marshal(call.Arguments)
		}
		items[i] = fmt.Sprintf(`{"name": %s, "arguments": %s}`, name, arguments)
	}
	return "[" + strings.Join(items, ", ") + "]"
}

var plainName = regexp.MustCompile(`^[\w.-]+$`) // one that no template would escape

// checkCallsShown refuses a prompt that lacks the latest call's name. Some
// templates mention tool_calls, but render them only for messages unlike ours.
func checkCallsShown(messages []Message, prompt string) error {
	for i, m := range slices.Backward(messages) {
		if len(m.ToolCalls) == 0 {
			continue
		}
		if name := m.ToolCalls[0].Name; plainName.MatchString(name) && !strings.Contains(prompt, name) {
			return fmt.Errorf("messages[%d] %w", i, errDropsCalls)
		}
		break
	}
	return nil
}

func setText(fields *jinja.Dict, key, text string) {
	if text != "" {
		fields.Set(key, jinja.NewString(text))
	}
}

func parseArguments(text string) (jinja.Value, error) {
	if text == "" {
		return jinja.NewDict(), nil
	}
	if !json.Valid([]byte(text)) {
		return jinja.NewString(tokenizer.Escape(text)), nil
	}
	return parseJSON([]byte(text), tokenizer.Escape)
}

var mistralID = regexp.MustCompile(`^[0-9A-Za-z]{9}$`)

// callID returns id, or for Mistral's templates, which take only nine letters
// and digits, a hash of it. The same id must give the same prompt on every
// turn, or the prefix cache would miss.
func (p *program) callID(id string) string {
	if id == "" || p.format != answer.Mistral || mistralID.MatchString(id) {
		return id
	}
	const alphabet = "0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz"
	sum := sha256.Sum256([]byte(id))
	for i, b := range sum {
		sum[i] = alphabet[int(b)%len(alphabet)]
	}
	return string(sum[:9])
}
