# From the root of a checkout: docker build -f packaging/Dockerfile -t kmirror .
FROM golang:1.26 AS build
WORKDIR /src
COPY go.mod go.sum ./
RUN go mod download
COPY . .
ARG VERSION=devel
RUN make build BIN=/out VERSION="$VERSION" BUILD_FLAGS=-trimpath

# Alpine has a shell for kafka-mirrors.sh, wget for health checks, and the public root certificates.
FROM alpine:3
RUN adduser -D -H -u 10001 kmirror && install -d -o kmirror -m 700 /var/lib/kmirror
COPY --from=build /out/ /usr/local/bin/
USER 10001
WORKDIR /var/lib/kmirror
VOLUME /var/lib/kmirror
EXPOSE 9092
ENTRYPOINT ["kmirror"]
CMD ["serve", "--override=listeners=PLAINTEXT://0.0.0.0:9092", "--override=advertised.listeners=PLAINTEXT://127.0.0.1:9092"]
