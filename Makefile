MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
# More flags for `make run`, such as ARGS="--port 8001".
ARGS ?=

# Tools that only development needs are installed here, at these versions.
TOOLS := $(CURDIR)/.tools
LINT := $(TOOLS)/golangci-lint-2.12.2/bin/golangci-lint
BUF := $(TOOLS)/buf-1.66.0/bin/buf
PYTHON := $(TOOLS)/python/bin

.PHONY: build run test test-race test-cuda accuracy lint generate check-generated clean

# -buildvcs records the commit for `nearkv version`, even if GOFLAGS turns that off.
build:
	go build -buildvcs=auto -o bin/nearkv ./cmd/nearkv

run: build
	bin/nearkv serve $(MODEL) --offload-ratio 1 $(ARGS)

test:
	go test ./...

# The packages that are left out start no goroutine and hold no lock, and are slow under the detector.
test-race:
	go test -race $$(go list ./... | grep -vE '/(kernels|model/reference|server/answer)$$')

# The real CUDA code on the stand-in driver, which poses as each GPU in turn.
ON_STANDIN = STANDIN_ON_FAULT=abort NEARKV_LIBCUDA=$(STANDIN)/libcuda.so.1 STANDIN_GPU=$(1) STANDIN_STREAMS=$(2) NEARKV_LIBCUBLAS=$(3) \
	sh -c 'go test -count=1 ./device/cuda/... ./device/backend ./pipeline/drafter && go test -count=1 -run "WarmAnswers|Window|States|LostAndReturn|Drain|CannotAnswer|DraftModelStays|QuantisedCheckpoints" ./scheduler'

test-cuda: standin test-standin test-standin-races
	go test -count=1 ./bench/doctor
	$(call ON_STANDIN,t4,deferred,none)
	STANDIN_NO_REGISTER=1 $(call ON_STANDIN,a10,eager,none)
	$(call ON_STANDIN,h100,deferred,$(STANDIN)/libcublas.so.12)

accuracy: build $(PYTHON)/ruff
	$(PYTHON)/pip install --quiet torch transformers
	$(PYTHON)/python model/reference/accuracy.py bin/nearkv $(MODEL)

lint: $(LINT) $(BUF) $(PYTHON)/ruff
	go vet ./...
	go vet -C kernels/gen ./...
	GOARCH=arm64 go vet ./kernels ./internal/host
	$(LINT) run
	cd kernels/gen && $(LINT) run
	cd proto && $(BUF) lint
	$(PYTHON)/ruff check
	$(PYTHON)/ruff format --check
	for script in $$(git ls-files '*.py'); do $(PYTHON)/mypy $$script || exit 1; done

generate: $(BUF)
	go generate ./kernels
	cd proto && $(BUF) generate

GENERATED = cat kernels/*_gen_* proto/nearkv/worker/v1/*.pb.go | sha256sum

check-generated:
	@before=$$($(GENERATED)) && $(MAKE) generate && test "$$before" = "$$($(GENERATED))" || \
		{ echo "generated code is not current: run 'make generate', and commit the result"; exit 1; }
	go mod tidy -diff

clean:
	rm -rf bin dist $(TOOLS)

$(TOOLS)/golangci-lint-%/bin/golangci-lint:
	micromamba create --quiet --yes --channel conda-forge --prefix $(TOOLS)/golangci-lint-$* golangci-lint=$*

$(TOOLS)/buf-%/bin/buf:
	micromamba create --quiet --yes --channel conda-forge --prefix $(TOOLS)/buf-$* buf=$*

$(PYTHON)/ruff:
	python3 -m venv $(TOOLS)/python
	$(PYTHON)/pip install --quiet ruff==0.17.8 mypy==2.5.0

-include mk/*.mk
