version: "2"
run:
  build-tags: [interop]
  timeout: 15m
linters:
  default: standard
  enable: [copyloopvar, errorlint, gocritic, lll, misspell, nolintlint, unconvert]
  settings:
    lll: {line-length: 140, tab-width: 1}
  exclusions:
    # Close, Flush, Remove and printing: code that depends on their errors checks them.
    presets: [std-error-handling]
formatters:
  enable: [gofmt]
issues:
  max-issues-per-linter: 0
  max-same-issues: 0
