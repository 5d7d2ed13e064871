package vllm

// A group is flags that share a reason. Each is written in one of these ways:
//
//	name       a switch; in a refused group, it is refused when on
//	no-name    a switch that is refused when off
//	name=      takes a value
//	name=a|b   takes a value, and these are accepted even in a refused group
//	name=...   takes several values
//	name.key=  one key of a flag whose value is a JSON object
//
// None and an empty value are always accepted. MODEL and REVISION stand for the command's own.
// Names after a lone / are those of earlier releases, which guides still use.
type group struct{ reason, flags string }

var accepted = []group{
	{"nearkv runs no code from a model's repository", `trust-remote-code code-revision=`},
	{"nearkv always parses tool calls and reasoning, and reports cached tokens and its tokenizer", `
		enable-auto-tool-choice enable-prompt-tokens-details enable-tokenizer-info-endpoint / enable-reasoning`},
	{"--enable-log-outputs logs each answer once, when it ends", `enable-log-deltas`},
	{"KV moves to workers instead of being swapped: see --kv-memory", `/ swap-space= preemption-mode=`},
	{"nearkv logs no statistics, accesses or stacks: see /metrics and --enable-log-requests", `
		disable-log-stats aggregate-engine-logging uvicorn-log-level= disable-uvicorn-access-log disable-access-log-for-endpoints=
		log-error-stack use-tqdm-on-load jit-monitor-mode= jit-monitor-verbose watchdog-config=`},
	{"it tunes vLLM's own kernels, compiler or scheduler, which changes no answer", `
		attention-backend= attention-config= compilation-config= optimization-level= performance-mode= kernel-config= ir-op-priority=
		linear-backend= enable-flashinfer-autotune monokernel cudagraph-capture-sizes=... max-cudagraph-capture-size= model-impl=
		async-scheduling async-scheduling-depth= stream-interval= scheduler-reserve-full-isl watermark= use-fp64-gumbel
		block-size= prefix-match-unit= prefix-caching-hash-algo= prefix-cache-retention-interval= enable-extensible-kv-cache
		disable-hybrid-kv-cache-manager enable-cumem-allocator renderer-num-workers= api-server-count= numa-bind
		structured-outputs-config.backend=
		/ guided-decoding-backend= guided-decoding-disable-fallback disable-cascade-attn max-seq-len-to-capture= max-context-len-to-capture=
		cuda-graph-sizes=... num-scheduler-steps= multi-step-stream-outputs num-lookahead-slots= scheduler-delay-factor= use-v2-block-manager
		disable-async-output-proc disable-frontend-multiprocessing tokenizer-pool-size= tokenizer-pool-type= mamba-cache-mode=
		max-num-partial-prefills= max-long-partial-prefills=`},
	{"it tunes vLLM's own loader, and nearkv reads the same weights", `
		safetensors-load-strategy= safetensors-prefetch-num-threads= safetensors-prefetch-block-size= model-loader-extra-config=
		ignore-patterns=... release-weight-page-cache pt-load-map-location= shuffle-safetensors-files max-parallel-loading-workers=`},
	{"it concerns vLLM's Python server", `
		disable-fastapi-docs enable-offline-docs h11-max-incomplete-event-size= h11-max-header-count= endpoint-plugin-stop-timeout=
		fail-on-environ-validation show-hidden-metrics-for-version=`},
	{"it matters only with several GPUs", `
		distributed-executor-backend= master-addr= master-port= distributed-timeout-seconds= cpu-distributed-timeout-seconds=
		disable-custom-all-reduce ray-workers-use-nsight enable-shm-tensor-arena enable-batch-sharded-sampling enable-hc-sp
		dcp-comm-backend= dcp-q-replicate dcp-kv-cache-interleave-size= cp-kv-cache-interleave-size= pp-microbatch-min-tokens=
		data-parallel-address= data-parallel-rpc-port= data-parallel-backend= data-parallel-supervisor-port= dp-sync-interval=
		data-parallel-coordinator-startup-timeout-seconds= dp-supervisor-probe-interval-s= dp-supervisor-probe-timeout-s=
		dp-supervisor-probe-failure-threshold= disable-nccl-for-dp-synchronization enable-nccl-comm-suspend enable-fault-tolerance
		fault-tolerance-config= enable-dbo ubatch-size= dbo-decode-token-threshold= dbo-prefill-token-threshold= dbo-schedule=
		enable-prefill-hold prefill-hold-ttft-weight= prefill-hold-max-wait= enable-expert-parallel enable-ep-weight-filter
		all2all-backend= all2all-timeout-seconds= enable-eplb eplb-config= expert-placement-strategy= elastic-ep-max-dp-size=
		/ worker-use-ray engine-use-ray`},
	{"it matters only for images, audio and video, which no model here takes", `
		language-model-only limit-mm-per-prompt= allowed-local-media-path= allowed-media-domains=... media-io-kwargs= trust-request-mm-kwargs
		mm-processor-kwargs= mm-processor-cache-gb= mm-processor-cache-type= mm-processor-device= mm-hasher-algorithm= mm-tensor-ipc=
		mm-shm-cache-max-object-size-mb= mm-shm-cache-buffer-name= mm-tensor-refs-config= mm-ipc-gpu-memory-gb= mm-device-do-normalize
		mm-encoder-tp-mode= mm-encoder-attn-backend= mm-encoder-attn-dtype= mm-encoder-fp8-scale-path= mm-encoder-fp8-scale-save-path=
		mm-encoder-fp8-scale-save-margin= mm-encoder-fp8-scale-save-every-wrap interleave-mm-strings skip-mm-profiling video-pruning-rate=
		video-pruning-method= disable-chunked-mm-input encoder-cache-size= ec-manager-config=
		/ disable-mm-preprocessor-cache`},
	{"it matters only for kinds of model that nearkv does not load", `
		moe-backend= mamba-backend= mamba-ssu-algorithm= mamba-prefill-backend= mamba-cache-dtype= mamba-ssm-cache-dtype= mamba-block-size=
		enable-mamba-cache-stochastic-rounding mamba-cache-philox-rounds= enable-mamba-shared-prefix-checkpoint replayssm-buffer-len=
		use-replayssm gdn-prefill-backend= kda-prefill-backend= kda-decode-backend= sparse-indexer-topk-backend= kv-sharing-fast-prefill
		swa-bounded-replay engram-config= diffusion-config= cohere-is-reasoning-model cohere-format= enable-flash-late-interaction`},
	{"it only tunes a feature that another flag turns on", `
		max-loras= max-lora-rank= max-cpu-loras= max-expert-lora-rank= max-lora-cls-labels= lora-dtype= lora-split-k-reduction=
		lora-target-modules=... fully-sharded-loras specialize-active-lora enable-tower-connector-lora enable-lora-embedding-modules
		enable-mixed-moe-lora-format enable-moe-shared-loras allow-deprecated-quantization kv-offloading-backend= offload-backend=
		cpu-offload-params=... offload-params=... offload-num-in-group= offload-prefetch-step= sleep-mode-backend= sleep-mode-offload-cudagraph
		sleep-preserve-parameter-names=... max-num-inflight-kv-loads= max-async-kv-loads-per-step= long-prefill-token-threshold-adaptive
		cache-aware-admission-threshold= kv-cache-metrics-sample= per-request-spec-decode-metrics= fingerprint-value= ssl-ca-certs=
		/ calculate-kv-scales lora-extra-vocab-size=`},
}

var refused = []group{
	{"a server uses one GPU: start one for each GPU, and choose it with CUDA_VISIBLE_DEVICES", `
		tensor-parallel-size=1 pipeline-parallel-size=1 decode-context-parallel-size=1 prefill-context-parallel-size=1 nnodes=1 node-rank=0
		data-parallel-size=1 data-parallel-size-local=1 data-parallel-rank=0 data-parallel-start-rank=0 data-parallel-hybrid-lb
		data-parallel-external-lb data-parallel-multi-port-external-lb enable-elastic-ep headless headless-client-handshake-address= device-ids=
		/ speculative-draft-tensor-parallel-size=1`},
	{"quantisation and its scales come from the checkpoint, or from --quantization fp8", `quantization-config= / quantization-param-path=`},
	{"nearkv loads no adapters: merge one into the model, and serve that", `
		enable-lora lora-modules=... default-mm-loras= / enable-prompt-adapter prompt-adapters=...`},
	{"nearkv only generates text: it has no embeddings, scores or classes", `
		runner=auto|generate convert=auto|none pooler-config= mm-encoder-only / task=auto|generate override-pooler-config=`},
	{"only KV and experts leave the device: see --cpu-moe", `cpu-offload-gb=0 offload-group-size=0`},
	{"size the device's KV pool with --device-kv-tokens or --gpu-memory-utilization", `kv-cache-memory-bytes= num-gpu-blocks-override=`},
	{"workers hold KV in host memory, and nothing else shares it: see --kv-memory and --workers", `
		kv-offloading-size= kv-transfer-config= kv-events-config= ec-transfer-config= ec-events-config=`},
	{"--kv-cache-dtype applies to every layer", `kv-cache-dtype-skip-layers=...`},
	{"choose cores with --device-cpus, and with `nearkv worker --numa-node`", `numa-bind-nodes=... numa-bind-cpus=...`},
	{"a step's only limit is --max-num-batched-tokens, and a longer prompt always runs in chunks", `
		no-enable-chunked-prefill max-num-scheduled-tokens= long-prefill-token-threshold=0 prefill-schedule-interval=1`},
	{"requests start by priority and arrival, within --max-num-seqs and --max-num-queued-reqs", `
		max-num-active-seqs= max-num-queued-tokens= cache-aware-admission-window=0`},
	{"nearkv reads the model's own config.json: edit it in a copy of the model's folder", `
		hf-overrides= hf-config-path=MODEL disable-sliding-window / rope-scaling= rope-theta=`},
	{"nearkv reads the model's own Hugging Face files: drop it, or put other files in a copy of the model's folder", `
		tokenizer=MODEL tokenizer-revision=REVISION tokenizer-mode=auto|hf|slow config-format=auto|hf skip-tokenizer-init`},
	{"nearkv runs no Python and no plug-ins", `
		middleware= tool-parser-plugin= reasoning-parser-plugin= structured-outputs-config.reasoning_parser_plugin= io-processor-plugin=
		logits-processors=... model-class-overrides= worker-cls=auto worker-extension-cls= scheduler-cls= tool-server= additional-config=
		/ logits-processor-pattern=`},
	{"a request cannot bring a template: use --chat-template", `trust-request-chat-template`},
	{"templates get messages, roles, tools and efforts as they were sent, with content as a string: adapt --chat-template", `
		chat-template-content-format=auto|string response-role=assistant exclude-tools-when-tool-choice-none reasoning-effort-map=
		anthropic-disabled-thinking-effort=auto|none reasoning-config=`},
	{"each request asks for this itself, with return_tokens_as_token_ids, stream_options, strict or logit_bias", `
		return-tokens-as-token-ids enable-force-include-usage tool-strict-level=auto masked-token-ids=...`},
	{"log-probabilities are the model's own, and at most 20 for a token", `max-logprobs=20 logprobs-mode=raw_logprobs`},
	{"structured output has no options", `
		structured-outputs-config.disable_any_whitespace structured-outputs-config.disable_additional_properties
		structured-outputs-config.enable_in_reasoning
		/ guided-decoding-disable-any-whitespace guided-decoding-disable-additional-properties`},
	{"nearkv's API has no such route or field: see docs/api.md", `
		grpc grpc-port= tokens-only enable-scale-out enable-prompt-token-ids enable-prompt-embeds enable-mm-embeds enable-trace-replay
		enable-return-routed-experts return-sampling-mask aux-output-config= watermark-config= enable-per-request-metrics
		enable-server-load-tracking fingerprint-mode=full|none max-tokenize-tokens=`},
	{"a server keeps its weights until it ends", `enable-sleep-mode checkpoint-prepare-on-startup weight-transfer-config= model-share-config=`},
	{"nearkv's HTTP server cannot do this: put a reverse proxy in front of it", `
		uds= root-path=/ enable-request-id-headers allow-credentials allowed-methods=["*"] allowed-headers=["*"]
		ssl-cert-reqs=0 ssl-ciphers= enable-ssl-refresh`},
	{"nearkv has its own metrics and timeline, and no others: see /metrics and --trace-out", `
		otlp-traces-endpoint= collect-detailed-traces=... profiler-config= enable-layerwise-nvtx-tracing kv-cache-metrics cudagraph-metrics
		enable-mfu-metrics custom-histogram-buckets= enable-logging-iteration-details`},
	{"the log has a level and a format, and no Python configuration: use --log-level", `
		no-logging-config.configure_logging logging-config.pylogging_config_file= / log-config-file=`},
}

// aliases are other spellings of flags.
var aliases = map[string]string{
	"-h": "help", "-q": "quantization", "-O": "optimization-level", "-n": "nnodes", "-r": "node-rank", "-asc": "api-server-count",
	"-tp": "tensor-parallel-size", "-pp": "pipeline-parallel-size", "-ep": "enable-expert-parallel",
	"-dcp": "decode-context-parallel-size", "-pcp": "prefill-context-parallel-size",
	"-dp": "data-parallel-size", "-dpl": "data-parallel-size-local", "-dpn": "data-parallel-rank", "-dpr": "data-parallel-start-rank",
	"-dpa": "data-parallel-address", "-dpp": "data-parallel-rpc-port", "-dpb": "data-parallel-backend",
	"-dph": "data-parallel-hybrid-lb", "-dpe": "data-parallel-external-lb", "-dpm": "data-parallel-multi-port-external-lb",
	"-cc": "compilation-config", "-ac": "attention-config", "-sc": "speculative-config", "-dc": "diffusion-config",

	"--tp":                                         "tensor-parallel-size", // SGLang's, which would otherwise be read as short for --tpot-slo
	"--device-memory-utilization":                  "gpu-memory-utilization",
	"--logging-config.log_level":                   "log-level",
	"--logging-config.formatter":                   "log-format",
	"--structured-outputs-config.reasoning_parser": "reasoning-parser",
}

// keyedFlags take a JSON object whose keys are judged one by one.
var keyedFlags = []string{"logging-config", "structured-outputs-config"}

// speculationKeys are the flags that each stand for a key of --speculative-config. The last four are those of earlier releases.
var speculationKeys = map[string]string{
	"spec-method": "method", "spec-model": "model", "spec-tokens": "num_speculative_tokens",

	"speculative-model": "model", "num-speculative-tokens": "num_speculative_tokens",
	"ngram-prompt-lookup-max": "prompt_lookup_max", "ngram-prompt-lookup-min": "prompt_lookup_min",
}

// defaults are values with which vLLM does what nearkv does without the flag. A bare --hf-token is True.
var defaults = map[string][]string{
	"load-format": {"hf", "fastsafetensors", "instanttensor"},
	"hf-token":    {"True", "true"},
}
