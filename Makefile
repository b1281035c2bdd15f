GO ?= go
BIN ?= bin
CACHE ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/kmirror
LINT_VERSION := v2.12.2
LINT := $(CACHE)/golangci-lint-$(LINT_VERSION)/golangci-lint

.PHONY: build demo test lint interop bench clean

# bin/kmirror, bin/kafka-mirrors and bin/kafka-mirrors.sh.
build:
	CGO_ENABLED=0 $(GO) build -o "$(BIN)/" ./tools/kmirror ./tools/kafka-mirrors
	install -m 755 tools/kafka-mirrors.sh "$(BIN)/"

# Mirrors an embedded source and fails over.
demo: build
	"$(BIN)/kmirror" demo

# Every test that needs only Go.
test:
	$(GO) test -race -count 1 -timeout 15m ./...

lint: $(LINT)
	$(GO) vet -tags interop ./...
	"$(LINT)" run --allow-parallel-runners

$(LINT):
	GOBIN="$(@D)" $(GO) install github.com/golangci/golangci-lint/v2/cmd/golangci-lint@$(LINT_VERSION)

# Tests against Apache Kafka and outside clients. They need Java 17, Maven and kcat. RUN=pattern picks some.
interop:
	$(GO) test -tags interop -count 1 -p 1 -timeout 45m -run '$(RUN)' ./tests/apache ./tests/interop/...

# Benchmarks beside Apache Kafka. They need Java 17 and Maven. ARGS go to the program in bench/.
bench: build
	$(GO) run ./bench $(ARGS)

clean:
	rm -rf bin
