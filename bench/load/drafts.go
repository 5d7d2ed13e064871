package load

import "fmt"

// Drafts counts what a server's speculation came to during a run.
type Drafts struct {
	Verified int `json:"drafts"`
	Tokens   int `json:"draft_tokens"`
	Accepted int `json:"accepted_tokens"`
}

// Length returns the tokens that verifying a draft gave, in the mean. One of them would have come without it.
func (d *Drafts) Length() float64 { return 1 + float64(d.Accepted)/float64(max(1, d.Verified)) }

func (d *Drafts) String() string {
	return fmt.Sprintf("%d of %d draft tokens accepted, %.2f tokens for each of %d drafts", d.Accepted, d.Tokens, d.Length(), d.Verified)
}
