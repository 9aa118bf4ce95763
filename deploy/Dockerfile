# After `./dev package`: docker build -t ferrule:0.1.0 -f deploy/Dockerfile build/packages
FROM debian:12-slim
COPY ferrule_*.deb /tmp/
RUN apt-get update && apt-get install -y --no-install-recommends /tmp/ferrule_*.deb \
    && rm -rf /tmp/ferrule_*.deb /var/lib/apt/lists
CMD ["ferrule", "master", "--listen", "[::]:48148"]
