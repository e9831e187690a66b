# From the repository's root:  docker build -f deploy/Dockerfile -t rescind .
FROM rust:1.95-slim-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo install --locked --path coordinator --root /out \
 && cargo install --locked --path client/shell --root /out

FROM debian:bookworm-slim
RUN apt-get update \
 && apt-get install -y --no-install-recommends ca-certificates \
 && rm -rf /var/lib/apt/lists/* \
 && useradd --uid 7450 --no-create-home rescind \
 && install -d -o rescind -m 700 /var/lib/rescind /etc/rescind
COPY --from=build /out/bin/ /usr/local/bin/
USER 7450
ENV RESCIND_DATA_DIR=/var/lib/rescind
VOLUME /var/lib/rescind
EXPOSE 7450 7451
ENTRYPOINT ["rescind"]
CMD ["serve", "--config", "/etc/rescind/rescind.toml"]
