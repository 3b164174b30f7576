FROM python:3.12-slim AS build
COPY . /source
RUN python -m venv /opt/ftbus \
    && /opt/ftbus/bin/pip install --no-cache-dir '/source[mqtt,nats,kubernetes,bmc,notify,web]'

FROM python:3.12-slim
# The agent reads a BMC through ipmitool.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ipmitool \
    && rm -rf /var/lib/apt/lists/*
# A new volume takes its owner from the folder that it is mounted on.
RUN groupadd --gid 7420 ftbus \
    && useradd --uid 7420 --gid 7420 --no-create-home --home-dir /var/lib/ftbus ftbus \
    && install -d -m 700 -o ftbus -g ftbus /var/lib/ftbus /var/lib/ftbus-keys /var/lib/ftbus-nats
COPY --from=build /opt/ftbus /opt/ftbus
ENV PATH=/opt/ftbus/bin:$PATH
USER 7420:7420
ENTRYPOINT ["ftbus"]
CMD ["--help"]
