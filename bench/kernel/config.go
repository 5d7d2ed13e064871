package kernel

// Grid is what `nearkv bench kernel` and its subcommands have in common. Every combination of the lists is one row.
type Grid struct {
	Groups   []int // query heads for each KV head
	HeadDims []int
	Threads  []int // nil is one thread, and one for each core
	KVHeads  int
	DType    string // that the model computes in
	Rounds   int
	JSON     bool
}

// Config configures `nearkv bench kernel`.
type Config struct {
	Grid
	Context      int    // tokens in each sequence
	Positions    []int  // query rows of each sequence, as in verifying a draft
	KVBytes      int64  // the least that one pass reads
	KVCacheDType string // an 8-bit format is measured beside fp16
}

// DefaultConfig reads far more KV in a pass than a CPU's caches hold.
func DefaultConfig() Config {
	return Config{Grid: Grid{Groups: []int{1, 4, 8}, HeadDims: []int{64, 128}, KVHeads: 8, DType: "bfloat16", Rounds: 9}, Context: 2048, Positions: []int{1}, KVBytes: 1 << 30}
}

// SharedConfig configures `nearkv bench kernel shared`.
type SharedConfig struct {
	Grid
	Sequences    int
	SharedTokens int
	OwnTokens    int // of each sequence, after the shared ones
}

// DefaultSharedConfig is a batch of short turns after one long system prompt. Its passes are short, so it has more rounds.
func DefaultSharedConfig() SharedConfig {
	return SharedConfig{Grid: Grid{Groups: []int{1, 4}, HeadDims: []int{64, 128}, KVHeads: 8, DType: "bfloat16", Rounds: 31}, Sequences: 16, SharedTokens: 8192, OwnTokens: 256}
}

// BatchesConfig configures `nearkv bench kernel batches`.
type BatchesConfig struct {
	Grid
	Batches []string // each is SEQUENCESxTOKENS
	KVBytes int64    // the least that one pass reads
}

// DefaultBatchesConfig has Llama-3-8B's heads, a usual batch, the two extremes, and a batch for the worker.
func DefaultBatchesConfig() BatchesConfig {
	return BatchesConfig{
		Grid:    Grid{Groups: []int{4}, HeadDims: []int{128}, KVHeads: 8, DType: "bfloat16", Rounds: 15},
		Batches: []string{"64x2048", "1x131072", "256x128", "32x1024"}, KVBytes: 1 << 30,
	}
}

// SparseConfig configures `nearkv bench kernel sparse`.
type SparseConfig struct {
	Grid
	Context      int
	SparseTokens int
	KVBytes      int64 // the least that a full pass reads
}

// DefaultSparseConfig reads an eighth of a long context.
func DefaultSparseConfig() SparseConfig {
	return SparseConfig{Grid: DefaultConfig().Grid, Context: 32768, SparseTokens: 4096, KVBytes: 1 << 30}
}
