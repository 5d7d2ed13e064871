package step

import "fmt"

// Token is an index into the model's vocabulary.
type Token = int32

// MaxTopLogprobs bounds Sampling.TopLogprobs.
const MaxTopLogprobs = 20

// Request asks an engine to continue a prompt. The engine copies Prompt.
type Request struct {
	Prompt    []Token
	MaxTokens int // 0 generates until the context is full
	IgnoreEOS bool
	Sampling  Sampling
	Sink      Sink

	CacheSalt string // only requests with the same salt share KV
	// ToolCalls are the tokens that open a tool call. After an answer with
	// one, the conversation's next turn is likely to come soon.
	ToolCalls []Token

	Priority int  // lower starts sooner, and is preempted later
	Flex     bool // the latency target does not apply to it
	Guide    Guide

	// These may be nil. They are called as the sink's methods are.
	Admitted func() // once, when the request first leaves the queue
	// Score receives each token of the prompt but the first, in order, with its log-probability
	// and the ScoreTop most likely tokens. The prefix cache holds no logits, so it is not read.
	Score    func(sample *Sample)
	ScoreTop int32
}

// Guide changes a request's sampling from token to token. It is called as the sink's methods are.
type Guide interface {
	// Steer sets Edits and Allowed for the next token, and leaves them unchanged until the sink has that
	// token. While it is not ready, the sequence sits steps out. An error fails the request.
	Steer(sampling *Sampling) (ready bool, err error)
	// SteerDraft sets Edits and Allowed for the token that follows a draft, as Steer would once the sink had the draft's tokens.
	// It reports false if the guide forbids the draft's last token, if that would end the answer, or if it cannot tell at once.
	//
	// It is called once Steer is ready, with a copy of the request's sampling and with draft[:1], draft[:2] and so on,
	// while it reports true. A call with an earlier length starts over from there. What it sets is unchanged until
	// the next Emit, or the next call with that length or less. It does not change what Steer has set.
	SteerDraft(draft []Token, sampling *Sampling) (ok bool)
}

// Sampling says how to draw a token from a row of logits. The draw depends on
// Seed and the token's position only, so preemption does not disturb it.
type Sampling struct {
	Temperature float32 // 0 takes the most likely token
	MinP        float32 // in [0, 1]: the least probability, over the highest. It applies before TopK and TopP
	TopK        int32   // 0 keeps every token
	TopP        float32 // in (0, 1]; 1 keeps every token
	Seed        uint64
	Logprobs    bool  // fill Sample.Logprob
	TopLogprobs int32 // with Logprobs, the number of entries to fill in Sample.Top

	// Edits and then Allowed apply to the logits before the temperature does.
	Edits   []Edit   // at most one for each token
	Allowed []uint32 // bit t%32 of word t/32 lets token t be drawn; nil allows every token
}

// Edit changes one token's logit. A positive logit is divided by Penalty and a
// negative one multiplied, as a repetition penalty asks. Bias is then added: it is
// the sum of the token's logit bias and its presence and frequency penalties.
type Edit struct {
	Token         Token
	Penalty, Bias float32
}

// Choice is a token with its log-probability under the model, before
// anything in Sampling applies.
type Choice struct {
	Token   Token
	Logprob float32
}

// Sample is one drawn token.
type Sample struct {
	Choice
	Cached    int32 // on a request's first sample, the tokens of its prompt that came from the prefix cache
	Offloaded bool  // its sequence has KV on a worker
	NonFinite bool  // the logits held NaN or infinity, or no token was allowed, so nothing was drawn
	More      bool  // it confirms a draft's token, so the same step's next token follows at once, unless the request ends

	// These come last, since most steps read only the above.
	TopCount int32
	Top      [MaxTopLogprobs]Choice // most likely first
}

// Sink receives a request's output. Its methods run on the engine's loop: they
// must not block or call the engine.
type Sink interface {
	// Emit receives each token in order. The sample is valid only during the
	// call. eos marks an end-of-sequence token that ends the request: it counts
	// as generated, but is not part of the text. Returning true ends the
	// request with FinishStop.
	Emit(sample *Sample, eos bool) (stop bool)
	// Finish is called exactly once for every accepted request, last. err is
	// set only with FinishError.
	Finish(reason Finish, err error)
}

// Finish says why a request ended.
type Finish uint8

// The ways in which a request ends.
const (
	FinishStop      Finish = iota // an end-of-sequence token, or the sink asked
	FinishLength                  // MaxTokens, or the context is full
	FinishCancelled               // the caller went away
	FinishError
)

func (f Finish) String() string {
	return [...]string{"stop", "length", "cancelled", "error"}[f]
}

// Refusal is the class of a RefusedError.
type Refusal uint8

// The reasons for which an engine refuses a request.
const (
	RefusedInvalid     Refusal = iota // the request is malformed
	RefusedTooLong                    // it can never fit the context or the KV pools
	RefusedBusy                       // the queue is full; a later try may succeed
	RefusedUnavailable                // the engine has stopped
)

// RefusedError reports a request that an engine did not accept.
type RefusedError struct {
	Kind          Refusal
	Message       string
	Field         string // of the request, if one is at fault
	Tokens, Limit int    // with RefusedTooLong: what the request needs, and what there is
}

func (e *RefusedError) Error() string { return e.Message }

// Refuse returns a RefusedError with a formatted message.
func Refuse(kind Refusal, format string, args ...any) error {
	return &RefusedError{Kind: kind, Message: fmt.Sprintf(format, args...)}
}

// RefuseField refuses the value of a request's field. The message continues a sentence that starts with its name.
func RefuseField(field, format string, args ...any) error {
	return &RefusedError{Kind: RefusedInvalid, Field: field, Message: field + " " + fmt.Sprintf(format, args...)}
}
