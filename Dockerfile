# docker build -t argotether .
# docker build -t argotether:core --target core --build-arg ARGOCD_VERSION=v3.4.3 .
ARG ARGOCD_VERSION=v3.4.3

FROM rust:1.95.0-alpine AS build
RUN apk add --no-cache musl-dev
WORKDIR /source
COPY . .
RUN cargo build --release --locked && mkdir -p /empty/tmp && chmod 1777 /empty/tmp

FROM quay.io/argoproj/argocd:${ARGOCD_VERSION} AS argocd

FROM scratch AS base
COPY --from=build /empty/ /
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /source/target/release/argotether /usr/local/bin/
ENV HOME=/tmp PATH=/usr/local/bin
USER 65532:65532
ENTRYPOINT ["/usr/local/bin/argotether"]
CMD ["run", "--in-cluster"]

# The released argocd binary is static, and holds argocd-server too.
FROM base AS core
COPY --from=argocd /usr/local/bin/argocd /usr/local/bin/
CMD ["run", "--in-cluster", "--core"]

FROM base AS plain
