package openai

import (
	"bytes"
	"context"
	"crypto/rand"
	"net/http"
	"time"

	"github.com/nearkv/nearkv/server/core"
	"github.com/nearkv/nearkv/server/dialect"
	"github.com/nearkv/nearkv/server/web"
)

// API holds the dialect's handlers.
type API struct {
	*dialect.Service
	Started time.Time
}

// route is what differs between completions and chat completions.
type route struct {
	idPrefix, object, chunkObject string
	// parse reads the fields that only this route has.
	parse func(body web.Object, r *request)
	// fill puts a part into its choice of a response.
	fill func(c *call, part *core.Part, choice *choice, out *response)
}

// call is an accepted request.
type call struct {
	*request
	route  *route
	model  *core.Model
	output *core.Stream
	header response           // the fields that every chunk repeats
	calls  map[int]int        // [choice]: the tool calls that it has begun
	echoed completionLogprobs // of the prompt of the latest answer to begin
}

// Completions serves POST /v1/completions.
func (a *API) Completions(w http.ResponseWriter, r *http.Request) { a.generate(w, r, &completions) }

// Chat serves POST /v1/chat/completions.
func (a *API) Chat(w http.ResponseWriter, r *http.Request) { a.generate(w, r, &chatCompletions) }

func (a *API) generate(w http.ResponseWriter, r *http.Request, route *route) {
	ctx, cancel := context.WithCancel(r.Context())
	defer cancel()
	c := &call{request: &request{Request: a.Model.NewRequest()}, route: route, model: a.Model, calls: map[int]int{}}
	id := route.idPrefix + rand.Text()
	err := a.Read(w, r, func(body web.Object) { c.parse(body, route) })
	if err == nil {
		c.output, err = a.Start(ctx, id, c.Request)
	}
	if err != nil {
		a.Fail(w, err)
		return
	}
	c.returnIDs = c.returnIDs || !a.Model.HasTokenizer()
	c.header = response{ID: id, Object: route.object, Created: time.Now().Unix(), Model: a.Name()}
	if c.Flex {
		c.header.ServiceTier = "flex"
	}
	if c.stream {
		c.header.Object = route.chunkObject
		a.Lost(c.header.ID, a.sendChunks(ctx, w, c))
		return
	}
	parts, err := c.output.Collect(ctx)
	if err != nil {
		a.Fail(w, err)
		return
	}
	c.reply(w, parts)
}

// reply sends a whole response. Each of several choices may repeat the prompt with
// its scores, so they are encoded one at a time.
func (c *call) reply(w http.ResponseWriter, parts []core.Part) {
	out := c.response(parts[0])
	out.Usage = c.usage()
	if len(parts) == 1 {
		web.Reply(w, http.StatusOK, out)
		return
	}
	first := out.Choices[0]
	out.Choices = nil
	long := newLongReply(w)
	long.write(bytes.TrimSuffix(web.Marshal(out), []byte("}")))
	long.write([]byte(`,"choices":[`))
	long.write(web.Marshal(first))
	for i := 1; i < len(parts) && long.err == nil; i++ {
		long.write([]byte(","))
		long.write(web.Marshal(c.response(parts[i]).Choices[0]))
	}
	long.end("]}")
}

// sendChunks streams a call's output. It returns an error only if the client
// cannot be written to; the request's own failure goes into the stream.
func (a *API) sendChunks(ctx context.Context, w http.ResponseWriter, c *call) error {
	var events dialect.Events
	events.Start(w, a.KeepAlive)
	send := func(out *response, withUsage bool) {
		if withUsage {
			out.Usage = c.usage()
		}
		events.SendData(web.Marshal(out))
	}
	// A chunk would not do to keep the stream alive: load generators take it for a token.
	c.output.BySteps = true // as in vLLM, so that load generators time the same gaps
	err := events.Relay(ctx, c.output, func(part *core.Part) { send(c.response(*part), c.continuousUsage) }, events.SendBlank)
	if err != nil {
		events.SendData(web.Marshal(ErrorBody(a.Classify(err))))
	} else if c.includeUsage {
		send(c.response(), true)
	}
	events.SendData([]byte("[DONE]"))
	return events.Lost
}
