# Both stages are Debian 13, so the binary finds the C library that it was linked against.
FROM docker.io/library/rust:1.95-trixie AS build
WORKDIR /source
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry \
    --mount=type=cache,target=/source/target \
    cargo build --release --locked --bin plimsoll && cp target/release/plimsoll /plimsoll

# No shell and no package manager.
FROM gcr.io/distroless/cc-debian13:nonroot
COPY --from=build /plimsoll /plimsoll
# A number, so that the kubelet can verify runAsNonRoot.
USER 65532:65532
EXPOSE 8080 8443 10250
ENTRYPOINT ["/plimsoll"]
CMD ["run"]
