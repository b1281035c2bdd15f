GO ?= go
BIN ?= bin
PREFIX ?= /usr/local
DIST ?= dist
PLATFORMS ?= linux-amd64 linux-arm64 darwin-amd64 darwin-arm64
VERSION ?= $(or $(shell git describe --tags --always --dirty 2>/dev/null),devel)
STAMP = -X github.com/kmirror/kmirror/tools/kmirror/internal/cli.stamp=$(VERSION)
CACHE ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/kmirror
FUZZTIME ?= 2m
# These packages start no goroutines, and the race detector would only make their simulations ten times as slow.
PURE := broker/internal/replication mirror/internal/consistency mirror/internal/lifecycle mirror/internal/logmatch mirror/internal/pushplan
LINT_VERSION := v2.12.2
LINT := $(CACHE)/golangci-lint-$(LINT_VERSION)/golangci-lint

.PHONY: build install uninstall dist demo test fuzz docs lint interop bench clean

# bin/kmirror, bin/kafka-mirrors, and the script for that under both its names.
build:
	CGO_ENABLED=0 $(GO) build $(BUILD_FLAGS) -ldflags '$(STAMP) $(LINK_FLAGS)' -o "$(BIN)/" ./tools/...
	install -m 755 tools/kafka-mirrors.sh "$(BIN)/"
	install -m 755 tools/kafka-mirrors.sh "$(BIN)/kafka-cluster-mirrors.sh"

# The same, in $(PREFIX)/bin.
install: build
	install -d "$(DESTDIR)$(PREFIX)/bin"
	install -m 755 "$(BIN)/kmirror" "$(BIN)/kafka-mirrors" "$(BIN)/kafka-mirrors.sh" "$(BIN)/kafka-cluster-mirrors.sh" "$(DESTDIR)$(PREFIX)/bin/"

uninstall:
	cd "$(DESTDIR)$(PREFIX)/bin" && rm -f kmirror kafka-mirrors kafka-mirrors.sh kafka-cluster-mirrors.sh

# An archive for each of PLATFORMS, and their checksums.
dist: $(PLATFORMS:%=archive-%)
	cd "$(DIST)" && $(if $(shell command -v sha256sum),sha256sum,shasum -a 256) $(PLATFORMS:%=kmirror-$(VERSION)-%.tar.gz) > SHA256SUMS

archive-%: NAME = kmirror-$(VERSION)-$*
archive-%:
	rm -rf "$(DIST)/$(NAME)"
	GOOS=$(word 1,$(subst -, ,$*)) GOARCH=$(word 2,$(subst -, ,$*)) \
		$(MAKE) build BIN="$(DIST)/$(NAME)/bin" VERSION=$(VERSION) BUILD_FLAGS=-trimpath LINK_FLAGS='-s -w'
	cp -R LICENSE README.md CHANGELOG.md docs examples monitoring packaging "$(DIST)/$(NAME)/"
	tar -C "$(DIST)" $(if $(findstring GNU,$(shell tar --version)),--owner=0 --group=0,--uid 0 --gid 0) -czf "$(DIST)/$(NAME).tar.gz" "$(NAME)"
	rm -rf "$(DIST)/$(NAME)"

# Mirrors an embedded source and fails over.
demo: build
	"$(BIN)/kmirror" demo

# Every test that needs only Go. Most of them wait for brokers, so more run at once than a small machine has cores.
test:
	CGO_ENABLED=0 $(GO) test -count 1 $(PURE:%=./%)
	$(GO) test -race -count 1 -parallel 4 -timeout 15m $$($(GO) list ./... | grep -v $(PURE:%=-e '/%$$'))

# Every fuzz target in turn, for FUZZTIME each. RUN=pattern picks some.
fuzz:
	@grep -roE --include='*_test.go' '^func Fuzz[A-Za-z0-9_]*' . | grep -E -e '$(RUN)' | sort | while IFS=': ' read -r file _ name; do \
		echo "$$name in $${file%/*}"; \
		$(GO) test -run '^$$' -fuzz "^$$name\$$" -fuzztime $(FUZZTIME) -fuzzminimizetime 2s "$${file%/*}" || exit 1; \
	done

# Rewrites the generated parts of docs/.
docs:
	$(GO) test -p 1 -count 1 -run '^TestManualLists' ./broker/internal/settings ./mirror/internal/intent ./tests -rewrite-docs

lint: $(LINT)
	$(GO) vet -tags interop ./...
	$(GO) run ./internal/lint .
	"$(LINT)" run --allow-parallel-runners

$(LINT):
	GOBIN="$(@D)" $(GO) install github.com/golangci/golangci-lint/v2/cmd/golangci-lint@$(LINT_VERSION)

# Tests against Apache Kafka and outside clients. They need what .ci/run lists. RUN=pattern picks some.
interop:
	$(GO) test -tags interop -count 1 -p 1 -timeout 45m -run '$(RUN)' ./internal/apache ./tests/interop/...

# Benchmarks beside Apache Kafka. They need Java 17 and Maven. ARGS go to the program in bench/.
bench: build
	$(GO) run ./bench $(ARGS)

clean:
	rm -rf bin dist
