# syntax=docker/dockerfile:1
# Any image with torch 2.11 or later will do. NVIDIA's also has Transformer Engine.
ARG BASE_IMAGE=nvcr.io/nvidia/pytorch:26.03-py3
FROM ${BASE_IMAGE}

WORKDIR /opt/gradsnap
COPY . .
RUN --mount=type=cache,target=/root/.cache/pip sh tools/install_beside_torch.sh

ENTRYPOINT ["snap"]
CMD ["doctor"]
